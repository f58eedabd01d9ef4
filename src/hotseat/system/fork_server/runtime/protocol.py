"""Messages to and from a fork server: JSON objects on a Unix socket, which may carry file descriptors."""

from __future__ import annotations

import json
import socket
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .linux import adopt_orphans

MAX_DESCRIPTOR_COUNT = 253  # the kernel's limit for one message

_HEADER_BYTES = 4
_RLIMIT_LOCKS = 10  # marks a process tree, and `resource` has no name for it
_fork_lock = threading.Lock()  # being a subreaper is a property of the whole process


def send_message(connection: socket.socket, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    body = json.dumps(message).encode()
    socket.send_fds(connection, [len(body).to_bytes(_HEADER_BYTES, "big")], descriptors)
    connection.sendall(body, socket.MSG_NOSIGNAL)


def receive_message(connection: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Raise `ConnectionError` if the peer has closed the connection."""
    header, descriptors, _, _ = socket.recv_fds(connection, _HEADER_BYTES, MAX_DESCRIPTOR_COUNT)
    body, body_bytes = b"", int.from_bytes(header, "big")
    while len(body) < body_bytes and (chunk := connection.recv(body_bytes - len(body))):
        body += chunk
    if not header or len(body) < body_bytes:
        raise ConnectionError("its connection closed")
    return json.loads(body), descriptors


def request_fork(
    connection: socket.socket,
    settings: dict[str, Any],
    variables: Mapping[str, str | None],
    descriptors: Mapping[int, int],
    starts_session: bool,
) -> dict[str, Any]:
    """Return the reply of a fork server that descends from this process. Its `pid` is a child of this process.

    `variables` are changes to the fork server's environment. `descriptors` maps each descriptor number of the child
    to a descriptor of this process. The child inherits this process's working directory and resource limits.
    """
    import resource  # Windows has none

    limits = {value for name, value in vars(resource).items() if name.startswith("RLIMIT_")} | {_RLIMIT_LOCKS}
    request = {
        "settings": {**settings, "descriptors": list(descriptors)},
        "variables": dict(variables),
        "descriptors": list(descriptors),
        "starts_session": starts_session,
        "directory": str(Path.cwd()),
        "limits": [(limit, resource.getrlimit(limit)) for limit in limits],
    }
    with _fork_lock, adopt_orphans():
        send_message(connection, request, list(descriptors.values()))
        return receive_message(connection)[0]
