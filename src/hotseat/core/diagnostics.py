"""Human-readable explanations of the scheduler's state."""

from collections.abc import Iterable, Iterator

from hotseat.core import policy
from hotseat.core.replica import Replica, ReplicaState
from hotseat.core.request import BaseRequest, LeaseRecord
from hotseat.core.request_queue import BlockKind, RequestQueue
from hotseat.core.resources import Allocation, ResourceUsage
from hotseat.core.specs import UNKNOWN_CAPACITY, WHOLE_DEVICE
from hotseat.core.state import SchedulerState
from hotseat.units import format_duration, format_size

MAX_LISTED_NAMES = 3


def describe_block_reason(state: SchedulerState, queue: RequestQueue, now_s: float) -> str:
    reason = queue.block_reason
    match reason.kind:
        case BlockKind.CAPACITY:
            return "; ".join(_describe_shortfall(state, queue, now_s))
        case BlockKind.TRANSITION:
            return (
                "; ".join(_describe_replica(replica, queue, now_s) for replica in reason.replicas) or "about to start"
            )
        case BlockKind.LOAD_LIMIT:
            return f"{state.loading_count} models are loading, which is the limit"
        case BlockKind.SLOTS:
            return "; ".join(
                f"{replica.model.name} has all {replica.model.slots} slot(s) in use" for replica in reason.replicas
            )
        case BlockKind.CONCURRENCY_LIMIT if reason.leases:
            rule = "needs exclusive access, after" if queue.head.spec.is_exclusive else "waits for the exclusive"
            preemption = ", preemption requested" if all(lease.preemptor for lease in reason.leases) else ""
            return f"{rule} {_format_names(reason.leases)}{preemption}"
        case BlockKind.CONCURRENCY_LIMIT:
            return f"{state.running_job_count} job(s) are running, which is the limit"
        case BlockKind.EARLIER_REQUEST:
            return f"{_format_names(reason.requests)} goes first"
        case BlockKind.PENDING_RESUME:
            return f"{_format_names(reason.requests)} was preempted, and resumes first"


def describe_thrashing(state: SchedulerState) -> str | None:
    """If the recent loads of a few models took most of the time, return a message with the remedy."""
    loads = state.recent_loads
    specs = [state.models[name].spec for name in dict.fromkeys(load.model for load in loads) if name in state.models]
    is_repetitive = len(loads) == loads.maxlen and 1 < len(specs) <= len(loads) / 2
    loading_s = sum(load.duration_s for load in loads)
    if not is_repetitive or loading_s < max(1.0, (state.now_s - loads[0].started_at_s) / 2):
        return None
    sizes = [spec.preferred_device_bytes + sum(spec.shared_bytes.values()) for spec in specs]
    has_known_sizes = all(0 < size < WHOLE_DEVICE for size in sizes)
    remedy = (
        f"{format_size(sum(sizes))} would hold them all" if has_known_sizes else "Let them run together if they fit"
    )
    return f"Most of the time is spent swapping {', '.join(spec.name for spec in specs)}. {remedy}."


def _describe_shortfall(state: SchedulerState, queue: RequestQueue, now_s: float) -> Iterator[str]:
    resources, usage = state.resources, state.resources.current_usage
    missing = [model for model in queue.models if not model.has_ready_target or model.is_reservation]
    placements = resources.get_placements(missing[0].spec) if missing else []
    placement = max(placements, key=lambda devices: resources.get_free_capacity(usage, devices[0].name), default=None)
    shortfall: dict[str, int] = {}
    if placement:
        required = ResourceUsage(
            resources.get_resident_allocation(model.spec, placement, model.get_device_bytes()) for model in missing
        ).used
        shortfall = resources.get_shortfall(usage, Allocation(required))
        for resource in shortfall:
            free = max(0, resources.get_free_capacity(usage, resource))
            if resources.capacity[resource] > UNKNOWN_CAPACITY // 2:
                yield "needs the whole device"
            elif required[resource] > 1 << 10:
                yield f"needs {format_size(required[resource])} on {resource}, {format_size(free)} free"
            else:
                yield f"needs {required[resource]} of the {resource}, {free} free"
    if not shortfall:
        yield "needs other models to be evicted"
    replicas = queue.block_reason.replicas or [
        replica
        for replica in state.replicas
        if (not shortfall or any(map(replica.allocation.get_amount, shortfall)))
        and (replica.model_state not in queue.models or replica.is_reservation)
    ]
    busiest_first = sorted(
        replicas,
        key=lambda replica: (not (replica.leases or replica.is_in_transition), not replica.is_in_grace_period(now_s)),
    )
    yield from (_describe_replica(replica, queue, now_s) for replica in busiest_first[:MAX_LISTED_NAMES])


def _describe_replica(replica: Replica, queue: RequestQueue, now_s: float) -> str:
    name, activity, stats = replica.model.name, replica.state.name.lower(), replica.model_state.stats
    if replica.is_reservation:
        return f"{_format_names([*replica.leases, *replica.bindings])} has reserved it"
    if replica.state in (ReplicaState.LOADING, ReplicaState.RESTORING):
        expected_s = stats.load_s.measured
        if replica.state is ReplicaState.RESTORING:
            expected_s = stats.tiers[replica.tier].restore_s.measured if replica.tier in stats.tiers else None
        expected = "" if expected_s is None else f" of about {format_duration(expected_s)}"
        return f"{name} is {activity}, {format_duration(now_s - replica.state_since_s)}{expected}"
    if replica.state is not ReplicaState.READY:
        return f"{name} is {activity}"
    if replica.leases:
        serving = f"{name} is serving {len(replica.leases)} request{'s' * (len(replica.leases) > 1)}"
        if replica.is_draining or replica.termination:
            return f"{serving} and draining"
        starving_at_s = queue.head.arrived_at_s + queue.starvation_timeout_s
        drains_in_s = max(starving_at_s, policy.get_time_slice_end_s(replica, now_s)) - now_s
        return f"{serving} and drains in {format_duration(drains_in_s)}" if drains_in_s > 0 else serving
    if replica.bindings or replica.model_state.waiting_count:
        return f"{name} is kept for a waiting request"
    if replica.is_in_grace_period(now_s):
        return f"{name} is in its idle grace period for {format_duration(replica.grace_period_end_s - now_s)} more"
    return f"{name} is idle"


def _format_names(holders: Iterable[BaseRequest | LeaseRecord]) -> str:
    names = list(dict.fromkeys(holder.spec.name for holder in holders))
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
