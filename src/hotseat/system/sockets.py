"""Passes a socket to a child process."""

import base64
import socket
import sys
from typing import Any


def get_inheritance_options(sock: socket.socket) -> dict[str, Any]:
    """Return the `subprocess.Popen` options that let the child inherit `sock`."""
    return {} if sys.platform == "win32" else {"pass_fds": [sock.fileno()]}


def export_socket(sock: socket.socket, pid: int) -> str:
    """Return the handle that the child process `pid` must pass to `import_socket`."""
    if sys.platform == "win32":
        return base64.b64encode(sock.share(pid)).decode()
    return str(sock.fileno())


def import_socket(handle: str) -> socket.socket:
    if sys.platform == "win32":
        sock = socket.fromshare(base64.b64decode(handle))
    else:
        sock = socket.socket(fileno=int(handle))
    sock.set_inheritable(False)
    return sock
