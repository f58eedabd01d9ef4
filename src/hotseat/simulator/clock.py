"""A discrete-event runtime: time jumps from one scheduled callback to the next."""

import heapq
import itertools
import math
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial

from msgspec import Struct

from hotseat.engine.runtime import DoneCallback


class SimulatedTask(Struct, frozen=True):
    """What a simulated backend returns instead of performing a transition."""

    duration_s: float
    error: Exception | None = None
    on_end: Callable[[], object] = lambda: None


class VirtualClock:
    def __init__(self) -> None:
        self._now_s = 0.0
        self._callbacks: list[tuple[float, int, Callable[[], object]]] = []  # a heap
        self._sequence_numbers = itertools.count()
        self._timer_token: object = None

    def get_time(self) -> float:
        return self._now_s

    def call_at(self, at_s: float, callback: Callable[[], object]) -> None:
        if at_s < math.inf:
            heapq.heappush(self._callbacks, (max(at_s, self._now_s), next(self._sequence_numbers), callback))

    def call_later(self, delay_s: float, callback: Callable[[], object]) -> None:
        self.call_at(self._now_s + delay_s, callback)

    def set_timer(self, at_s: float, callback: Callable[[], None]) -> None:
        self._timer_token = token = object()
        self.call_at(at_s, lambda: callback() if self._timer_token is token else None)

    def start_task(self, function: Callable[[], SimulatedTask], on_done: DoneCallback) -> Callable[[], object]:
        task, is_done = function(), False

        def finish_task(error: BaseException | None) -> None:
            nonlocal is_done
            if not is_done:
                is_done = True
                task.on_end()
                on_done(None, error)

        self.call_later(task.duration_s, partial(finish_task, task.error))
        return lambda: self.call_later(0, partial(finish_task, CancelledError()))

    def run_until(self, end_s: float) -> None:
        while self._callbacks and self._callbacks[0][0] <= end_s:
            self._now_s, _, callback = heapq.heappop(self._callbacks)
            callback()
        if end_s < math.inf:
            self._now_s = max(self._now_s, end_s)
