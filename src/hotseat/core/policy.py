"""The scheduling policy: cost estimates, timeouts and rankings. Every function is pure."""

import itertools
import math
from collections.abc import Reversible

from hotseat.core.model_state import ModelState
from hotseat.core.replica import Replica, ReplicaState
from hotseat.core.request import LeaseRecord
from hotseat.core.request_queue import RequestQueue
from hotseat.core.specs import MachineSpec, ModelSpec
from hotseat.core.stats import ModelStats

STARVATION_ROUND_TRIPS = 3
STARVATION_LEASE_DURATIONS = 4
MAX_STARVATION_TIMEOUT_S = 180.0
PRIORITY_BOOST_TIMEOUT_S = 300.0
TIME_SLICE_RELOADS = 2
LONG_RUNNING_LEASE_DURATIONS = 8
VICTIM_SAMPLE_SIZE = 16

MIN_IDLE_GAP_S = 0.001
GRACE_CONFIDENCE_SIGMAS = 0.7
MAX_UNINFORMED_GRACE_S = 3.0
MIN_CONTENTION = 0.05
# No gap repeats exactly, so each observed gap is smoothed over shorter and longer ones: (factor, weight).
IDLE_GAP_KERNEL = ((0.5, 0.25), (1.0, 0.45), (2.0, 0.24), (4.0, 0.04), (16.0, 0.015), (64.0, 0.005))


def estimate_cold_start_s(model: ModelState) -> float:
    """Return the time from no replica to a ready one."""
    if model.is_reservation:
        return 0.0
    restore_s = model.stats.estimate_restore_s(model.spec.first_tier) if model.spec.loads_offloaded else 0.0
    return model.stats.load_s.estimate + restore_s


def estimate_time_to_ready_s(model: ModelState) -> float:
    """Return the time to a ready replica from the nearest tier that the model is in or entering."""
    if not model.replicas:
        return estimate_cold_start_s(model)
    if model.is_reservation or model.has_ready_target:
        return 0.0
    tiers = [replica.tier for replica in model.replicas if replica.target_state is ReplicaState.OFFLOADED]
    return min(map(model.stats.estimate_restore_s, tiers)) if tiers else estimate_cold_start_s(model)


def rank_offload_tiers(spec: ModelSpec, stats: ModelStats) -> list[str]:
    """Return the tiers whose round trip is shorter than an unload and a load, the shortest first.

    A tier that is not measured yet ranks directly after the tier before it, so it is tried when that one does not fit.
    """
    reload_s = stats.unload_s.estimate + stats.load_s.estimate
    costs_s: dict[str, float] = {}
    previous_cost_s = 0.0
    for tier in spec.offload_tiers:
        tier_stats = stats.tiers.get(tier.name)
        # A load of divisible weights passes through the first tier too, even if it ends with a ready replica.
        is_on_load_path = (spec.loads_offloaded or spec.is_divisible) and tier is spec.offload_tiers[0]
        if not (tier_stats and tier_stats.restore_s.count):
            costs_s[tier.name] = previous_cost_s
        elif is_on_load_path or tier_stats.round_trip_s < reload_s:
            costs_s[tier.name] = previous_cost_s = tier_stats.round_trip_s
    return sorted(costs_s, key=costs_s.__getitem__)


def estimate_reload_s(model: ModelState) -> float:
    """Return the time to evict the model and make it ready again."""
    stats = model.stats
    for tier in rank_offload_tiers(model.spec, stats) if stats.tiers else ():
        if (tier_stats := stats.tiers.get(tier)) and tier_stats.offload_s.count and tier_stats.restore_s.count:
            return tier_stats.round_trip_s
    return 0.0 if model.is_reservation else stats.unload_s.estimate + estimate_cold_start_s(model)


def estimate_service_time_s(queue: RequestQueue) -> float:
    """Return the time to serve every request in the queue, including loads."""
    total_s = 0.0
    for model in queue.models:
        batch_count = math.ceil(len(queue.requests) / (model.spec.slots or math.inf)) or 1
        total_s += estimate_time_to_ready_s(model) + batch_count * model.stats.lease_s.estimate
    return total_s


def get_service_rate(queue: RequestQueue) -> float:
    """Return requests served per second of load and work. Serving the highest rate first minimizes total waiting."""
    if not queue.head.spec.models:
        return math.inf  # a reservation's duration is unknown, so reservations are served in order of arrival
    return len(queue.requests) / (estimate_service_time_s(queue) or 1e-9)


def get_configured_starvation_timeout_s(queue: RequestQueue, machine: MachineSpec) -> float | None:
    timeouts_s = [timeout_s for model in queue.models if (timeout_s := model.spec.starvation_timeout_s) is not None]
    return min(timeouts_s) if timeouts_s else machine.starvation_timeout_s


def estimate_victim_reload_s(replicas: Reversible[Replica], now_s: float) -> float:
    """Return the reload time of a typical victim. A running load takes at least as long as it has so far."""
    newest_first = (
        replica
        for replica in reversed(replicas)
        if replica.target_state is ReplicaState.READY and not replica.model.is_cache
    )
    residents = list(itertools.islice(newest_first, VICTIM_SAMPLE_SIZE))
    mean_s = sum(estimate_reload_s(replica.model_state) for replica in residents) / (len(residents) or 1)
    return max([mean_s, *(now_s - replica.state_since_s for replica in residents if replica.is_in_transition)])


def get_default_starvation_timeout_s(queue: RequestQueue, victim_reload_s: float, mean_lease_s: float) -> float:
    round_trip_s = sum(map(estimate_reload_s, queue.models)) + victim_reload_s
    timeout_s = max(STARVATION_ROUND_TRIPS * round_trip_s, STARVATION_LEASE_DURATIONS * mean_lease_s)
    return min(MAX_STARVATION_TIMEOUT_S, timeout_s)


def get_time_slice_end_s(replica: Replica, oldest_arrival_s: float, max_extension_s: float = 0.0) -> float:
    """Return when a newly ready replica has amortized its load, and may be drained.

    Within `max_extension_s` the slice is doubled, or lasts while requests that arrived before the load still wait.
    """
    slice_s = TIME_SLICE_RELOADS * estimate_reload_s(replica.model_state)
    has_earlier_requests = oldest_arrival_s <= replica.state_since_s
    extended_s = max_extension_s if has_earlier_requests else min(max_extension_s, 2 * slice_s)
    return replica.state_since_s + max(slice_s, extended_s)


def get_long_running_at_s(lease: LeaseRecord, starvation_timeout_s: float) -> float:
    """Return the time from which the lease is not expected to end soon. A reservation never is."""
    if not lease.spec.models:
        return -math.inf
    mean_lease_s = lease.replicas[0].model_state.stats.lease_s.estimate
    return lease.granted_at_s + max(starvation_timeout_s, LONG_RUNNING_LEASE_DURATIONS * mean_lease_s)


def get_eviction_cost(replica: Replica, reuse_distance: int | None) -> float:
    """Return the reload time multiplied by the probability of reuse. `reuse_distance` is predicted, in requests."""
    model = replica.model_state
    probability = 1 / reuse_distance if reuse_distance else model.stats.get_popularity()
    if model.stats.workload.predictor.is_accurate and not reuse_distance:
        probability *= 0.1
    return replica.model.eviction_cost_factor * estimate_reload_s(model) * probability / len(model.replicas) ** 2


def get_idle_grace_period_s(
    stats: ModelStats, idle_s: float, swap_cost_s: float, waiter_count: int, was_contended: bool
) -> float:
    """Return how long after becoming idle a replica is kept for a follow-up request, given none in `idle_s` so far.

    This is anticipatory scheduling: a follow-up that finds the replica saves `swap_cost_s`, and every waiter is delayed
    until it has been served. `was_contended` means that a request was already waiting when the replica became idle,
    so that request is not the replica's own client switching models.
    """
    if not was_contended and stats.workload.contention.value < MIN_CONTENTION:
        return 0.0
    delayed_count = waiter_count + 0.5  # more requests arrive in the meantime
    gain_s = swap_cost_s - waiter_count * stats.lease_s.estimate
    if gain_s <= 0:
        return 0.0
    observations = _get_weighted_idle_gaps(stats)
    distribution = [
        (max(gap_s, MIN_IDLE_GAP_S) * factor, weight * kernel_weight)
        for gap_s, weight in observations
        for factor, kernel_weight in IDLE_GAP_KERNEL
    ]
    distribution.append((math.inf, 0.5))
    if was_contended:  # the prior: without observations, a short wait for one follow-up is worthwhile
        distribution.append((min(MAX_UNINFORMED_GRACE_S, 0.15 * gain_s / delayed_count), 0.5 / (1 + len(observations))))
    distribution = sorted(point for point in distribution if point[0] > idle_s)
    miss_weight = sum(weight for _, weight in distribution)
    best_period_s, best_benefit_s, benefit_s, hit_weight, elapsed_s = 0.0, 0.0, 0.0, 0.0, idle_s
    for gap_s, weight in distribution:
        if gap_s >= swap_cost_s:
            break
        benefit_s += weight * gain_s - miss_weight * (gap_s - elapsed_s) * delayed_count
        miss_weight, hit_weight, elapsed_s = miss_weight - weight, hit_weight + weight, gap_s
        # Among a few dozen gaps some interval always looks beneficial by chance, so use a lower confidence bound.
        deviation = math.sqrt(hit_weight * miss_weight / (hit_weight + miss_weight) if miss_weight > 0 else 0)
        margin_s = GRACE_CONFIDENCE_SIGMAS * gain_s * deviation * min(1, len(observations) / 16)
        if benefit_s - margin_s > best_benefit_s:
            best_period_s, best_benefit_s = gap_s, benefit_s - margin_s
    return best_period_s


def get_scale_out_at_s(queue: RequestQueue, slot_count: float) -> float:
    """Return the time from which the queue's backlog justifies the load of another replica."""
    [model] = queue.models
    load_s = estimate_cold_start_s(model)
    if len(queue.requests) * model.stats.lease_s.estimate / slot_count > 2 * load_s:
        return -math.inf
    return queue.head.arrived_at_s + load_s


def _get_weighted_idle_gaps(stats: ModelStats) -> list[tuple[float, float]]:
    """Return the model's own gaps, and those of all models with a total weight of at most 4."""
    workload_gaps_s = stats.workload.idle_gaps_s
    own = [(gap_s, 1.0) for gap_s in stats.idle_gaps_s]
    return own + [(gap_s, min(1.0, 4 / len(workload_gaps_s))) for gap_s in workload_gaps_s]
