"""The HTTP client for upstream servers. A general-purpose client would double the CPU cost of a proxied request."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, cast
from urllib.parse import urlsplit

import httptools
import msgspec

from hotseat.system.tcp import get_acknowledged_bytes, has_socket_error

# A request that races with the server's close cannot always be resent, so reuse ends before the server's timeout does.
IDLE_TIMEOUT_S = 1.5  # gunicorn's is 2 s; that of uvicorn, Node.js and llama-server is 5 s
TLS_IDLE_TIMEOUT_S = 50  # a handshake is expensive, and TLS proxies wait at least 60 s
KEEP_ALIVE_PROBE_S = 0.02  # some servers close after a response without sending `Connection: close`
EARLY_RESET_S = 1.0
MAX_IDLE_CONNECTIONS = 128
MAX_UNREAD_BYTES = 1 << 16
MAX_HEADER_BYTES = 1 << 20
FILE_CHUNK_BYTES = 1 << 17
EXCERPT_BYTES = 1 << 13


class EarlyResetError(ConnectionResetError):
    """The connection was reset within `EARLY_RESET_S` of the request, before any response.

    The kernel does that when a process dies with the request unread. A live server can also do it after reading.
    """


class FilePart(msgspec.Struct, frozen=True):
    """A byte range of a file in a request body. It is read only as fast as the server receives it."""

    file: IO[bytes]
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


BodyPart = bytes | memoryview | FilePart
type _ResponseKind = tuple[str, int]  # the method and the status


def iterate_chunks(parts: Iterable[BodyPart]) -> Iterator[bytes | memoryview]:
    for part in parts:
        if isinstance(part, FilePart):
            for start in range(part.start, part.stop, FILE_CHUNK_BYTES):
                part.file.seek(start)
                yield part.file.read(min(FILE_CHUNK_BYTES, part.stop - start))
        else:
            yield part


class HttpResponse:
    """A response whose body is streamed. Closing it before it is complete aborts the connection."""

    def __init__(self, connection: _HttpConnection, is_head_request: bool) -> None:
        self.status = 0
        self.headers: list[tuple[str, str]] = []  # bytes that are not UTF-8 are escaped as surrogates
        self.has_ascii_headers = True
        self.is_complete = False
        self.is_delimited = True  # False: it ended when the connection closed, which a crash also causes
        self.received_bytes = 0
        self.body_started_at_s = 0.0  # 0: no body yet
        self.last_chunks: deque[bytes] = deque(maxlen=3)  # of the body; they hold an event stream's usage report
        self.body_excerpt = bytearray()  # at least the first and the last `EXCERPT_BYTES`, however they were chunked
        # Called with each chunk while the reader waits, which avoids waking it. Returns whether it consumed the chunk.
        self.chunk_handler: Callable[[bytes], bool] | None = None
        self._connection: _HttpConnection | None = connection
        self._is_head_request = is_head_request
        self._parser: Any = httptools.HttpResponseParser(self)
        # Hand-written servers violate both rules, and other clients accept that.
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True)
        self._is_reusable = False
        self._allows_reuse = True
        self._chunks: list[bytes] = []
        self._unread_bytes = 0
        self._waiter: asyncio.Future[None] | None = None
        self._error: OSError | None = None

    def get_header(self, lowercase_name: str) -> str:
        for name, value in self.headers:
            if name.lower() == lowercase_name:
                return value
        return ""

    async def wait_for_headers(self) -> HttpResponse:
        try:
            while not self.status:
                await self._wait_for_data()
        except BaseException:
            self.close()
            raise
        return self

    async def read(self) -> bytes:
        return self._pop_buffered_data() if self.is_complete else b"".join([chunk async for chunk in self])

    async def peek(self) -> bytes:
        """Return the body, or its first `MAX_UNREAD_BYTES`, and leave it unread."""
        while not self.is_complete and self._unread_bytes <= MAX_UNREAD_BYTES:
            await self._wait_for_data()
        return b"".join(self._chunks)

    def close(self) -> None:
        connection, self._connection, self._parser = self._connection, None, None
        if connection:
            connection.release(self._is_reusable and self._allows_reuse)

    def __enter__(self) -> HttpResponse:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> HttpResponse:
        return self

    async def __anext__(self) -> bytes:
        while not self._chunks:
            if self.is_complete:
                raise StopAsyncIteration
            await self._wait_for_data()
        return self._pop_buffered_data()

    def _pop_buffered_data(self) -> bytes:
        if self._unread_bytes > MAX_UNREAD_BYTES and self._connection:
            self._connection.transport.resume_reading()
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._unread_bytes = 0
        return data

    async def _wait_for_data(self) -> None:
        if self._error:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake_reader(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    def _fail(self, message: str, error_type: type[OSError] = ConnectionResetError) -> None:
        self._error = error_type(message)
        self.close()
        self._wake_reader()

    def feed_data(self, data: bytes, transport: asyncio.Transport) -> None:
        self.received_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._is_reusable = False
            if not self.is_complete:
                return self._fail(f"its response is not valid HTTP ({error})")
        if self._error:
            return self._fail(str(self._error))
        if self.is_complete:
            self.close()
        elif not self.status and self.received_bytes > MAX_HEADER_BYTES:
            return self._fail(f"its response's headers exceed {MAX_HEADER_BYTES} bytes")
        elif self.chunk_handler and self._waiter and self._chunks and self.chunk_handler(b"".join(self._chunks)):
            return self._chunks.clear()
        else:
            self._unread_bytes += len(data)
            if self._unread_bytes > MAX_UNREAD_BYTES and self._chunks:
                transport.pause_reading()
        return self._wake_reader()

    def fail_unanswered(self, is_undelivered: bool, is_early_reset: bool) -> None:
        if is_undelivered:
            self._fail("it closed the connection before the request arrived", ConnectionRefusedError)
        else:
            error_type = EarlyResetError if is_early_reset else ConnectionResetError
            self._fail("it closed the connection without a response", error_type)

    def feed_eof(self, is_reset: bool) -> None:
        if is_reset or not self.status or self.get_header("content-length") or self.get_header("transfer-encoding"):
            return self._fail("it closed the connection before its response was complete")
        self.is_complete, self.is_delimited = True, False
        self.close()
        return self._wake_reader()

    # Called by httptools.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # not a trailer
            self.headers.append((name.decode("latin-1"), value.decode(errors="surrogateescape")))
            if not value.isascii():
                self.has_ascii_headers = False
            if value.startswith(b"text/event-stream"):  # llama-server closes after one, whatever its headers say
                self._allows_reuse = False
            elif name.lower() == b"transfer-encoding" and value.strip().lower() != b"chunked":
                self._error = ConnectionResetError("its response has a Transfer-Encoding other than `chunked`")

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self.headers.clear()
        elif not (self.status or self._error):
            self.status, self.is_complete = status, self._is_head_request

    def on_body(self, data: bytes) -> None:
        if not self.is_complete:
            self._chunks.append(data)
            self.last_chunks.append(data)
            self.body_excerpt += data
            if len(self.body_excerpt) > 3 * EXCERPT_BYTES:
                self.body_excerpt = self.body_excerpt[:EXCERPT_BYTES] + self.body_excerpt[-EXCERPT_BYTES:]
            self.body_started_at_s = self.body_started_at_s or time.monotonic()

    def on_message_complete(self) -> None:
        if self.status:
            self._is_reusable = not self.is_complete and self._parser.should_keep_alive()
            self.is_complete = True


class _HttpConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, pool: _ConnectionPool, is_tls: bool) -> None:
        self.response_kind: _ResponseKind = ("", 0)  # of its latest response
        self._pool = pool
        self._method = ""
        self._sent_at_s = 0.0
        self._is_tls = is_tls
        self._written_bytes = 1  # TCP counts the SYN
        self._request_offset = 0  # where the current request starts in the TCP stream
        self._response: HttpResponse | None = None
        self._unsent_chunks: Iterator[bytes | memoryview] | None = None
        self._is_writing_paused = False

    def send(self, parts: Sequence[BodyPart], method: str) -> HttpResponse:
        response = self._response = HttpResponse(self, method == "HEAD")
        self._method, self._sent_at_s = method, time.monotonic()
        # Asking the kernel is slow, but only it knows the size of TLS records.
        self._request_offset = get_acknowledged_bytes(self.transport) if self._is_tls else self._written_bytes
        self._written_bytes += sum(map(len, parts))
        if FilePart in map(type, parts):
            self._unsent_chunks = iterate_chunks(parts)
            self.resume_writing()
        else:
            self.transport.writelines(cast("Sequence[bytes]", parts))
        return response

    def release(self, is_reusable: bool) -> None:
        response, unsent_chunks = self._response, self._unsent_chunks
        self._response = self._unsent_chunks = None
        # A server may respond before it has read the whole request.
        if response and is_reusable and not (unsent_chunks or self.transport.get_write_buffer_size()):
            self.response_kind = (self._method, response.status)
            self._pool.add_connection(self)
        else:
            self._pool.discard_connection(self)
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._is_writing_paused = True

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        while self._unsent_chunks and not (self._is_writing_paused or self.transport.is_closing()):
            if (chunk := next(self._unsent_chunks, None)) is None:
                self._unsent_chunks = None
            else:
                self.transport.write(chunk)

    def data_received(self, data: bytes) -> None:
        if response := self._response:
            response.feed_data(data, self.transport)
            if self._response:
                self._pool.streamed_chunk_count += 1
        else:
            self.release(is_reusable=False)

    def eof_received(self) -> None:
        if self._response and not self._response.received_bytes:
            self._fail_unanswered(self._response, has_fin=True, is_reset=has_socket_error(self.transport))

    def connection_lost(self, error: Exception | None) -> None:
        self._pool.discard_connection(self)
        if self._response and self._response.received_bytes:
            self._response.feed_eof(is_reset=error is not None)
        elif self._response:
            self._fail_unanswered(self._response, isinstance(error, BrokenPipeError), is_reset=error is not None)

    def _fail_unanswered(self, response: HttpResponse, has_fin: bool, is_reset: bool) -> None:
        # A FIN acknowledges all that the server has received; a reset does not. If the FIN acknowledges no byte of
        # the request, the server closed before the request arrived.
        is_undelivered = has_fin and 0 < get_acknowledged_bytes(self.transport) <= self._request_offset
        response.fail_unanswered(is_undelivered, is_reset and time.monotonic() - self._sent_at_s < EARLY_RESET_S)


class _ConnectionPool:
    """The idle connections of one client."""

    def __init__(self, idle_timeout_s: float) -> None:
        self.streamed_chunk_count = 0
        self._idle_timeout_s = idle_timeout_s
        self._idle_since_s: dict[_HttpConnection, float] = {}
        self._is_kept_alive: dict[_ResponseKind, bool] = {}  # as observed, whatever the response's headers promise

    def add_connection(self, connection: _HttpConnection) -> None:
        if len(self._idle_since_s) < MAX_IDLE_CONNECTIONS and self._is_kept_alive.get(connection.response_kind, True):
            self._idle_since_s[connection] = time.monotonic()
        else:
            connection.transport.abort()

    def discard_connection(self, connection: _HttpConnection) -> None:
        self._idle_since_s.pop(connection, None)

    def pop_connection(self) -> _HttpConnection | None:
        while self._idle_since_s:
            connection, idle_since_s = self._idle_since_s.popitem()
            idle_s = time.monotonic() - idle_since_s
            if idle_s < self._idle_timeout_s and not connection.transport.is_closing():
                if idle_s >= KEEP_ALIVE_PROBE_S:
                    self._is_kept_alive.setdefault(connection.response_kind, True)
                return connection
            connection.transport.abort()
        return None

    def is_kept_alive(self, connection: _HttpConnection) -> bool:
        return self._is_kept_alive.get(connection.response_kind, False)

    async def probe_keep_alive(self, connection: _HttpConnection) -> bool:
        """Return whether the server leaves `connection` open, and record that for its kind of response."""
        try:
            await asyncio.sleep(KEEP_ALIVE_PROBE_S)
        except BaseException:
            connection.transport.abort()
            raise
        is_open = self._is_kept_alive[connection.response_kind] = not connection.transport.is_closing()
        return is_open

    def disable_reuse(self, response_kind: _ResponseKind) -> None:
        self._is_kept_alive[response_kind] = False

    def close(self) -> None:
        while self._idle_since_s:
            self._idle_since_s.popitem()[0].transport.abort()


class HttpClient:
    """A client for one base URL, with a pool of keep-alive connections. Every failure is an `OSError`."""

    def __init__(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        self.url = url.rstrip("/")
        self.headers = dict(headers or {})  # sent with every request; they override the caller's
        self._url_parts = urlsplit(self.url)
        self._host_line = f"Host: {self._url_parts.netloc.rpartition('@')[2]}\r\n"
        self._fixed_header_lines = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        self._fixed_header_names = {name.lower() for name in self.headers}
        self._pool = _ConnectionPool(TLS_IDLE_TIMEOUT_S if self._url_parts.scheme == "https" else IDLE_TIMEOUT_S)

    @property
    def streamed_chunk_count(self) -> int:
        """Increases while any response is partway through its transfer."""
        return self._pool.streamed_chunk_count

    async def send_request(
        self,
        method: str,
        target: str,
        headers: Iterable[tuple[str, str]] = (),
        body: Sequence[BodyPart] = (),
        connect_timeout_s: float | None = 30,
        is_idempotent: bool = False,
    ) -> HttpResponse:
        """Return once the response headers arrive. `ConnectionRefusedError` means that the request was not read.

        Unless `is_idempotent`, the request is resent only if the server provably did not receive it.
        """
        parts, pool = [self._encode_head(method, target, headers, sum(map(len, body))), *body], self._pool
        connection = pool.pop_connection()
        if connection and (is_idempotent or pool.is_kept_alive(connection) or await pool.probe_keep_alive(connection)):
            response = connection.send(parts, method)
            try:
                return await response.wait_for_headers()
            except OSError as error:
                if response.received_bytes:
                    raise
                if isinstance(error, EarlyResetError):
                    pool.disable_reuse(connection.response_kind)
                if not (is_idempotent or isinstance(error, ConnectionRefusedError)):
                    raise
        connection = await self._connect(connect_timeout_s)
        return await connection.send(parts, method).wait_for_headers()

    async def fetch(
        self, method: str, target: str, json: object = None, timeout_s: float | None = None
    ) -> tuple[int, bytes]:
        """Return the status and the whole body."""
        headers = [] if json is None else [("Content-Type", "application/json")]
        body = [] if json is None else [msgspec.json.encode(json)]
        try:
            async with asyncio.timeout(timeout_s):
                with await self.send_request(method, target, headers, body, is_idempotent=method == "GET") as response:
                    return response.status, await response.read()
        except TimeoutError:
            raise TimeoutError(f"{self.url}{target} timed out") from None

    def close(self) -> None:
        self._pool.close()

    def _encode_head(self, method: str, target: str, headers: Iterable[tuple[str, str]], size_bytes: int) -> bytes:
        host, lines = self._host_line, self._fixed_header_lines
        for name, value in headers:
            lowercase_name = name.lower()
            if lowercase_name == "host":
                host = f"Host: {value}\r\n"
            elif lowercase_name not in self._fixed_header_names:
                lines += f"{name}: {value}\r\n"
        if size_bytes or method not in ("GET", "HEAD"):
            lines += f"Content-Length: {size_bytes}\r\n"
        return f"{method} {self._url_parts.path}{target} HTTP/1.1\r\n{host}{lines}\r\n".encode(errors="surrogateescape")

    async def _connect(self, timeout_s: float | None) -> _HttpConnection:
        is_tls = self._url_parts.scheme == "https"
        host, port = self._url_parts.hostname or "", self._url_parts.port or (443 if is_tls else 80)
        loop = asyncio.get_running_loop()
        connecting = loop.create_connection(lambda: _HttpConnection(self._pool, is_tls), host, port, ssl=is_tls or None)
        try:
            async with asyncio.timeout(timeout_s):
                transport, connection = await connecting
        except (OSError, TimeoutError) as error:
            raise ConnectionRefusedError(f"cannot connect to {host}:{port} ({str(error) or 'timed out'})") from error
        if transport.is_closing():
            raise ConnectionRefusedError(f"{host}:{port} closed the connection immediately")
        return connection
