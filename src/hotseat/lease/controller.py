"""The holder's side of a lease: nesting, waiting for the grant, yielding to a preemptor, and releasing."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from time import monotonic
from typing import Any

from hotseat.core import (
    LeaseYielded,
    Request,
    RequestReleased,
    RequestSpec,
    RequestState,
    RequestSubmitted,
    ResumeRequest,
    RunSlotReleased,
)
from hotseat.errors import Cancelled, Error
from hotseat.lease.context import LeaseHolder, current_holder, find_running_loop, get_task_or_thread
from hotseat.lease.options import LeaseConfig
from hotseat.lease.scheduler import LeaseScheduler
from hotseat.lease.snapshot import SharedSnapshot
from hotseat.lease.wait_inspection import find_awaited
from hotseat.lease.wait_poller import WaitPoller
from hotseat.lease.waiting import NotifyCallback, WaitSteps, run_async, run_blocking, run_callback
from hotseat.system.random_state import RandomStateKeeper
from hotseat.system.torch_runtime import synchronize_devices

log = logging.getLogger("hotseat")

POSSIBLE_DEADLOCK_WARNING_S = 30.0
MAX_SLEEP_S = 3600.0
PAUSE_LOCK_POLL_INTERVAL_S = 0.01


class LeaseCaller:
    """One thread or task of an owner. Its leases share a slot, and pause together."""

    leases_with_hooks: tuple[LeaseController, ...] = ()  # outermost first


class LeaseController(LeaseHolder):
    """One lease, from before its request until its release. Any thread may use it. Users get a `Lease` instead.

    It is nested in the current lease, if there is one. With `can_share_caller`, it also has the same caller as that
    lease, provided that this thread or task entered it.
    """

    is_cancelled = False
    is_holder_remote = False  # the holder runs in a worker, so the random state of this process is not its own
    _on_cancel: Callable[[], object] | None = None
    _random_state: RandomStateKeeper | None = None  # from the first pause
    _entered_thread_id = 0
    _awaited: SharedSnapshot[set[object]] | None = None  # the tasks and threads that the holder is blocked on
    _has_warned_of_deadlock = False

    def __init__(
        self,
        scheduler: LeaseScheduler,
        models: tuple[str, ...],
        config: LeaseConfig,
        *,
        can_share_caller: bool,
        on_progress: Callable[[Any], object] | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.config = config
        self.on_progress = on_progress
        self.request = Request(state=RequestState.ENDED)  # replaced by `submit_request`
        self.is_open = True  # until `release`
        self.entered_by: object = None  # the task or thread whose nested requests re-enter this lease
        self.parent = parent = get_current_lease()
        self._models = models
        self._resume_request: ResumeRequest | None = None  # set during a pause
        self._paused_for = ""  # the preemptor of the latest pause
        self._pause_lock = threading.Lock()
        # A request from another thread or task is detached until its parent is seen to wait for `_requester`.
        requester = parent and get_task_or_thread()
        self._is_detached = parent is not None and parent.entered_by != requester
        self._requester = requester if self._is_detached else None
        self.caller: LeaseCaller = (
            parent.caller if parent and can_share_caller and not self._is_detached else LeaseCaller()
        )
        self._owner: Hashable = parent.request.spec.owner if parent else self.caller

    @property
    def name(self) -> str:
        return self.request.spec.name

    @property
    def model(self) -> Any:
        if not self.is_open:
            raise Error(f"The lease on {self.name} has ended, so its model may be unloaded. Request a new lease.")
        return self.scheduler.get_model(self.request)

    @property
    def is_granted(self) -> bool:
        return self.request.state is RequestState.GRANTED

    @property
    def preemptor(self) -> str | None:
        """The name of the request that this lease should yield to."""
        lease = self.request.lease
        return lease.preemptor if lease else None

    @property
    def is_paused(self) -> bool:
        return self._resume_request is not None and self._resume_request.state is RequestState.WAITING

    @property
    def needs_wait_poller(self) -> bool:
        return self.config.timeout_s is not None or bool(self.config.on_wait) or self._requester is not None

    # Nesting

    def iterate_open_leases(self) -> Iterator[LeaseController]:
        """Yield this lease and its ancestors, innermost first, except those that have been released."""
        lease: LeaseController | None = self
        while lease:
            if lease.is_open:
                yield lease
            lease = lease.parent

    def detach(self) -> None:
        """Declare that the parent does not wait for it. It gets its own owner, unless an ancestor is exclusive."""
        self._is_detached, self._requester = True, None
        ancestors = self.parent.iterate_open_leases() if self.parent else ()
        if not any(lease.request.spec.is_exclusive for lease in ancestors):
            self._owner = self.caller

    def enter_context(self) -> None:
        """Make this the current lease."""
        self.entered_by, self._entered_thread_id = get_task_or_thread(), threading.get_ident()
        current_holder.set(self)

    def exit_context(self, error: BaseException | None = None) -> None:
        """Release the lease, and make its parent the current one."""
        self.release(error)
        # Not `ContextVar.reset`: a generator may be resumed in a different context from the one that it entered in.
        if current_holder.get() is self:
            current_holder.set(self.parent)

    def _try_attach(self, waited_s: float) -> bool:
        """Resubmit as attached if an ancestor is blocked on the requester. Return whether the checks can end."""
        ancestors = list(self.parent.iterate_open_leases()) if self.parent else []
        if not ancestors:
            return True
        if not any(lease._is_blocked_on(self._requester) for lease in ancestors):
            if waited_s >= POSSIBLE_DEADLOCK_WARNING_S and not ancestors[0]._has_warned_of_deadlock:
                ancestors[0]._has_warned_of_deadlock = True
                message = "%s has waited for %.0f s. If the block that holds %s waits for it, they may be deadlocked."
                log.warning(message, self.name, waited_s, ancestors[0].name)
            return False
        self._is_detached, self._owner = False, ancestors[0].request.spec.owner
        self.scheduler.send(RequestReleased(self.request))
        self.submit_request(self.request.on_update)
        if not self.is_open:  # another thread released the previous request meanwhile
            self.release()
        return True

    def _is_blocked_on(self, task_or_thread: object) -> bool:
        self._awaited = self._awaited or SharedSnapshot(set())
        return task_or_thread in self._awaited.get_value(
            partial(find_awaited, self.entered_by, self._entered_thread_id)
        )

    # Acquiring and releasing

    def acquire(self) -> None:
        """Submit the request and wait for the grant. The lease must be released even if this raises."""
        if self._requester is not None and self.parent and (loop := find_running_loop()):
            holders = (lease.entered_by for lease in self.parent.iterate_open_leases())
            if any(isinstance(holder, asyncio.Task) and holder.get_loop() is loop for holder in holders):
                self._is_detached, self._requester = False, None  # this call blocks the holder's event loop
        self.submit_request()
        if not self.is_granted:
            run_blocking(self.wait_for_grant)

    async def acquire_async(self) -> None:
        self.submit_request()
        if not self.is_granted:
            await run_async(self.wait_for_grant)

    def submit_request(self, on_update: Callable[[Request], object] | None = None) -> None:
        config = self.config
        spec = RequestSpec(
            self._models,
            priority=config.priority,
            owner=self._owner,
            caller=self.caller,
            is_detached=self._is_detached,
            memory_bytes=config.memory_bytes,
            devices=config.devices,
            is_exclusive=config.is_exclusive,
            is_preemptible=True,
            can_offload_memory=config.is_reclaimable or config.offload_memory is not None,
            is_reclaimable=config.is_reclaimable,
            label=config.label,
        )
        self.request = Request(spec, on_update)
        if config.has_pause_hooks and self not in self.caller.leases_with_hooks:
            self.caller.leases_with_hooks += (self,)
        self.scheduler.send(RequestSubmitted(self.request))

    def create_wait_poller(self) -> WaitPoller:
        return WaitPoller(self.scheduler, self.config, None if self._requester is None else self._try_attach)

    def wait_for_grant(self, notify: NotifyCallback) -> WaitSteps:
        poller = self.create_wait_poller()
        self.request.on_update = notify
        while self.is_open and self.request.state in (RequestState.NEW, RequestState.WAITING):
            # A new request has had no response from its gateway yet, and even `timeout=0` waits for that.
            if self.request.state is RequestState.NEW:
                yield None
            elif (delay_s := poller.next_poll_at_s - monotonic()) > 0:
                yield min(delay_s, MAX_SLEEP_S)
            elif message := poller.poll_request(self.request):
                yield from run_callback(self.config.on_wait, message)
        self.request.on_update = None
        if self.request.error:
            raise self.request.error

    def release(self, error: BaseException | None = None) -> None:
        """End the lease, or cancel its request. Idempotent."""
        was_open, self.is_open = self.is_open, False
        try:
            if was_open and (lease := self.request.lease) and lease.is_running:
                self.scheduler.record_use(self.request, error)
                if self.config.is_exclusive or self.config.memory_bytes:
                    synchronize_devices()
                if self._random_state:
                    self._random_state.revert_unused_generators()
        finally:
            self._release_request(self.request)
            if resume_request := self._resume_request:
                self._release_request(resume_request)
            if self.parent:  # generators whose blocks overlap would otherwise build an unbounded chain of parents
                self.parent = next(self.parent.iterate_open_leases(), None)
            if leases_with_hooks := self.caller.leases_with_hooks:
                self.caller.leases_with_hooks = tuple(lease for lease in leases_with_hooks if lease.is_open)

    def withdraw_request(self) -> None:
        """`release` for a lease whose models were not used."""
        self.is_open = False
        self.release()

    def _release_request[R: (Request, ResumeRequest)](self, request: R) -> None:
        self.scheduler.send(RequestReleased(request))
        if on_update := request.on_update:  # another thread may be waiting for the request
            request.on_update = None
            on_update(request)

    def release_run_slot(self) -> None:
        lease = next(self.iterate_open_leases(), None)
        if lease and lease.is_granted:
            synchronize_devices()
            lease.scheduler.send(RunSlotReleased(lease.request))

    # Jobs

    def request_cancellation(self) -> None:
        """Make the holder's next `give_way` or `progress` raise `Cancelled`. Idempotent."""
        was_cancelled, self.is_cancelled = self.is_cancelled, True
        if not was_cancelled and (on_cancel := self._on_cancel):
            on_cancel()

    def set_cancel_callback(self, callback: Callable[[], object] | None) -> None:
        """`callback` must not block. It is called now if the job is already cancelled, and may be called twice."""
        self._on_cancel = callback
        if callback and self.is_cancelled:
            callback()

    def raise_if_cancelled(self) -> None:
        lease: LeaseController | None = self
        while lease is not None:
            if lease.is_cancelled and lease.is_open:
                raise Cancelled(f"The job on {lease.name} was cancelled.")
            lease = lease.parent

    def report_progress(self, value: object) -> None:
        for lease in self.iterate_open_leases():
            if lease.on_progress:
                lease.on_progress(value)
                return

    # Preemption

    def should_yield(self) -> bool:
        """Return whether this lease or an ancestor is being preempted, or has a pause to complete."""
        # A plain loop, since holders call this in their innermost loops.
        lease: LeaseController | None = self
        while lease is not None:
            if lease._is_preempted():
                return True
            lease = lease.parent
        return False

    def yield_if_preempted(self) -> bool:
        if not self.should_yield():
            return False
        run_blocking(self._pause_and_resume)
        return True

    async def yield_if_preempted_async(self) -> bool:
        if not self.should_yield():
            return False
        await run_async(self._pause_and_resume)
        return True

    def _is_preempted(self) -> bool:
        return self.is_open and bool(self.preemptor or self._resume_request)

    def _pause_and_resume(self, notify: NotifyCallback) -> WaitSteps:
        # The scheduler pauses all of a caller's leases together, so only the outermost of each caller yields.
        by_caller = {
            (lease.scheduler, lease.caller): lease for lease in self.iterate_open_leases() if lease._is_preempted()
        }
        leases = list(by_caller.values())
        # Threads that work under the same lease share one pause.
        pause_lock = (leases[0] if leases else self)._pause_lock
        while not pause_lock.acquire(blocking=False):
            yield PAUSE_LOCK_POLL_INTERVAL_S
        try:
            random_state = self._save_random_state() if any(lease._is_preempted() for lease in leases) else None
            for lease in leases:
                yield from lease._pause()
            for lease in reversed(leases):
                yield from lease._resume(notify)
            if random_state and any(lease.is_open for lease in leases):
                random_state.restore_state()
        finally:
            pause_lock.release()

    def _save_random_state(self) -> RandomStateKeeper | None:
        if self.is_holder_remote:
            return None
        *_, outermost = self, *self.iterate_open_leases()
        random_state = outermost._random_state = outermost._random_state or RandomStateKeeper()
        random_state.save_state()
        return random_state

    def _pause(self) -> WaitSteps:
        preemptor = self.preemptor
        if self._resume_request or not preemptor:
            return
        synchronize_devices()
        for config in reversed(self._get_hook_configs()):
            yield from run_callback(config.offload_memory)
            synchronize_devices()
        self._resume_request, self._paused_for = ResumeRequest(), preemptor
        self.scheduler.send(LeaseYielded(self.request, self._resume_request))
        for config in self._get_hook_configs():
            yield from run_callback(config.on_pause, f"Suspended while {preemptor} runs")

    def _resume(self, notify: NotifyCallback) -> WaitSteps:
        # An interrupted wait leaves `_resume_request` set, so that the next yield completes the pause.
        if not (resume_request := self._resume_request):
            return
        resume_request.on_update = notify
        while self.is_open and resume_request.state is not RequestState.ENDED:
            yield None
        if resume_request.error and self.is_open:
            raise resume_request.error
        for config in self._get_hook_configs():
            yield from run_callback(config.restore_memory)
        self._resume_request = None
        for config in self._get_hook_configs():
            yield from run_callback(config.on_resume, f"Resumed after {self._paused_for}")

    def _get_hook_configs(self) -> list[LeaseConfig]:
        leases = self.caller.leases_with_hooks
        return [lease.config for lease in leases if lease.scheduler == self.scheduler and lease.is_open]


def get_current_lease() -> LeaseController | None:
    """Return the innermost open lease. A copied context can outlive a `with` block, whose lease then does not count."""
    lease = current_holder.get()
    return next(lease.iterate_open_leases(), None) if isinstance(lease, LeaseController) else None


def list_current_leases() -> list[LeaseController]:
    """Return the open leases of the current context, innermost first."""
    lease = get_current_lease()
    return list(lease.iterate_open_leases()) if lease else []
