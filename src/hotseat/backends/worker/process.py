"""A worker process on this machine.

It is never a fork of the program, which could inherit a CUDA context, nor a child of multiprocessing's spawn, which
runs the user's script again. Its standard input carries one line of settings, and then the signals.
"""

import json
import os
import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from hotseat.backends.worker.launcher import WorkerLauncher
from hotseat.backends.worker.transport import SocketTransport
from hotseat.memory.process_meter import MemoryAccount, ProcessMeter
from hotseat.system import sockets
from hotseat.system.process_tree import format_exit_status

_SEND_BUFFER_BYTES = 1 << 20  # lets both sides copy a large array concurrently


class LocalWorker:
    """The `WorkerHandle` of a child process."""

    def __init__(self, launcher: WorkerLauncher, meter: ProcessMeter, inherited_descriptors: Sequence[int]) -> None:
        parent_socket, self._child_socket = socket.socketpair()
        for endpoint in (parent_socket, self._child_socket):
            endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self.transport = SocketTransport(parent_socket)
        socket_descriptors = sockets.get_inheritance_options(self._child_socket).get("pass_fds", ())
        read_descriptor, write_descriptor = os.pipe()
        self._stdin = os.fdopen(write_descriptor, "wb", buffering=0)
        try:
            self._launch = launcher.start_process(read_descriptor, [*socket_descriptors, *inherited_descriptors])
        finally:
            os.close(read_descriptor)
        self._process = self._launch.process
        self.pid = self._process.popen.pid
        self._stdin_lock = threading.Lock()
        self._meter = meter
        self._account = MemoryAccount(self._process.list_processes, activity=1)
        open_worker_account(meter, self._account)
        settings = [sockets.export_socket(self._child_socket, self.pid), sys.argv, os.environ.get("PYTHONPATH")]
        self.write_signal(json.dumps(settings).encode() + b"\n")

    def write_signal(self, line: bytes) -> None:
        with self._stdin_lock, suppress(OSError, ValueError):  # the worker has exited, which `wait_for_exit` reports
            self._stdin.write(line)

    def confirm_start(self) -> bool:
        return self._launch.confirm_start()

    def kill(self) -> None:
        self._process.popen.kill()

    def wait_for_exit(self) -> str:
        returncode = self._process.popen.wait()
        self.transport.shutdown()
        self._child_socket.close()
        self._meter.close_account(self._account, partial(self._process.stop, 0))
        with self._stdin_lock:
            self._stdin.close()
        self._launch.record_exit()
        return format_exit_status(returncode)


def open_worker_account(meter: ProcessMeter, account: MemoryAccount) -> None:
    """Start metering a worker. The meter opens an account at its first transition, so run an empty one."""
    meter.begin_transition(account)
    meter.end_transition(account)
