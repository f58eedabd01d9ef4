"""Proxies WebSocket messages between a client and a model server."""

import asyncio
from contextlib import suppress

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from yarl import URL

from hotseat.backends.http import EarlyResetError, HttpClient
from hotseat.gateway.credentials import filter_subprotocols
from hotseat.gateway.errors import HttpError
from hotseat.gateway.idle_detector import IdleDetector
from hotseat.gateway.model_resolver import RouteTarget
from hotseat.gateway.response_stream import PathBuilder
from hotseat.gateway.state import Gateway
from hotseat.gateway.upstream_request import UpstreamRequest, get_forwarded_headers

MAX_CLOSE_REASON_BYTES = 120
_RESERVED_CLOSE_CODES = (1005, 1006)  # they mean that no code was received, and must not be sent

type _WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def is_websocket_request(request: web.Request) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


async def proxy_websocket(
    gateway: Gateway,
    request: web.Request,
    target: RouteTarget,
    build_path: PathBuilder,
    extra_headers: list[tuple[str, str]],
    is_passive: bool = False,
) -> web.StreamResponse:
    """If `is_passive`, the connection neither loads the model nor keeps it loaded."""
    forwarded_headers = get_forwarded_headers(gateway, request, target)
    headers = [header for header in forwarded_headers if not header[0].lower().startswith("sec-websocket")]
    offered_protocols = request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
    max_bytes = gateway.config.limits.max_body_bytes
    upstream = UpstreamRequest(gateway, request, target, is_passive=is_passive)
    client: web.WebSocketResponse | None = None
    try:
        async with upstream, aiohttp.ClientSession() as session:
            server = await upstream.deliver(
                lambda: _connect_upstream(
                    session,
                    upstream.http_client,
                    build_path(upstream.target),
                    headers + extra_headers,
                    filter_subprotocols(offered_protocols, target.config),
                    max_bytes,
                )
            )
            idle_detector = upstream.lease.convert_to_background() if upstream.lease else None
            protocols = [server.protocol] if server.protocol else []
            client = web.WebSocketResponse(protocols=protocols, max_msg_size=max_bytes, compress=False, timeout=1)
            await client.prepare(request)
            downstream_task = asyncio.create_task(_copy_messages(server, client, idle_detector))
            try:
                await _copy_messages(client, server, idle_detector)
            finally:
                downstream_task.cancel()
    except HttpError as error:
        if client is None:
            raise
        reason = error.message.encode("ascii", "replace")[:MAX_CLOSE_REASON_BYTES]
        await client.close(code=WSCloseCode.TRY_AGAIN_LATER, message=reason, drain=False)
    assert client is not None
    return client


async def _connect_upstream(
    session: aiohttp.ClientSession,
    http_client: HttpClient,
    path: str,
    headers: list[tuple[str, str]],
    protocols: list[str],
    max_bytes: int,
) -> aiohttp.ClientWebSocketResponse:
    merged_headers = {name.title(): value for name, value in (*headers, *http_client.headers.items())}
    try:
        url = URL(http_client.url + path, encoded=True)
        return await session.ws_connect(url, headers=merged_headers, protocols=protocols, max_msg_size=max_bytes)
    except aiohttp.ClientConnectorError as error:
        raise ConnectionRefusedError(error.strerror) from None
    except aiohttp.ClientConnectionError:  # a handshake carries no work, so a new replica may receive it again
        raise EarlyResetError("it closed the connection during the WebSocket handshake") from None
    except aiohttp.ClientError as error:
        status = error.status if isinstance(error, aiohttp.WSServerHandshakeError) and error.status >= 400 else 502
        message = f"The backend rejected the WebSocket handshake at {path.partition('?')[0]}."
        raise HttpError(status, message, "backend_refused") from None


async def _copy_messages(source: _WebSocket, destination: _WebSocket, idle_detector: IdleDetector | None) -> None:
    reason = ""
    with suppress(ConnectionError):
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            if idle_detector:
                idle_detector.record_message(message.data, is_from_client=isinstance(source, web.WebSocketResponse))
            await (destination.send_str if message.type is WSMsgType.TEXT else destination.send_bytes)(message.data)
        if message.type is WSMsgType.CLOSE:
            reason = message.extra or ""
    code = source.close_code or WSCloseCode.OK
    await destination.close(
        code=WSCloseCode.GOING_AWAY if code in _RESERVED_CLOSE_CODES else code, message=reason.encode()
    )
