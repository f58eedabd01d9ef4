"""Streams an upstream response to the client, and sends keep-alives on an event stream until that response begins."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from aiohttp import HttpVersion11, web

from hotseat.backends.http import BodyPart, HttpResponse
from hotseat.config import ModelConfig
from hotseat.gateway.errors import HttpError, parse_upstream_error
from hotseat.gateway.event_stream import EventStreamFramer
from hotseat.gateway.model_resolver import RouteTarget
from hotseat.gateway.payload import Payload
from hotseat.gateway.responses import EVENT_STREAM, NO_BUFFERING_HEADERS, encode_sse_event
from hotseat.gateway.state import Gateway
from hotseat.gateway.upstream_request import HOP_BY_HOP_HEADERS, UpstreamRequest, get_forwarded_headers
from hotseat.system.tcp import reset_connection

# Well within a reverse proxy's 60 s timeout, and late enough for most errors to keep their HTTP status.
FIRST_KEEP_ALIVE_S = 15
KEEP_ALIVE_INTERVAL_S = 5
FIRST_LOADING_STATE_S = 0.1
LOADING_STATE_INTERVAL_S = 1
_NAMED_EVENT_ROUTES = ("/messages", "/responses")
_EVENT_ROUTES = ("/completions", "/completion", "/infill", *_NAMED_EVENT_ROUTES)  # other routes may stream audio
_DROPPED_HEADERS = HOP_BY_HOP_HEADERS | {
    f"access-control-{name}"
    for name in ("allow-origin", "allow-credentials", "allow-methods", "allow-headers", "expose-headers")
}


type PathBuilder = Callable[[RouteTarget], str]  # returns the upstream path and query


class _RawHeaderResponse(web.StreamResponse):
    """Sends header bytes that are not UTF-8, such as a Latin-1 file name, which aiohttp cannot encode."""

    async def _write_headers(self) -> None:
        assert self._req
        major, minor = self._req.version
        lines = [f"HTTP/{major}.{minor} {self.status} {self.reason}", *map(": ".join, self.headers.items()), "", ""]
        if transport := self._req.transport:
            transport.write("\r\n".join(lines).encode(errors="surrogateescape"))


class ResponseStream:
    def __init__(
        self, gateway: Gateway, request: web.Request, target: RouteTarget, payload: Payload, is_passive: bool = False
    ) -> None:
        self._gateway, self._request, self._target, self._payload = gateway, request, target, payload
        self._upstream = UpstreamRequest(
            gateway, request, target, None, payload.compute_affinity, is_passive, payload.body
        )
        self._framer: EventStreamFramer | None = None
        self._response: web.StreamResponse | None = None  # set once its headers are sent
        self._keep_alive: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._has_body_started = False

    async def proxy_request(
        self, build_path: PathBuilder, extra_headers: Sequence[tuple[str, str]] = ()
    ) -> web.StreamResponse:
        request = self._request
        if self._payload.is_streaming and request.path.endswith(_EVENT_ROUTES):
            self._schedule_keep_alive()
        try:
            async with self._upstream as upstream:
                forwarded_headers = get_forwarded_headers(self._gateway, request, self._target)
                headers = [*self._payload.correct_content_type(forwarded_headers), *extra_headers]
                upstream_response = await upstream.send(
                    request.method, headers, partial(self._build_content, build_path)
                )
                self._cancel_keep_alive()
                response = await self._copy_response(upstream_response)
        except HttpError as error:
            if self._response is None:
                raise
            self._abort_response(self._response, error)
            return self._response
        finally:
            self._cancel_keep_alive()
        if self._framer and (last_line := self._framer.pop_partial_line()):
            await response.write(last_line)
        return response

    def _build_content(self, build_path: PathBuilder, target: RouteTarget) -> tuple[str, Sequence[BodyPart]]:
        self._payload.rewrite_for_target(target)
        return build_path(target), self._payload.get_parts()

    async def _copy_response(self, source: HttpResponse) -> web.StreamResponse:
        is_event_stream = source.get_header("content-type").startswith(EVENT_STREAM)
        response = self._response
        if response is None:
            headers = [header for header in source.headers if header[0].lower() not in _DROPPED_HEADERS]
            if is_event_stream and not source.get_header("x-accel-buffering"):
                headers += NO_BUFFERING_HEADERS.items()
            headers += self._upstream.build_queue_headers()
            if source.is_complete and source.has_ascii_headers and self._request.method != "HEAD":
                return web.Response(status=source.status, headers=headers, body=await source.read())
            response = await self._send_headers(source.status, headers, source.has_ascii_headers)
        elif source.status >= 400:
            raise parse_upstream_error(source.status, await source.read())
        else:
            self._check_appendable(source, is_event_stream)
            if not is_event_stream:
                await response.write(b"data: %s\n\ndata: [DONE]\n\n" % b"".join((await source.read()).splitlines()))
        self._has_body_started = True
        await self._copy_body(source, response, is_event_stream)
        return response

    def _check_appendable(self, source: HttpResponse, is_event_stream: bool) -> None:
        """Raise if `source` would be misread as part of the event stream that the keep-alives have begun."""
        is_convertible = "json" in source.get_header("content-type") and not self._request.path.endswith(
            _NAMED_EVENT_ROUTES
        )
        if source.status >= 300 or _is_compressed(source) or not (is_event_stream or is_convertible):
            cause = f"responded with status {source.status} and no plain event stream, after the gateway had begun one"
            raise HttpError(502, f"The backend of {self._target.id!r} {cause}.", "backend_failed")

    async def _copy_body(self, source: HttpResponse, response: web.StreamResponse, is_event_stream: bool) -> None:
        lease, transport = self._upstream.lease, self._request.transport
        is_subscription = is_event_stream and self._request.method == "GET"  # lasts as long as a web page is open
        idle_detector = lease.convert_to_background() if lease and is_subscription else None
        if _accepts_events(response) and self._request.path.endswith(_EVENT_ROUTES):
            self._framer = EventStreamFramer()
        framer = self._framer
        if not idle_detector and transport and "Transfer-Encoding" in response.headers:
            source.chunk_handler = partial(_try_write_chunk, transport, framer)
        async for chunk in source:
            if idle_detector and b"data" in chunk:
                idle_detector.record_message(chunk.decode(errors="replace"))
            await response.write(framer.extract_lines(chunk) if framer else chunk)

    async def _send_headers(
        self, status: int, headers: list[tuple[str, str]], is_ascii: bool = True
    ) -> web.StreamResponse:
        response_type = web.StreamResponse if is_ascii else _RawHeaderResponse
        response = self._response = response_type(status=status, headers=headers)
        if self._request.version < HttpVersion11:
            response.force_close()
        await response.prepare(self._request)
        return response

    def _abort_response(self, response: web.StreamResponse, error: HttpError) -> None:
        """Report `error` after the status was sent, if the format allows. A truncated body must not look complete."""
        transport, path = self._request.transport, self._request.path
        if transport is None or transport.is_closing():
            return
        is_chunked = "Transfer-Encoding" in response.headers
        has_error_event = _accepts_events(response) and error.code != "client_stalled"
        if not (is_chunked or response.content_length or has_error_event):
            reset_connection(transport)  # for an HTTP/1.0 client, such as nginx, a close would end the body
            return
        if has_error_event:
            event = (self._framer or EventStreamFramer()).encode_error(path, self._payload.model_name, error)
            transport.write(_encode_chunk(event) if is_chunked else event)
        if error.code == "client_stalled":
            transport.abort()
        # `response.failed` is a final event, and Codex discards it if the connection then breaks.
        elif self._has_body_started and not (has_error_event and path.endswith("/responses")):
            if transport.get_write_buffer_size():  # `close` waits for the client to read it
                asyncio.get_running_loop().call_later(self._gateway.config.limits.stall_timeout_s, transport.abort)
            transport.close()

    def _schedule_keep_alive(self) -> None:
        """Start with a timer, which is cheaper than a task: most responses begin before it fires."""
        model = self._target.config
        sends_state = isinstance(model, ModelConfig) and model.sends_loading_state and "/chat/" in self._request.path
        delay_s = FIRST_LOADING_STATE_S if sends_state else FIRST_KEEP_ALIVE_S
        self._keep_alive = asyncio.get_running_loop().call_later(delay_s, self._start_keep_alive, sends_state)

    def _start_keep_alive(self, sends_loading_state: bool) -> None:
        self._keep_alive = asyncio.create_task(self._send_keep_alives(sends_loading_state))

    def _cancel_keep_alive(self) -> None:
        if self._keep_alive:
            self._keep_alive.cancel()
            self._keep_alive = None

    async def _send_keep_alives(self, sends_loading_state: bool) -> None:
        if sends_loading_state and not self._get_wait_reason():
            sends_loading_state = False
            await asyncio.sleep(FIRST_KEEP_ALIVE_S)
        headers = [("Content-Type", EVENT_STREAM), ("Cache-Control", "no-cache"), *NO_BUFFERING_HEADERS.items()]
        with suppress(ConnectionError):
            response = await self._send_headers(200, headers + self._upstream.build_queue_headers())
            if sends_loading_state:
                text = f"Waiting for {self._target.id}: {self._get_wait_reason()} "
                await response.write(self._encode_reasoning_event(text))
            while True:
                sends_loading_state = sends_loading_state and bool(self._get_wait_reason())
                await response.write(self._encode_reasoning_event(".") if sends_loading_state else b": waiting\n\n")
                await asyncio.sleep(LOADING_STATE_INTERVAL_S if sends_loading_state else KEEP_ALIVE_INTERVAL_S)

    def _get_wait_reason(self) -> str:
        return self._upstream.lease.get_wait_reason() if self._upstream.lease else ""

    def _encode_reasoning_event(self, text: str) -> bytes:
        return encode_sse_event(
            {
                "id": "loading",
                "object": "chat.completion.chunk",
                "created": int(time.time()),
                "model": self._payload.model_name,
                "choices": [{"index": 0, "delta": {"reasoning_content": text}, "finish_reason": None}],
            }
        )


def _encode_chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def _is_compressed(source: HttpResponse) -> bool:
    return source.get_header("content-encoding") not in ("", "identity")


def _accepts_events(response: web.StreamResponse) -> bool:
    """Return whether the gateway can append an event of its own to the body."""
    headers = response.headers
    is_plain = "Content-Length" not in headers and headers.get("Content-Encoding", "identity") == "identity"
    return is_plain and headers.get("Content-Type", "").startswith(EVENT_STREAM)


def _try_write_chunk(transport: asyncio.Transport, framer: EventStreamFramer | None, data: bytes) -> bool:
    """Write without a task switch. Return False if the client lags, so that the awaited write applies back-pressure."""
    if transport.is_closing() or transport.get_write_buffer_size():
        return False
    if data := framer.extract_lines(data) if framer else data:
        transport.write(_encode_chunk(data))
    return True
