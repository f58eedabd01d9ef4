"""A gateway swaps two CUDA servers that do not fit its budget together, by restart and by `suspend`.

The servers are `transformers serve` and, if it is on PATH, `llama-server`, with a 6.4 GB float16 Llama whose files are
in the page cache. One client alternates between the two models. A swap is the latency of an 8-token completion, and
includes evicting the other model. The two initial loads are not counted, and every completion must equal the first.
With `suspend: true` the scheduler still restarts a server once it has measured that as faster, so each row names the
transitions that took place.
"""

import shlex
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.gpu_models import build_command, request_completion, write_gguf, write_transformers_model
from benchmarks.measuring import print_header, print_row
from tests.support.fake_gpu import get_model_states
from tests.support.gateway import run_gateway

EVICTIONS_BY_STATE = {"parked": "suspend", "unloaded": "stop"}
LOADS_BY_STATE = {"parked": "resume", "unloaded": "start"}


def measure_swaps(model_path, flags, suspend, swap_count):
    """Return the latencies in seconds, by the eviction and the load that each swap consisted of."""
    command = shlex.join(build_command(model_path, "${PORT}", flags))
    settings = {"cmd": command, "useModelName": str(model_path), "memory": "9GiB", "suspend": suspend}
    # Distinct environments give the two models distinct learned timings.
    config = {"budget": "12GiB", "models": {name: settings | {"env": [f"MODEL={name}"]} for name in "ab"}}
    latencies_s = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory, run_gateway(directory, config) as gateway:
        expected = request_completion(gateway.client, "a")
        assert expected, "the first completion is empty"
        assert request_completion(gateway.client, "b") == expected
        for index in range(swap_count):
            name, victim = ("a", "b") if index % 2 == 0 else ("b", "a")
            load = LOADS_BY_STATE[get_model_states(gateway)[name]]
            start_s = time.perf_counter()
            completion = request_completion(gateway.client, name)
            latency_s = time.perf_counter() - start_s
            assert completion == expected, f"{name} returned {completion!r} after a {load}, expected {expected!r}"
            latencies_s[f"{EVICTIONS_BY_STATE[get_model_states(gateway)[victim]]}, {load}"].append(latency_s)
        assert "failed" not in gateway.read_output(), "a transition failed"
    return latencies_s


def report_swaps(engine, model_path, flags, restart_count):
    for suspend, swap_count in ((True, 5), (False, restart_count)):
        for transitions, latencies_s in measure_swaps(model_path, flags, suspend, swap_count).items():
            samples = ", ".join(f"{latency_s:.2f}" for latency_s in latencies_s)
            print_row(engine, str(suspend).lower(), transitions, f"{median(latencies_s):.2f} s", samples)


def main():
    print_header("server", "`suspend`", "transitions", "median swap", "samples")
    with tempfile.TemporaryDirectory() as directory:
        try:
            report_swaps("transformers serve", write_transformers_model(Path(directory), "3B"), "", restart_count=2)
        finally:
            if shutil.which("llama-server"):
                report_swaps("llama-server", write_gguf(Path(directory), "3B", "F16"), "-c 4096", restart_count=3)
            else:
                print("llama-server is skipped: it is not on PATH.")


if __name__ == "__main__":
    main()
