"""Passes the locks, semaphores, queues and shared values of `multiprocessing` to workers in `initargs`.

Each is sent once, when a worker starts. Any later pickle, such as a job that uses it as a global, refers to that copy.
"""

import ctypes
import os
import pickle
import sys
from typing import Any
from weakref import WeakValueDictionary

from hotseat.backends.worker.errors import SerializationError

_SHARED_TYPE_MODULES = frozenset(
    f"multiprocessing.{name}" for name in ("synchronize", "queues", "sharedctypes", "connection", "managers")
)
_CTYPES_TYPES = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)

_sent_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()  # in a pool's process, by id
_received_objects: dict[int, Any] = {}  # in a worker, by their id in the pool's process


class SharedObjectSet:
    """The shared objects of one pool. `can_inherit`: its workers are children of this process, on a Unix system."""

    def __init__(self, can_inherit: bool) -> None:
        self.descriptors: list[int] = []  # each worker must inherit them, with the same numbers
        self._can_inherit = can_inherit
        self._objects: list[Any] = []  # a named semaphore is unlinked when its creator's object is collected

    def reduce_object(self, value: Any) -> Any:
        """Return NotImplemented unless `value` must be shared instead of copied."""
        if not is_shared_object(value):
            return NotImplemented
        from multiprocessing import context, managers, reduction

        if not (self._can_inherit or isinstance(value, managers.BaseProxy)):
            raise SerializationError(
                f"a {type(value).__name__} cannot be shared with workers on Ray or on Windows. Use the proxy of a "
                "multiprocessing manager"
            )
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            data = bytes(reduction.ForkingPickler.dumps(value))
        finally:
            context.set_spawning_popen(None)
        self._objects.append(value)
        _sent_objects[id(value)] = value
        return _receive_object, (id(value), data)

    def close(self) -> None:
        self._objects.clear()
        while self.descriptors:
            os.close(self.descriptors.pop())

    # `multiprocessing` calls these on the object that spawns a process.

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(os.dup(descriptor))
        return self.descriptors[-1]

    def DupFd(self, descriptor: int) -> "_InheritedDescriptor":
        return _InheritedDescriptor(descriptor)


class _InheritedDescriptor:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def detach(self) -> int:
        os.set_inheritable(self._descriptor, False)
        return self._descriptor


def reduce_sent_object(value: object) -> Any:
    """Return NotImplemented unless a pool has passed `value` to its workers."""
    return (_get_received_object, (id(value),)) if id(value) in _sent_objects else NotImplemented


def is_shared_object(value: Any) -> bool:
    if "multiprocessing" not in sys.modules:
        return False
    if isinstance(value, _CTYPES_TYPES):
        return hasattr(value, "_wrapper")  # created by `RawValue` or `RawArray`
    return any(base.__module__ in _SHARED_TYPE_MODULES for base in type(value).__mro__)


def _receive_object(object_id: int, data: bytes) -> Any:
    if object_id not in _received_objects:
        _received_objects[object_id] = pickle.loads(data)
    return _received_objects[object_id]


def _get_received_object(object_id: int) -> Any:
    if object_id not in _received_objects:
        raise SerializationError("A multiprocessing lock, semaphore or queue must be in this pool's `initargs`")
    return _received_objects[object_id]
