"""Runs a granted job in the worker that holds its model."""

import time
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from hotseat.backends.worker import model_runner
from hotseat.backends.worker.cancellation import CancellationForwarder
from hotseat.backends.worker.deadline import CallDeadline, TimeoutOption
from hotseat.backends.worker.measured_model import ModelMeasurement
from hotseat.backends.worker.rpc_client import serialize_call
from hotseat.backends.worker.script_pickling import compact_function
from hotseat.backends.worker.worker_group import WorkerRecord
from hotseat.core import Replica, Request
from hotseat.errors import WorkerLost
from hotseat.lease.controller import LeaseController


class JobTimeouts(NamedTuple):
    """In seconds. The fields have the names of the public options."""

    run_timeout: float | None
    progress_timeout: float | None
    cancel_timeout: float | None


class WorkerJobRunner:
    """Runs one job: call either `run_function` or `run_generator`, once. It is the `CallListener` of its calls."""

    def __init__(
        self,
        lease: LeaseController,
        worker: WorkerRecord,
        timeouts: JobTimeouts,
        on_finished: Callable[[WorkerRecord, Replica, ModelMeasurement | None], None],
    ) -> None:
        self._lease = lease
        self._worker = worker
        self._on_finished = on_finished
        self._deadline = CallDeadline(
            TimeoutOption("run_timeout", timeouts.run_timeout),
            TimeoutOption("progress_timeout", timeouts.progress_timeout),
        )
        self._has_memory_changed = False
        worker.job_count += 1
        worker.record_state_change()
        lease.is_holder_remote = True
        lease.request.on_update = self._forward_preemption
        self._forward_preemption(lease.request)
        self._cancellation = CancellationForwarder(lease, worker.client, worker.job_count, timeouts.cancel_timeout)

    def run_function(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            return self._call_worker(model_runner.run_job, self._worker.job_count, compact_function(function), args)
        finally:
            self._finish_job()

    def run_generator(self, function: Callable[..., Iterable[Any]], args: tuple[Any, ...]) -> Generator[Any]:
        with ExitStack() as cleanup:
            cleanup.callback(self._finish_job)
            self._call_worker(model_runner.open_stream, self._worker.job_count, function, args)
            cleanup.callback(self._close_stream)
            while items := self._call_worker(model_runner.read_stream_item):
                yielded_at_s = time.monotonic()
                try:
                    yield items[0]
                finally:
                    self._deadline.exclude_pause(yielded_at_s)

    def report_progress(self, value: object) -> None:
        self._lease.report_progress(value)

    def yield_if_preempted(self) -> bool:
        return self._lease.yield_if_preempted()

    def release_run_slot(self) -> None:
        self._lease.release_run_slot()

    def record_memory_change(self) -> None:
        self._has_memory_changed = True

    def _close_stream(self) -> None:
        if not self._worker.client.exit_reason:
            self._call_worker(model_runner.close_stream)

    def _call_worker[*Args, R](self, function: Callable[[*Args], R], *args: *Args) -> R:
        call = serialize_call("the job's function or arguments", function, *args)
        return self._worker.client.call(call, f"running {self._lease.request.spec.name}", self._deadline, self)

    def _forward_preemption(self, request: Request) -> None:
        if request.get_lease().preemptor:
            self._worker.client.signal_preemption()

    def _finish_job(self) -> None:
        self._cancellation.close()
        request = self._lease.request
        request.on_update = None  # a reference cycle would keep a large result alive until the next collection
        self._worker.record_state_change()
        replica, measurement = request.get_lease().replicas[0], None
        # A `WeightOffloader` has measured the job's peak memory. The result is no longer in the worker by now.
        if self._has_memory_changed or replica.model.is_divisible:
            with suppress(WorkerLost):
                call = serialize_call("the measurement request", model_runner.measure_model, self._has_memory_changed)
                measurement = self._worker.client.call(call, f"measuring {replica.model.name}")
        if not self._worker.client.exit_reason:
            self._on_finished(self._worker, replica, measurement)
