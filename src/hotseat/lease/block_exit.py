"""Ends a `with` block's lease even if a signal handler raises before `__exit__` has run its first statement.

Python handles a pending signal when a function starts, so a Ctrl-C during the block's last native call is raised
inside `__exit__`, ahead of any `try`. The `with` statement holds the only reference to the callable that it looked up,
and drops it in every case. A weak reference to that callable therefore detects an exit that did not complete.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from hotseat.lease.controller import LeaseController


class LeaseBlock:
    """The base of a context manager. Its `__enter__` sets `_entered_lease`, and `_exit_block` ends that lease."""

    _entered_lease: LeaseController | None = None
    _exit_reference: weakref.ref[Any] | None = None

    def _exit_block(self, error: BaseException | None = None) -> None:
        if lease := self._entered_lease:
            try:
                lease.exit_context(error)
            except KeyboardInterrupt:  # it may have arrived before the release
                lease.exit_context()
                raise
            finally:
                self._entered_lease = self._exit_reference = None

    def _handle_dropped_exit(self, _: object) -> None:
        self._exit_reference = None
        self._exit_block()


class _GuardedExit:
    """A method descriptor for the `__exit__` or `__aexit__` of a `LeaseBlock`."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, block: LeaseBlock | None, _: object = None) -> Callable[..., Any]:
        if block is None:
            return self._method
        bound_method = partial(self._method, block)  # the interpreter would drop a method object before calling it
        if not block._entered_lease:  # `with` looks up `__exit__` before it calls `__enter__`
            block._exit_reference = weakref.ref(bound_method, block._handle_dropped_exit)
        return bound_method


if TYPE_CHECKING:

    def guard_exit[F: Callable[..., Any]](method: F) -> F: ...

else:
    guard_exit = _GuardedExit
