"""Serializes values for another process: a script's functions by value, and large buffers without a copy."""

import ctypes
import io
import marshal
import pickle
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

from hotseat.backends.worker.deferred_pickling import DeferredPickler, evaluate_deferred
from hotseat.backends.worker.errors import SerializationError
from hotseat.backends.worker.script_pickling import DEFINITION_TYPES, is_script_module, reduce_script_definition
from hotseat.backends.worker.shared_objects import SharedObjectSet

# A pickle, followed by its out-of-band buffers. Those are views of the serialized objects, not copies.
type Frames = Sequence[Any]

OUT_OF_BAND_BYTES = 1 << 16
# Every call contains their functions, and checking each time that those are importable would double its cost.
_IMPORTABLE_MODULE_PREFIXES = ("hotseat.", "cloudpickle.")


def serialize(
    value: object, description: str, *, is_for_worker: bool = True, shared_objects: SharedObjectSet | None = None
) -> Frames:
    """Pickle `value`. `description` names it in a `SerializationError`.

    The locks, semaphores and queues in it are added to `shared_objects`.
    """
    if value is None or type(value) in (bool, int, float):  # creating a pickler costs more than a trivial job
        return [pickle.dumps(value)]
    file = io.BytesIO()
    out_of_band_buffers: list[memoryview] = []

    def collect_large_buffer(buffer: pickle.PickleBuffer) -> bool:
        """Return True for a buffer that stays in the pickle."""
        view = buffer.raw()
        if view.nbytes >= OUT_OF_BAND_BYTES:
            out_of_band_buffers.append(view)
        return view.nbytes < OUT_OF_BAND_BYTES

    pickler = _RpcPickler(file, collect_large_buffer, is_for_worker, shared_objects)
    try:
        pickler.dump(value)
    except Exception as error:
        raise SerializationError(
            f"Could not pickle {description}: {error}. Only picklable data and functions can be sent between "
            "processes. Create files, connections and `threading` locks in the worker, in `initializer` or `load`. "
            "Pass a lock or semaphore that workers share in `initargs`, from `multiprocessing.get_context('spawn')`."
        ) from error
    return [file.getvalue(), *out_of_band_buffers]


def deserialize(frames: Frames, description: str) -> Any:
    try:
        return pickle.loads(frames[0], buffers=frames[1:])
    except Exception as error:
        raise SerializationError(
            f"Could not unpickle {description}: {error!r}. Every module that it uses must be importable in both "
            "processes."
        ) from error


class _RpcPickler(DeferredPickler):
    def __init__(
        self,
        file: io.BytesIO,
        buffer_callback: Callable[[pickle.PickleBuffer], bool],
        is_for_worker: bool,
        shared_objects: SharedObjectSet | None,
    ) -> None:
        super().__init__(file, 5, buffer_callback)
        self._is_for_worker = is_for_worker
        self._shared_objects = shared_objects

    def reducer_override(self, value: Any) -> Any:
        value_type = type(value)
        if (
            value_type is FunctionType
            and str(value.__module__).startswith(_IMPORTABLE_MODULE_PREFIXES)
            and "<" not in value.__qualname__
        ):
            return NotImplemented
        if self._shared_objects and (reduction := self._shared_objects.reduce_object(value)) is not NotImplemented:
            return reduction
        if value_type is CodeType:
            return marshal.loads, (marshal.dumps(value),)
        if value_type.__module__ == "torch.storage":
            return _reduce_storage(value)
        if isinstance(value, BaseException):
            return _reduce_exception(value)
        if isinstance(value, DEFINITION_TYPES) and is_script_module(value.__module__):
            evaluate_deferred(value)
            return reduce_script_definition(value, super().reducer_override(value), self._is_for_worker)
        return super().reducer_override(value)


def _reduce_storage(storage: Any) -> Any:
    """Reduce storages, not tensors, so that torch handles strides, views and subclasses. All arrive in host RAM."""
    import torch

    if isinstance(storage, torch.TypedStorage):
        return _rebuild_typed_storage, (storage._untyped_storage, storage.dtype)
    storage = storage.cpu()
    view = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    view.owner = storage  # keeps the memory alive
    return _rebuild_storage, (pickle.PickleBuffer(view),)


def _rebuild_typed_storage(storage: Any, dtype: Any) -> object:
    import torch

    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


def _rebuild_storage(buffer: Any) -> object:
    import torch

    if not len(buffer):
        return torch.empty(0).untyped_storage()
    storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    return storage if len(buffer) >= OUT_OF_BAND_BYTES else storage.clone()  # type: ignore[no-untyped-call]


def _reduce_exception(error: BaseException) -> Any:
    """Bypass a custom `__init__`: pickle would call it with `error.args`, which fails or corrupts the message."""
    error_type = type(error)
    has_default_reduce = error_type.__reduce__ in (BaseException.__reduce__, OSError.__reduce__)
    if not (has_default_reduce and isinstance(error_type.__init__, FunctionType)):
        return NotImplemented
    field_names = ("errno", "strerror", "filename") if isinstance(error, OSError) else ()
    fields = {name: getattr(error, name) for name in field_names if getattr(error, name) is not None}
    return _rebuild_exception, (error_type, error.args), fields | vars(error)


def _rebuild_exception(error_type: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = error_type.__new__(error_type)
    error.args = args
    return error
