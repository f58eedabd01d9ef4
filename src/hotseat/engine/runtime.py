"""Runtimes: a driver's clock, its single timer, and the executor of backend calls."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

type DoneCallback = Callable[[Any, BaseException | None], None]  # receives the result, or the error


class Runtime(Protocol):
    def get_time(self) -> float:
        """Return monotonic time in seconds."""

    def set_timer(self, at_s: float, callback: Callable[[], None]) -> None:
        """Replace the timer. An infinite `at_s` cancels it."""

    def start_task(self, function: Callable[[], Any], on_done: DoneCallback) -> Callable[[], object] | None:
        """Start `function`, and return a function that cancels it, if it can be. `on_done` is called later, once."""


class ThreadRuntime:
    """For blocking backends: each transition runs on a new thread, and any thread may send events to the driver."""

    get_time = staticmethod(time.monotonic)

    def __init__(self) -> None:
        self._timer: threading.Timer | None = None

    def set_timer(self, at_s: float, callback: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        if at_s < math.inf:
            self._timer = threading.Timer(min(at_s - self.get_time(), threading.TIMEOUT_MAX), callback)
            self._timer.daemon = True
            self._timer.start()

    def start_task(self, function: Callable[[], Any], on_done: DoneCallback) -> None:
        def run_task() -> None:
            try:
                result = function()
            except BaseException as error:
                on_done(None, error)
            else:
                on_done(result, None)

        try:
            threading.Thread(target=run_task, name="hotseat-transition", daemon=True).start()
        except RuntimeError:  # at the limit on threads; a skipped unload would leave memory allocated
            run_task()


class AsyncioRuntime:
    """For backends made of coroutines: events are sent to the driver on the running loop only."""

    get_time = staticmethod(time.monotonic)

    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None

    def set_timer(self, at_s: float, callback: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        if at_s < math.inf:
            # uvloop rounds to milliseconds, and a timer that fired early would be set again in a busy loop.
            self._timer = asyncio.get_running_loop().call_later(at_s - self.get_time() + 0.001, callback)

    def start_task(self, function: Callable[[], Any], on_done: DoneCallback) -> Callable[[], object]:
        def report_result(task: asyncio.Future[Any]) -> None:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            on_done(None if error else task.result(), error)

        task: asyncio.Future[Any] = asyncio.ensure_future(function())
        task.add_done_callback(report_result)
        return task.cancel
