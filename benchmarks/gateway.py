"""Compares the gateway with a minimal aiohttp proxy, both on uvloop, in front of the same zero-latency backend.

The rounds are interleaved, and each result is the median of its rounds. CPU time is that of the proxy process, user
plus system. Streams are paced, so that each event costs one read and one write, as a token does.
The load test has 500 open streams on one model and 2,000 requests queued for another, with 1,024 as the soft limit on
open files. Run it with `python -m benchmarks.gateway`.
"""

import asyncio
import contextlib
import json
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from statistics import median

import httptools
import psutil
import uvloop

from benchmarks.measuring import get_cpu_time_s, print_header, print_row, run_interleaved
from hotseat.backends.http import HttpClient
from tests.support.gateway import RunningGateway, run_gateway, wait_until

ROUND_COUNT = 5
PATH = "/v1/chat/completions"
COMMAND = [sys.executable, "-m", "benchmarks.gateway"]
EVENT = b'data: {"id":"c","object":"chat.completion.chunk","choices":[{"index":0,"delta":{"content":" word"}}]}\n\n'
RESPONSE_BODY = json.dumps(
    {
        "choices": [{"message": {"role": "assistant", "content": "word " * 40}}],
        "usage": {"completion_tokens": 40, "prompt_tokens": 125, "total_tokens": 165},
        "timings": {
            "cache_n": 100,
            "prompt_n": 25,
            "predicted_n": 40,
            "predicted_ms": 0.1,
            "predicted_per_second": 4e5,
        },
    }
).encode()


class InstantBackend(asyncio.Protocol):
    """Responds immediately or, given `?events=N&interval_s=S`, with a paced stream."""

    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.stream_parameters = [float(pair.partition(b"=")[2]) for pair in url.partition(b"?")[2].split(b"&") if pair]

    def on_message_complete(self):
        if self.stream_parameters:
            head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
            self.transport.write(head)
            self.send_events(*self.stream_parameters)
        else:
            head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(
                RESPONSE_BODY
            )
            self.transport.write(head + RESPONSE_BODY)

    def send_events(self, count, interval_s):
        if count and not self.transport.is_closing():
            self.transport.write(b"%x\r\n%s\r\n" % (len(EVENT), EVENT))
            asyncio.get_running_loop().call_later(interval_s, self.send_events, count - 1, interval_s)
        elif not count:
            self.transport.write(b"0\r\n\r\n")


async def run_backend(port):
    server = await asyncio.get_running_loop().create_server(InstantBackend, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


async def run_bare_proxy(port, backend_port):
    from aiohttp import ClientSession, TCPConnector, web

    session = ClientSession(f"http://127.0.0.1:{backend_port}", connector=TCPConnector(limit=0))

    async def forward_request(request):
        body = await request.read()
        json.loads(body)["model"]
        async with session.post(
            request.path_qs, data=body, headers={"Content-Type": "application/json"}
        ) as upstream_response:
            if upstream_response.content_length:
                return web.Response(
                    status=upstream_response.status,
                    body=await upstream_response.read(),
                    content_type=upstream_response.content_type,
                )
            response = web.StreamResponse(
                status=upstream_response.status, headers={"Content-Type": upstream_response.content_type}
            )
            await response.prepare(request)
            async for chunk in upstream_response.content.iter_any():
                await response.write(chunk)
            return response

    app = web.Application(client_max_size=1 << 28)
    app.router.add_post(PATH, forward_request)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await asyncio.Event().wait()


def build_model_config():
    return {"cmd": shlex.join([*COMMAND, "backend"]) + " ${PORT}"}


def build_chat_body(name, prompt_bytes=500):
    return json.dumps({"model": name, "messages": [{"role": "user", "content": "x" * prompt_bytes}]}).encode()


async def post_chat(client, body, query=""):
    with await client.send_request(
        "POST", PATH + query, [("Content-Type", "application/json")], [body]
    ) as upstream_response:
        response_body = await upstream_response.read()
        assert upstream_response.status == 200, response_body
        return response_body


async def measure_round(proxy):
    """Return requests per second, µs of CPU per request and per event, and ms per 20 MB body."""
    client, small, large = HttpClient(proxy.url), build_chat_body("a"), build_chat_body("a", 20_000_000)

    async def measure_coroutines(*coroutines):
        start_s, start_cpu_s = time.perf_counter(), get_cpu_time_s(proxy.process)
        results = await asyncio.gather(*coroutines)
        return results, time.perf_counter() - start_s, get_cpu_time_s(proxy.process) - start_cpu_s

    async def post_repeatedly(body, count):
        for _ in range(count):
            await post_chat(client, body)

    _, small_s, small_cpu_s = await measure_coroutines(*(post_repeatedly(small, 250) for _ in range(32)))
    streams, _, stream_cpu_s = await measure_coroutines(
        *(post_chat(client, small, "?events=300&interval_s=0.005") for _ in range(100))
    )
    assert all(stream == EVENT * 300 for stream in streams)
    _, large_s, _ = await measure_coroutines(post_repeatedly(large, 5))
    client.close()
    return 8000 / small_s, small_cpu_s / 8000 * 1e6, stream_cpu_s / 30_000 * 1e6, large_s / 5 * 1e3


@contextlib.contextmanager
def run_server_process(role, *ports):
    server = RunningGateway(".")
    server.process = subprocess.Popen([*COMMAND, role, *map(str, (server.port, *ports))])
    try:
        wait_until(server.is_listening)
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def compare_with_bare_proxy(directory):
    with (
        run_server_process("backend") as backend,
        run_server_process("bare_proxy", backend.port) as bare,
        run_gateway(directory, {"models": {"a": build_model_config()}}) as gateway,
    ):
        samples = run_interleaved(
            ROUND_COUNT, lambda: uvloop.run(measure_round(gateway)), lambda: uvloop.run(measure_round(bare))
        )
    metrics = [
        ("requests per second, 32 clients", "", "at least 1"),
        ("CPU per request", " µs", ""),
        ("CPU per streamed event", " µs", "at most 0.85"),
        ("a 20 MB body", " ms", "at most 1"),
    ]
    for index, (metric, unit, goal) in enumerate(metrics):
        value, baseline = (median(sample[index] for sample in rounds) for rounds in samples)
        print_row(metric, f"{value:,.1f}{unit}", f"{baseline:,.1f}{unit}", f"{value / baseline:.2f}", goal)


def measure_startup_and_idle(directory):
    config, startup_times_s = (
        {"budget": "24GiB", "models": {f"m{index}": build_model_config() | {"memory": "1GiB"} for index in range(200)}},
        [],
    )
    for measures_idle in (False, False, True):
        start_s = time.perf_counter()
        with run_gateway(directory, config) as gateway:
            assert len(gateway.get("/v1/models").json()["data"]) == 200
            startup_times_s.append(time.perf_counter() - start_s)
            if measures_idle:
                gateway.chat("m0")
                time.sleep(1)
                before_s = get_cpu_time_s(gateway.process)
                time.sleep(10)
                idle_cpu_fraction = (get_cpu_time_s(gateway.process) - before_s) / 10
    print_row("start to first response, 200 models", f"{median(startup_times_s):.2f} s", "", "", "under 1 s")
    print_row("CPU while idle, one model loaded", f"{idle_cpu_fraction:.1%}", "", "", "none")


async def measure_high_concurrency(gateway):
    client, process, peak_bytes = HttpClient(gateway.url), psutil.Process(gateway.process.pid), 0
    await post_chat(client, build_chat_body("a"))
    streams = asyncio.gather(
        *(post_chat(client, build_chat_body("a"), "?events=100&interval_s=0.1") for _ in range(500))
    )
    while len(gateway.get("/hotseat/status").json()["leases"]) < 500:
        await asyncio.sleep(0.1)
    queued, max_waiting_count = asyncio.gather(*(post_chat(client, build_chat_body("b", 2000)) for _ in range(2000))), 0
    while not queued.done():
        await asyncio.sleep(0.05)
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        if max_waiting_count < 2000:
            max_waiting_count = json.loads((await client.fetch("GET", "/hotseat/status"))[1])["waiting"]
    assert max_waiting_count == 2000
    complete_count = (await streams).count(EVENT * 100) + (await queued).count(RESPONSE_BODY)
    print_row(
        "500 streams and 2,000 queued",
        f"{peak_bytes / 1e6:.0f} MB, {2500 - complete_count} lost",
        "",
        "",
        "under 150 MB",
    )


async def measure_large_bodies(gateway):
    client, process, body = (
        HttpClient(gateway.url),
        psutil.Process(gateway.process.pid),
        build_chat_body("b", 20_000_000),
    )
    await post_chat(client, build_chat_body("a"))
    holder, peak_bytes = asyncio.ensure_future(post_chat(client, build_chat_body("a"), "?events=50&interval_s=0.1")), 0
    await asyncio.sleep(0.2)
    responses = asyncio.gather(*(client.send_request("POST", PATH, body=[body]) for _ in range(100)))
    while not responses.done():
        await asyncio.sleep(0.02)
        peak_bytes = max(peak_bytes, process.memory_info().rss)
    statuses = [upstream_response.status for upstream_response in await responses]
    await holder
    outcome = f"{peak_bytes / 1e6:.0f} MB, {statuses.count(200)} served, {statuses.count(503)} rejected with 503"
    print_row("100 bodies of 20 MB waiting", outcome, "", "", "all served, in bounded memory")


def main():
    print_header("metric", "hotseat", "bare proxy", "ratio", "goal")
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with tempfile.TemporaryDirectory() as directory:
        compare_with_bare_proxy(directory)
        measure_startup_and_idle(directory)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard_limit))
        with run_gateway(directory, {"models": {"a": build_model_config(), "b": build_model_config()}}) as gateway:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 10_000), hard_limit))
            uvloop.run(measure_high_concurrency(gateway))
            uvloop.run(measure_large_bodies(gateway))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        uvloop.run({"backend": run_backend, "bare_proxy": run_bare_proxy}[sys.argv[1]](*map(int, sys.argv[2:])))
    else:
        main()
