"""The core's entry point: an event and the current time in, actions out."""

import math

from hotseat.core import admission, reconfiguration, transitions
from hotseat.core.cycle import SchedulingCycle
from hotseat.core.deadlock import find_deadlock, get_stall_deadline_s, is_stalled, update_resume_dependencies
from hotseat.core.dispatch import dispatch_delayed_transitions
from hotseat.core.elasticity import allow_partial_residency, resize_partial_replicas
from hotseat.core.events import (
    Action,
    BackgroundWorkStarted,
    CacheRequested,
    Event,
    LeaseYielded,
    Notice,
    NoticeKind,
    ReplicaLost,
    RequestAwaited,
    RequestReleased,
    RequestSubmitted,
    RunSlotReleased,
    ShutdownRequested,
    SpecsChanged,
    TimerFired,
    TransitionFinished,
    UnloadRequested,
)
from hotseat.core.feasibility import find_unschedulable_queue, shrink_to_min_sizes, update_feasibility
from hotseat.core.preemption import pause_leases
from hotseat.core.reconciliation import get_prefetch_target, reconcile, unload_terminated_replicas
from hotseat.core.state import SchedulerState
from hotseat.core.window import SWEEP_INTERVAL_S

MAX_CYCLES_PER_STEP = 16  # two or three are typical
CYCLE_RETRY_S = 0.1


def handle_event(state: SchedulerState, event: Event, now_s: float) -> list[Action]:
    """Apply the event and make every decision that is now possible. Send `TimerFired` at `state.timer_at_s`."""
    state.now_s = now_s
    if _apply_event(state, event) or (state.workload.predictor.next_model and get_prefetch_target(state)):
        _schedule(state, has_changed=not isinstance(event, TimerFired))
    if state.delayed_transitions:
        dispatch_delayed_transitions(state)
    actions, state.actions = state.actions, []
    return actions


def _apply_event(state: SchedulerState, event: Event) -> bool:
    """Update the state, and return whether a scheduling cycle is needed."""
    match event:
        case RequestSubmitted():
            return admission.submit_request(state, event.request)
        case RequestReleased():
            return admission.release_request(state, event.request, event.error)
        case LeaseYielded(request, resume_request):
            return pause_leases(state, request, resume_request)
        case RunSlotReleased(request):
            state.release_run_slot(request.get_lease())
        case RequestAwaited(request, holders):
            admission.record_awaiting_holders(state, request, holders)
        case TransitionFinished(replica, error, overhead_s):
            transitions.handle_finished_transition(state, replica, error, overhead_s)
        case BackgroundWorkStarted(replica, request):
            transitions.grant_background_lease(state, replica, request)
        case ReplicaLost(replica, loss):
            transitions.handle_lost_replica(state, replica, loss)
        case SpecsChanged():
            reconfiguration.apply_specs(state, event)
        case CacheRequested(cache):
            state.requested_cache = cache
        case UnloadRequested(model):
            reconfiguration.request_unload(state, model)
        case ShutdownRequested():
            reconfiguration.start_shutdown(state)
        case TimerFired():
            pass
    return True


def _schedule(state: SchedulerState, has_changed: bool) -> None:
    window, version = state.window, state.version
    is_sweep_complete = window.advance_sweep(state.now_s)
    window.activate_first_deferred_groups()
    if window.deferred:
        window.activate(next(iter(state.queues.values())))
    _schedule_active_queues(state)
    if is_sweep_complete:
        # A deadlock can involve deferred queues. Only a stall is worth a cycle over all of them.
        window.activate_all()
        _fail_unservable_queues(state)
        if is_stalled(state):
            has_changed = True
        else:
            _trim_window(state)
        _schedule_active_queues(state)
    window.is_sweep_needed |= has_changed or state.version != version
    if window.is_sweeping:
        state.schedule_timer(max(window.next_batch_at_s, state.now_s + SWEEP_INTERVAL_S / 2))


def _schedule_active_queues(state: SchedulerState) -> None:
    _fail_unservable_queues(state)
    _run_cycles(state)
    while state.window.activate_deferred_groups(len(state.machine.devices)) | _fail_unservable_queues(state):
        _run_cycles(state)
    for queue in state.window.active:
        if queue.fail_at_s is not None:
            state.schedule_timer(queue.fail_at_s)
    state.schedule_timer(get_stall_deadline_s(state))
    _trim_window(state)


def _trim_window(state: SchedulerState) -> None:
    """The oldest queue is never deferred, nor one that other queues must plan around."""
    oldest = next(iter(state.queues.values()), None)
    pinned = (
        queue
        for queue in state.window.active
        if queue is oldest
        or queue.paused_leases
        or queue.is_awaiting_eviction
        or (queue.head.bindings and len(queue.models) > 1)
    )
    state.window.trim(len(state.machine.devices), pinned)


def _run_cycles(state: SchedulerState) -> None:
    """Run scheduling cycles until one invalidates none of its own decisions, then reconcile."""
    had_converged = state.has_converged
    for _ in range(MAX_CYCLES_PER_STEP):
        state.timer_at_s = math.inf
        unload_terminated_replicas(state)
        if state.partial_replicas:
            resize_partial_replicas(state)
        update_resume_dependencies(state)
        cycle = SchedulingCycle(state)
        state.has_converged = cycle.run()
        if state.has_converged:
            break
    else:
        state.schedule_timer(state.now_s + CYCLE_RETRY_S)
        if had_converged:
            text = f"Scheduling did not converge in {MAX_CYCLES_PER_STEP} cycles, and continues in {CYCLE_RETRY_S} s."
            state.actions.append(Notice(NoticeKind.ADVICE, "", text))
    reconcile(state, cycle.allocator)


def _fail_unservable_queues(state: SchedulerState) -> bool:
    """Fail the queues that are unschedulable or deadlocked even at minimum sizes. Return whether anything changed."""
    has_changed = False
    while True:
        for queue in state.window.active:
            update_feasibility(state, queue)
        if not (failure := find_unschedulable_queue(state) or find_deadlock(state)):
            return has_changed
        has_changed = True
        queue, error = failure
        if shrink_to_min_sizes(state, queue):
            transitions.update_allocations(state)
        elif not allow_partial_residency(queue):
            state.fail_queue(queue, error)
