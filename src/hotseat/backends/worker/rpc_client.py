"""The pool's side of the RPC protocol: calls with timeouts, which fail with the exit reason when the worker dies."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

from hotseat.backends.worker.deadline import CallDeadline
from hotseat.backends.worker.errors import RemoteTraceback, SerializationError, WorkerUnusable
from hotseat.backends.worker.protocol import PREEMPTION_SIGNAL, MessageKind, WorkerHandle
from hotseat.backends.worker.serialization import Frames, deserialize, serialize
from hotseat.errors import Error, JobNotStarted, WorkerLost

log = logging.getLogger("hotseat")

EXIT_TIMEOUT_S = 5.0


class SerializedCall[R](NamedTuple):
    """A function and its arguments. `R` is the function's return type."""

    frames: Frames


def serialize_call[*Args, R](description: str, function: Callable[[*Args], R], *args: *Args) -> SerializedCall[R]:
    """Serialize `function(*args)`. `description` names the call's contents in a `SerializationError`."""
    return SerializedCall(serialize((function, args), description))


class CallListener(Protocol):
    """Handles the messages that a worker sends during a call."""

    def report_progress(self, value: object) -> None: ...

    def yield_if_preempted(self) -> bool:
        """Yield the call's lease if preemption is requested, and return whether it was paused."""

    def release_run_slot(self) -> None: ...

    def record_memory_change(self) -> None: ...


class RpcClient:
    def __init__(self, worker: WorkerHandle) -> None:
        self.worker = worker
        self.exit_reason: str | None = None  # set once the worker has exited or is being killed
        self._exited = threading.Event()
        self._call_lock = threading.Lock()

    def monitor_exit(self, on_exit: Callable[[], None]) -> None:
        """Block until the worker exits. Calls in flight fail only after `on_exit`, so no retry can use the worker."""
        exit_reason = self.worker.wait_for_exit()
        self.exit_reason = self.exit_reason or exit_reason
        try:
            on_exit()
        finally:
            self._exited.set()
            with self._call_lock:
                self.worker.transport.close()

    def call[R](
        self,
        call: SerializedCall[R],
        activity: str,
        deadline: CallDeadline | None = None,
        listener: CallListener | None = None,
    ) -> R:
        """Run `call` in the worker. `activity`, such as "loading chat", describes it in a `WorkerLost`."""
        deadline = deadline or CallDeadline()
        transport = self.worker.transport
        has_started = False
        with self._call_lock:
            try:
                transport.send(MessageKind.CALL, call.frames, deadline.get_remaining_s())
                while True:
                    kind, frames = transport.receive(deadline.get_remaining_s())
                    if kind is MessageKind.RETURN or kind is MessageKind.RAISE:
                        break
                    has_started = True
                    if kind is MessageKind.PROGRESS and listener:
                        _report_progress(listener, frames)
                        deadline.record_progress()
                    elif kind is MessageKind.RELEASE_RUN_SLOT and listener:
                        listener.release_run_slot()
                    elif kind is MessageKind.MEMORY_CHANGED and listener:
                        listener.record_memory_change()
                    elif kind is MessageKind.YIELD:
                        outcome = self._yield_lease(listener, deadline)
                        transport.send(MessageKind.RESUME, serialize(outcome, "the result of give_way()"))
            except EOFError:
                self.wait_for_exit()
                raise (WorkerLost if has_started else JobNotStarted)(self.describe_exit(activity)) from None
            except TimeoutError:
                self.kill(f"was killed for exceeding {deadline.description}")
                raise WorkerLost(self.describe_exit(activity)) from None
            except BaseException as error:
                self.kill(f"was killed because {error!r} interrupted its call")
                raise
        if kind is MessageKind.RAISE:
            remote_error = self._deserialize_error(frames)
            if isinstance(remote_error, WorkerUnusable):
                self.kill("could no longer use the GPU")
            raise remote_error
        result: R = deserialize(frames, "the result")
        return result

    def signal_preemption(self) -> None:
        self.worker.write_signal(b"%d\n" % PREEMPTION_SIGNAL)

    def signal_cancellation(self, job_number: int) -> None:
        self.worker.write_signal(b"%d\n" % job_number)

    def describe_exit(self, activity: str) -> str:
        return f"Worker {self.worker.pid} {self.exit_reason} while {activity}."

    def stop(self) -> None:
        """Make an idle worker exit normally, so that it flushes its files. Kill a busy one."""
        if not self._call_lock.acquire(blocking=False):
            self.worker.kill()
            return
        try:
            with suppress(EOFError):
                self.worker.transport.send(MessageKind.STOP)
        finally:
            self._call_lock.release()

    def kill(self, exit_reason: str) -> None:
        self.exit_reason = self.exit_reason or exit_reason
        self.worker.kill()
        self._exited.wait()

    def wait_for_exit(self) -> None:
        """Kill the worker if it has not exited after `EXIT_TIMEOUT_S`."""
        if not self._exited.wait(EXIT_TIMEOUT_S):
            self.kill("stopped responding and was killed")

    def _yield_lease(self, listener: CallListener | None, deadline: CallDeadline) -> bool | Exception:
        paused_at_s = time.monotonic()
        self._call_lock.release()  # for the nested calls that offload and restore the worker's model
        try:
            return listener.yield_if_preempted() if listener else False
        except Exception as error:
            return error
        finally:
            self._call_lock.acquire()
            deadline.exclude_pause(paused_at_s)

    def _deserialize_error(self, frames: Frames) -> BaseException:
        traceback_text = bytes(frames[0]).decode().rstrip()
        try:
            error: BaseException = deserialize(frames[1:], "the exception")
        except SerializationError:
            error = Error(f"The worker raised an exception that cannot be pickled. {traceback_text}")
        error.__cause__ = RemoteTraceback(f"in worker {self.worker.pid}\n{traceback_text}")
        return error


def _report_progress(listener: CallListener, frames: Frames) -> None:
    try:
        listener.report_progress(deserialize(frames, "the progress value"))
    except Exception:
        log.exception("on_progress raised an exception. The job continues.")
