"""One thread that times the waits of all the queued jobs of a pool."""

import heapq
import itertools
import threading
import weakref
from time import monotonic
from typing import Protocol

IDLE_TIMEOUT_S = 1.0
MIN_COMPACTION_SIZE = 1024


class PolledWait(Protocol):
    def poll_request(self) -> None:
        """It runs on the timer's thread, and must not block or raise."""


class WaitTimer:
    """Thread-safe. It references the waits weakly, so a long timeout does not keep a finished job alive."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._heap: list[tuple[float, int, weakref.ref[PolledWait]]] = []
        self._tie_breakers = itertools.count()
        self._compaction_size = MIN_COMPACTION_SIZE
        self._has_thread = False

    def schedule_poll(self, wait: PolledWait, at_s: float) -> None:
        """`at_s` is a monotonic time."""
        entry = at_s, next(self._tie_breakers), weakref.ref(wait)
        with self._condition:
            if not self._has_thread:
                threading.Thread(target=self._run_polls, name="hotseat-wait-timer", daemon=True).start()
                self._has_thread = True
            if len(self._heap) >= self._compaction_size:
                self._heap = sorted(entry for entry in self._heap if entry[2]())
                self._compaction_size = max(MIN_COMPACTION_SIZE, 2 * len(self._heap))
            heapq.heappush(self._heap, entry)
            if self._heap[0] is entry:
                self._condition.notify()

    def _run_polls(self) -> None:
        while reference := self._pop_due_wait():
            if wait := reference():
                wait.poll_request()
                del wait

    def _pop_due_wait(self) -> weakref.ref[PolledWait] | None:
        """Block until a poll is due. Return None, which ends the thread, once no wait is left."""
        with self._condition:
            while self._heap or self._condition.wait_for(lambda: self._heap, IDLE_TIMEOUT_S):
                at_s, _, reference = self._heap[0]
                if at_s <= monotonic() or not reference():
                    return heapq.heappop(self._heap)[2]
                self._condition.wait(min(at_s - monotonic(), IDLE_TIMEOUT_S))
            self._has_thread = False
            return None
