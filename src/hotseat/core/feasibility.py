"""Feasibility: detects unschedulable requests, which would not fit even if every evictable replica were evicted."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hotseat.core import policy
from hotseat.core.elasticity import apply_min_grants
from hotseat.core.model_state import ModelState
from hotseat.core.placement import ReplicaDemand, plan_placement
from hotseat.core.replica import Replica, ReplicaState
from hotseat.core.request_queue import RequestQueue
from hotseat.core.resources import Allocation, ResourceTracker, ResourceUsage
from hotseat.core.specs import WHOLE_DEVICE, Placement
from hotseat.core.state import SchedulerState
from hotseat.core.victims import CandidateIndex
from hotseat.core.wait_graph import get_blocked_leases_by_queue
from hotseat.errors import ModelTooLarge
from hotseat.units import format_size

# Measurements of other programs lag, those programs often free their memory again, and lost nodes return.
UNSCHEDULABLE_TIMEOUT_S = 10.0


class ReplicaHolders(NamedTuple):
    """The leases that keep a replica from being unloaded."""

    caller_keys: set[Hashable]
    are_paused: bool = True


def update_feasibility(state: SchedulerState, queue: RequestQueue) -> None:
    """Set `queue.fail_at_s` if the queue is unschedulable, and clear it otherwise."""
    if queue.feasibility_version == state.sizes_version:
        return
    queue.feasibility_version = state.sizes_version
    retained = {replica: ReplicaHolders(set()) for replica in queue.paused_replicas}
    if fits_beside_leases(state, state.resources, queue, retained):
        queue.fail_at_s = None
    elif queue.fail_at_s is None:
        devices = tuple(replace(device, external_bytes=0) for device in state.machine.devices)
        without_external_usage = ResourceTracker(replace(state.machine, devices=devices))
        without_external_usage.service_bytes = state.resources.service_bytes
        is_transient = fits_beside_leases(state, without_external_usage, queue, retained)
        is_transient &= not _has_earlier_partial_grant(queue)  # it streams again instead of waiting at every request
        # A paused holder has work to lose, so it waits longer.
        timeout_s = policy.PRIORITY_BOOST_TIMEOUT_S if queue.paused_leases else UNSCHEDULABLE_TIMEOUT_S
        queue.fail_at_s = (state.now_s if is_transient else state.last_node_loss_s) + timeout_s


def find_unschedulable_queue(state: SchedulerState) -> tuple[RequestQueue, ModelTooLarge] | None:
    for queue in state.window.active:
        if queue.fail_at_s is not None and queue.fail_at_s <= state.now_s:
            models = queue.models or [replica.model_state for replica in queue.paused_replicas]
            placements = [replica.placement for replica in queue.paused_replicas]
            services = ResourceUsage(_get_service_allocations(state, queue))
            return queue, build_too_large_error(state.resources, queue.head.spec.name, models, placements, services)
    return None


def shrink_to_min_sizes(state: SchedulerState, queue: RequestQueue) -> bool:
    """Before a queue fails, reduce its models and those of waiting holders to their minimum sizes, if any can be."""
    blocked = (lease for leases in get_blocked_leases_by_queue(state).values() for lease in leases)
    involved = [*queue.models, *(replica.model_state for lease in blocked for replica in lease.replicas)]
    models = [model for model in involved if model.spec.can_shrink and not model.uses_min_size]
    for model in models:
        model.uses_min_size = True
    return bool(models)


def fits_beside_leases(
    state: SchedulerState,
    resources: ResourceTracker,
    queue: RequestQueue,
    holders_by_replica: Mapping[Replica, ReplicaHolders],
) -> bool:
    """Return whether the queue would have capacity and slots if only the services and these replicas remained."""
    caller_key = queue.head.spec.caller_key

    def has_slot(replica: Replica) -> bool:
        callers = holders_by_replica[replica].caller_keys
        return replica.model.slots is None or caller_key in callers or len(callers) < replica.model.slots

    demands = [ReplicaDemand(replica.model_state, replica) for replica in queue.paused_replicas]
    for model in queue.models:
        retained = [replica for replica in model.replicas if replica in holders_by_replica and not model.is_reservation]
        replica = next(filter(has_slot, retained), None)
        has_other = any(other not in retained and other.target_state is ReplicaState.READY for other in model.replicas)
        if retained and not (replica or has_other):
            return False
        demands.append(ReplicaDemand(model, replica))
    demands = apply_min_grants(queue, demands)
    required = {demand.replica: _get_required_allocation(state, demand) for demand in demands if demand.replica}
    usage = ResourceUsage(_get_service_allocations(state, queue))
    for replica, holders in holders_by_replica.items():
        is_offloadable = replica.model.offload_tiers and replica not in required and holders.are_paused
        if not replica.model.is_service:
            get_allocation = state.get_offloaded_allocation if is_offloadable else state.get_resident_allocation
            usage.add(required[replica] if replica in required else get_allocation(replica))
    restored = (
        allocation for replica, allocation in required.items() if replica.target_state is not ReplicaState.READY
    )
    if any(resources.get_free_capacity(usage, name) < 0 for allocation in restored for name in allocation.amounts):
        return False
    # A job's additional memory is on the devices of its first model.
    job_placements = [demands[0].replica.placement] if demands and demands[0].replica else None
    new_demands: list[ReplicaDemand] = []
    for demand in demands:
        if demand.model.is_reservation and job_placements and not demand.replica:
            new_demands.insert(0, replace(demand, placements=job_placements))
        elif not demand.replica:
            new_demands.append(replace(demand, placements=resources.get_placements(demand.model.spec)))
    return plan_placement(resources, usage, new_demands, CandidateIndex()) is not None


def build_too_large_error(
    resources: ResourceTracker,
    name: str,
    models: Sequence[ModelState],
    placements: Sequence[Placement] = (),
    base_usage: ResourceUsage | None = None,
) -> ModelTooLarge:
    """Describe the largest shortfall of `models` on the largest of `placements`, or of those that they allow."""
    spec = models[0].spec
    subject = f"Model {name!r}" if name == spec.name else f"The request for {name}"
    if not (allowed := resources.get_placements(spec)):
        required = ", ".join(spec.devices) or f"{spec.device_count} device(s) on one node"
        return ModelTooLarge(
            f"{subject} requires {required}, but there is {', '.join(resources.devices) or 'no device'}."
        )
    placement = max(
        placements or allowed,
        key=lambda devices: sum(resources.get_whole_device_bytes(device.name) for device in devices),
    )
    allocations = (
        resources.get_resident_allocation(model.spec, placement, model.get_min_grant_bytes(model.spec))
        for model in models
    )
    amounts = ResourceUsage(allocations).used
    shortfall = resources.get_shortfall(base_usage or ResourceUsage(), Allocation(amounts))
    if not shortfall:
        return ModelTooLarge(f"{name} may not be loaded together. Request them one at a time.")
    resource, missing = max(shortfall.items(), key=lambda item: item[1])
    external_bytes = resources.devices[resource].external_bytes if resource in resources.devices else 0
    format_amount = format_size if amounts[resource] > 1 << 10 else str
    external = f" while other programs use {format_size(external_bytes)}" if external_bytes else ""
    is_streaming = resource in resources.devices and any(model.spec.is_elastic for model in models)
    streaming = " with streaming" if is_streaming else ""
    return ModelTooLarge(
        f"{subject} requires {format_amount(amounts[resource])} on {resource}{streaming}, but its allocatable "
        f"capacity is {format_amount(max(0, amounts[resource] - missing))}{external}. "
        "Use a smaller model or increase `budget`."
    )


def _get_required_allocation(state: SchedulerState, demand: ReplicaDemand) -> Allocation:
    """A replica keeps its grant until it is offloaded."""
    assert demand.replica, demand
    if demand.granted_bytes is None or demand.replica.target_state is ReplicaState.READY:
        return state.get_resident_allocation(demand.replica)
    return state.resources.get_resident_allocation(demand.spec, demand.replica.placement, demand.granted_bytes)


def _has_earlier_partial_grant(queue: RequestQueue) -> bool:
    replicas = (*queue.paused_replicas, *(replica for model in queue.models for replica in model.replicas))
    return any(
        replica.granted_bytes is not None
        and replica.model.is_elastic
        and replica.model_state not in queue.partial_models
        for replica in replicas
    )


def _get_service_allocations(state: SchedulerState, queue: RequestQueue) -> Iterable[Allocation]:
    """A service whose size is not measured yet is excluded, because it will shrink."""
    return (
        replica.target_allocation
        for replica in state.service_replicas
        if replica.model_state not in queue.models
        and not replica.termination
        and replica.model.preferred_device_bytes != WHOLE_DEVICE
    )
