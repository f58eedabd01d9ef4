"""The supervised loop that polls capacity and memory usage."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Self

log = logging.getLogger("hotseat")

POLL_INTERVAL_S = 2.0


class ResourceMonitor:
    """Calls `poll` repeatedly on a daemon thread. An exception is logged, and polling continues.

    `poll` returns the delay until the next call, or None to suspend polling until `wake`.
    """

    def __init__(self, poll: Callable[[], float | None], interval_s: float = POLL_INTERVAL_S) -> None:
        self._poll = poll
        self._interval_s = interval_s  # before the first call, after `wake`, and after an exception
        self._stopped = threading.Event()
        self._woken = threading.Event()

    @classmethod
    def from_coroutine(
        cls, poll: Callable[[], Coroutine[Any, Any, float | None]], interval_s: float = POLL_INTERVAL_S
    ) -> Self:
        """Create a monitor that runs `poll` on the running event loop."""
        loop = asyncio.get_running_loop()
        return cls(lambda: asyncio.run_coroutine_threadsafe(poll(), loop).result(), interval_s)

    def start(self) -> None:
        threading.Thread(target=self._run, name="hotseat-monitor", daemon=True).start()

    def wake(self) -> None:
        """Resume polling if it is suspended."""
        self._woken.set()

    def stop(self) -> None:
        """Start no further call. It does not wait for a running one."""
        self._stopped.set()
        self._woken.set()

    def _run(self) -> None:
        delay_s: float | None = self._interval_s
        is_failing = False
        while not self._stopped.wait(delay_s):
            self._woken.clear()
            try:
                delay_s, is_failing = self._poll(), False
            except Exception:
                if not (is_failing or self._stopped.is_set()):  # once for each series of failures
                    log.exception("Polling memory usage failed, and is retried every %g s.", self._interval_s)
                delay_s, is_failing = self._interval_s, True
            if delay_s is None:
                if not self._stopped.is_set():
                    self._woken.wait()
                delay_s = self._interval_s
