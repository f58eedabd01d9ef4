"""The RPC protocol between a pool and a worker, independent of the transport.

The pool sends CALL, the worker replies STARTED, and the pool receives until RETURN or RAISE. In between, the worker may
send PROGRESS, RELEASE_RUN_SLOT, MEMORY_CHANGED or YIELD. After YIELD it serves nested calls, such as the offload of its
model, until it receives RESUME.

Signals have their own stream, so that they arrive during a call. Each is a line with a number: `PREEMPTION_SIGNAL`, or
the number of the job that is cancelled.
"""

from enum import IntEnum
from typing import Protocol

from hotseat.backends.worker.serialization import Frames

PREEMPTION_SIGNAL = 0


class MessageKind(IntEnum):
    CALL = 0
    STARTED = 1
    PROGRESS = 2
    YIELD = 3
    RESUME = 4
    RETURN = 5
    RAISE = 6
    STOP = 7
    RELEASE_RUN_SLOT = 8
    MEMORY_CHANGED = 9


class MessageTransport(Protocol):
    """One end of a connection. Its methods raise EOFError once the peer is gone, and TimeoutError after `timeout_s`."""

    def send(self, kind: MessageKind, frames: Frames = (), timeout_s: float | None = None) -> None: ...

    def receive(self, timeout_s: float | None = None) -> tuple[MessageKind, Frames]: ...

    def close(self) -> None:
        """Called once the worker has exited, and never during `send` or `receive`."""


class WorkerHandle(Protocol):
    """A local or remote process that runs an `RpcServer` on the other end of `transport`."""

    @property
    def pid(self) -> int: ...

    @property
    def transport(self) -> MessageTransport: ...

    def write_signal(self, line: bytes) -> None:
        """Write to the signal stream, without waiting for the running call."""

    def confirm_start(self) -> bool:
        """Called after the initializer. False: its warm start was not valid, and it must be replaced."""

    def kill(self) -> None:
        """Kill the process. Do nothing if it has already exited."""

    def wait_for_exit(self) -> str:
        """Block until its process tree is gone, and return the exit reason: "was killed by SIGSEGV". Called once."""
