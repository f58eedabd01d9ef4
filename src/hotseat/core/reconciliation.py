"""Reconciliation: transitions that no request waits for. TTL, overcommitment, scale-out, prefetch and caches."""

import math

from hotseat.core import policy
from hotseat.core.allocator import Allocator
from hotseat.core.candidates import get_eventual_candidates
from hotseat.core.concurrency import get_conflicting_leases
from hotseat.core.eviction import evict_victims
from hotseat.core.model_state import ModelState
from hotseat.core.placement import PlacementPlan, build_demand, describe_eviction, plan_placement, start_plan
from hotseat.core.replica import Replica, ReplicaState, TransitionCause, TransitionKind
from hotseat.core.request_queue import BlockKind, RequestQueue
from hotseat.core.specs import WORKERS
from hotseat.core.state import SchedulerState
from hotseat.core.victims import CandidateIndex, EvictionCandidate, get_victims_cost


def unload_terminated_replicas(state: SchedulerState) -> None:
    for replica in [replica for replica in state.transient_replicas if replica.is_unused]:
        if replica.is_reservation:
            state.start_transition(replica, TransitionKind.UNLOAD, TransitionCause.USER_REQUEST, "released")
        elif replica.termination:
            state.start_transition(replica, TransitionKind.UNLOAD, *replica.termination)
        else:
            state.start_transition(replica, TransitionKind.UNLOAD, TransitionCause.SHUTDOWN, "shutting down")


def reconcile(state: SchedulerState, allocator: Allocator) -> None:
    """Run after the last scheduling cycle, with its `allocator`, so that nominated capacity is left alone."""
    _unload_expired_replicas(state)
    _evict_overcommitted(state, allocator)
    for queue in state.window.active:
        while needs_more_replicas(state, queue) and _scale_out(state, allocator, queue):
            pass
    if not state.queues:
        _prefetch_model(state, allocator)
    if state.requested_cache:
        _load_cache(state, allocator, state.requested_cache)
        state.requested_cache = None


def needs_more_replicas(state: SchedulerState, queue: RequestQueue) -> bool:
    waits_for_slots = queue.block_reason.kind in (BlockKind.SLOTS, BlockKind.TRANSITION)
    if not waits_for_slots or len(queue.models) != 1 or state.has_waiting_holders:
        return False
    [model] = queue.models
    demand = min(model.lease_count + len(queue.requests), state.machine.max_running or math.inf)
    return model.spec.max_replicas > 1 and not queue.head.spec.is_exclusive and 0 < _count_slots(model) < demand


def get_prefetch_target(state: SchedulerState) -> ModelState | None:
    """Return the model that is predicted to be requested next, if it is not resident."""
    model = state.models.get(state.workload.predictor.next_model or "")
    if not model or model.is_removed or model.failure_count or state.is_shutting_down or state.running_exclusive_leases:
        return None
    return model if all(map(_is_restorable, model.replicas)) else None


def _unload_expired_replicas(state: SchedulerState) -> None:
    for replica, ttl_s in [(replica, replica.ttl_s) for replica in state.replicas if replica.ttl_s is not None]:
        if replica.is_unused and not replica.model_state.waiting_count:
            expires_at_s = replica.idle_since_s + ttl_s
            if state.now_s >= expires_at_s:
                state.workload.predictor.discard_prediction()
                reason = f"idle for its TTL of {ttl_s:g} s"
                state.start_transition(replica, TransitionKind.UNLOAD, TransitionCause.TTL, reason)
            state.schedule_timer(expires_at_s)


def _evict_overcommitted(state: SchedulerState, allocator: Allocator) -> None:
    resources = state.resources
    names = [name for name, used in resources.target_usage.used.items() if used > resources.capacity.get(name, used)]
    state.is_overcommitted = bool(names)
    for resource in names:
        usage = resources.target_usage.copy()
        victims = []
        candidates = allocator.candidates.refresh().by_resource.get(resource, ())
        for candidate in sorted(candidates, key=EvictionCandidate.get_sort_key):
            if resources.get_free_capacity(usage, resource) < 0:
                usage.replace(candidate.before, candidate.after)
                victims.append(candidate)
        evict_victims(state, victims, usage, TransitionCause.OVERCOMMIT, f"{resource} is over its budget")


def _count_slots(model: ModelState) -> float:
    """Count the slots of the replicas that are ready or becoming ready."""
    states = (ReplicaState.LOADING, ReplicaState.RESTORING, ReplicaState.READY)
    replica_count = sum(not replica.termination and replica.state in states for replica in model.replicas)
    return replica_count and replica_count * (model.spec.slots or math.inf)


def _is_restorable(replica: Replica) -> bool:
    return replica.state is ReplicaState.OFFLOADED and not replica.termination


def _scale_out(state: SchedulerState, allocator: Allocator, queue: RequestQueue) -> bool:
    """Start another replica for a long queue, in capacity that no other queue waits for. Return whether one started."""
    [model] = queue.models
    offloaded = next(filter(_is_restorable, model.replicas), None)
    if offloaded and get_conflicting_leases(state, queue.head):
        return False
    if not offloaded and (len(model.replicas) >= model.spec.max_replicas or not allocator.nominations.may_start_load()):
        return False
    scale_out_at_s = policy.get_scale_out_at_s(queue, _count_slots(model))
    state.schedule_timer(scale_out_at_s)
    is_justified = state.now_s >= scale_out_at_s
    if not is_justified and WORKERS not in model.spec.resources:  # using an empty worker costs nothing
        return False
    candidates = allocator.candidates.refresh() if is_justified else CandidateIndex()
    usage = allocator.nominations.get_usage()
    plan = plan_placement(state.resources, usage, [build_demand(model, offloaded)], candidates)
    reason = f"another replica for {len(queue.requests)} waiting requests"
    return bool(plan and _execute_plan(state, plan, TransitionCause.BACKLOG, reason))


def _prefetch_model(state: SchedulerState, allocator: Allocator) -> None:
    if not (model := get_prefetch_target(state)) or not allocator.nominations.may_start_load():
        return
    demands = [build_demand(model, model.replicas[0] if model.replicas else None)]
    usage = allocator.nominations.get_usage()
    if not (plan := plan_placement(state.resources, usage, demands, allocator.candidates.refresh())):
        return
    if plan.victims:
        # By the time of the request, the busy replicas are candidates too. The time gained must exceed the extra cost.
        candidates = get_eventual_candidates(state, ranks_by_cost_only=True)
        later_plan = plan_placement(state.resources, usage, demands, candidates)
        leases_s = (replica.model_state.stats.lease_s.estimate for replica in state.replicas if replica.leases)
        gain_s = min([policy.estimate_reload_s(model), *leases_s])
        if later_plan and get_victims_cost(plan.victims)[1] > get_victims_cost(later_plan.victims)[1] + gain_s:
            return
    for replica in _execute_plan(state, plan, TransitionCause.PREFETCH, f"{model.spec.name} is predicted to be next"):
        replica.is_prefetched = True


def _load_cache(state: SchedulerState, allocator: Allocator, name: str) -> None:
    model = state.models.get(name)
    if model and not (model.replicas or model.is_removed or state.is_shutting_down):
        demands, usage = [build_demand(model, None)], allocator.nominations.get_usage()
        if plan := plan_placement(state.resources, usage, demands, CandidateIndex()):
            start_plan(state, plan, TransitionCause.PREFETCH, "it speeds up later loads")


def _execute_plan(state: SchedulerState, plan: PlacementPlan, cause: TransitionCause, reason: str) -> list[Replica]:
    """Start a speculative load, unless it would evict a cache and so slow down the loads that are certain."""
    if any(victim.replica.model.is_cache for victim in plan.victims):
        return []
    [assignment] = plan.assignments
    eviction_reason = f"{describe_eviction(state.resources, plan, assignment.demand.model.spec.name)} ({reason})"
    evict_victims(state, plan.victims, plan.final_usage, TransitionCause.CAPACITY, eviction_reason)
    return start_plan(state, plan, cause, reason) or []
