"""The time from starting plain `hotseat serve` until it lists a store of 500 models, compared with an empty store.

Each model is a distinct GGUF header with a vocabulary of 50,000 tokens and merges, its keys sorted as Ollama sorts
them. The files are in the page cache. Both wall time and the gateway's CPU time are medians over interleaved rounds.
"""

import compileall
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import hotseat
from benchmarks.measuring import get_cpu_time_s, print_comparison, print_header, run_interleaved
from tests.support.gateway import run_gateway
from tests.support.model_stores import (
    build_store_environment,
    encode_gguf,
    write_files,
    write_hub_snapshot,
    write_ollama_model,
)

MODEL_COUNT = 500
ROUND_COUNT = 5
TOKENS = [f"t{index}" for index in range(50_000)]
HYPERPARAMETERS = {
    "block_count": 32,
    "context_length": 8192,
    "embedding_length": 4096,
    "feed_forward_length": 14336,
    "attention__head_count": 32,
}


def write_stores(directory):
    """Return the home directory of each kind of store."""
    homes = {name: directory / name for name in ("Ollama", "Hugging Face", "LM Studio")}
    header = encode_gguf(tokenizer__ggml__merges=TOKENS, tokenizer__ggml__tokens=TOKENS, **HYPERPARAMETERS)
    for index in range(MODEL_COUNT):
        content, file_name = header + str(index).encode(), f"model{index}-Q4_K_M.gguf"
        layers = {"model": content, "params": b'{"temperature": 0.6}'}
        blob_path = write_ollama_model(homes["Ollama"] / "ollama", f"library/model{index}/8b", **layers)["model"]
        snapshot = write_hub_snapshot(homes["Hugging Face"] / "hub", f"org/model{index}", {"README.md": b""})
        (snapshot / file_name).symlink_to(blob_path)
        repository = write_files(homes["LM Studio"] / f".lmstudio/models/org/model{index}", {"README.md": b""})
        (repository / file_name).hardlink_to(blob_path)
    return homes


def measure_startup_ms(home, expected_count):
    """Return the wall time and the CPU time."""
    environment = build_store_environment(home) | {"PATH": f"{home.parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as directory:
        gateway_context = run_gateway(directory, None, env=environment)
        started_at_s = time.perf_counter()
        with gateway_context as gateway:
            assert len(gateway.get("/v1/models").json()["data"]) == expected_count
            return (time.perf_counter() - started_at_s) * 1000, get_cpu_time_s(gateway.process) * 1000


def main():
    compileall.compile_dir(hotseat.__path__[0], quiet=1)  # as an installation does
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "llama-server").touch(0o755)  # no model is loaded
        homes = write_stores(directory)
        measurements = [partial(measure_startup_ms, home, MODEL_COUNT) for home in homes.values()]
        baseline, *results = run_interleaved(
            ROUND_COUNT, partial(measure_startup_ms, directory / "empty", 0), *measurements
        )
    print_header()
    for name, samples in zip(homes, results, strict=True):
        for index, (metric, goal) in enumerate([("start-up", "under 2,000 ms"), ("CPU time", "")]):
            samples_ms, baseline_ms = ([sample[index] for sample in series] for series in (samples, baseline))
            print_comparison(
                f"{metric}, {MODEL_COUNT} models of {name}", samples_ms, baseline_ms, "no models", "ms", goal
            )


if __name__ == "__main__":
    main()
