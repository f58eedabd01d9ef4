"""Conversations on two real models that may not run together, beside llama.cpp's own router.

Both get the same flags (`--models-dir`, `--models-max 1`) and the same two copies of SmolLM2-135M. Two clients each
hold a conversation of five short turns with their own model, at the same time. A request that fails is counted, and
sent again after up to half a second, as clients do. A round times out after 15 s. The figures are medians of three.
"""

import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import httpx

from benchmarks.measuring import print_header, print_row, run_interleaved
from tests.support.gateway import find_free_port, wait_until
from tests.support.gguf import get_smollm_path

TURN_COUNT = 5
ROUND_TIMEOUT_S = 15
# Each program's command, and what it logs when it starts a model.
HOTSEAT = [sys.executable, "-m", "hotseat.cli", "serve"], r" load \w+: "
ROUTER = ["llama-server"], r"spawning server instance with name"


def run_conversation(client, model):
    """Return the number of answered turns, the number of failed requests, and the duration in seconds."""
    messages, answered_count, failed_count, start_s = [], 0, 0, time.perf_counter()
    while answered_count < TURN_COUNT and time.perf_counter() < start_s + ROUND_TIMEOUT_S:
        question = {"role": "user", "content": f"Name colour number {answered_count}."}
        body = {"model": model, "messages": [*messages, question], "max_tokens": 8, "temperature": 0}
        try:
            response = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        except httpx.HTTPError:
            failed_count += 1
            time.sleep(random.uniform(0, 0.5))
        else:
            messages += [question, response["choices"][0]["message"]]
            answered_count += 1
    return answered_count, failed_count, time.perf_counter() - start_s


def run_round(directory, command, load_pattern):
    port = find_free_port()
    arguments = ["--models-dir", directory, "--models-max", "1", "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=ROUND_TIMEOUT_S) as client,
    ):

        def is_healthy():
            with suppress(httpx.TransportError):
                return client.get("/health").is_success

        with subprocess.Popen([*command, *arguments], stdout=log, stderr=log) as server:
            try:
                wait_until(is_healthy)
                with ThreadPoolExecutor() as clients:
                    answered_counts, failed_counts, durations_s = zip(
                        *clients.map(partial(run_conversation, client), ["one", "two"]), strict=True
                    )
            finally:
                server.terminate()
        log.seek(0)
        load_count = len(re.findall(load_pattern, log.read()))
    return sum(answered_counts), sum(failed_counts), load_count, max(durations_s)


def main():
    with tempfile.TemporaryDirectory() as directory:
        for name in ("one", "two"):
            shutil.copy(get_smollm_path("q8_0"), Path(directory, f"{name}.gguf"))
        samples, baseline_samples = run_interleaved(
            3, partial(run_round, directory, *HOTSEAT), partial(run_round, directory, *ROUTER)
        )
    print_header("metric", "hotseat", "llama.cpp's router")
    metrics = [f"turns answered, of {2 * TURN_COUNT}", "failed requests", "loads", "seconds"]
    for metric, value, baseline_value in zip(
        metrics, map(median, zip(*samples, strict=True)), map(median, zip(*baseline_samples, strict=True)), strict=True
    ):
        print_row(metric, f"{value:.3g}", f"{baseline_value:.3g}")


if __name__ == "__main__":
    main()
