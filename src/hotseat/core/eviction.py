"""Eviction: moves each victim to the cheapest residency tier that frees enough capacity."""

from collections.abc import Sequence

from hotseat.core import policy
from hotseat.core.replica import Replica, ReplicaState, TransitionCause, TransitionKind
from hotseat.core.resources import EMPTY_ALLOCATION, Allocation, ResourceUsage
from hotseat.core.state import SchedulerState
from hotseat.core.victims import EvictionCandidate


def evict_victims(
    state: SchedulerState,
    victims: Sequence[EvictionCandidate],
    final_usage: ResourceUsage,
    cause: TransitionCause,
    reason: str,
) -> None:
    """Offload each victim partly or wholly, or unload it: as little as `final_usage` allows."""
    usage = final_usage.copy()
    for replica in dict.fromkeys(victim.replica for victim in victims):
        if replica.state is ReplicaState.LOADING:
            state.terminate_replica(replica, cause, reason)
            continue
        replica_victims = [victim for victim in victims if victim.replica is replica]
        for victim in replica_victims:
            usage.replace(victim.after, victim.before)
        usage.remove(replica.target_allocation)
        may_unload = any(victim.after is EMPTY_ALLOCATION for victim in replica_victims)
        if tier := _select_tier(state, replica, usage, may_unload):
            _offload_replica(state, replica, tier, usage, cause, reason)
        elif may_unload:
            state.start_transition(replica, TransitionKind.UNLOAD, cause, reason)
        usage.add(replica.target_allocation)


def _select_tier(state: SchedulerState, replica: Replica, usage: ResourceUsage, may_unload: bool) -> str | None:
    """Return the offload tier with the lowest expected cost that fits both now and in `usage`."""
    resources = state.resources
    tiers = [replica.nearest_tier]
    if may_unload:
        names = [tier.name for tier in replica.model.offload_tiers]
        reachable = names[names.index(replica.nearest_tier) :] if replica.nearest_tier in names else ()
        ranked = policy.rank_offload_tiers(replica.model, replica.model_state.stats)
        tiers = [tier for tier in ranked if tier in reachable]
    for tier in tiers:
        allocation = state.get_offloaded_allocation(replica, tier)
        fits_now = not resources.get_shortfall(resources.current_usage, allocation - replica.allocation)
        if fits_now and not (may_unload and resources.get_shortfall(usage, allocation)):
            return tier
    return None


def _offload_replica(
    state: SchedulerState, replica: Replica, tier: str, usage: ResourceUsage, cause: TransitionCause, reason: str
) -> None:
    retained_bytes = 0
    if replica.model.is_divisible and len(replica.placement) == 1 and tier == replica.model.first_tier:
        device = replica.placement[0].name
        free_bytes = min(state.resources.get_free_capacity(usage, device), replica.allocation.amounts.get(device, 0))
        retained_bytes = max(0, free_bytes - state.get_offloaded_allocation(replica, tier).get_amount(device))
    # An allocation that the incoming model shares would only be restored again at once.
    retained_shared = frozenset(shared for shared in replica.allocation.shared if shared in usage.shared_counts)
    allocation = Allocation(state.get_offloaded_allocation(replica, tier, retained_bytes).amounts, retained_shared)
    if replica.state is ReplicaState.READY or allocation != replica.allocation:
        replica.tier, replica.retained_bytes = tier, retained_bytes
        replica.retained_allocations = frozenset(shared.name for shared in retained_shared)
        state.start_transition(replica, TransitionKind.OFFLOAD, cause, reason)
