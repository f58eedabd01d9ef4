"""The functions that a pool calls in a worker: the transitions of the worker's one model, and the jobs on it."""

import gc
import os
import traceback
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any, NamedTuple

from hotseat.backends.inprocess.model_source import ModelSource
from hotseat.backends.worker.child_pickling import pickle_script_definitions_by_value
from hotseat.backends.worker.errors import WorkerUnusable
from hotseat.backends.worker.measured_model import (
    MIN_GROWTH_BYTES_FOR_GC,
    DeviceAssignment,
    MeasuredModel,
    ModelMeasurement,
)
from hotseat.backends.worker.memory_meter import WorkerMemoryMeter, get_gpu_tensor_bytes
from hotseat.backends.worker.protocol import MessageKind
from hotseat.backends.worker.rpc_server import RpcServer
from hotseat.errors import Cancelled
from hotseat.lease.context import LeaseHolder, current_holder
from hotseat.lease.lazy_result import reject_lazy_result
from hotseat.system.random_state import RandomStateKeeper
from hotseat.system.torch_runtime import free_cached_memory, list_active_devices, synchronize_devices


class ResidualMemory(NamedTuple):
    """What a worker holds once its model is unloaded."""

    leaked_bytes: int  # by all the models and jobs that it has had
    has_gpu_context: bool


class _LeaseProxy(LeaseHolder):
    """Forwards the calls of a job to its lease, which is in the pool's process."""

    def __init__(self, server: RpcServer) -> None:
        self._server = server

    def raise_if_cancelled(self) -> None:
        if _job_number == self._server.cancelled_job_number:
            raise Cancelled("The job was cancelled.")

    def release_run_slot(self) -> None:
        if _job_number is not None:
            _release_cached_gpu_memory()  # for the job that takes the slot
            self._server.send_message(MessageKind.RELEASE_RUN_SLOT)

    def yield_if_preempted(self) -> bool:
        if not self._server.is_preemption_requested:
            return False
        random_state = RandomStateKeeper()  # the model's `park` and `wake` run in this process during the pause
        random_state.save_state()
        has_paused = self._server.yield_lease()
        if has_paused:
            random_state.restore_state()
        return has_paused

    def report_progress(self, value: object) -> None:
        self._server.report_progress(value)


_meter: WorkerMemoryMeter
_empty_worker_bytes = 0  # what the worker held before its first model
_has_counted_gpu_context = False  # in `_empty_worker_bytes`
_loaded_model: MeasuredModel | None = None
_job_number: int | None = None  # of the running job
_open_stream: Generator[Any, None, None]


def prepare_worker() -> None:
    """Call this before the initializer is deserialized, since that imports libraries."""
    global _meter
    _meter = WorkerMemoryMeter()
    current_holder.set(_LeaseProxy(RpcServer.current))
    pickle_script_definitions_by_value(os.getpid())


def initialize_worker(initializer: Callable[..., object] | None, args: tuple[Any, ...]) -> None:
    global _empty_worker_bytes
    if initializer:
        initializer(*args)
    _empty_worker_bytes = _measure_worker_bytes()


def load_model(
    name: str, source: ModelSource, assignment: DeviceAssignment, has_declared_size: bool, stays_offloaded: bool
) -> ModelMeasurement:
    global _loaded_model
    # An instance arrives with this call, so it is already in memory.
    initial_ram_bytes = _empty_worker_bytes if source.load is None else None
    _loaded_model = MeasuredModel(name, source, assignment, has_declared_size, _meter, initial_ram_bytes)
    _loaded_model.load()
    # A torch model's size decides its grant, so it is restored by a separate call.
    return (
        _loaded_model.get_measurement() if stays_offloaded or _loaded_model.instance.offloader else restore_model(None)
    )


def restore_model(granted_bytes: int | None) -> ModelMeasurement:
    _get_loaded_model().restore(granted_bytes)
    return _get_loaded_model().get_measurement()


def offload_model(retained_bytes: int) -> ModelMeasurement:
    _get_loaded_model().offload(retained_bytes)
    return _get_loaded_model().get_measurement()


def measure_model(measures_growth: bool) -> ModelMeasurement:
    if measures_growth:
        _get_loaded_model().measure_growth()
    return _get_loaded_model().get_measurement()


def unload_model() -> ResidualMemory:
    global _loaded_model, _empty_worker_bytes, _has_counted_gpu_context
    model, _loaded_model = _loaded_model, None
    try:
        if model:
            model.instance.unload()
    finally:
        del model
        _release_cached_gpu_memory()
    if (held_bytes := _measure_worker_bytes()) > _empty_worker_bytes + MIN_GROWTH_BYTES_FOR_GC:
        gc.collect()
        _release_cached_gpu_memory()
        held_bytes = _measure_worker_bytes()
    if not _has_counted_gpu_context and list_active_devices():  # a new worker would allocate that again
        _empty_worker_bytes, _has_counted_gpu_context = held_bytes, True
    return ResidualMemory(held_bytes - _empty_worker_bytes, _has_counted_gpu_context)


def run_job(job_number: int, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    global _job_number
    _job_number = job_number
    try:
        result = function(_get_loaded_model().instance.model, *args)
        reject_lazy_result(result)
    except BaseException as error:
        _finish_job(error)
        raise
    _finish_job(None)
    return result


def open_stream(job_number: int, function: Callable[..., Iterable[Any]], args: tuple[Any, ...]) -> None:
    global _job_number, _open_stream
    _job_number, _open_stream = job_number, _generate_items(function, args)


def read_stream_item() -> list[Any]:
    """Return a list of the next item, or an empty list at the end of the stream."""
    return list(islice(_open_stream, 1))


def close_stream() -> None:
    _open_stream.close()


def _generate_items(function: Callable[..., Iterable[Any]], args: tuple[Any, ...]) -> Generator[Any, None, None]:
    try:
        yield from function(_get_loaded_model().instance.model, *args)
    except BaseException as error:
        _finish_job(error)
        raise
    _finish_job(None)


def _get_loaded_model() -> MeasuredModel:
    assert _loaded_model
    return _loaded_model


def _finish_job(error: BaseException | None) -> None:
    global _job_number
    _job_number = None
    if error:
        # The traceback's frames reference the activations, which must be freed before the next job starts.
        traceback.clear_frames(error.__traceback__)
    _release_cached_gpu_memory()
    if _loaded_model and _loaded_model.instance.offloader:
        _loaded_model.instance.offloader.record_use(error)
    if _loaded_model and _loaded_model.may_have_grown():
        RpcServer.current.send_message(MessageKind.MEMORY_CHANGED)


def _release_cached_gpu_memory() -> None:
    """A job in another process cannot use the memory that torch has cached in this one."""
    try:
        synchronize_devices()
        free_cached_memory()
    except RuntimeError as error:
        raise WorkerUnusable(f"The worker's GPU context failed, so the worker is replaced: {error}") from error


def _measure_worker_bytes() -> int:
    return _meter.measure_host_bytes() + get_gpu_tensor_bytes()
