"""The unfinished jobs of a pool, and the backpressure that `max_queued` applies to submitters."""

import math
import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable
from functools import partial
from typing import Protocol

from hotseat.errors import Closed
from hotseat.lease.waiting import NotifyCallback, WaitSteps
from hotseat.pool.stream import StreamChannel
from hotseat.system.signals import wait_interruptibly


class QueuedJob(Protocol):
    """What the queue needs of a `Job`."""

    channel: StreamChannel | None
    is_preparing: bool
    callback_thread_id: int | None

    def cancel(self) -> bool: ...

    def cancel_if_queued(self) -> bool: ...


class JobQueue:
    """Thread-safe. A job is queued from its admission until it starts, and unfinished until its callbacks have run."""

    def __init__(self, max_queued: int | None) -> None:
        self._max_queued = max_queued or math.inf
        self._condition = threading.Condition()
        self._unfinished_jobs: set[QueuedJob] = set()
        self._queued_jobs: set[QueuedJob] = set()
        self._blocked_submitters: dict[QueuedJob, NotifyCallback] = {}  # oldest first
        self._is_closed = False

    @property
    def is_empty(self) -> bool:
        """It takes no lock, which a forked child may be unable to acquire."""
        return not self._unfinished_jobs

    def try_admit(self, job: QueuedJob, *, ignores_limit: bool = False) -> bool:
        """Return False if the queue is full."""
        with self._condition:
            if self._is_closed:
                raise Closed("The pool is closed, and accepts no more jobs.")
            if len(self._queued_jobs) >= self._max_queued and not ignores_limit:
                return False
            self._unfinished_jobs.add(job)
            self._queued_jobs.add(job)
            return True

    def wait_for_admission(self, job: QueuedJob, notify: NotifyCallback) -> WaitSteps:
        try:
            while True:
                with self._condition:
                    if job in self._unfinished_jobs or self.try_admit(job):
                        return
                    self._blocked_submitters[job] = notify
                yield None
        finally:
            with self._condition:
                self._blocked_submitters.pop(job, None)

    def dequeue(self, job: QueuedJob) -> bool:
        """Admit the oldest blocked job in place of `job`. Return whether `job` was still queued."""
        with self._condition:
            if job not in self._queued_jobs:
                return False
            self._queued_jobs.remove(job)
            next_job = next(iter(self._blocked_submitters), None)
            if next_job and not self._is_closed and self.try_admit(next_job):
                notify = self._blocked_submitters.pop(next_job)
                notify(None)
            return True

    def mark_finished(self, job: QueuedJob) -> None:
        with self._condition:
            self._unfinished_jobs.discard(job)
            if len(self._unfinished_jobs) <= 1:  # the last one may be the job whose callback is in `drain`
                self._condition.notify_all()

    def drain(self, timeout_s: float | None) -> bool:
        """Wait for every job, including those that callbacks submit. Return False on a timeout.

        A job's callback that calls this does not wait for its own job.
        """
        thread_id = threading.get_ident()
        with self._condition:
            jobs = self._unfinished_jobs
            wait = partial(self._condition.wait_for, lambda: all(job.callback_thread_id == thread_id for job in jobs))
            return wait_interruptibly(wait, timeout_s)

    def has_active_jobs(self) -> bool:
        """Return whether any job is running or preparing."""
        with self._condition:
            has_running_jobs = len(self._unfinished_jobs) > len(self._queued_jobs)
            return has_running_jobs or any(job.is_preparing for job in self._queued_jobs)

    def stop_streams(self, is_consumer_blocked: Callable[[AbstractEventLoop], bool]) -> None:
        """Stop the streams whose consumer's event loop satisfies the predicate."""
        with self._condition:
            jobs = list(self._unfinished_jobs)
        for job in jobs:
            if job.channel and is_consumer_blocked(job.channel.loop):
                job.channel.stop()
                job.cancel_if_queued()

    def cancel_running_jobs(self) -> None:
        with self._condition:
            jobs = self._unfinished_jobs - self._queued_jobs
        for job in jobs:
            job.cancel()

    def close(self) -> None:
        """Admit no more jobs, and cancel those that have not started."""
        with self._condition:
            self._is_closed = True
            queued_jobs, notify_callbacks = list(self._queued_jobs), list(self._blocked_submitters.values())
        for notify in notify_callbacks:
            notify(None)
        for job in queued_jobs:
            job.cancel_if_queued()
