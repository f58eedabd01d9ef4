"""Pickles the functions of scripts and notebooks so that, in a worker, they share globals as a module's functions do.

cloudpickle alone gives each pickle its own copy of the globals, so a job would never see what the initializer set.
"""

import marshal
import sys
import zlib
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from hotseat.backends.worker.deferred_pickling import pickle_value
from hotseat.backends.worker.shared_objects import is_shared_object

_CACHED_FUNCTION_TYPE: type[Any] = type(cache(int))
DEFINITION_TYPES = (FunctionType, _CACHED_FUNCTION_TYPE, type)

# In a worker: the fingerprint of each global as the pool last sent it, by module name and global name.
_global_fingerprints: dict[tuple[str, str], int | None] = {}
# In a worker: the modules that hold the globals of the pool's scripts.
_script_module_names: set[str] = {"__main__"}


def is_script_module(module_name: str) -> bool:
    """Return whether a worker cannot import the module: the main program, or a file that was loaded by its path."""
    return module_name in _script_module_names or (
        module_name in sys.modules and _register_if_unimportable(module_name)
    )


def reduce_script_definition(definition: Any, reduction: Any, is_for_worker: bool) -> Any:
    """Adapt cloudpickle's `reduction` of a class or function. A worker never changes the pool's globals."""
    if isinstance(definition, _CACHED_FUNCTION_TYPE):
        return _rebuild_cached_function, (definition.__wrapped__, definition.cache_parameters())
    if isinstance(definition, type) or definition.__globals__ is not vars(sys.modules[definition.__module__]):
        return reduction
    constructor, (code, base_globals, *other_args), state, _, _, state_setter = reduction
    used_globals = state[1]["__globals__"] if is_for_worker else {}
    state[1]["__globals__"] = {}
    global_entries = [(name, value, _compute_fingerprint(value)) for name, value in used_globals.items()]
    namespace = _CallOnUnpickle(_get_module_globals, definition.__module__, base_globals if is_for_worker else {})
    arguments = (code, namespace, *other_args)
    return constructor, arguments, (state_setter, state, global_entries), None, None, _set_function_state


def compact_function(function: Any) -> Any:
    """Replace a stateless function, such as `lambda model, x: model(x)`, with its code, which pickles much faster."""
    if type(function) is not FunctionType or function.__globals__ is not vars(sys.modules["__main__"]):
        return function
    code = function.__code__
    if (
        function.__closure__
        or function.__kwdefaults__
        or not function.__globals__.keys().isdisjoint(code.co_names)
        or CodeType in map(type, code.co_consts)
    ):
        return function
    return _CallOnUnpickle(_rebuild_function, marshal.dumps(code), function.__defaults__)


class _CallOnUnpickle:
    """Unpickles as the result of `function(*args)`."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._reduction = (function, args)

    def __reduce__(self) -> Any:
        return self._reduction


@cache
def _register_if_unimportable(module_name: str) -> bool:
    """Have cloudpickle pickle a module by value if no finder can import it, and return whether that is so."""
    module, package_name = sys.modules[module_name], module_name.partition(".")[0]
    if not str(getattr(module, "__file__", "")).endswith(".py"):
        return False
    if any(finder.find_spec(package_name, None) for finder in sys.meta_path if hasattr(finder, "find_spec")):
        return False
    cloudpickle.register_pickle_by_value(module)
    return True


def _compute_fingerprint(value: Any) -> int | None:
    """Return None for a value that has no state to preserve in the worker."""
    if isinstance(value, _CACHED_FUNCTION_TYPE):
        return hash((id(value), getattr(value.__wrapped__, "__code__", None)))
    if isinstance(value, FunctionType | ModuleType | type):
        return None
    if is_shared_object(value):  # it can be pickled only as a part of the whole call
        return id(value)
    data = pickle_value(value)
    return len(data) << 32 | zlib.crc32(data)  # unlike `hash`, equal in the pool and in a worker that has children


def _get_module_globals(module_name: str, base_globals: dict[str, Any]) -> dict[str, Any]:
    """Return the namespace of a script module, creating the module if necessary."""
    if module_name not in sys.modules:
        sys.modules[module_name] = ModuleType(module_name)
        cloudpickle.register_pickle_by_value(sys.modules[module_name])
        _script_module_names.add(module_name)
    namespace = vars(sys.modules[module_name])
    namespace.update(base_globals)
    if base_globals and module_name == "__main__":
        # A `multiprocessing` child runs the `__file__` of its parent's main module, unless its spec has such a name.
        package_name = base_globals.get("__package__")
        namespace["__spec__"] = ModuleSpec(f"{package_name}.__main__" if package_name else "__main__", None)
    return namespace


def _set_function_state(function: FunctionType, pickled_state: Any) -> None:
    state_setter, state, global_entries = pickled_state
    state_setter(function, state)
    for name, value, fingerprint in global_entries:
        key = (function.__module__, name)
        # The worker keeps its own value of a global until the pool's value changes.
        if fingerprint is None or _global_fingerprints.get(key) != fingerprint:
            function.__globals__[name], _global_fingerprints[key] = value, fingerprint


def _rebuild_function(code: bytes, defaults: tuple[object, ...] | None) -> FunctionType:
    return FunctionType(marshal.loads(code), vars(sys.modules["__main__"]), None, defaults)


def _rebuild_cached_function(function: Callable[..., object], cache_parameters: dict[str, Any]) -> object:
    return lru_cache(**cache_parameters)(function)
