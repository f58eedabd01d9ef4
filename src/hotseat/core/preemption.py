"""Cooperative preemption: a higher-priority request asks holders to yield, and they resume when it is done."""

from collections.abc import Collection, Sequence

from hotseat.core import policy
from hotseat.core.events import Notice, NoticeKind, NotifyRequest
from hotseat.core.replica import Replica
from hotseat.core.request import BaseRequest, LeaseRecord, LeaseState, Request, RequestSpec, ResumeRequest
from hotseat.core.request_queue import RequestQueue
from hotseat.core.state import SchedulerState
from hotseat.core.wait_graph import (
    get_blocked_leases,
    get_dependent_leases,
    get_replicas_awaited_by_holders,
    has_blocking_dependent,
)

UNRESPONSIVE_TIMEOUT_S = 10.0


def get_preemptible_leases(state: SchedulerState, queue: RequestQueue) -> set[LeaseRecord]:
    """Return the leases that may be asked to yield to the queue. Only priority preempts; starvation does not."""
    preemptor = queue.head
    if preemptor.priority <= state.lowest_priority:
        return set()
    owner = preemptor.spec.owner
    leases = {
        lease
        for lease in state.leases
        if lease.spec.is_preemptible
        and lease.is_running
        and not lease.is_service
        and (owner is None or lease.spec.owner != owner)
        and state.now_s >= lease.preemptible_at_s
        and all(
            other.spec.is_reclaimable or other.priority < preemptor.priority for other in state.get_caller_leases(lease)
        )
    }
    return leases and leases - _get_leases_in_wait_graph(state)


def is_preemption_sufficient(
    state: SchedulerState,
    queue: RequestQueue,
    conflicting_leases: Sequence[LeaseRecord],
    preemptible_leases: Collection[LeaseRecord],
) -> bool:
    """Return whether the conflicting leases that cannot be preempted are all expected to end soon."""
    return all(
        not lease.spec.is_preemptible and state.now_s < policy.get_long_running_at_s(lease, queue.starvation_timeout_s)
        for lease in conflicting_leases
        if lease not in preemptible_leases
    )


class Preemptions:
    """The preemption requests of one scheduling cycle."""

    def __init__(self, state: SchedulerState) -> None:
        self.preemptors_by_lease: dict[LeaseRecord, BaseRequest] = {}
        self._state = state
        self._pending_preemptors: list[BaseRequest] = []  # still waiting for holders to yield

    def request_preemption(self, leases: Sequence[LeaseRecord], preemptor: BaseRequest, needs_all: bool = True) -> None:
        state = self._state
        unresponsive = []
        for lease in leases:
            deadline_s = (lease.preemption_requested_at_s if lease.preemptor else state.now_s) + UNRESPONSIVE_TIMEOUT_S
            state.schedule_timer(deadline_s)
            if state.now_s >= deadline_s:
                unresponsive.append(lease)
        if leases and not unresponsive:
            self._pending_preemptors.append(preemptor)
        # Where all must yield, a holder that does not respond must not keep the others paused.
        for lease in unresponsive if unresponsive and needs_all else leases:
            for caller_lease in state.get_caller_leases(lease):
                self.preemptors_by_lease.setdefault(caller_lease, preemptor)

    def get_pending_preemptor(self, queue: RequestQueue) -> BaseRequest | None:
        """Return the request that a paused holder must stay paused for: it may need several holders to yield."""
        if not queue.paused_leases or queue.is_priority_boosted:
            return None
        return next((request for request in self._pending_preemptors if request.priority > queue.head.priority), None)


def signal_leases(
    state: SchedulerState, blocking_leases: set[LeaseRecord], preemptors_by_lease: dict[LeaseRecord, BaseRequest]
) -> list[LeaseRecord]:
    """Set `is_blocking` and `preemptor` on every lease, notify holders of changes, and return the newly blocking."""
    signalled = blocking_leases | preemptors_by_lease.keys()
    newly_blocking = []
    for lease in sorted(signalled | state.signalled_leases, key=lambda lease: lease.id):
        preemptor = preemptors_by_lease.get(lease)
        preemptor_name, is_blocking = preemptor.spec.name if preemptor else None, lease in blocking_leases
        if (preemptor_name, is_blocking) != (lease.preemptor, lease.is_blocking):
            if is_blocking and not lease.is_blocking:
                newly_blocking.append(lease)
            if not lease.preemptor:
                lease.preemption_requested_at_s = state.now_s
            lease.preemptor, lease.is_blocking = preemptor_name, is_blocking
            state.actions.append(NotifyRequest(state.leases[lease]))
    state.signalled_leases = signalled
    return newly_blocking


def pause_leases(state: SchedulerState, request: Request, resume_request: ResumeRequest) -> bool:
    """Pause the caller's leases and enqueue `resume_request`. Return False if preemption is no longer requested."""
    resume_request.arrived_at_s = state.now_s
    lease = request.get_lease()
    leases = tuple(other for other in state.get_caller_leases(lease) if other.is_running)
    preemptor = next((other.preemptor for other in leases if other.preemptor), None)
    if not lease.is_running or preemptor is None:
        state.end_request(resume_request)
        return False
    for other in leases:
        state.set_lease_state(other, LeaseState.PAUSED)
    name = lease.spec.name
    resume_request.spec = RequestSpec(
        tuple(model for other in leases for model in other.spec.models),
        owner=lease.spec.owner,
        caller=lease.spec.caller,
        is_exclusive=any(other.spec.is_exclusive and other.has_run_slot for other in leases),
        label=name,
    )
    resume_request.priority = max(other.priority for other in leases)
    resume_request.paused_leases = leases
    resume_request.replicas = _get_paused_replicas(leases)
    queue = RequestQueue(resume_request, resume_request, (), is_nested=False, paused_leases=leases)
    state.enqueue_request(resume_request, queue)
    state.actions.append(Notice(NoticeKind.PAUSE, name, f"pause {name}: preempted by {preemptor}"))
    return True


def resume_leases(state: SchedulerState, queue: RequestQueue) -> None:
    request = queue.head
    for lease in queue.paused_leases:
        if lease.is_paused:
            state.set_lease_state(lease, LeaseState.RUNNING)
            if queue.is_priority_boosted:  # otherwise it would be preempted again at its next step
                lease.preemptible_at_s = state.now_s + (state.now_s - request.arrived_at_s) / 2
    name = request.spec.name
    state.actions.append(Notice(NoticeKind.RESUME, name, f"resume {name}: its resources are available again"))
    state.end_request(request)


def update_resume_requests(state: SchedulerState) -> None:
    """After a paused lease has ended: drop its replicas, and end each resume request that has no lease left."""
    for resume_request in list(state.resume_requests):
        leases = [lease for lease in resume_request.paused_leases if lease.is_paused]
        resume_request.replicas = _get_paused_replicas(leases)
        if not leases:
            state.end_request(resume_request)


def _get_paused_replicas(leases: Sequence[LeaseRecord]) -> tuple[Replica, ...]:
    return tuple({replica: None for lease in leases for replica in lease.replicas if lease in replica.leases})


def _get_leases_in_wait_graph(state: SchedulerState) -> set[LeaseRecord]:
    """Return the leases whose holders cannot yield because they wait, and those that such a holder waits for."""
    leases = get_blocked_leases(state)
    leases.update(lease for replica in get_replicas_awaited_by_holders(state) for lease in replica.leases)
    leases.update(get_dependent_leases(state, state.awaiting_leases))
    awaited = (request.lease for request in state.awaiting_leases if isinstance(request, Request) and request.lease)
    return leases | {lease for lease in awaited if has_blocking_dependent(state, [lease])}
