"""Measures what recording each request costs: the gateway against the same gateway with the recording patched out.

Both serve the workload of `benchmarks.gateway` in short interleaved rounds, and each ratio is the rounds' median.
The gateway is single-threaded, so its capacity is requests per second of its CPU time, which other load disturbs less
than wall time. Run it with `python -m benchmarks.activity`.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.gateway import build_chat_body, build_model_config, post_chat
from benchmarks.measuring import get_cpu_time_s, print_comparison, print_header, run_interleaved
from hotseat.backends.http import HttpClient
from tests.support.gateway import run_gateway

ROUND_COUNT = 11
CLIENT_COUNT, REQUESTS_PER_CLIENT = 32, 100
STREAM_COUNT, EVENTS_PER_STREAM = 100, 150
HOTSEAT_WITHOUT_ACTIVITY = [
    sys.executable,
    "-c",
    """
import time, types
from hotseat.backends.http import HttpResponse
from hotseat.cli import main
from hotseat.gateway.activity import RequestTracker

def on_body(self, data):
    if not self.is_complete:
        self._chunks.append(data)
        self.last_chunks.append(data)
        self.body_started_at_s = self.body_started_at_s or time.monotonic()

record = types.SimpleNamespace(cancelled_by=None, convert_cancellation=lambda error: None)
HttpResponse.on_body = on_body
RequestTracker.start_record = RequestTracker.finish_record = lambda *_: record
main()
""",
]


async def measure_round(gateway):
    """Return requests per second of wall time and of CPU time, and ns of CPU per streamed event."""
    client, body = HttpClient(gateway.url), build_chat_body("a")

    async def post_repeatedly():
        for _ in range(REQUESTS_PER_CLIENT):
            await post_chat(client, body)

    start_s, start_cpu_s = time.perf_counter(), get_cpu_time_s(gateway.process)
    await asyncio.gather(*(post_repeatedly() for _ in range(CLIENT_COUNT)))
    wall_s, request_cpu_s = time.perf_counter() - start_s, get_cpu_time_s(gateway.process) - start_cpu_s
    query = f"?events={EVENTS_PER_STREAM}&interval_s=0.005"
    await asyncio.gather(*(post_chat(client, body, query) for _ in range(STREAM_COUNT)))
    stream_cpu_s = get_cpu_time_s(gateway.process) - start_cpu_s - request_cpu_s
    client.close()
    request_count, event_count = CLIENT_COUNT * REQUESTS_PER_CLIENT, STREAM_COUNT * EVENTS_PER_STREAM
    return request_count / wall_s, request_count / request_cpu_s, stream_cpu_s / event_count * 1e9


def main():
    config = {"models": {"a": build_model_config()}}
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryDirectory() as baseline_directory,
        run_gateway(Path(directory), config) as gateway,
        run_gateway(Path(baseline_directory), config, program=HOTSEAT_WITHOUT_ACTIVITY) as baseline,
    ):
        samples = run_interleaved(
            ROUND_COUNT, lambda: uvloop.run(measure_round(gateway)), lambda: uvloop.run(measure_round(baseline))
        )
        assert gateway.get("/hotseat/usage").json()["usage"][0]["generated_tokens"]
        assert not baseline.get("/hotseat/usage").json()["usage"]
    print_header()
    metrics = [
        ("requests per second, 32 clients", "/s", "at least 0.95"),
        ("requests per second of CPU time", "/s", "at least 0.95"),
        ("CPU per streamed event", "ns", "at most 1.1"),
    ]
    for index, (metric, unit, goal) in enumerate(metrics):
        values, baseline_values = ([sample[index] for sample in rounds] for rounds in samples)
        print_comparison(metric, values, baseline_values, "without activity", unit, goal)


if __name__ == "__main__":
    main()
