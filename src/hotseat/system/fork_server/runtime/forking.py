"""Forks children that the requesting process adopts."""

from __future__ import annotations

import fcntl
import os
import resource
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .environment import set_variables
from .preloading import fork_process
from .protocol import send_message


def fork_child(connection: socket.socket, request: dict[str, Any], descriptors: Sequence[int]) -> bool:
    """Answer `request_fork`, and return True in the child.

    The child is forked by an intermediate process, whose exit makes the kernel reparent it to the requester.
    """
    own_socket, child_socket = socket.socketpair()
    if not (intermediate_pid := fork_process()):
        own_socket.close()
        connection.close()
        try:
            if fork_process():
                os._exit(0)
            _inherit_from_requester(request)
        except OSError:
            os._exit(1)
        with child_socket:
            child_socket.send(str(os.getpid()).encode())
            if not child_socket.recv(1):  # the fork server died, so the requester does not know of this child
                os._exit(1)
        _move_descriptors(descriptors, request["descriptors"])
        return True
    child_socket.close()
    for descriptor in descriptors:
        os.close(descriptor)
    with own_socket:
        os.waitpid(intermediate_pid, 0)
        if pid_text := own_socket.recv(16):
            send_message(connection, {"pid": int(pid_text)})
            own_socket.send(b"1")
        else:
            send_message(connection, {"error": "fork(2) failed"})
    return False


def _inherit_from_requester(request: dict[str, Any]) -> None:
    if request["starts_session"]:
        os.setsid()
    os.chdir(request["directory"])
    set_variables(request["variables"])
    for limit, values in request["limits"]:
        with suppress(OSError, ValueError):
            resource.setrlimit(limit, values)


def _move_descriptors(descriptors: Sequence[int], target_numbers: Sequence[int]) -> None:
    # A target number may be in use by a descriptor that has yet to move.
    copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(target_numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for index, copy in enumerate(copies):
        os.dup2(copy, target_numbers[index])
        os.close(copy)
