"""The timed work during the wait for a grant: the timeout, `on_wait`, and the check for a waiting parent."""

import math
from collections.abc import Callable
from time import monotonic

from hotseat.core import Request
from hotseat.lease.options import LeaseConfig
from hotseat.lease.scheduler import LeaseScheduler

ON_WAIT_INTERVAL_S = 1.0
POSITIONS_PER_INTERVAL = 100  # the interval grows with the position, so that a long queue does not flood `on_wait`
MIN_ATTACH_INTERVAL_S = 0.05
MAX_ATTACH_INTERVAL_S = 2.0


class WaitPoller:
    """The wait starts at construction. `try_attach(waited_s)` is polled until it returns True."""

    def __init__(
        self, scheduler: LeaseScheduler, config: LeaseConfig, try_attach: Callable[[float], bool] | None
    ) -> None:
        self._scheduler = scheduler
        self._timeout_s = math.inf if config.timeout_s is None else config.timeout_s
        self._try_attach = try_attach
        self._started_at_s = now_s = monotonic()
        self._deadline_s = now_s + self._timeout_s
        self._report_at_s = now_s + config.on_wait_delay_s if config.on_wait else math.inf
        self._attach_at_s = now_s + MIN_ATTACH_INTERVAL_S if try_attach else math.inf
        self._reported_position = 0

    @property
    def next_poll_at_s(self) -> float:
        return min(self._deadline_s, self._report_at_s, self._attach_at_s)

    def poll_request(self, request: Request) -> str | None:
        """Do the work that is due. Return a message for `on_wait`, if there is one, or raise `TimeoutError`."""
        now_s = monotonic()
        if now_s >= self._deadline_s and (reason := self._scheduler.get_wait_reason(request)) is not None:
            raise TimeoutError(f"Timed out waiting for {request.spec.name} after {self._timeout_s:g} s: {reason}")
        if now_s >= self._report_at_s:
            return self._build_report(request, now_s)
        if now_s >= self._attach_at_s and self._try_attach:
            waited_s = now_s - self._started_at_s
            is_done = self._try_attach(waited_s)
            self._attach_at_s = math.inf if is_done else now_s + min(waited_s, MAX_ATTACH_INTERVAL_S)
        return None

    def _build_report(self, request: Request, now_s: float) -> str | None:
        position = self._scheduler.get_queue_position(request)
        if position is None:  # it is newer than the scheduler's snapshot of the queue
            self._report_at_s = now_s + min(now_s - self._started_at_s + 0.01, ON_WAIT_INTERVAL_S)
            return None
        self._report_at_s = now_s + ON_WAIT_INTERVAL_S * max(1, position / POSITIONS_PER_INTERVAL)
        if position == self._reported_position or (reason := self._scheduler.get_wait_reason(request)) is None:
            return None
        self._reported_position = position
        return f"Waiting, number {position} in the queue: {reason}"
