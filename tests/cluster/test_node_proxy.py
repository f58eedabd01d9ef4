"""The node proxy, which needs no cluster."""

import asyncio
import hashlib
import os
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import pytest
from aiohttp import web

from hotseat.backends.http import EarlyResetError, HttpClient
from hotseat.cluster.node_proxy import TOKEN_HEADER, NodeProxy
from tests.support.gateway import find_free_port


async def handle_request(request):
    if request.path == "/socket":
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            await socket.send_str(message.data.upper())
        return socket
    if request.path == "/half":
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"half")
        request.transport.abort()
        return response
    digest = hashlib.sha256(await request.read()).hexdigest()
    return web.Response(text=f"{request.host} {digest} {TOKEN_HEADER in request.headers}")


@asynccontextmanager
async def run_proxied_server():
    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/{path:.*}", handle_request)
    runner, proxy, port = web.AppRunner(app), NodeProxy(), find_free_port()
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    token = proxy.issue_token(partial(proxy.forward_connection, f"http://127.0.0.1:{port}"))
    client = HttpClient(await proxy.start("127.0.0.1"), {TOKEN_HEADER: token})
    try:
        yield proxy, client, runner
    finally:
        client.close()
        await runner.cleanup()


def with_proxied_server(test_function):
    async def run_test():
        async with run_proxied_server() as fixtures:
            await test_function(*fixtures)

    return lambda: asyncio.run(run_test())


@with_proxied_server
async def test_bodies_arrive_unchanged_even_if_they_resemble_headers(proxy, client, runner):
    for body in (os.urandom(9 << 20), b"", f"\r\n{TOKEN_HEADER}: x\r\n\r\n".encode()):
        with await client.send_request("POST", "/", body=[body]) as response:
            expected = f"127.0.0.1:{runner.addresses[0][1]} {hashlib.sha256(body).hexdigest()} False"
            assert (await response.read()).decode() == expected


@with_proxied_server
async def test_websockets_are_relayed(proxy, client, runner):
    async with aiohttp.ClientSession(headers=client.headers) as session:
        socket = await session.ws_connect(f"{client.url}/socket")
        await socket.send_str("hello")
        assert await socket.receive_str() == "HELLO"


@with_proxied_server
async def test_revoked_token_is_rejected(proxy, client, runner):
    proxy.revoke_token(client.headers[TOKEN_HEADER])
    assert await client.fetch("GET", "/") == (401, b"")


@with_proxied_server
async def test_server_failures_reach_the_client_unchanged(proxy, client, runner):
    with pytest.raises(ConnectionResetError):
        await client.fetch("GET", "/half")
    await runner.cleanup()
    with pytest.raises(EarlyResetError):
        await client.fetch("GET", "/")
