"""Elastic models, which can run with part of their size. A queue accepts that only if it would otherwise fail."""

from collections.abc import Sequence

from msgspec.structs import replace

from hotseat.core.placement import Assignment, PlacementPlan, ReplicaDemand, get_additional_allocation
from hotseat.core.replica import Replica, ReplicaState, TransitionCause, TransitionKind
from hotseat.core.request_queue import RequestQueue
from hotseat.core.resources import ResourceTracker
from hotseat.core.state import SchedulerState
from hotseat.core.victims import CandidateIndex, EvictionCandidate, EvictionClass

MIN_GROWTH_SHARE = 1 / 16  # of a replica's grant; a smaller gain does not justify a transition


def allow_partial_residency(queue: RequestQueue) -> bool:
    """Let the largest of the queue's elastic models that still requires its full size do with less, if there is one."""
    models = (*queue.models, *(replica.model_state for replica in queue.paused_replicas))
    elastic = [model for model in models if model.spec.is_elastic and model not in queue.partial_models]
    if elastic:
        queue.partial_models += (max(elastic, key=lambda model: model.get_device_bytes()),)
        queue.fail_at_s, queue.feasibility_version = None, -1
    return bool(elastic)


def apply_min_grants(queue: RequestQueue, demands: list[ReplicaDemand]) -> list[ReplicaDemand]:
    if not queue.partial_models:
        return demands
    return [
        replace(demand, granted_bytes=demand.model.get_min_grant_bytes(demand.spec))
        if demand.model in queue.partial_models and demand.spec.is_elastic
        else demand
        for demand in demands
    ]


def enlarge_grants(
    resources: ResourceTracker, plan: PlacementPlan, demands: Sequence[ReplicaDemand], candidates: CandidateIndex
) -> PlacementPlan:
    """Give the plan's partial replicas the free capacity and that of idle replicas, the smallest model first."""
    usage, assignments, victims = plan.final_usage.copy(), list(plan.assignments), list(plan.victims)
    excluded_replicas = {demand.replica for demand in demands} | {victim.replica for victim in victims}
    for index in sorted(range(len(assignments)), key=lambda index: assignments[index].demand.model.get_device_bytes()):
        demand, placement, allocation = assignments[index]
        if demand.granted_bytes is None or demand.target_state is not ReplicaState.READY:
            continue
        device, full_bytes = placement[0].name, demand.model.get_preferred_bytes(demand.spec)
        retained_bytes = demand.replica.target_allocation.amounts.get(device, 0) if demand.replica else 0
        planned_bytes = retained_bytes + allocation.amounts.get(device, 0)
        for candidate in sorted(candidates.by_resource.get(device, ()), key=EvictionCandidate.get_sort_key):
            is_short = planned_bytes + resources.get_free_capacity(usage, device) < full_bytes
            if (
                is_short
                and candidate.eviction_class is EvictionClass.IDLE
                and candidate.replica not in excluded_replicas
            ):
                usage.replace(candidate.before, candidate.after)
                victims.append(candidate)
                excluded_replicas.add(candidate.replica)
        granted_bytes = min(full_bytes, planned_bytes + max(0, resources.get_free_capacity(usage, device)))
        demand = replace(demand, granted_bytes=granted_bytes)
        assignments[index] = Assignment(demand, placement, get_additional_allocation(resources, demand, placement))
        usage.replace(allocation, assignments[index].allocation)
    return PlacementPlan(assignments, victims, usage)


def list_shrinkable_replicas(demands: Sequence[ReplicaDemand]) -> list[Replica]:
    """Return the replicas that hold more device memory than their demands require."""
    return [
        replica
        for demand in demands
        if (replica := demand.replica)
        and demand.granted_bytes is not None
        and replica.target_allocation.amounts.get(replica.placement[0].name, 0) > demand.granted_bytes
    ]


def release_grant(state: SchedulerState, replica: Replica, retained_bytes: int, reason: str) -> None:
    """Offload the replica while it keeps `retained_bytes`, so that its next restore is granted a size anew."""
    replica.tier, replica.retained_bytes = replica.nearest_tier, retained_bytes
    replica.retained_allocations = frozenset(shared.name for shared in replica.allocation.shared)
    state.start_transition(replica, TransitionKind.OFFLOAD, TransitionCause.CAPACITY, reason)


def resize_partial_replicas(state: SchedulerState) -> None:
    """Between leases, give a partial replica the memory that has become free, or that a waiting request can claim."""
    resources = state.resources
    for replica in [partial for partial in state.partial_replicas if partial.is_unused and not partial.termination]:
        model, device = replica.model_state, replica.placement[0].name
        granted_bytes = replica.allocation.amounts.get(device, 0)
        missing_bytes = model.get_preferred_bytes(replica.model) - granted_bytes
        min_gain_bytes = max(1, min(missing_bytes, granted_bytes * MIN_GROWTH_SHARE))
        usages = resources.current_usage, resources.target_usage
        gain_bytes = min(missing_bytes, *(resources.get_free_capacity(usage, device) for usage in usages))
        queues = [queue for queue in model.queues if queue in state.window.active]
        is_uncontended = len(model.queues) == len(state.queues) and all(
            len(queue.models) == 1 for queue in model.queues
        )
        if gain_bytes >= min_gain_bytes and is_uncontended:
            state.set_grant(replica, granted_bytes + gain_bytes)
            state.start_transition(replica, TransitionKind.RESTORE, TransitionCause.CAPACITY, "more memory is free")
        elif queues and all(model not in queue.partial_models for queue in queues) and missing_bytes > 0:
            release_grant(state, replica, granted_bytes, "to restore it whole")
        elif queues and missing_bytes > 0 and _count_idle_bytes(state, device) >= min_gain_bytes:
            release_grant(state, replica, granted_bytes, "to restore it with the memory of idle models")


def _count_idle_bytes(state: SchedulerState, device: str) -> int:
    return sum(
        replica.target_allocation.amounts.get(device, 0)
        for replica in state.replicas
        if replica.is_unused
        and not (replica.model.is_service or replica.model.is_cache or replica.model_state.waiting_count)
        and not replica.is_in_grace_period(state.now_s)
    )
