"""A function that runs under a lease. It occupies a thread only once the lease is granted."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, InvalidStateError
from concurrent.futures._base import FINISHED, PENDING
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from hotseat.core import Request, RequestAwaited, RequestState
from hotseat.errors import Cancelled, JobNotStarted, WorkerLost
from hotseat.lease.context import current_holder, get_task_or_thread
from hotseat.lease.controller import LeaseController, list_current_leases
from hotseat.lease.lazy_result import reject_lazy_result
from hotseat.lease.options import LeaseConfig
from hotseat.lease.waiting import run_blocking
from hotseat.pool.backend import JobSpec, PoolBackend
from hotseat.pool.job_options import parse_job_options
from hotseat.pool.job_queue import JobQueue
from hotseat.pool.job_wait import JobWait
from hotseat.pool.local_scheduler import LocalScheduler
from hotseat.pool.shutdown import PoolShutdown
from hotseat.pool.stream import DEFAULT_READ_TIMEOUT_S, StreamChannel
from hotseat.pool.wait_timer import WaitTimer
from hotseat.system.signals import wait_interruptibly

# A holder that waits for a result with at most this timeout is polling, and will go on to release its leases.
MAX_POLL_TIMEOUT_S = 1.0
MAX_UNSTARTED_RETRIES = 3  # after `JobNotStarted`; they do not count against `retries`


class JobDependencies(NamedTuple):
    """What all the jobs of one pool share."""

    scheduler: LocalScheduler
    backend: PoolBackend
    queue: JobQueue
    shutdown: PoolShutdown  # keeps the exit handler alive for the jobs of a pool that is no longer referenced
    run_executor: Executor
    prepare_executor: Executor
    on_wait_executor: Executor
    wait_timer: WaitTimer


class _ThreadHandoff(threading.local):
    """Lets a job's thread go on to the job that the release of its lease has granted, which saves a thread switch."""

    is_open = False
    next_job: Job | None = None


_handoff = _ThreadHandoff()


class Job(Future[Any]):
    """The future that `submit` returns. `is_awaited`: the submitter waits for it, as in `run` and `stream`."""

    def __init__(
        self,
        spec: JobSpec,
        dependencies: JobDependencies,
        *,
        is_awaited: bool = False,
        channel: StreamChannel | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(spec.model_name, str) or not callable(spec.function):
            raise TypeError(
                "Pass a model's name, a function and its arguments, "
                f"not {type(spec.model_name)} and {type(spec.function)}."
            )
        timeout_options = dependencies.backend.job_timeout_options
        self._lease_config = parse_job_options(spec.options, timeout_options) if spec.options else LeaseConfig()
        self.channel = channel
        self.is_preparing = False
        self.callback_thread_id: int | None = None  # of the thread that completes the future
        self._spec = spec
        self._dependencies = dependencies
        self._is_awaited = is_awaited
        self._context = copy_context()
        self._completion_lock = threading.Lock()  # never released: whoever acquires it must complete the future
        self._is_cancel_requested = False
        self._is_stopped = False  # cancelled after it started: its thread releases the lease
        self._wait: JobWait | None = None
        self._is_submitted = False  # whether the scheduler has its request
        self._waiting_holders: tuple[Request, ...] = ()  # the leases of the callers blocked in `result` or `exception`
        self._waiting_holders_lock = threading.RLock()
        self._lease = self._create_lease()
        self._submitter_lease = self._lease.parent
        # Not a bound method, whose reference cycle would keep the result alive until a garbage collection.
        self.add_done_callback(Job._handle_cancellation)  # type: ignore[arg-type]

    def start(self) -> None:
        """Run `prepare`, if there is one, and then request the lease. The job must have been admitted to the queue."""
        if prepare := self._spec.options.get("prepare"):
            self.is_preparing = True
            self._dependencies.prepare_executor.submit(self._context.copy().run, self._run_prepare, prepare)
        else:
            self._submit_request()

    def cancel(self) -> bool:
        """Return whether the future is cancelled. A running job gets `Cancelled` at `give_way` or `progress`."""
        if self.cancel_if_queued():
            return True
        if self.done():
            return self.cancelled()
        self._is_cancel_requested = True
        self._lease.request_cancellation()
        if self._lease.is_paused:  # it stops once it has resumed, so that its cleanup code has the model
            self._mark_cancelled()
        return self.cancelled()

    def cancel_if_queued(self) -> bool:
        return super().cancel()

    def result(self, timeout: float | None = None) -> Any:
        self._wait_as_holder(timeout)
        self._wait_until_done(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait_as_holder(timeout)
        self._wait_until_done(timeout)
        return super().exception(0)

    def _wait_until_done(self, timeout_s: float | None) -> None:
        if self._state != FINISHED:
            with self._condition:
                wait_interruptibly(partial(self._condition.wait_for, self.done), timeout_s)

    # Deadlock detection

    def _wait_as_holder(self, timeout_s: float | None) -> None:
        """If the caller holds leases, report them to the scheduler during the wait, so that it detects deadlocks."""
        if self._dependencies.scheduler.is_inherited and not self.done():
            self._dependencies.scheduler.check_process()
        leases = list_current_leases()
        if not leases or self.done() or (timeout_s is not None and timeout_s <= MAX_POLL_TIMEOUT_S):
            return
        # In a copied context, the block that holds the leases continues on its own thread.
        if leases[0].entered_by != get_task_or_thread() and self._submitter_lease not in leases:
            return
        requests = [lease.request for lease in leases]
        try:
            self._update_waiting_holders(added=requests)
            self._wait_until_done(timeout_s)
            super().exception(0)
        finally:
            self._update_waiting_holders(removed=requests)

    def _update_waiting_holders(self, added: Sequence[Request] = (), removed: Sequence[Request] = ()) -> None:
        with self._waiting_holders_lock:
            self._waiting_holders = tuple((Counter((*self._waiting_holders, *added)) - Counter(removed)).elements())
            if self._is_submitted:
                self._dependencies.scheduler.send(RequestAwaited(self._lease.request, self._waiting_holders))

    # Before the grant

    def _create_lease(self) -> LeaseController:
        lease = LeaseController(
            self._dependencies.scheduler,
            (self._spec.model_name,),
            self._lease_config,
            can_share_caller=self._is_awaited,
            on_progress=self._spec.options.get("on_progress"),
        )
        if lease.parent and not self._is_awaited:
            lease.detach()
        return lease

    def _run_prepare(self, prepare: Callable[[], object]) -> None:
        current_holder.set(None)
        try:
            if not self.cancelled():
                prepare()
                self._submit_request()
        except BaseException as error:
            if self._completion_lock.acquire(blocking=False):
                self._complete(None, error)
        finally:
            self.is_preparing = False

    def _submit_request(self) -> None:
        lease = self._lease
        try:
            lease.submit_request(on_update=self._start_thread)
        except BaseException:
            lease.release()
            raise
        self._is_submitted = True
        if self._waiting_holders:
            self._update_waiting_holders()
        if self.cancelled():
            lease.release()
        elif lease.request.state is not RequestState.WAITING:
            self._start_thread()
        elif lease.needs_wait_poller:
            self._start_wait()

    def _start_wait(self) -> None:
        timer, executor = self._dependencies.wait_timer, self._dependencies.on_wait_executor
        with self._condition:  # `_finish_wait` must either see the wait or prevent it
            if not self._completion_lock.locked():
                self._wait = JobWait(self._lease, self._context, timer, executor, self._start_thread)
                self._wait.schedule_poll()

    def _finish_wait(self) -> None:
        with self._condition:
            wait, self._wait = self._wait, None
        if wait:
            wait.finish()

    def _start_thread(self, _: object = None) -> None:
        if not self._completion_lock.acquire(blocking=False):
            return
        if _handoff.is_open:
            _handoff.is_open, _handoff.next_job = False, self
        else:
            self._submit_to_executor()

    def _submit_to_executor(self) -> None:
        try:
            self._dependencies.run_executor.submit(self._run_with_successors)
        except RuntimeError as error:  # the interpreter is exiting, or cannot start another thread
            self._lease.release()
            self._complete(None, error)

    # On the job's thread

    def _run_with_successors(self) -> None:
        job = self._context.run(self._run)
        while job:
            job = job._context.run(job._run)

    def _run(self) -> Job | None:
        """Return the job that this thread must run next."""
        result, failure = None, None
        try:
            result = self._run_with_retries()
        except BaseException as error:
            failure = error
        next_job, _handoff.next_job = _handoff.next_job, None
        if next_job:
            with self._condition:  # no callback can be added meanwhile
                has_user_callbacks = len(self._done_callbacks) > 1  # type: ignore[attr-defined]
                if not has_user_callbacks and next_job._dependencies is self._dependencies:
                    self._complete(result, failure)
                    return next_job
            next_job._submit_to_executor()  # a callback may be slow, or wait for that job
        self._complete(result, failure)
        return None

    def _run_with_retries(self) -> Any:
        remaining_retry_count, unstarted_count = self._spec.options.get("retries", 0), 0
        while True:
            try:
                return self._run_attempt(self._lease)
            except WorkerLost as error:
                if self._is_cancel_requested:
                    raise Cancelled from error
                would_repeat_items = self.channel and self.channel.has_produced_item
                if isinstance(error, JobNotStarted) and unstarted_count < MAX_UNSTARTED_RETRIES:
                    unstarted_count += 1
                elif remaining_retry_count and not would_repeat_items:
                    remaining_retry_count -= 1
                else:
                    raise
            lease = self._create_lease()
            lease.submit_request()
            self._lease = lease
            if self._is_cancel_requested:
                lease.release()
                raise Cancelled
            self._update_waiting_holders()

    def _run_attempt(self, lease: LeaseController) -> Any:
        try:
            self._finish_wait()
            if not lease.is_granted:
                lease.set_cancel_callback(lease.release)  # a retry waits while its future is running
                run_blocking(lease.wait_for_grant)
                lease.set_cancel_callback(None)
            if self._is_cancel_requested:
                raise Cancelled
            if self.cancelled() or not self._mark_running():
                return None
            if not self._is_awaited:
                lease.parent = None  # the submitter continues to run, so a yield in this job must not pause it
            lease.enter_context()
            result = self._dependencies.backend.run_job(self._spec, lease)
            if self.channel:
                read_timeout_s = self._spec.options.get("read_timeout", DEFAULT_READ_TIMEOUT_S)
                return self.channel.produce_items(result, read_timeout_s, lease.request.get_lease())
            reject_lazy_result(result)
            _handoff.is_open = True
            return result
        finally:
            try:
                lease.exit_context(sys.exception())
            finally:
                _handoff.is_open = False

    # Completion

    def _mark_running(self) -> bool:
        """Leave the queue, exactly once. Return False if the job was cancelled."""
        if self._dependencies.queue.dequeue(self):
            return self.set_running_or_notify_cancel()
        return self.running()

    def _mark_cancelled(self) -> None:
        """Cancel a running future, which `Future.cancel` refuses to do."""
        with self._condition:
            if not self.running():
                return
            self._state = PENDING
            self._is_stopped = True
        if self.cancel_if_queued():
            self.set_running_or_notify_cancel()  # wakes `concurrent.futures.wait`

    def _complete(self, result: Any, error: BaseException | None) -> None:
        self._spec = replace(self._spec, args=())  # a future that is kept must not keep its arguments alive
        self._wait = None
        self.callback_thread_id = threading.get_ident()
        if isinstance(error, StopIteration):  # an asyncio future rejects it
            error, cause = RuntimeError("The job raised StopIteration."), error
            error.__cause__ = cause
        try:
            if not self._mark_running():
                return
            if isinstance(error, Cancelled):
                self._mark_cancelled()
            elif error:
                self.set_exception(error)
            else:
                self.set_result(result)
        except InvalidStateError:  # it was cancelled as its pause ended
            pass
        finally:
            self._dependencies.queue.mark_finished(self)

    def _handle_cancellation(self) -> None:
        if self.cancelled() and not self._is_stopped:
            has_no_thread = self._completion_lock.acquire(blocking=False)
            if self._is_submitted:
                self._lease.release()
            if has_no_thread:
                self._complete(None, None)
