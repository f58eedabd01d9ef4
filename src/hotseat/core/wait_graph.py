"""The wait-for graph: which leases cannot end because their holders are waiting."""

from collections.abc import Iterable

from hotseat.core.concurrency import exceeds_max_running, get_conflicting_leases, get_saturated_replicas
from hotseat.core.replica import Replica
from hotseat.core.request import BaseRequest, LeaseRecord
from hotseat.core.request_queue import BlockKind, RequestQueue
from hotseat.core.state import SchedulerState


def get_blocked_leases(state: SchedulerState) -> set[LeaseRecord]:
    """Return the leases that cannot end until a queue of a waiting holder is served."""
    return {lease for leases in get_blocked_leases_by_queue(state).values() for lease in leases}


def get_blocked_leases_by_queue(state: SchedulerState) -> dict[RequestQueue, list[LeaseRecord]]:
    """Return, for each queue of a waiting holder, the leases that cannot end until it is served."""
    if not state.has_waiting_holders:
        return {}
    queues = (queue for queue in state.window.active if queue.paused_leases or queue.is_nested)
    return {queue: leases for queue in queues if (leases := _get_blocked_leases(state, queue))}


def get_dependent_leases(state: SchedulerState, requests: Iterable[BaseRequest]) -> list[LeaseRecord]:
    """Return the leases whose holders wait, directly or transitively, for one of `requests` to end."""
    dependents: dict[LeaseRecord, None] = {}
    pending = list(requests) if state.awaiting_leases else []
    while pending:
        for lease in state.awaiting_leases.get(pending.pop(), ()):
            if lease in state.leases and lease not in dependents:
                dependents[lease] = None
                pending.append(state.leases[lease])
    return list(dependents)


def has_blocking_dependent(state: SchedulerState, leases: Iterable[LeaseRecord]) -> bool:
    """Return whether a lease that blocks other requests cannot end until one of `leases` has."""
    return any(dependent.is_blocking for dependent in get_dependent_leases(state, _get_requests(state, leases)))


def get_replicas_awaited_by_holders(state: SchedulerState) -> set[Replica]:
    """Return the replicas that a nested request may be waiting for, whose leases should therefore run to their end."""
    queues = [queue for queue in state.window.active if queue.is_nested] if state.nested_request_count else []
    if any(queue.is_starving and queue.lacks_capacity and not queue.block_reason.replicas for queue in queues):
        return set(state.replicas)
    reasons = (queue.block_reason for queue in queues)
    return {replica for reason in reasons if reason.kind is BlockKind.SLOTS for replica in reason.replicas}


def is_behind_resume(state: SchedulerState, queue: RequestQueue) -> bool:
    """Return whether a paused holder must resume first: it precedes new requests of its priority or lower."""
    request = queue.head
    if not state.resume_requests or queue.is_nested or queue.is_urgent or state.is_service_request(request):
        return False
    if get_dependent_leases(state, _get_requests(state, queue.paused_leases)):
        return False
    for resume in state.resume_requests:
        assert resume.queue, resume
        if resume.queue.fail_at_s is not None:
            continue  # it waits for other programs to free memory
        if not queue.paused_leases and resume.priority >= request.priority:
            return True
        if resume.priority > request.priority and not resume.queue.is_blocked_by_holders:
            return True
    return False


def is_blocked_by_waiting_holder(state: SchedulerState, request: BaseRequest, replicas: Iterable[Replica]) -> bool:
    """Return whether the request's slot or run slot is held by a waiting holder, which must be served first."""
    by_queue = get_blocked_leases_by_queue(state)
    blocked = {lease for queue, leases in by_queue.items() if queue is not request.queue for lease in leases}
    blocked.difference_update(state.get_owner_leases(request.spec))
    if not blocked:
        return False
    blockers = get_conflicting_leases(state, request)
    blockers += (lease for replica in get_saturated_replicas(request, replicas) for lease in replica.leases)
    if exceeds_max_running(state, request):
        blockers += (lease for lease in blocked if lease.uses_run_slot)
    return not blocked.isdisjoint(blockers)


def _get_blocked_leases(state: SchedulerState, queue: RequestQueue) -> list[LeaseRecord]:
    """Return the leases of the head's caller, of its owner's outermost caller, and their dependents."""
    spec = queue.head.spec
    is_detached = spec.is_detached or any(lease.spec.is_detached for lease in queue.paused_leases)
    owned = () if is_detached else state.get_owner_leases(spec)
    callers = (spec.caller_key, owned[0].caller_key) if owned else ()
    blocked = [*queue.paused_leases, *(lease for lease in owned if lease.caller_key in callers)]
    return list(dict.fromkeys(blocked + get_dependent_leases(state, (queue.head, *_get_requests(state, blocked)))))


def _get_requests(state: SchedulerState, leases: Iterable[LeaseRecord]) -> Iterable[BaseRequest]:
    return (state.leases[lease] for lease in leases if lease in state.leases)
