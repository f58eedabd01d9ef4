"""`HttpClient` parses every kind of response as aiohttp's client does."""

import asyncio
import contextlib
import socket
import ssl
import sys
from collections import Counter

import aiohttp
import pytest

from hotseat.backends.http import MAX_UNREAD_BYTES, HttpClient
from hotseat.system.tcp import reset_connection
from tests.support.gateway import create_certificate, find_free_port

OK = b"HTTP/1.1 200 OK\r\nX-Kind: a\r\nContent-Length: 5\r\n\r\nhello"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3;x=y\r\nllo\r\n"
RESPONSES = {
    "sized": OK,
    "chunked": CHUNKED + b"0\r\n\r\n",
    "trailers": CHUNKED + b"0\r\nX-Kind: late\r\n\r\n",
    "close-delimited": b"HTTP/1.0 200 OK\r\nX-Kind: a\r\n\r\nhello",
    "interim": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nX-Kind: early\r\n\r\n" + OK,
    "no content": b"HTTP/1.1 204 No Content\r\n\r\n",
    "not modified": b"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n",
    "no reason": b"HTTP/1.1 500 \r\nContent-Length: 0\r\n\r\n",
    "bare newlines": OK.replace(b"\r\n", b"\n"),
    "padded sizes": CHUNKED + b"0 \r\n\r\n",
    "truncated body": OK[:-1],
    "truncated between chunks": CHUNKED,
    "truncated headers": OK[:20],
    "not HTTP": b"SSH-2.0-OpenSSH\r\n",
    "empty": b"",
}


@contextlib.asynccontextmanager
async def run_server(respond, **options):
    """Call `respond(writer, request_index)` for each request on a connection, until it returns False."""
    connections = []

    async def handle_connection(reader, writer):
        connections.append(writer)
        with contextlib.suppress(OSError, asyncio.IncompleteReadError), contextlib.closing(writer):
            request_index = 0
            while await reader.readuntil(b"\r\n\r\n") and await respond(writer, request_index):
                request_index += 1

    server = await asyncio.start_server(handle_connection, "127.0.0.1", 0, **options)
    with contextlib.closing(server):
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", connections


def build_responder(data, keep_open=True):
    async def respond(writer, _):
        writer.write(data)
        return keep_open

    return respond


async def fetch_with_hotseat(url, method):
    try:
        with await HttpClient(url).send_request(method, "/") as response:
            return response.status, response.get_header("x-kind"), await response.read()
    except OSError:
        return "error"


async def fetch_with_aiohttp(url, method):
    try:
        async with aiohttp.request(method, url) as response:
            return response.status, response.headers.get("x-kind", ""), await response.read()
    except aiohttp.ClientError:
        return "error"


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
@pytest.mark.parametrize("kind", RESPONSES)
def test_responses_are_parsed_as_in_aiohttp(kind, chunk_bytes):
    async def respond_in_chunks(writer, _):
        for start in range(0, len(RESPONSES[kind]), chunk_bytes):
            writer.write(RESPONSES[kind][start : start + chunk_bytes])
            await writer.drain()
            await asyncio.sleep(0)

    async def main():
        async with run_server(respond_in_chunks) as (url, _):
            assert await fetch_with_hotseat(url, "GET") == await fetch_with_aiohttp(url, "GET")

    asyncio.run(main())


def test_head_request_does_not_wait_for_a_body():
    async def main():
        async with run_server(build_responder(OK[:-5])) as (url, _):
            assert await fetch_with_hotseat(url, "HEAD") == await fetch_with_aiohttp(url, "HEAD") == (200, "a", b"")

    asyncio.run(main())


@pytest.mark.parametrize(
    ("data", "connection_count"), [(OK, 1), (OK.replace(b"X-Kind: a", b"Connection: close"), 3), (OK + OK, 3)]
)
def test_connection_is_reused_only_when_safe(data, connection_count):
    async def main():
        async with run_server(build_responder(data)) as (url, connections):
            client = HttpClient(url)
            assert [await client.fetch("GET", "/") for _ in range(3)] == [(200, b"hello")] * 3
            assert len(connections) == connection_count

    asyncio.run(main())


@pytest.mark.parametrize("is_reset", [False, True])
def test_only_an_idempotent_request_is_resent_after_the_server_has_read_it(is_reset):
    read_counts = Counter()

    async def respond_once(writer, request_index):
        read_counts[method] += 1
        if not request_index:
            writer.write(OK)
        elif is_reset:
            reset_connection(writer.transport)
        return not request_index

    async def main():
        async with run_server(respond_once) as (url, _):
            client = HttpClient(url)
            await client.fetch(method, "/")
            return await client.fetch(method, "/")

    method = "GET"
    assert asyncio.run(main()) == (200, b"hello")
    method = "POST"
    with pytest.raises(ConnectionResetError):
        asyncio.run(main())
    assert read_counts == {"GET": 3, "POST": 2}


@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_INFO")
def test_request_is_resent_if_the_server_closed_before_it_arrived():
    async def main():
        async with run_server(build_responder(OK)) as (url, connections):
            client = HttpClient(url)
            for _ in range(2):
                await client.fetch("POST", "/")
            # The event loop does not run before the next request, so the client has not seen this close.
            connections[0].get_extra_info("socket").shutdown(socket.SHUT_RDWR)
            assert await client.fetch("POST", "/") == (200, b"hello")
            assert len(connections) == 2

    asyncio.run(main())


def test_server_that_closes_without_notice_serves_consecutive_requests():
    async def respond_and_close(writer, _):
        writer.write(OK)
        for _ in range(10):
            await asyncio.sleep(0)

    async def main():
        async with run_server(respond_and_close) as (url, _):
            client = HttpClient(url)
            assert [await client.fetch("POST", "/") for _ in range(5)] == [(200, b"hello")] * 5

    asyncio.run(main())


def test_slow_reader_applies_back_pressure_and_loses_no_data():
    size_bytes = 64 << 20

    async def main():
        data = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size_bytes + bytes(size_bytes)
        async with (
            run_server(build_responder(data)) as (url, connections),
            run_server(build_responder(OK)) as (other_url, _),
        ):
            with await HttpClient(url).send_request("GET", "/") as response:
                async with asyncio.timeout(60):
                    while response.received_bytes <= MAX_UNREAD_BYTES:
                        await asyncio.sleep(0)
                paused_at_bytes = response.received_bytes
                # This round trip polls every socket, so a connection that is not paused would receive more.
                assert await HttpClient(other_url).fetch("GET", "/") == (200, b"hello")
                assert response.received_bytes == paused_at_bytes < 1 << 20
                assert connections[0].transport.get_write_buffer_size() > 0
                assert len(await response.read()) == size_bytes

    asyncio.run(main())


def test_cancellation_is_never_lost():
    async def main():
        async with run_server(build_responder(OK)) as (url, _):
            for step_count in range(30):
                task = asyncio.ensure_future(HttpClient(url).fetch("GET", "/", timeout_s=60))
                for _ in range(step_count):
                    await asyncio.sleep(0)
                cancelled = task.cancel()
                await asyncio.wait([task])
                assert task.cancelled() == cancelled

    asyncio.run(main())


def test_timeout_and_refused_connection_raise_os_errors():
    async def main():
        async with run_server(build_responder(b"")) as (url, _):
            with pytest.raises(TimeoutError):
                await HttpClient(url).fetch("GET", "/", timeout_s=0.05)
        with pytest.raises(ConnectionRefusedError):
            await HttpClient(f"http://127.0.0.1:{find_free_port()}").fetch("GET", "/")

    asyncio.run(main())


def test_tls_requires_a_trusted_certificate(tmp_path, monkeypatch):
    cert, key = create_certificate(tmp_path)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(cert, key)

    async def main():
        async with run_server(build_responder(OK), ssl=context) as (url, _):
            url = url.replace("http", "https")
            assert await fetch_with_hotseat(url, "GET") == "error"
            monkeypatch.setenv("SSL_CERT_FILE", str(cert))
            assert await fetch_with_hotseat(url, "GET") == (200, "a", b"hello")

    asyncio.run(main())
