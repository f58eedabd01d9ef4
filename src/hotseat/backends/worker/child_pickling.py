"""Lets a job pass the functions and classes of its script to its own `multiprocessing` children.

Those children do not run the script again, so they cannot look these up by name.
"""

import os
from functools import partial
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

from hotseat.backends.worker.errors import SerializationError
from hotseat.backends.worker.script_pickling import DEFINITION_TYPES, is_script_module
from hotseat.backends.worker.serialization import deserialize, serialize

_DESCRIPTION = "a function or class of the script"


def pickle_script_definitions_by_value(worker_pid: int) -> None:
    """Change the pickler of `multiprocessing` in this process, which is the worker or one of its descendants."""
    ForkingPickler.reducer_override = staticmethod(partial(_reduce_definition, worker_pid))  # type: ignore[method-assign]


def _reduce_definition(worker_pid: int, value: Any) -> Any:
    if not (isinstance(value, DEFINITION_TYPES) and is_script_module(value.__module__)):
        return NotImplemented
    # A child's results must not change the globals of its parent.
    is_for_child = os.getpid() == worker_pid or get_spawning_popen() is not None
    try:
        frames = serialize(value, _DESCRIPTION, is_for_worker=is_for_child)
    except SerializationError:
        return NotImplemented  # a forked child can still find it by name
    return _rebuild_definition, (worker_pid, [bytearray(frame) for frame in frames])


def _rebuild_definition(worker_pid: int, frames: list[bytearray]) -> Any:
    pickle_script_definitions_by_value(worker_pid)
    return deserialize(frames, _DESCRIPTION)
