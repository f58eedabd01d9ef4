"""A value that takes linear time to compute, shared among any number of pollers."""

from collections.abc import Callable
from time import monotonic, thread_time

MAX_CPU_FRACTION = 0.05


class SharedSnapshot[T]:
    """Thread-safe. A value is reused for so long that computing it takes at most `MAX_CPU_FRACTION` of the time."""

    def __init__(self, initial_value: T) -> None:
        self._value = initial_value
        self._expires_at_s = 0.0

    def get_value(self, compute_value: Callable[[], T]) -> T:
        if monotonic() >= self._expires_at_s:
            started_at_s = thread_time()
            self._value = compute_value()
            self._expires_at_s = monotonic() + (thread_time() - started_at_s) / MAX_CPU_FRACTION
        return self._value
