"""Swaps between Hugging Face models, from a fork server and by a plain restart: `python -m benchmarks.warm_start`.

hotseat runs as `hotseat serve MODEL... --models-max 1`, with an empty state directory. The baseline is a gateway that
runs the same `transformers serve` commands with `warmStart: false`: it restarts them as llama-swap and llama.cpp's
router do, but keeps hotseat's scheduling. Every request is a streamed completion of a five-token prompt.

Alternating: two SmolLM2 models take turns. The figure is the time from sending a request to its first token, swap
included. Each request follows the previous response at once, so that no predicted model is loaded in between. Each
text, of 16 tokens at temperature 0, is compared with the baseline's.

Unrelated: requests for three models, chosen uniformly, arrive at random with the same seed for both gateways.
"""

import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

from huggingface_hub import snapshot_download

from benchmarks.measuring import compute_median_ratio, print_header, print_row
from hotseat.backends.server.adapters.transformers import find_transformers_program
from tests.support.gateway import run_gateway

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", "distilbert/distilgpt2"]
ENVIRONMENT = {"HF_HUB_OFFLINE": "1"}
SWAP_COUNT = 4
REQUEST_COUNT = 12
MEAN_INTERVAL_S = 5


def complete_prompt(gateway, model, token_count):
    """Return the seconds to the first token, and the text."""
    body = {"model": model, "prompt": "The capital of France is", "max_tokens": token_count, "temperature": 0}
    start_s, first_token_s, text = time.perf_counter(), None, ""
    with gateway.client.stream("POST", "/v1/completions", json=body | {"stream": True}, timeout=600) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                text += "".join(choice["text"] for choice in json.loads(line[6:])["choices"])
                first_token_s = first_token_s or (text and time.perf_counter() - start_s)
    assert text, f"{model} returned no text"
    return first_token_s, text


def print_speedup(metric, seconds, baseline_seconds, goal=""):
    speedup = compute_median_ratio(baseline_seconds, seconds)
    print_row(metric, f"{mean(seconds):.2f} s", f"{mean(baseline_seconds):.2f} s", f"{speedup:.1f}x", goal)


def measure_alternating_models(gateway, baseline):
    model_indices = [0, 1, 1, *(index % 2 for index in range(SWAP_COUNT))]
    (seconds, texts), (baseline_seconds, baseline_texts) = (
        zip(*[complete_prompt(target, MODELS[index], 16) for index in model_indices], strict=True)
        for target in (gateway, baseline)
    )
    print_speedup("first start, to the first token", seconds[:1], baseline_seconds[:1])
    print_speedup("first swap", seconds[1:2], baseline_seconds[1:2])
    print_speedup("no swap", seconds[2:3], baseline_seconds[2:3])
    print_speedup("later swaps", seconds[3:], baseline_seconds[3:], "5x, aiming at 10x")
    equal_count = sum(map(str.__eq__, texts, baseline_texts))
    print_row("texts equal to the baseline's", f"{equal_count} of {len(texts)}", "", "", "all")
    assert texts == baseline_texts, (texts, baseline_texts)


def measure_latencies_s(gateway):
    rng, futures = random.Random(0), []
    with ThreadPoolExecutor(REQUEST_COUNT) as executor:
        for _ in range(REQUEST_COUNT):
            time.sleep(rng.expovariate(1 / MEAN_INTERVAL_S))
            futures.append(executor.submit(complete_prompt, gateway, rng.choice(MODELS), 2))
    return [future.result()[0] for future in futures]


def measure_unrelated_requests(gateway, baseline):
    latencies_s, baseline_latencies_s = measure_latencies_s(gateway), measure_latencies_s(baseline)
    print_speedup("three models, mean latency", [mean(latencies_s)], [mean(baseline_latencies_s)], "4x")
    print_speedup("three models, worst latency", [max(latencies_s)], [max(baseline_latencies_s)], "over 1x")


def main():
    for model in MODELS:
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])
    command = f"{find_transformers_program()} serve {{}} --host 127.0.0.1 --port ${{{{PORT}}}}"
    entries = {model: {"cmd": command.format(model), "warmStart": False} for model in MODELS}
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryDirectory() as baseline_directory,
        run_gateway(directory, None, *MODELS, "--models-max", 1, env=ENVIRONMENT) as gateway,
        run_gateway(baseline_directory, {"models": entries, "healthCheckTimeout": 600}, env=ENVIRONMENT) as baseline,
    ):
        print_header("metric", "hotseat", "plain restart", "speedup", "goal")
        measure_alternating_models(gateway, baseline)
        measure_unrelated_requests(gateway, baseline)


if __name__ == "__main__":
    main()
