"""What the kernel knows about a TCP connection, beyond what asyncio exposes."""

import asyncio
import socket
import struct
import sys
from contextlib import suppress

_BYTES_ACKED_OFFSET = 120  # of `tcpi_bytes_acked` in Linux's `struct tcp_info`


def get_acknowledged_bytes(transport: asyncio.BaseTransport) -> int:
    """Return a counter of the bytes that the peer has acknowledged, or 0 if the system does not report it."""
    if sys.platform == "linux" and (raw_socket := transport.get_extra_info("socket")):
        try:
            info = raw_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED_OFFSET + 8)
        except OSError:
            return 0
        return int.from_bytes(info[_BYTES_ACKED_OFFSET:], sys.byteorder)
    return 0


def has_socket_error(transport: asyncio.BaseTransport) -> bool:
    raw_socket = transport.get_extra_info("socket")
    return bool(raw_socket and raw_socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))


def reset_connection(transport: asyncio.Transport) -> None:
    """Close with a TCP reset, which the peer cannot mistake for the end of the data."""
    if raw_socket := transport.get_extra_info("socket"):
        with suppress(OSError):
            raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()
