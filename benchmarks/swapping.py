"""Measures request latency when the models do not all fit, and how well `hotseat simulate` predicts it.

A real `hotseat serve`, configured only with sizes and slots, proxies to fake servers that sleep to simulate loads and
work. Clients time each request, and the servers count their own starts. Wait time is latency minus service time.

The baseline is llama-swap in its best configuration: every set of models that fits, true eviction costs, no 429s, and
loads that end just before its health checks. Without `--llama-swap`, it is hotseat with `patience: 0`, which serves the
oldest request next once a newly loaded model has had its time slice.
No scheduler can beat the lower bound: each model loads once, one request waits for that, and nothing else waits.

The run at 24 GiB is recorded. Its replay is compared with that run, and with another real run at 30 GiB.
"""

import argparse
import asyncio
import contextlib
import json
import subprocess
import tempfile
import time
from itertools import accumulate, combinations, count
from pathlib import Path
from random import Random
from statistics import mean
from typing import NamedTuple

import aiohttp

from benchmarks.measuring import print_header, print_row
from benchmarks.workloads import MODELS, WORKLOADS
from tests.support.gateway import HOTSEAT, RunningGateway, build_fake_model, find_free_port

BUDGETS_GIB = 24, 30


class RunResult(NamedTuple):
    mean_latency_s: float
    worst_wait_s: float
    load_count: int


def build_model_config(name, **settings):
    return build_fake_model(name, "--load-s", MODELS[name].load_s, **settings)


def build_hotseat_config(budget_gib):
    models = {
        name: build_model_config(name, memory=f"{model.size_gib}GiB", slots=model.slots)
        for name, model in MODELS.items()
    }
    return {"budget": f"{budget_gib}GiB", "models": models}


def build_llama_swap_config(budget_gib):
    sets = [names for size in range(len(MODELS)) for names in combinations(MODELS, size + 1)]
    fitting = [names for names in sets if sum(MODELS[name].size_gib for name in names) <= budget_gib]
    matrix = {
        "vars": {name: name for name in MODELS},
        "evict_costs": {name: round(model.load_s * 100) for name, model in MODELS.items()},
        "sets": {"-".join(names): " & ".join(names) for names in fitting},
    }
    models = {
        name: build_model_config(name, proxy="http://127.0.0.1:${PORT}", concurrencyLimit=1000) for name in MODELS
    }
    for name, model in models.items():
        model["cmd"] += f" --slots {MODELS[name].slots}"  # llama-swap forwards every request, so the server queues
    return {"models": models, "routing": {"router": {"use": "matrix", "settings": {"matrix": matrix}}}}


async def run_workload(gateway, clients, budget_gib):
    async def run_client(requests):
        for pause_s, model, work_s in requests:
            await asyncio.sleep(pause_s)
            sent_s = time.monotonic()
            async with session.post("/v1/chat/completions", json={"model": model, "work_s": work_s}) as response:
                assert response.ok and (await response.json())["model"] == model, await response.text()
            latencies_s.append(time.monotonic() - sent_s)
            waits_s.append(latencies_s[-1] - work_s)

    latencies_s, waits_s = [], []
    async with aiohttp.ClientSession(gateway.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*map(run_client, clients))
    signs = {"start": 1, "exit": -1}
    used_gib = accumulate(
        signs.get(event["event"], 0) * MODELS[event["model"]].size_gib for event in gateway.read_events()
    )
    assert max(used_gib) <= budget_gib, f"{gateway.directory.name} exceeded its budget"
    return RunResult(mean(latencies_s), max(waits_s), len(gateway.list_event_models("start")))


def compute_lower_bound(clients):
    requests = [request for client in clients for request in client]
    loads_s = [MODELS[name].load_s for name in {request.model for request in requests}]
    return RunResult(
        (sum(request.work_s for request in requests) + sum(loads_s)) / len(requests), max(loads_s), len(loads_s)
    )


def predict_latency_s(recording, budget_gib):
    output = subprocess.check_output([*HOTSEAT, "simulate", recording, "--budget", f"{budget_gib}GiB", "--json"])
    _, replayed = json.loads(output).values()
    return replayed["mean_latency_s"]


def measure_workloads(workloads, root, llama_swap):
    """Return the results by workload and variant. The runs mostly sleep, so they run concurrently."""
    small, large = BUDGETS_GIB
    variants = {size: (size, build_hotseat_config(size), HOTSEAT) for size in (small, large)}
    variants["baseline"] = small, build_hotseat_config(small) | {"patience": 0}, HOTSEAT
    if llama_swap:
        variants["baseline"] = small, build_llama_swap_config(small), [llama_swap]
    runs, ports = {}, count(find_free_port(), 1 + len(MODELS))
    with contextlib.ExitStack() as stack:
        for name, clients in workloads.items():
            for variant, (budget_gib, config, program) in variants.items():
                gateway = RunningGateway(root / f"{name}-{variant}", next(ports))
                gateway.directory.mkdir()
                gateway.write_config(config)
                flags = ["--config", gateway.config_path, "--listen", f"127.0.0.1:{gateway.port}"]
                flags += ["--record", root / f"{name}.jsonl"] if variant == small else []
                runs[name, variant] = (
                    stack.enter_context(gateway.run_process(*flags, program=program)),
                    clients,
                    budget_gib,
                )

        async def run_all_workloads():
            return await asyncio.gather(*(run_workload(*run) for run in runs.values()))

        return dict(zip(runs, asyncio.run(run_all_workloads()), strict=True))


def print_report(workloads, root, results, baseline_name):
    print_header("workload", "metric", "hotseat", baseline_name, "ratio", "lower bound")
    formats = {"mean latency": "{:.2f} s", "worst wait": "{:.1f} s", "loads": "{}"}
    for name, clients in workloads.items():
        columns = results[name, BUDGETS_GIB[0]], results[name, "baseline"], compute_lower_bound(clients)
        for (metric, template), value, baseline, lower_bound in zip(formats.items(), *columns, strict=True):
            print_row(
                name,
                metric,
                template.format(value),
                template.format(baseline),
                f"{value / baseline:.2f}",
                template.format(lower_bound),
            )
    print()
    print_header("workload", "budget", "real mean latency", "simulated", "error", "goal")
    for name in workloads:
        for size in BUDGETS_GIB:
            real_s, predicted_s = results[name, size].mean_latency_s, predict_latency_s(root / f"{name}.jsonl", size)
            print_row(
                name,
                f"{size} GiB",
                f"{real_s:.2f} s",
                f"{predicted_s:.2f} s",
                f"{predicted_s / real_s - 1:+.0%}",
                "within 15%",
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-swap", metavar="PATH")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", metavar="NEW_DIRECTORY", type=Path, help="where to keep the logs and recordings")
    options = parser.parse_args()
    workloads = {name: list(generate(Random(options.seed))) for name, generate in WORKLOADS.items()}
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = options.keep or Path(temporary_directory, "runs")
        root.mkdir()
        results = measure_workloads(workloads, root, options.llama_swap)
        print_report(workloads, root, results, "llama-swap" if options.llama_swap else "`patience: 0`")


if __name__ == "__main__":
    main()
