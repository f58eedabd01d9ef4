"""A node's reverse proxy: its only port that faces the network. Servers stay on loopback, each behind a secret token.

Only requests are parsed, to remove the token. Responses are relayed unchanged.
"""

import asyncio
import re
import secrets
import socket
import struct
import sys
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import urlsplit

TOKEN_HEADER = "X-Hotseat-Pass"
HEADER_TIMEOUT_S = 10
MAX_HEADER_BYTES = 1 << 18
CHUNK_BYTES = 1 << 18
_END_OF_HEADERS = b"\r\n\r\n"
_TOKEN_PATTERN = re.compile(rb"\r\n%s: ([\w-]+)" % TOKEN_HEADER.encode())
_CONTENT_LENGTH_PATTERN = re.compile(rb"\r\nContent-Length: (\d+)")
_UNAUTHORIZED_RESPONSE = b"HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
_STREAM_ERRORS = (OSError, EOFError, RuntimeError, asyncio.LimitOverrunError)  # RuntimeError: uvloop's closed socket

# Serves a connection. The first argument is the header block of its first request.
type ConnectionHandler = Callable[[bytes, StreamReader, StreamWriter], Awaitable[None]]


class NodeProxy:
    def __init__(self) -> None:
        self._handlers_by_token: dict[bytes, ConnectionHandler] = {}

    async def start(self, host: str) -> str:
        """Listen on a free port of `host`, and return the proxy's URL."""
        self._server = await asyncio.start_server(self._serve_connection, host, 0, limit=MAX_HEADER_BYTES, backlog=4096)
        port = self._server.sockets[0].getsockname()[1]
        self._authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return f"http://{self._authority}"

    def issue_token(self, handler: ConnectionHandler) -> str:
        """Return a new token that routes a connection to `handler`."""
        token = secrets.token_urlsafe()
        self._handlers_by_token[token.encode()] = handler
        return token

    def revoke_token(self, token: str) -> None:
        self._handlers_by_token.pop(token.encode(), None)

    async def forward_connection(self, url: str, headers: bytes, reader: StreamReader, writer: StreamWriter) -> None:
        """Relay the connection to the server at `url`. With `url` bound, this is a `ConnectionHandler`."""
        address = urlsplit(url)
        is_tls = address.scheme == "https"
        port = address.port or (443 if is_tls else 80)
        upstream_reader, upstream_writer = await asyncio.open_connection(address.hostname, port, ssl=is_tls or None)
        # Some servers reject a Host header that is not their own.
        proxy_host = f"\r\nHost: {self._authority}\r\n".encode()
        upstream_host = f"\r\nHost: {address.netloc.rpartition('@')[2]}\r\n".encode()

        async def forward_requests(headers: bytes) -> None:
            with suppress(*_STREAM_ERRORS):
                while True:
                    upstream_writer.write(_TOKEN_PATTERN.sub(b"", headers).replace(proxy_host, upstream_host))
                    await _copy_stream(reader, upstream_writer, _get_body_length(headers))
                    headers = await reader.readuntil(_END_OF_HEADERS)
            # Otherwise the server closed the connection, and its response may still be unread.
            if reader.at_eof() or reader.exception():
                upstream_writer.transport.abort()

        request_task = asyncio.ensure_future(forward_requests(headers))
        try:
            await _copy_stream(upstream_reader, writer, sys.maxsize)
        finally:
            request_task.cancel()
            upstream_writer.transport.abort()

    async def _serve_connection(self, reader: StreamReader, writer: StreamWriter) -> None:
        try:
            async with asyncio.timeout(HEADER_TIMEOUT_S):
                headers = await reader.readuntil(_END_OF_HEADERS)
            if (match := _TOKEN_PATTERN.search(headers)) and (handler := self._handlers_by_token.get(match[1])):
                await handler(headers, reader, writer)
            else:
                writer.write(_UNAUTHORIZED_RESPONSE)
        except _STREAM_ERRORS:
            # Reset the connection, as the server would, so the gateway sees an unread request or a partial response.
            with suppress(OSError, AttributeError):
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        finally:
            writer.close()


def _get_body_length(headers: bytes) -> int:
    """Return the number of bytes before the next request. An upgraded connection has no next request."""
    if b"\r\nUpgrade: " in headers:
        return sys.maxsize
    match = _CONTENT_LENGTH_PATTERN.search(headers)
    return int(match[1]) if match else 0


async def _copy_stream(source: StreamReader, destination: StreamWriter, max_bytes: int) -> None:
    while max_bytes and (data := await source.read(min(max_bytes, CHUNK_BYTES))):
        max_bytes -= len(data)
        destination.write(data)
        await destination.drain()
