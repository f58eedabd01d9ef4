"""Compares the estimated GPU memory of servers with their measured usage.

Each server runs alone on the first GPU, with random weights. Its usage is the increase in NVML's used memory, once it
is ready and again after a prompt of about 2,000 tokens. The error is relative to the second measurement.
"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from benchmarks.gpu_models import build_command, request_completion, write_gguf, write_transformers_model
from benchmarks.measuring import print_header, print_row
from hotseat.backends.server.inspection import estimate_device_bytes
from hotseat.formats.command_line import CommandLine
from hotseat.memory.gpus import list_visible_gpus
from tests.support.gateway import find_free_port, wait_until

MAX_ERROR = 0.1
TRANSFORMERS_SIZES = ["1B", "3B"]
LLAMA_CASES = [
    ("1B", "F16", "-c 4096"),
    ("1B", "F16", "-c 32768"),
    ("1B", "F16", "-c 4096 -ub 2048"),
    ("8B", "Q4_0", "-c 4096"),
    ("8B", "Q4_0", "-c 32768"),
    ("8B", "Q4_0", "-c 32768 -ctk q8_0 -ctv q8_0"),
    ("8B", "Q4_0", "-c 32768 -fa off"),
    ("8B", "Q4_0", "-c 4096 -ngl 24"),
]


def is_ready(server, client):
    assert server.poll() is None, f"the server exited with code {server.returncode}"
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def report_size(gpu, label, model_path, flags, word_count, log_path):
    """Print one row, and return whether the estimate is within MAX_ERROR."""
    port, baseline_bytes = find_free_port(), gpu.read_used_bytes()
    command = build_command(model_path, port, flags)
    estimated_bytes = estimate_device_bytes(
        CommandLine(command, {}), is_ram_device=False, total_device_bytes=gpu.total_bytes
    )
    with (
        log_path.open("a") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            wait_until(lambda: is_ready(server, client))
            loaded_bytes = gpu.read_used_bytes() - baseline_bytes
            request_completion(client, str(model_path), word_count)
            used_bytes = gpu.read_used_bytes() - baseline_bytes
        except (AssertionError, httpx.HTTPError) as error:
            print(f"{label} failed: {error}\n{log_path.read_text(errors='replace')[-2000:]}")
            return False
        finally:
            server.kill()
    wait_until(lambda: gpu.read_used_bytes() <= baseline_bytes + (16 << 20))
    error = estimated_bytes / used_bytes - 1
    print_row(label, *(f"{size >> 20:,} MiB" for size in (estimated_bytes, loaded_bytes, used_bytes)), f"{error:+.1%}")
    return abs(error) <= MAX_ERROR


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_sizes", description=__doc__)
    parser.add_argument("--log", type=Path, help="a file that receives the servers' output")
    options, gpu, results = parser.parse_args(), list_visible_gpus()[0], []
    print_header("server", "estimate", "when ready", "after a request", "error")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        log_path = options.log or directory / "servers.log"
        if shutil.which("llama-server"):
            for size, quantization, flags in LLAMA_CASES:
                label = f"llama-server, {size} {quantization}, `{flags}`"
                path = write_gguf(directory, size, quantization)
                results.append(report_size(gpu, label, path, flags, 400, log_path))
        else:
            print("llama-server is skipped: it is not on PATH.")
        for size in TRANSFORMERS_SIZES:
            path = write_transformers_model(directory, size)
            results.append(report_size(gpu, f"transformers serve, {size} float16", path, "", 2000, log_path))
    if not all(results):
        sys.exit(f"{results.count(False)} of {len(results)} cases failed or have an error above {MAX_ERROR:.0%}.")


if __name__ == "__main__":
    main()
