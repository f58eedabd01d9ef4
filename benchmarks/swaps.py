"""What a swap costs, with the real llama-server and SmolLM2: `python -m benchmarks.swaps`.

Conversations: two, of over 2,000 tokens each, alternate strictly on two models that may not run together, so that
every turn forces a swap. The figure is the time from sending a later turn to its first token, swap included. The
baseline is the same gateway with `saveSlots` off, which restarts the server as llama-swap and Ollama do, timed on
one conversation's first and shortest turn. That conversation then continues unswapped, and the texts are compared.

Cache: the prompt tokens computed in the second turn of four conversations that share a system prompt and together
exceed the context. With and without a swap after the first turn, against plain llama-server, which never swaps.

Overhead: the time from a request to its one-token response on four models in random order, against the same server's
own SIGTERM, exit, start, health check (every 2 ms) and request. Rounds are interleaved, and the figure is the median of
the differences, with `saveSlots` off and on.

Phases: the medians of what `hotseat why` reports for such swaps, for llama-server and for `transformers serve`.

Prefetch: the time from the start of a load to ready, with the file dropped from the page cache beforehand. The
request either waits a second and a half behind another model, or finds the device free. Best of four.

Estimates: the size estimated before the first load, against the proportional set size of the server's processes after a
100-token prompt. The safetensors case runs `transformers serve`, on a model that the estimate was not fitted to.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection
from itertools import cycle
from statistics import median

import httpx
import psutil
from huggingface_hub import snapshot_download

from benchmarks.measuring import print_header, print_row, run_interleaved
from hotseat.backends.server.adapters.transformers import find_transformers_program
from tests.support.fake_gpu import get_size_mib, send_chats
from tests.support.gateway import build_fake_model, find_free_port, run_gateway, wait_until
from tests.support.gguf import REPOSITORY, get_smollm_path
from tests.support.swap_phases import read_swap_phases

LARGER_REPOSITORY = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "distilbert/distilgpt2"
WORDS = "the river town market light winter garden paper stone music road window story bread field cloud".split()  # noqa: SIM905
QUESTIONS = ["Which word came first?", "Write a line about it.", "And another."]
ONE_TOKEN_REQUEST = {"prompt": "Hello", "max_tokens": 1}


class PlainServer:
    """llama-server with no gateway."""

    def __init__(self, command):
        port = find_free_port()
        limits = httpx.Limits(max_keepalive_connections=0)  # llama-server closes a connection after a stream
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False, limits=limits)
        self._argv = command.replace("${PORT}", str(port)).split()
        self._process = None

    def restart(self):
        self.close()
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        # Linux shares the CPU between sessions, and the gateway's servers have their own too.
        self._process = subprocess.Popen(
            self._argv, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT, start_new_session=True
        )
        while self._process.poll() is None:
            with suppress(OSError), closing(HTTPConnection("127.0.0.1", self.client.base_url.port)) as connection:
                connection.request("GET", "/health")  # httpx would take a large share of a core
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.002)
        raise RuntimeError(f"llama-server exited with status {self._process.returncode}")

    def close(self):
        if self._process:
            self._process.terminate()
            self._process.wait()


def build_llama_entry(path, flags="-c 4096", **settings):
    return {"cmd": f"llama-server -m {path} {flags} --port ${{PORT}}", **settings}


def run_cpu_gateway(models, **config):
    return run_gateway(
        create_temp_directory(), {"models": models, **config}, env={"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    )


def create_temp_directory(root=tempfile.TemporaryDirectory()):  # noqa: B008
    return tempfile.mkdtemp(dir=root.name)


def generate_text(seed, word_count):
    return " ".join(random.Random(seed).choices(WORDS, k=word_count))


def run_turn(gateway, model, messages):
    """Return the seconds to the first token, the text, and the number of processed prompt tokens."""
    body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 16, "stream": True}
    start_s, first_token_s, text = time.perf_counter(), None, ""
    with gateway.client.stream("POST", "/v1/chat/completions", json=body, timeout=600) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line[6:])
                text += event["choices"][0]["delta"].get("content") or ""
                first_token_s = first_token_s or (text and time.perf_counter() - start_s)
    return first_token_s, text, event["timings"]["prompt_n"]


def run_conversations(gateway, names):
    """Return the results of `run_turn`, by model."""
    histories = {name: [{"role": "system", "content": generate_text(name, 2050)}] for name in names}
    turns = {name: [] for name in names}
    for question in QUESTIONS:
        for name, history in histories.items():
            history.append({"role": "user", "content": question})
            turns[name].append(run_turn(gateway, name, history))
            history.append({"role": "assistant", "content": turns[name][-1][1]})
    return turns


def measure_conversations():
    path = get_smollm_path("q8_0")
    with run_cpu_gateway({name: build_llama_entry(path, saveSlots=True) for name in "ab"}) as gateway:
        cached_turns = run_conversations(gateway, "ab")
    with run_cpu_gateway({name: build_llama_entry(path) for name in "ab"}) as gateway:
        send_chats(gateway, "b", max_tokens=1)
        (baseline_s, _, baseline_token_count), *unswapped = run_conversations(gateway, "a")["a"]
        durations_s = read_swap_phases(gateway, "a")[1]
        restart_s = sum(durations_s.values()) - durations_s["first token"]
    later_turns = cached_turns["a"][1:] + cached_turns["b"][1:]
    cached_s, token_count = median(result[0] for result in later_turns), median(result[2] for result in later_turns)
    equal_count = sum(
        cached[1] == baseline[1] for cached, baseline in zip(cached_turns["a"][1:], unswapped, strict=True)
    )
    print_row(
        "first token after a swap", f"{cached_s:.2f} s", f"{baseline_s:.2f} s", f"{baseline_s / cached_s:.1f}x", "5x"
    )
    print_row("of which the baseline's restart", "", f"{restart_s:.2f} s", "", "")
    print_row("tokens computed after a swap", f"{token_count:.0f}", baseline_token_count, "", "only the new")
    print_row("texts equal to an unswapped server's", f"{equal_count} of {len(unswapped)}", "", "", "all")


def count_recomputed_tokens(server, swap=lambda: None):
    histories = [
        [
            {"role": "system", "content": generate_text("shared", 100)},
            {"role": "user", "content": generate_text(index, 500)},
        ]
        for index in range(4)
    ]
    for history in histories:
        history.append({"role": "assistant", "content": run_turn(server, "a", history)[1]})
        history.append({"role": "user", "content": QUESTIONS[0]})
    swap()
    return sum(run_turn(server, "a", history)[2] for history in histories)


def measure_cache():
    entry = build_llama_entry(get_smollm_path("q8_0"), "-c 2048 -t 1", saveSlots=True)
    with closing(PlainServer(entry["cmd"])) as server:
        server.restart()
        baseline_count = count_recomputed_tokens(server)
    for case, swapped_names in {"no swap": "", "a swap": "b"}.items():
        with run_cpu_gateway({"a": entry, "b": build_fake_model("b")}) as gateway:
            token_count = count_recomputed_tokens(
                gateway, partial(send_chats, gateway, *swapped_names) if swapped_names else lambda: None
            )
        print_row(f"tokens computed for four conversations, {case}", token_count, baseline_count, "", "no more")


def generate_random_order(names):
    """Yield names with no immediate repeat. In a regular order, the gateway would load the next model in advance."""
    generator, name = random.Random(0), None
    while True:
        yield (name := generator.choice([other for other in names if other != name]))


def time_swap_ms(client, names, prepare=lambda: None):
    start_s = time.perf_counter()
    prepare()
    client.post(
        "/v1/completions", json={"model": next(names), **ONE_TOKEN_REQUEST}, headers={"Connection": "close"}
    ).raise_for_status()
    return (time.perf_counter() - start_s) * 1000


def measure_overhead():
    entry = build_llama_entry(get_smollm_path("q8_0"), "-c 2048 -t 1")
    with ExitStack() as stack:
        server = stack.enter_context(closing(PlainServer(entry["cmd"])))
        measurements = [partial(time_swap_ms, server.client, cycle("a"), server.restart)]
        for saves_slots in (False, True):
            gateway = stack.enter_context(run_cpu_gateway(dict.fromkeys("abcd", entry | {"saveSlots": saves_slots})))
            measurements.append(partial(time_swap_ms, gateway.client, generate_random_order("abcd")))
        baseline_ms, *samples_ms = run_interleaved(20, *measurements)
    for setting, swaps_ms in zip(("off", "on"), samples_ms, strict=True):
        added_ms = median(swap_ms - restart_ms for swap_ms, restart_ms in zip(swaps_ms, baseline_ms, strict=True))
        medians = f"{median(swaps_ms):.0f} ms", f"{median(baseline_ms):.0f} ms"
        print_row(f"llama-server swap, saveSlots {setting}", *medians, f"{added_ms:+.0f} ms", "+50 ms")


def measure_phases():
    snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    entries = {
        "llama-server": build_llama_entry(get_smollm_path("q8_0"), "-c 2048 -t 1", saveSlots=True),
        "transformers serve": {
            "cmd": f"{find_transformers_program()} serve {REPOSITORY} --port ${{PORT}}",
            "useModelName": REPOSITORY,
        },
    }
    for engine, entry in entries.items():
        samples_ms = {}
        with run_cpu_gateway(dict.fromkeys("ab", entry)) as gateway:
            send_chats(gateway, "a", "b", max_tokens=1)
            for name in "aba":
                send_chats(gateway, name, max_tokens=1)
                for phase, duration_s in read_swap_phases(gateway, name)[1].items():
                    samples_ms.setdefault(phase, []).append(duration_s * 1000)
        for phase, durations_ms in samples_ms.items():
            print_row(f"{engine}: {phase}", f"{median(durations_ms):.0f} ms", "", "", "")


def measure_prefetch():
    path = shutil.copy(get_smollm_path("f16", LARGER_REPOSITORY), create_temp_directory())

    def measure_load_s(is_queued):
        with open(path) as file:  # noqa: PTH123
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with run_cpu_gateway(
            {"holder": build_fake_model("holder"), "cold": build_llama_entry(path, "-c 512 -t 1")}
        ) as gateway:
            if is_queued:
                holder = gateway.send_request("holder", work_s=1.5)
                wait_until(lambda: gateway.list_event_models("begin"))
            send_chats(gateway, "cold", max_tokens=1)
            if is_queued:
                holder.close()
            return float(re.search(r"cold is ready after ([\d.]+) s", gateway.read_output())[1])

    runs = [(measure_load_s(True), measure_load_s(False)) for _ in range(4)]
    prefetched_s, baseline_s = map(min, zip(*runs, strict=True))
    size = f"{os.stat(path).st_size >> 20} MiB"  # noqa: PTH116
    print_row(
        f"load of {size} from a cold page cache",
        f"{prefetched_s:.2f} s",
        f"{baseline_s:.2f} s",
        f"{baseline_s / prefetched_s:.1f}x",
        "",
    )


def measure_estimates():
    snapshot_download(GPT2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    cases = {
        "135M f16, 2,048": build_llama_entry(get_smollm_path("f16"), "-c 2048"),
        "135M q8_0, 8,192": build_llama_entry(get_smollm_path("q8_0"), ""),
        "135M q8_0, 32,768, q8_0 cache": build_llama_entry(get_smollm_path("q8_0"), "-c 32768 -ctk q8_0 -ctv q8_0"),
        "135M q4_0, 4,096": build_llama_entry(get_smollm_path("q4_0"), "-c 4096"),
        "360M q8_0, 2,048": build_llama_entry(get_smollm_path("q8_0", LARGER_REPOSITORY), "-c 2048"),
        "360M f16, 16,384": build_llama_entry(get_smollm_path("f16", LARGER_REPOSITORY), "-c 16384"),
        "distilgpt2, safetensors": {
            "cmd": f"{find_transformers_program()} serve {GPT2} --port ${{PORT}}",
            "useModelName": GPT2,
        },
    }
    with run_cpu_gateway({f"m{index}": model for index, model in enumerate(cases.values())}, budget="8GiB") as gateway:
        for index, case in enumerate(cases):
            estimated_mib = get_size_mib(gateway, f"m{index}")
            response = gateway.post(
                "/v1/completions", {"model": f"m{index}", "prompt": generate_text(index, 100), "max_tokens": 2}
            )
            response.raise_for_status()
            children = psutil.Process(gateway.process.pid).children(recursive=True)
            measured_mib = sum(child.memory_full_info().pss for child in children if "-I" not in child.cmdline()) >> 20
            print_row(
                f"estimate: {case}",
                f"{estimated_mib} MiB",
                f"{measured_mib} MiB",
                f"{estimated_mib / measured_mib - 1:+.1%}",
                "10%",
            )
            gateway.get("/unload")


MEASUREMENTS = (
    measure_conversations,
    measure_cache,
    measure_overhead,
    measure_phases,
    measure_prefetch,
    measure_estimates,
)

if __name__ == "__main__":
    print_header()
    for measurement in MEASUREMENTS:
        if measurement.__name__.removeprefix("measure_") in sys.argv or len(sys.argv) == 1:
            measurement()
