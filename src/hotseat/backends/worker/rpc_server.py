"""The worker's side of the RPC protocol: runs the calls that it receives."""

import io
import threading
import traceback
from contextlib import closing, suppress
from typing import Any, ClassVar

from hotseat.backends.worker.errors import SerializationError
from hotseat.backends.worker.protocol import PREEMPTION_SIGNAL, MessageKind, MessageTransport
from hotseat.backends.worker.serialization import Frames, deserialize, serialize
from hotseat.system.torch_runtime import synchronize_devices


class RpcServer:
    current: ClassVar["RpcServer"]  # the one that serves in this process, for the calls that it runs

    def __init__(self, transport: MessageTransport) -> None:
        # Only a hint, which may remain from an earlier job: the pool knows whether a preemptor still waits.
        self.is_preemption_requested = False
        self.cancelled_job_number = 0  # jobs count from 1
        self._transport = transport
        self._send_lock = threading.Lock()

    def serve(self, signal_stream: io.RawIOBase) -> None:
        """Serve until STOP or disconnection."""
        RpcServer.current = self
        threading.Thread(target=self._read_signals, args=(signal_stream,), name="hotseat-signals", daemon=True).start()
        with closing(self._transport), suppress(EOFError):
            self._serve_calls()

    def report_progress(self, value: object) -> None:
        self.send_message(MessageKind.PROGRESS, serialize(value, "the progress value", is_for_worker=False))

    def yield_lease(self) -> bool:
        """Serve nested calls until the pool resumes the job, and return whether its lease was paused."""
        self.is_preemption_requested = False
        synchronize_devices()
        self.send_message(MessageKind.YIELD)
        outcome: bool | Exception = deserialize(self._serve_calls(), "the result of give_way()")
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def send_message(self, kind: MessageKind, frames: Frames = ()) -> None:
        with self._send_lock:
            self._transport.send(kind, frames)

    def _read_signals(self, stream: io.RawIOBase) -> None:
        pending = b""
        while chunk := stream.read(4096):  # not by line: each read would wait for the GIL that a busy job holds
            *lines, pending = (pending + chunk).split(b"\n")
            for number in map(int, lines):
                if number == PREEMPTION_SIGNAL:
                    self.is_preemption_requested = True
                else:
                    self.cancelled_job_number = max(number, self.cancelled_job_number)

    def _serve_calls(self) -> Frames:
        """Return the frames of the first message that is not a call."""
        while True:
            kind, frames = self._transport.receive()
            if kind is not MessageKind.CALL:
                return frames
            self.send_message(MessageKind.STARTED)
            frames = list(frames)
            self.send_message(*_run_call(frames))


def _run_call(frames: list[Any]) -> tuple[MessageKind, Frames]:
    """Return the reply to a call."""
    try:
        function, args = deserialize(frames, "the function or arguments sent to the worker")
        frames.clear()  # a model's buffers must be freed as soon as its weights have moved
        return MessageKind.RETURN, serialize(function(*args), "the result", is_for_worker=False)
    except BaseException as error:
        traceback_text = "".join(traceback.format_exception(error)).encode(errors="backslashreplace")
        try:
            return MessageKind.RAISE, [traceback_text, *serialize(error, "the exception", is_for_worker=False)]
        except SerializationError:
            return MessageKind.RAISE, [traceback_text]
