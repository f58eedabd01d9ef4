"""Pickles deferred annotations (PEP 649) and lazy imports (PEP 810), on which cloudpickle alone fails."""

import importlib
import io
import sys
import types
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, ForwardRef

import cloudpickle

from hotseat.backends.worker.shared_objects import reduce_sent_object

_LAZY_IMPORT_TYPE = getattr(types, "LazyImportType", None)  # Python 3.15


class DeferredPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        value_type = type(value)
        if value_type is _LAZY_IMPORT_TYPE:
            return _return_argument, (value.resolve(),)
        if value_type is ForwardRef:  # it references the globals of the scope that defined it
            return ForwardRef, (value.__forward_arg__,)
        if (reduction := reduce_sent_object(value)) is not NotImplemented:
            return reduction
        try:
            return super().reducer_override(value)
        except Exception:
            if value_type is not FunctionType:
                raise
        # An annotation failed to evaluate, such as a name imported under `if TYPE_CHECKING`.
        return super().reducer_override(_copy_with_string_annotations(value))


def evaluate_deferred(definition: object) -> None:
    """Evaluate what cloudpickle would otherwise omit from a class or function that it pickles by value."""
    if isinstance(definition, type):
        with suppress(Exception):  # only cached annotations are pickled
            definition.__annotations__  # noqa: B018
    elif _LAZY_IMPORT_TYPE and isinstance(definition, FunctionType):
        # After `lazy import a.b`, the worker imports `a.b` only if it is loaded here and `a` is bound to its module.
        names, namespace = _collect_names(definition.__code__), definition.__globals__
        for name in names & namespace.keys():
            if type(namespace[name]) is _LAZY_IMPORT_TYPE:
                namespace[name] = namespace[name].resolve()
            if isinstance(namespace[name], ModuleType):
                _import_lazy_submodules(namespace[name].__name__, names)


def _collect_names(code: CodeType) -> set[str]:
    inner_names = (_collect_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner_names)


def _import_lazy_submodules(package_name: str, attribute_names: set[str]) -> None:
    for module_name in list(getattr(sys, "lazy_modules", ())):
        prefix, _, suffix = module_name.partition(f"{package_name}.")
        if not prefix and attribute_names.issuperset(suffix.split(".")):
            with suppress(ImportError):  # `lazy from a import b` registers `a.b` even if `b` is not a module
                importlib.import_module(module_name)


def pickle_value(value: object) -> bytes:
    buffer = io.BytesIO()
    DeferredPickler(buffer).dump(value)
    return buffer.getvalue()


def _copy_with_string_annotations(function: FunctionType) -> FunctionType:
    import annotationlib  # Python 3.14

    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    copy.__annotations__ = annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
    return copy


def _return_argument(value: object) -> object:
    return value
