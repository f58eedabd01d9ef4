"""Defers Ctrl-C during state updates that it would leave incomplete, and keeps a wait from missing it."""

import math
import threading
import time

# The `signal` module wraps these, and spends ten times as long converting to and from enums.
from _signal import SIGINT, default_int_handler, getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Callable

SIGNAL_CHECK_INTERVAL_S = 0.25


def limit_wait_timeout(timeout_s: float | None) -> float | None:
    """Return the timeout for one blocking call of a wait that repeats it.

    Only the main thread runs signal handlers, and it is not woken by a signal that the kernel delivers to another
    thread, or that arrives just before it blocks.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return timeout_s
    return SIGNAL_CHECK_INTERVAL_S if timeout_s is None else min(timeout_s, SIGNAL_CHECK_INTERVAL_S)


def wait_interruptibly(wait: Callable[[float | None], bool], timeout_s: float | None = None) -> bool:
    """Call `wait`, such as `Event.wait`, until it returns True. Return False after `timeout_s`."""
    deadline_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
    while not wait(limit_wait_timeout(timeout_s)):
        if timeout_s is not None and (timeout_s := deadline_s - time.monotonic()) <= 0:
            return False
    return True


def defer_interrupts[S, T](method: Callable[[S, T], None]) -> Callable[[S, T], None]:
    """Raise a `KeyboardInterrupt` that arrives during `method` only after it. A custom handler is left alone."""

    def call_method(self: S, argument: T) -> None:
        if getsignal(SIGINT) is default_int_handler:
            received: dict[int, object] = {}
            try:
                signal(SIGINT, received.__setitem__)
            except ValueError:
                pass  # only the main thread is interrupted
            else:
                try:
                    return method(self, argument)
                finally:
                    signal(SIGINT, default_int_handler)
                    if received:
                        raise KeyboardInterrupt
        return method(self, argument)

    return call_method
