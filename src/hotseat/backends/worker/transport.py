"""The message transport over a stream socket.

A large buffer is copied from the sender's object directly into the memory that the receiver's object will own. That is
faster than shared memory, whose small pages each fault twice, and a killed process leaks nothing.
"""

import socket
import struct
from contextlib import suppress
from typing import Any

from hotseat.backends.worker.protocol import MessageKind
from hotseat.backends.worker.serialization import OUT_OF_BAND_BYTES, Frames
from hotseat.system.huge_pages import HUGE_PAGE_BYTES, allocate_buffer

_MESSAGE_KINDS = tuple(MessageKind)  # by value; indexing is much faster than calling the enum
_HEADER = struct.Struct("<BI")  # the message kind and the frame count; the size of each frame follows


class SocketTransport:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._reader = connection.makefile("rb")
        connection.setblocking(True)  # overrides `socket.setdefaulttimeout`
        self._timeout_s: float | None = None

    def send(self, kind: MessageKind, frames: Frames = (), timeout_s: float | None = None) -> None:
        header = struct.pack(f"<BI{len(frames)}Q", kind, len(frames), *map(len, frames))
        is_first_frame_small = frames and len(frames[0]) < OUT_OF_BAND_BYTES
        buffers = [header + frames[0], *frames[1:]] if is_first_frame_small else [header, *frames]
        try:
            self._set_timeout(timeout_s)
            for buffer in buffers:
                self._socket.sendall(buffer)
        except ConnectionError as error:
            raise EOFError from error

    def receive(self, timeout_s: float | None = None) -> tuple[MessageKind, Frames]:
        try:
            self._set_timeout(timeout_s)
            kind, frame_count = _HEADER.unpack(self._read_exactly(_HEADER.size))
            if not frame_count:
                return _MESSAGE_KINDS[kind], ()
            frame_sizes = struct.unpack(f"<{frame_count}Q", self._read_exactly(8 * frame_count))
            return _MESSAGE_KINDS[kind], [self._read_exactly(size_bytes) for size_bytes in frame_sizes]
        except ConnectionError as error:
            raise EOFError from error

    def shutdown(self) -> None:
        """Unblock `send` and `receive`, even if a child of the peer has inherited the other end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

    def _set_timeout(self, timeout_s: float | None) -> None:
        if self._reader.closed:
            raise EOFError
        if timeout_s != self._timeout_s:
            self._timeout_s = timeout_s
            self._socket.settimeout(timeout_s)

    def _read_exactly(self, size_bytes: int) -> Any:
        buffer = allocate_buffer(size_bytes) if size_bytes >= HUGE_PAGE_BYTES else bytearray(size_bytes)
        if self._reader.readinto(buffer) < size_bytes:
            raise EOFError
        return buffer
