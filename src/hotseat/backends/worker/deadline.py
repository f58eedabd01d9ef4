"""The timeouts of a call to a worker."""

import time
from threading import TIMEOUT_MAX
from typing import NamedTuple


class TimeoutOption(NamedTuple):
    name: str  # of the parameter that sets it, for error messages
    timeout_s: float | None


class CallDeadline:
    """A timeout for the whole call, and one between progress reports. Time spent paused counts towards neither."""

    def __init__(self, total: TimeoutOption | None = None, progress: TimeoutOption | None = None) -> None:
        self.description = "a timeout"  # of the timeout that expires first, as of the latest `get_remaining_s`
        self._total = total
        self._progress = progress
        self._has_timeout = (total and total.timeout_s is not None) or (progress and progress.timeout_s is not None)
        self._started_at_s = self._progress_at_s = time.monotonic()

    def record_progress(self) -> None:
        self._progress_at_s = time.monotonic()

    def exclude_pause(self, paused_at_s: float) -> None:
        """Extend the deadline by the time since `paused_at_s`."""
        self.record_progress()
        self._started_at_s += self._progress_at_s - paused_at_s

    def get_remaining_s(self) -> float | None:
        """Return None if no timeout is set. Raise TimeoutError if one has expired."""
        if not self._has_timeout:
            return None
        expirations = [
            (since_s + option.timeout_s, option)
            for since_s, option in ((self._started_at_s, self._total), (self._progress_at_s, self._progress))
            if option and option.timeout_s is not None and option.timeout_s < TIMEOUT_MAX
        ]
        if not expirations:
            return None
        expires_at_s, option = min(expirations)
        self.description = f"{option.name}={option.timeout_s:g} s"
        if (remaining_s := expires_at_s - time.monotonic()) <= 0:
            raise TimeoutError
        return remaining_s
