"""Tells each pool that its process has forked. The child has none of the parent's other threads."""

import os
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

_handlers: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


def register_fork_handler[T](owner: T, handler: Callable[[T], None]) -> None:
    """Call `handler(owner)` in each forked child, for as long as `owner` exists."""
    _handlers[owner] = handler


def _run_handlers() -> None:
    for owner, handler in list(_handlers.items()):
        handler(owner)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_run_handlers)
