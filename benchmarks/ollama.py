"""Compares the cost of translating Ollama's API with that of the same requests on the gateway's OpenAI routes.

The backend responds immediately, and paces its streams so that each event costs one read and one write, as a token
does. The rounds of the two APIs are interleaved, and each result is the median of the gateway's CPU time.
Run it with `python -m benchmarks.ollama`.
"""

import asyncio
import json
import shlex
import sys
import tempfile
from statistics import median

import uvloop

from benchmarks.gateway import EVENT, InstantBackend
from benchmarks.measuring import get_cpu_time_s, print_header, print_row
from hotseat.backends.http import HttpClient
from tests.support.gateway import run_gateway

ROUND_COUNT = 3
EVENT_COUNT = 200
VECTORS = json.dumps({"data": [{"index": index, "embedding": [0.0123456789] * 1024} for index in range(32)]}).encode()
CHAT = {"model": "a", "messages": [{"role": "user", "content": "x" * 500}], "stream": False}
IMAGE = "A" * 10_000_000
IMAGE_PART = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}"}}
ROUTES = {"chat": "/v1/chat/completions", "embed": "/v1/embeddings"}
# Each case: the route, the OpenAI body, the Ollama body, the client count, requests per client, and units per request.
CASES = {
    "a chat request": ("chat", CHAT, CHAT, 16, 200, 1),
    "a streamed token": ("chat", CHAT | {"stream": True}, CHAT | {"stream": True}, 100, 1, EVENT_COUNT),
    "32 embeddings of 1,024 numbers": ("embed", *[{"model": "a", "input": ["x"] * 32}] * 2, 4, 100, 1),
    "a chat request with a 10 MB image": (
        "chat",
        CHAT | {"messages": [{"role": "user", "content": [IMAGE_PART]}]},
        CHAT | {"messages": [{"role": "user", "images": [IMAGE]}]},
        1,
        10,
        1,
    ),
}


class OpenAiBackend(InstantBackend):
    def on_url(self, url):
        self.url, self.stream_parameters = url, ()

    def on_body(self, body):
        if b'"stream":true' in body[-200:].replace(b" ", b"") or b'"stream":true' in body[:200]:
            self.stream_parameters = EVENT_COUNT, 0.005

    def on_message_complete(self):
        if self.url.endswith(b"embeddings"):
            self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(VECTORS), VECTORS))
        else:
            super().on_message_complete()

    def send_events(self, count, interval_s):
        if not count:
            self.transport.write(b"e\r\ndata: [DONE]\n\n\r\n")
        super().send_events(count, interval_s)


async def run_backend(port):
    await (
        await asyncio.get_running_loop().create_server(OpenAiBackend, "127.0.0.1", port, backlog=1024)
    ).serve_forever()


async def measure_cpu_us(gateway, path, fields, client_count, request_count, unit_count):
    client, body = HttpClient(gateway.url), json.dumps(fields).encode()

    async def run_client():
        for _ in range(request_count):
            with await client.send_request("POST", path, [("Content-Type", "application/json")], [body]) as response:
                response_body = await response.read()
            assert response.status == 200, response_body
            assert unit_count == 1 or response_body.count(b" word") == unit_count * EVENT.count(b" word")

    before_s = get_cpu_time_s(gateway.process)
    await asyncio.gather(*(run_client() for _ in range(client_count)))
    client.close()
    return (get_cpu_time_s(gateway.process) - before_s) / (client_count * request_count * unit_count) * 1e6


async def compare_apis(gateway):
    print_header("gateway CPU for", "Ollama's API", "OpenAI's API", "ratio")
    for metric, (route, openai_body, ollama_body, *load) in CASES.items():
        rounds = [
            (
                await measure_cpu_us(gateway, f"/api/{route}", ollama_body, *load),
                await measure_cpu_us(gateway, ROUTES[route], openai_body, *load),
            )
            for _ in range(ROUND_COUNT)
        ]
        ollama_us, openai_us = map(median, zip(*rounds, strict=True))
        print_row(metric, f"{ollama_us:,.0f} µs", f"{openai_us:,.0f} µs", f"{ollama_us / openai_us:.1f}")


def main():
    command = shlex.join([sys.executable, "-m", "benchmarks.ollama"]) + " ${PORT}"
    with (
        tempfile.TemporaryDirectory() as directory,
        run_gateway(directory, {"logToStdout": "none", "models": {"a": {"cmd": command}}}) as gateway,
    ):
        gateway.chat("a")
        uvloop.run(compare_apis(gateway))


if __name__ == "__main__":
    uvloop.run(run_backend(int(sys.argv[1]))) if sys.argv[1:] else main()
