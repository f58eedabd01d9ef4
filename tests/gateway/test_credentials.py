"""A client's credentials do not reach peers, and a revoked key loses its open streams."""

import asyncio
import signal

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer

from hotseat.client.protocol import RESERVE_PATH
from tests.support.gateway import build_fake_model, run_gateway, wait_until

CREDENTIALS = dict.fromkeys(
    ("Authorization", "x-api-key", "Cookie", "api-key", "X-Goog-Api-Key", "Cf-Access-Jwt-Assertion"), "Bearer private"
)
STREAM_PATHS = ("/hotseat/feed", "/hotseat/logs?follow", "/logs/stream", "/logs/stream/a", "/api/events", "/models/sse")


def test_peer_receives_only_its_own_key_and_the_listed_headers(tmp_path):
    received_headers = []

    async def record_headers(request):
        received_headers.append(request.headers)
        socket = web.WebSocketResponse()
        if not socket.can_prepare(request):
            return web.json_response({"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]})
        await socket.prepare(request)
        await socket.close()
        return socket

    async def send_requests(gateway, peer, headers):
        """Return the headers that the peer received on each kind of route."""
        received_headers.clear()
        body = {"model": f"{peer}/m", "messages": [{"role": "user", "content": "hi"}], "stream": False}
        async with aiohttp.ClientSession(gateway.url, headers=headers, raise_for_status=True) as session:
            for path in ("/v1/chat/completions", "/api/chat", f"/upstream/{peer}/m/any"):
                await (await session.post(path, json=body)).read()
            protocols = ["realtime", "openai-insecure-api-key.subprotocol-key"]
            await (await session.ws_connect(f"/upstream/{peer}/m/ws", protocols=protocols)).close()
        assert len(received_headers) == 4
        assert received_headers[-1]["Sec-WebSocket-Protocol"] == "realtime"
        return received_headers

    async def check_peers():
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", record_headers)
        async with LocalServer(app) as server:
            entry = {"proxy": str(server.make_url("")), "models": ["m"]}
            trusted = entry | {"forwardHeaders": ["Authorization", "cookie"]}
            config = {"peers": {"plain": entry, "keyed": entry | {"apiKey": "peer-key"}, "trusted": trusted}}
            with run_gateway(tmp_path, config) as gateway:
                for peer, expected in (("plain", None), ("keyed", "Bearer peer-key")):
                    for headers in await send_requests(gateway, peer, CREDENTIALS | {"Anthropic-Beta": "x"}):
                        assert "private" not in str(headers)
                        assert (headers.get("Authorization"), headers["Anthropic-Beta"]) == (expected, "x")
                for headers in await send_requests(gateway, "trusted", CREDENTIALS):
                    assert {name for name in CREDENTIALS if name in headers} == {"Authorization", "Cookie"}

                gateway.write_config(config | {"apiKeys": ["private"]})
                gateway.get("/models?reload=1")
                for headers in await send_requests(gateway, "trusted", {"Authorization": "Bearer private"}):
                    assert "Authorization" not in headers
                assert "subprotocol-key" not in gateway.read_output()

    asyncio.run(check_peers())


def test_revoked_key_loses_its_streams_and_reservations(tmp_path):
    key_path = tmp_path / "keys"
    key_path.write_text("kept-key\nfile-key\n")
    config = {"models": {"a": build_fake_model("a")}, "budget": "1GiB"}

    async def open_streams(session, key):
        headers = {"x-api-key": key}
        socket = await session.ws_connect(RESERVE_PATH, headers=headers)
        await socket.send_json({"type": "reserve", "memory": "1MiB"})
        await socket.receive_json()
        return socket, [await session.get(path, headers=headers) for path in STREAM_PATHS]

    async def check_revocation(gateway):
        async with asyncio.timeout(20), aiohttp.ClientSession(gateway.url, raise_for_status=True) as session:
            kept, *revoked = [await open_streams(session, key) for key in ("kept-key", "file-key", "yaml-key")]
            key_path.write_text("kept-key\n")
            gateway.write_config(config)
            gateway.process.send_signal(signal.SIGHUP)
            for socket, streams in revoked:
                async for _ in socket:
                    pass
                for stream in streams:
                    with pytest.raises(aiohttp.ClientError):
                        await stream.read()
            wait_until(lambda: len(gateway.get("/hotseat/status", auth=("", "kept-key")).json()["leases"]) == 1)
            assert not any(stream.closed for stream in kept[1])

    with run_gateway(tmp_path, config | {"apiKeys": ["yaml-key"]}, "--api-key-file", key_path) as gateway:
        asyncio.run(check_revocation(gateway))
