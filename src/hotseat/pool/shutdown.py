"""Shuts a pool down, in `close` or at interpreter exit."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import weakref

from hotseat.core import ShutdownRequested, is_empty
from hotseat.engine.driver import Driver, Query
from hotseat.lease.context import find_running_loop
from hotseat.pool.backend import PoolBackend
from hotseat.pool.job_queue import JobQueue
from hotseat.system.signals import wait_interruptibly

log = logging.getLogger("hotseat")

WAIT_WARNING_DELAY_S = 5
EXIT_STALL_TIMEOUT_S = 3
EXIT_POLL_INTERVAL_S = 0.1


class PoolShutdown:
    """It registers itself to run at interpreter exit, unless it has been garbage-collected by then."""

    def __init__(self, driver: Driver, backend: PoolBackend, job_queue: JobQueue) -> None:
        self.has_started = False
        self._driver = driver
        self._backend = backend
        self._job_queue = job_queue
        # The standard library has no public equivalent: `atexit` functions run when no more threads can be started.
        threading._register_atexit(_handle_exit, weakref.ref(self), os.getpid())  # type: ignore[attr-defined]

    def wait_until_empty(self, *, cancels_queued_jobs: bool, timeout_s: float | None) -> None:
        """Shut down, and wait until no job, lease or replica is left."""
        started_at_s = time.monotonic()

        def get_remaining_s() -> float | None:
            return timeout_s and max(0, started_at_s + timeout_s - time.monotonic())

        # This call blocks the consumers on the current event loop.
        running_loop = find_running_loop()
        self._job_queue.stop_streams(lambda loop: loop is running_loop)
        if not cancels_queued_jobs:
            self._job_queue.drain(timeout_s)
        self._stop_admission()
        wait_for_condition(self._driver, is_empty, get_remaining_s())
        self._job_queue.drain(get_remaining_s())  # a job's future completes just after its lease ends

    def abort(self) -> None:
        """After Ctrl-C: shut down, and stop the running jobs where that is possible."""
        self._stop_admission()
        if not self._backend.abort_jobs():
            self._job_queue.cancel_running_jobs()

    def finish_at_exit(self) -> None:
        """Let the jobs finish, unless Ctrl-C ended the program or they stall behind a lease that it never released."""
        self._job_queue.stop_streams(lambda _: True)
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self.abort()
        active_at_s = time.monotonic()
        while not self._job_queue.drain(EXIT_POLL_INTERVAL_S) and time.monotonic() < active_at_s + EXIT_STALL_TIMEOUT_S:
            replicas = self._driver.get_status().seats
            if self._job_queue.has_active_jobs() or any(replica.is_in_transition for replica in replicas):
                active_at_s = time.monotonic()
        self._job_queue.close()
        self._backend.close()

    def _stop_admission(self) -> None:
        self.has_started = True
        self._job_queue.close()
        self._driver.send(ShutdownRequested())


def wait_for_condition(driver: Driver, condition: Query[bool], timeout_s: float | None = None) -> None:
    """Wait for a condition that requires models to unload. With no timeout, log the cause of a long wait."""
    satisfied = threading.Event()
    driver.call_when(condition, satisfied.set)
    if wait_interruptibly(satisfied.wait, WAIT_WARNING_DELAY_S if timeout_s is None else timeout_s):
        return
    lease_names = ", ".join(lease.name for lease in driver.get_status().leases)
    cause = f"the leases on {lease_names} to be released" if lease_names else "models to unload"
    if timeout_s is not None:
        raise TimeoutError(f"The pool is still waiting for {cause}. Call close() again after that.")
    log.warning("Waiting for %s.", cause)
    wait_interruptibly(satisfied.wait)


def _handle_exit(shutdown_ref: weakref.ref[PoolShutdown], pid: int) -> None:
    if os.getpid() == pid and (shutdown := shutdown_ref()):  # a forked child has none of the pool's threads
        shutdown.finish_at_exit()
