"""Guards: while a streamed tensor is on the host, its class is a subclass that intercepts every operation on it."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, Protocol

from torch import Tensor, nn
from torch._compile import _disable_dynamo

_DEVICE_QUERIES = frozenset({"device", "is_cuda", "is_cpu", "get_device", "is_pinned"})
_DATA_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__", ""})
_METADATA_METHODS = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size", "__len__"}
    | {"is_floating_point", "is_complex", "is_contiguous", "is_inference", "is_conj", "is_neg", "requires_grad_"}
)
_STORAGE_METHODS = frozenset({"untyped_storage", "storage", "data_ptr", "is_shared"})


class OperationKind(Enum):
    DEVICE_QUERY = auto()
    METADATA = auto()  # it reads no element
    DETACH = auto()
    STORAGE = auto()  # it exposes the memory itself, as serializers require
    RAW_VIEW = auto()  # `.data`, whose result is often assigned to a tensor that is not guarded
    METHOD = auto()  # of a tensor subclass, which may check its exact type
    COMPUTE = auto()


class OperationHandler(Protocol):
    def run_operation(self, kind: OperationKind, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...


class TensorGuards:
    """Creates one guard class for each tensor class. Identity and `isinstance` are unaffected by a guard."""

    def __init__(self, handler: OperationHandler) -> None:
        # Only the cycle collector frees a class, so the classes must not keep the handler's buffers alive.
        self._handler: OperationHandler = weakref.proxy(handler)
        self._classes: dict[type, type] = {}

    def is_guarded(self, value: object) -> bool:
        return self._classes.get(vars(type(value)).get("original_type", object)) is type(value)

    def add_guard(self, tensor: Tensor) -> None:
        if self.is_guarded(tensor):
            return
        base = type(tensor)
        if base is nn.Parameter:  # torch's convention for subclasses, whose `detach()` must keep their type
            base, vars(tensor)["_is_param"] = Tensor, True
        if base not in self._classes:
            self._classes[base] = self._create_class(base)
        tensor.__class__ = self._classes[base]

    def remove_guard(self, tensor: Tensor) -> None:
        if self.is_guarded(tensor):
            base = vars(type(tensor))["original_type"]
            tensor.__class__ = nn.Parameter if base is Tensor and vars(tensor).pop("_is_param", False) else base

    def _create_class(self, base: type) -> type:
        def run_operation(kind: OperationKind, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            return self._handler.run_operation(kind, function, args, kwargs)

        @exclude_from_compilation
        def intercept(_: type, function: Callable[..., Any], __: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run_operation(_classify_operation(function), function, args, kwargs or {})

        def reduce_without_guard(tensor: Any, protocol: int) -> Any:
            is_guarded = self.is_guarded(tensor)
            self.remove_guard(tensor)
            try:
                return tensor.__reduce_ex__(protocol)
            finally:
                if is_guarded:
                    self.add_guard(tensor)

        def copy_tensor(tensor: Any, memo: Any) -> Any:
            return tensor.__deepcopy__(memo)

        def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: run_operation(OperationKind.METHOD, method, args, kwargs)

        members = {
            **{name: wrap_method(method) for name, method in _list_own_methods(base).items()},
            "__slots__": (),
            "__module__": base.__module__,
            "original_type": base,
            "__new__": lambda _, *args, **kwargs: base(*args, **kwargs),
            "__torch_function__": classmethod(intercept),
            "__reduce_ex__": lambda *args: run_operation(OperationKind.STORAGE, reduce_without_guard, args, {}),
            "__deepcopy__": lambda *args: run_operation(OperationKind.COMPUTE, copy_tensor, args, {}),
        }
        return type(base)(base.__name__, (base,), members)


def exclude_from_compilation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `torch.compiler.disable`, but without importing the compiler, which takes seconds."""
    disabled = _disable_dynamo(function)

    def call_function(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call_function


def iterate_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested arguments, each after the tensors inside it."""
    if isinstance(value, Tensor):
        if hasattr(value, "__tensor_flatten__"):
            for name in value.__tensor_flatten__()[0]:
                yield from iterate_tensors(getattr(value, name))
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iterate_tensors(item)


def _list_own_methods(subclass: type) -> dict[str, Callable[..., Any]]:
    classes = [each for each in reversed(subclass.__mro__) if each not in Tensor.__mro__]
    members = {name: member for each in classes for name, member in vars(each).items() if not name.startswith("__")}
    return {name: member for name, member in members.items() if inspect.isfunction(member)}


def _classify_operation(function: Callable[..., Any]) -> OperationKind:
    name = getattr(function, "__name__", "")
    if is_property := name in ("__get__", "__set__", "__delete__"):
        is_getter, name = name == "__get__", getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
        if name == "data" and is_getter:
            return OperationKind.RAW_VIEW
    if name in _DEVICE_QUERIES:
        return OperationKind.DEVICE_QUERY
    if name in _METADATA_METHODS or (is_property and name not in _DATA_PROPERTIES):
        return OperationKind.METADATA
    if name in _STORAGE_METHODS:
        return OperationKind.STORAGE
    return OperationKind.DETACH if name == "detach" else OperationKind.COMPUTE
