"""The cost of observability: the gateway's CPU time per request, and the run time of the commands.

Two gateways with 200 models proxy to a backend that responds immediately. The baseline has no dashboard, history or
metrics. The other is measured with no dashboard open, with one open (its feed and its log are read), and with ten that
have stopped reading. Short rounds of the four cases are interleaved, and each ratio is the median over the rounds.
The commands are compared with an interpreter that only imports asyncio.
"""

import asyncio
import contextlib
import shlex
import socket
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measuring import get_cpu_time_s, print_comparison, print_header, run_interleaved, time_command_ms
from tests.support.gateway import HOTSEAT, build_fake_model, run_gateway

ROUND_COUNT = 15
COMMAND_ROUND_COUNT = 7
CLIENT_COUNT = 16
REQUESTS_PER_ROUND = 3200
BODY = b'{"model": "fast"}'
REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
BACKEND_SCRIPT = r"""
import asyncio, sys
class Responder(asyncio.Protocol):
    def connection_made(self, transport): self.write = transport.write
    def data_received(self, data):
        if b"\r\n\r\n" in data: self.write(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n[true]")
async def main():
    await (await asyncio.get_running_loop().create_server(Responder, "127.0.0.1", int(sys.argv[1]))).serve_forever()
asyncio.run(main())
"""
HOTSEAT_WITHOUT_OBSERVABILITY = [
    sys.executable,
    "-c",
    "from hotseat.gateway import observability; observability.add_routes = lambda *_: None\n"
    "from hotseat.cli import main; main()",
]


@contextlib.contextmanager
def run_benchmark_gateway(program):
    with tempfile.TemporaryDirectory() as directory:
        script_path = Path(directory, "backend.py")
        script_path.write_text(BACKEND_SCRIPT)
        fast_model = {"cmd": shlex.join([sys.executable, str(script_path)]) + " ${PORT}", "memory": "1GiB"}
        unused_models = {f"unused-{index}": build_fake_model("unused", memory="1GiB") for index in range(199)}
        config = {"budget": "24GiB", "logToStdout": "none", "models": {"fast": fast_model, **unused_models}}
        with run_gateway(directory, config, program=program) as gateway:
            yield gateway


async def send_requests(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for _ in range(REQUESTS_PER_ROUND // CLIENT_COUNT):
        writer.write(REQUEST)
        await reader.readuntil(b"[true]")
    writer.close()


async def subscribe_to_route(port, route, is_stalled):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024 if is_stalled else 1 << 20)
        connection.connect(("127.0.0.1", port))
        connection.sendall(b"GET /hotseat/%b HTTP/1.1\r\nHost: localhost\r\n\r\n" % route)
        connection.setblocking(False)
        while not is_stalled:
            await asyncio.get_running_loop().sock_recv(connection, 1 << 20)
        await asyncio.Future()


async def measure_cpu_per_request_us(gateway, dashboard_count=0, is_stalled=False):
    routes = [b"feed", b"logs?follow"] * dashboard_count
    subscribers = [asyncio.create_task(subscribe_to_route(gateway.port, route, is_stalled)) for route in routes]
    await asyncio.sleep(0.2)
    cpu_start_s = get_cpu_time_s(gateway.process)
    await asyncio.gather(*(send_requests(gateway.port) for _ in range(CLIENT_COUNT)))
    cpu_time_s = get_cpu_time_s(gateway.process) - cpu_start_s
    for subscriber in subscribers:
        subscriber.cancel()
    return cpu_time_s / REQUESTS_PER_ROUND * 1e6


def main():
    with run_benchmark_gateway(HOTSEAT_WITHOUT_OBSERVABILITY) as baseline, run_benchmark_gateway(HOTSEAT) as gateway:
        baseline_us, closed_us, open_us, stalled_us = run_interleaved(
            ROUND_COUNT,
            lambda: asyncio.run(measure_cpu_per_request_us(baseline)),
            lambda: asyncio.run(measure_cpu_per_request_us(gateway)),
            lambda: asyncio.run(measure_cpu_per_request_us(gateway, dashboard_count=1)),
            lambda: asyncio.run(measure_cpu_per_request_us(gateway, dashboard_count=10, is_stalled=True)),
        )
        baseline_ms, ps_ms, why_ms = run_interleaved(
            COMMAND_ROUND_COUNT,
            partial(time_command_ms, sys.executable, "-c", "import asyncio"),
            partial(time_command_ms, *HOTSEAT, "ps", "--url", gateway.url),
            partial(time_command_ms, *HOTSEAT, "why", "fast", "--url", gateway.url),
        )
    print_header()
    print_comparison(
        "CPU per request, dashboard closed", closed_us, baseline_us, "no history or metrics", "µs", "negligible"
    )
    print_comparison("CPU per request, dashboard open", open_us, closed_us, "closed", "µs", "within noise")
    print_comparison("CPU per request, 10 dashboards stalled", stalled_us, closed_us, "closed", "µs", "within noise")
    print_comparison("`hotseat ps`, 200 models", ps_ms, baseline_ms, "`import asyncio`", "ms", "no noticeable delay")
    print_comparison("`hotseat why`", why_ms, baseline_ms, "`import asyncio`", "ms", "no noticeable delay")


if __name__ == "__main__":
    main()
