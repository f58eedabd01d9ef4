"""The wait of a queued job that has a timeout, `on_wait` or a parent. It occupies no thread between polls."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import Context

from hotseat.core import RequestState
from hotseat.lease.controller import LeaseController
from hotseat.lease.waiting import run_blocking, run_callback
from hotseat.pool.wait_timer import WaitTimer


class JobWait:
    """It calls `start_job` if the wait fails, or ends without a notification from the scheduler."""

    def __init__(
        self,
        lease: LeaseController,
        context: Context,
        timer: WaitTimer,
        callback_executor: Executor,
        start_job: Callable[[], None],
    ) -> None:
        self._lease = lease
        self._context = context
        self._timer = timer
        self._callback_executor = callback_executor
        self._start_job = start_job
        self._poller = lease.create_wait_poller()
        self._poll_lock = threading.Lock()
        self._callback_lock = threading.Lock()  # held while `on_wait` runs
        self._is_finished = False
        self._error: BaseException | None = None

    def schedule_poll(self) -> None:
        if (at_s := self._poller.next_poll_at_s) < math.inf:
            self._timer.schedule_poll(self, at_s)

    def finish(self) -> None:
        """Wait for a running poll or `on_wait`, and raise the error that ended the wait, if any."""
        with self._poll_lock, self._callback_lock:
            self._is_finished = True
        if self._error:
            raise self._error

    def poll_request(self) -> None:
        lease = self._lease
        if not self._poll_lock.acquire(blocking=False):  # the job has started
            return
        try:
            if self._is_finished or not lease.is_open:
                return
            if message := self._poller.poll_request(lease.request):
                self._callback_executor.submit(self._context.copy().run, self._call_on_wait, message)
        except Exception as error:
            self._error = error
        finally:
            self._poll_lock.release()
        if self._error or lease.request.state is not RequestState.WAITING:
            self._start_job()
        else:
            self.schedule_poll()

    def _call_on_wait(self, message: str) -> None:
        if not self._callback_lock.acquire(blocking=False):  # the previous call is still running
            return
        try:
            if not self._is_finished:
                run_blocking(lambda _: run_callback(self._lease.config.on_wait, message))
        except BaseException as error:
            self._error = error
            self._start_job()
        finally:
            self._callback_lock.release()
