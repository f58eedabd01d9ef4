"""Finds free TCP ports, and the processes that listen on a port."""

import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_TCP_LISTEN_STATE = "0A"  # as /proc/net/tcp writes it


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(processes: Sequence[psutil.Process], host: str, port: int) -> bool | None:
    """Return whether one of `processes` listens on `host` and `port`. None: unknown, because access was denied."""
    if sys.platform == "linux" and ":" not in host and _is_listening_on_ipv4(processes, host, port):
        return True
    is_access_denied = False
    addresses = {(ip, port) for ip in (host, f"::ffff:{host}", "0.0.0.0", "::")}
    for process in processes:
        try:
            connections = process.net_connections("tcp")
            if any(connection.status == "LISTEN" and connection.laddr in addresses for connection in connections):
                return True
        except psutil.AccessDenied:
            is_access_denied = True
        except psutil.NoSuchProcess:
            pass
    return None if is_access_denied else False


def _is_listening_on_ipv4(processes: Sequence[psutil.Process], host: str, port: int) -> bool:
    """Check the common case. psutil reads every connection of the machine, which would slow each load."""
    addresses = {f"{ip:08X}:{port:04X}" for ip in (0, int.from_bytes(socket.inet_aton(host), sys.byteorder))}
    socket_names = set()
    with suppress(OSError), Path("/proc/net/tcp").open("rb", buffering=256) as table:
        next(table, None)
        for fields in (line.decode().split() for line in table):
            local_address, state, inode = fields[1], fields[3], fields[9]
            if state != _TCP_LISTEN_STATE:  # listening sockets come first
                break
            if local_address in addresses:
                socket_names.add(f"socket:[{inode}]")
    for process in processes:
        with suppress(OSError):
            if socket_names.intersection(str(link.readlink()) for link in Path(f"/proc/{process.pid}/fd").iterdir()):
                return True
    return False
