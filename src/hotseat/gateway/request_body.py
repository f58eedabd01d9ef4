"""Buffers request bodies, within the size limits for one body and for all bodies together."""

import asyncio
import tempfile
from contextlib import suppress
from mmap import ACCESS_READ, mmap
from typing import IO

from aiohttp import web

from hotseat.backends.http import BodyPart, FilePart
from hotseat.gateway.errors import HttpError
from hotseat.gateway.json_decoding import check_body_depth, decode_json
from hotseat.gateway.state import Gateway
from hotseat.units import format_size

# A body is spilled to disk if it exceeds the first size while all other bodies together exceed the second.
SPILL_BODY_BYTES = 32 << 10
SPILL_TOTAL_BYTES = 16 << 20


class RequestBody:
    """A buffer in memory or in an anonymous temporary file. It is freed when the current task ends."""

    def __init__(self, gateway: Gateway, expected_bytes: int = 0) -> None:
        self.size_bytes = 0
        self._gateway = gateway
        self._data = bytearray()
        self._file: IO[bytes] | None = None
        self._original: tuple[IO[bytes] | None, bytearray, int] | None = None  # set by the first `replace`
        self._reserved_bytes = 0
        self._is_depth_checked = False
        # Reserve the whole size now, so that concurrent uploads are not all rejected halfway.
        self._reserve_capacity(expected_bytes)
        task = asyncio.current_task()
        assert task
        task.add_done_callback(self._release_capacity)

    def append(self, data: bytes) -> None:
        self.size_bytes += len(data)
        if self.size_bytes > self._reserved_bytes:
            self._reserve_capacity(self.size_bytes)
        other_bytes = self._gateway.buffered_body_bytes - self._reserved_bytes
        if self._file or (self._reserved_bytes > SPILL_BODY_BYTES and other_bytes > SPILL_TOTAL_BYTES):
            self._write_to_file(data)
        else:
            self._data += data

    def replace(self, data: bytes) -> None:
        if not self._original:
            self._original, self._file = (self._file, self._data, self.size_bytes), None
        self._discard_data()
        self.append(data)

    def restore_original(self) -> None:
        """Undo every `replace`."""
        if self._original:
            self._discard_data()
            (self._file, self._data, self.size_bytes), self._original = self._original, None

    def get_view(self) -> bytearray | mmap:
        """Return the content. Do not keep the result: a mapping keeps the file's pages in memory."""
        return mmap(self._file.fileno(), 0, access=ACCESS_READ) if self._file and self.size_bytes else self._data

    def decode[T](self, schema: type[T]) -> T:
        data = self.get_view()
        if not self._is_depth_checked:  # once per request: `replace` receives only the gateway's own encoding
            check_body_depth(data)
            self._is_depth_checked = True
        return decode_json(data, schema)

    def get_part(self, start: int = 0, stop: int | None = None) -> BodyPart:
        stop = self.size_bytes if stop is None else stop
        return FilePart(self._file, start, stop) if self._file else memoryview(self._data)[start:stop]

    def _reserve_capacity(self, size_bytes: int) -> None:
        gateway, limits = self._gateway, self._gateway.config.limits
        if size_bytes > limits.max_body_bytes:
            cause = f"The body is larger than {format_size(limits.max_body_bytes)}."
            raise HttpError(413, f"{cause} Send a smaller body, or increase limits.body.", "body_too_large")
        total_bytes = gateway.buffered_body_bytes + size_bytes - self._reserved_bytes
        if total_bytes > limits.max_buffered_bytes and total_bytes > limits.max_body_bytes:
            cause = f"The bodies of all open requests would exceed {format_size(limits.max_buffered_bytes)}."
            raise HttpError(503, f"{cause} Retry later, or increase limits.waitingBodies.", "overloaded")
        gateway.buffered_body_bytes, self._reserved_bytes = total_bytes, size_bytes

    def _release_capacity(self, _: object) -> None:
        self._gateway.buffered_body_bytes -= self._reserved_bytes
        self.restore_original()
        self._discard_data()

    def _write_to_file(self, data: bytes) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.writelines((self._data, data))
            self._file.flush()
        except OSError as error:
            cause = f"Many large bodies are open, and this one cannot be written to a temporary file: {error.strerror}."
            remedy = "Retry later, or set TMPDIR to a directory with free space."
            raise HttpError(503, f"{cause} {remedy}", "overloaded") from None
        self._data.clear()

    def _discard_data(self) -> None:
        file, self._file, self._data, self.size_bytes = self._file, None, bytearray(), 0
        if file:
            with suppress(OSError):  # on a full disk, the final flush fails again
                file.close()


async def read_body(gateway: Gateway, request: web.Request) -> RequestBody:
    content, timeout_s = request.content, gateway.config.limits.stall_timeout_s
    body = RequestBody(gateway, request.content_length or 0)
    try:
        while not content.at_eof():
            if not (chunk := content.read_nowait()):
                async with asyncio.timeout(timeout_s):
                    chunk = await content.readany()
            body.append(chunk)
    except web.RequestPayloadError:
        raise HttpError(400, "The body does not match its Content-Encoding or Transfer-Encoding.", "bad_body") from None
    except TimeoutError:
        message = f"The client sent no body data for {timeout_s:g} s (limits.stall)."
        raise HttpError(408, message, "client_stalled") from None
    return body


async def read_json[T](gateway: Gateway, request: web.Request, schema: type[T]) -> T:
    return (await read_body(gateway, request)).decode(schema)
