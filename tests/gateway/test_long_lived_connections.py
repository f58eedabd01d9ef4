"""WebSockets and event streams, which stay open as long as the web page that uses them."""

import asyncio
import shlex
import sys
from types import SimpleNamespace

import aiohttp
import pytest

from hotseat.gateway import idle_detector
from tests.support.gateway import HOTSEAT_WITH_SHORT_TIMEOUTS, build_fake_model, run_gateway

PAGE_SERVER = """
import asyncio, sys
from aiohttp import web

async def echo_messages(request):
    socket = web.WebSocketResponse(protocols=["second"])
    await socket.prepare(request)
    async for message in socket:
        if message.data == "close":
            await socket.close(code=4001, message=b"as requested")
        elif message.data == "explain ping pong":
            await socket.send_json({"status": "accepted"})
            await asyncio.sleep(2.5)
            await socket.send_str(request.path_qs)
        else:
            await (socket.send_str if isinstance(message.data, str) else socket.send_bytes)(message.data)
    return socket

async def stream_events(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    while True:
        await response.write(b": ping\\n\\n")
        await asyncio.sleep(0.2)

async def get_home(request):
    return web.Response(text="home")

async def get_queue(request):
    return web.json_response({"queue_running": [], "queue_pending": []})

app = web.Application()
app.add_routes([web.get("/ws", echo_messages), web.get("/events", stream_events), web.get("/", get_home)])
app.add_routes([web.get("/v1/realtime", echo_messages), web.get("/queue", get_queue)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), shutdown_timeout=0.1)
"""


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sockets")
    (directory / "page.py").write_text(PAGE_SERVER)
    page = {"cmd": shlex.join([sys.executable, str(directory / "page.py")]) + " ${PORT}", "checkEndpoint": "/"}
    page |= {"slots": 1, "useModelName": "upstream-name"}
    config = {"patience": 0.1, "models": {"page": page, "comfyui_auto": page, "other": build_fake_model("other")}}
    with run_gateway(directory, config, program=HOTSEAT_WITH_SHORT_TIMEOUTS) as running_gateway:
        yield running_gateway


def run_scenario(gateway, client):
    """Run `client(session, request_other_model)`. The second argument starts a request that needs an eviction."""

    async def main():
        async with aiohttp.ClientSession(gateway.url) as session:
            await client(session, lambda: asyncio.ensure_future(asyncio.to_thread(gateway.chat, "other")))

    asyncio.run(main())


def test_messages_protocols_and_close_codes_are_proxied(gateway):
    async def run_client(session, _):
        async with session.ws_connect("/upstream/page/ws", protocols=["first", "second"]) as socket:
            assert socket.protocol == "second"
            await socket.send_str("é")
            await socket.send_bytes(bytes(1 << 20))
            assert (await socket.receive_str(), await socket.receive_bytes()) == ("é", bytes(1 << 20))
            await socket.send_str("close")
            assert (await socket.receive())[1:3] == (4001, "as requested")
        with pytest.raises(aiohttp.WSServerHandshakeError, match="404"):
            await session.ws_connect("/upstream/page/nothing")

    run_scenario(gateway, run_client)


def test_websocket_keeps_its_lease_only_while_active(gateway):
    async def run_client(session, request_other_model):
        async with session.ws_connect("/upstream/page/ws") as socket:
            other_request = request_other_model()
            for _ in range(10):
                await socket.send_str("here")
                assert await socket.receive_str() == "here"
                await asyncio.sleep(0.2)
            assert not other_request.done()
            assert (await socket.receive()).data == aiohttp.WSCloseCode.TRY_AGAIN_LATER
            assert (await other_request).is_success

    run_scenario(gateway, run_client)


def test_realtime_websocket_that_awaits_a_response_is_not_idle(gateway):
    async def run_client(session, request_other_model):
        assert (await session.get("/v1/realtime?model=page")).status == 400
        async with session.ws_connect("/v1/realtime?model=page") as socket:
            await socket.send_str("explain ping pong")
            other_request = request_other_model()
            assert await socket.receive_json() == {"status": "accepted"}
            assert await socket.receive_str() == "/v1/realtime?model=upstream-name"
        assert (await other_request).is_success

    run_scenario(gateway, run_client)


@pytest.mark.parametrize(
    ("client_message", "server_messages", "is_pending"),
    [
        (b"audio", [], True),
        ("question", ["ping", '{"type": "progress", "value": 1}'], True),
        ("question", ["ack", "answer"], False),
        ('{"type": "ping"}', [], False),
        ('{"type": "input_audio_buffer.append"}', [], False),
        ("question", ['{"type": "response.created"}', '{"type": "response.output_text.delta"}'], True),
        ("question", ['{"type": "response.created"}', '{"type": "response.done"}'], False),
    ],
)
def test_connection_is_not_idle_while_a_response_is_pending(monkeypatch, client_message, server_messages, is_pending):
    now_s = 0
    monkeypatch.setattr(idle_detector, "time", SimpleNamespace(monotonic=lambda: now_s))
    detector = idle_detector.IdleDetector(repeat_timeout_s=60)
    detector.record_message(client_message, is_from_client=True)
    for message in server_messages:
        detector.record_message(message)
    now_s = 599
    assert detector.is_idle != is_pending
    now_s = 600
    assert detector.is_idle


def test_websocket_with_only_keep_alives_uses_no_slot_and_is_evictable(gateway):
    async def run_client(session, request_other_model):
        async with session.ws_connect("/upstream/page/ws") as socket, session.get("/upstream/page/events"):
            assert await (await session.get("/upstream/page/")).text() == "home"
            other_request, sent_count = request_other_model(), 0
            while not socket.closed:
                await socket.send_json({"type": "ping", "count": (sent_count := sent_count + 1)})
                await socket.receive()
                await asyncio.sleep(0.2)
                assert sent_count < 200
            assert sent_count > 1, "the WebSocket was closed to free the slot"
            assert (await other_request).is_success

    run_scenario(gateway, run_client)


@pytest.mark.parametrize(
    ("build_message", "expected_idle_at_s"),
    [
        (lambda index: f'{{"type": "status", "data": {{"queue_remaining": {index}}}}}', 3),
        (lambda index: "event: heartbeat\ndata: {}\n\n", 3),
        (lambda index: f'{{"type": "monitor", "cpu": {index / 7}}}', 63),
        (lambda index: chr(0x4E00 + index), 103),
        (lambda index: bytes(640), 103),
    ],
)
def test_idle_detector_distinguishes_activity_from_keep_alives(monkeypatch, build_message, expected_idle_at_s):
    now_s = 0
    monkeypatch.setattr(idle_detector, "time", SimpleNamespace(monotonic=lambda: now_s))
    detector = idle_detector.IdleDetector(repeat_timeout_s=60)
    for now_s in range(1, 101):
        detector.record_message(build_message(now_s))
    assert detector.idle_at_s == expected_idle_at_s


def test_idle_event_stream_is_evictable(gateway):
    async def run_client(session, request_other_model):
        async with session.get("/upstream/page/events") as stream:
            assert await stream.content.readline() == b": ping\n"
            assert (await request_other_model()).is_success

    run_scenario(gateway, run_client)


def test_only_the_comfyui_root_loads_it_and_its_websocket_holds_no_lease(gateway):
    async def run_client(session, _):
        with pytest.raises(aiohttp.WSServerHandshakeError, match="409"):
            await session.ws_connect("/comfyui/ws")
        assert await (await session.get("/comfyui")).text() == "home"
        async with session.ws_connect("/comfyui/ws") as socket:
            await socket.send_str("here")
            assert await socket.receive_str() == "here"
            await session.get("/unload")
            assert (await socket.receive()).type is aiohttp.WSMsgType.CLOSE
        assert "aborted a request to comfyui_auto" not in gateway.read_output()

    run_scenario(gateway, run_client)


def test_cancelled_websocket_is_closed_with_the_reason(gateway):
    async def run_client(session, _):
        async with session.ws_connect("/v1/realtime?model=page", headers={"X-Hotseat-Label": "socket"}) as socket:
            [row] = gateway.get("/hotseat/requests?label=socket").json()["requests"]
            gateway.client.delete(f"/hotseat/requests/{row['id']}")
            assert "cancelled by a client at 127.0.0.1" in (await socket.receive()).extra

    run_scenario(gateway, run_client)
