"""Concurrency limits: slots, `max_running` and exclusive leases. They decide whether a request may run now."""

from collections.abc import Callable, Iterable

from hotseat.core.model_state import ModelState
from hotseat.core.replica import Replica, ReplicaState
from hotseat.core.request import BaseRequest, LeaseRecord, ResumeRequest
from hotseat.core.state import SchedulerState


def get_conflicting_leases(state: SchedulerState, request: BaseRequest) -> list[LeaseRecord]:
    """Return the leases that must end or pause before the request runs, because one side is exclusive."""
    leases = state.leases if request.spec.is_exclusive else state.running_exclusive_leases
    if not leases or state.is_service_request(request):
        return []
    owner = request.spec.owner
    return [
        lease
        for lease in leases
        if lease.uses_run_slot and not lease.is_service and (owner is None or lease.spec.owner != owner)
    ]


def exceeds_max_running(state: SchedulerState, request: BaseRequest) -> bool:
    limit = state.machine.max_running
    if limit is None or state.running_job_count < limit or not request.spec.models or state.is_service_request(request):
        return False
    return not any(lease.uses_run_slot for lease in state.get_owner_leases(request.spec))


def get_saturated_replicas(request: BaseRequest, replicas: Iterable[Replica]) -> list[Replica]:
    """Return the replicas that have no slot for the request. A paused lease has kept its slots."""
    if isinstance(request, ResumeRequest):
        return []
    return [replica for replica in replicas if not replica.has_slot(request.spec)]


def select_replica(
    model: ModelState,
    request: BaseRequest,
    is_nested: bool = False,
    is_cordoned: Callable[[Replica, BaseRequest], object] | None = None,
) -> Replica | None:
    """Return the model's replica that can serve the request soonest."""

    def is_eligible(replica: Replica) -> bool:
        if request in replica.bindings:
            return True
        if model.is_reservation:
            return False
        if is_nested and replica.leases:  # a terminating replica may be waiting for this very holder
            return True
        return not (replica.termination or replica.target_state is ReplicaState.UNLOADED)

    def get_sort_key(replica: Replica) -> tuple[int, ...]:
        is_available = (
            replica.state is ReplicaState.READY
            and replica.has_slot(request.spec)
            and not (is_cordoned and is_cordoned(replica, request))
        )
        return (
            not is_available,
            request.spec.caller_key not in replica.lease_counts_by_caller,
            request not in replica.bindings,
            replica.target_state is not ReplicaState.READY,
            request.spec.affinity not in replica.affinities,
            len(replica.leases),
        )

    replicas = list(filter(is_eligible, model.replicas))
    return replicas[0] if len(replicas) == 1 else min(replicas, key=get_sort_key, default=None)
