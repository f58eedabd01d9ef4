"""Eviction candidates: which replicas a queue may evict, and how soon. This enforces the eviction invariants."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property

from hotseat.core import policy
from hotseat.core.concurrency import get_conflicting_leases
from hotseat.core.grace_period import PendingDemand, get_pending_demand, update_grace_period
from hotseat.core.model_state import ModelState
from hotseat.core.replica import Replica, ReplicaState
from hotseat.core.request import BaseRequest, LeaseRecord
from hotseat.core.request_queue import BlockKind, RequestQueue
from hotseat.core.resources import EMPTY_ALLOCATION
from hotseat.core.state import SchedulerState
from hotseat.core.victims import CandidateIndex, EvictionCandidate, EvictionClass
from hotseat.core.wait_graph import get_blocked_leases, is_behind_resume, is_blocked_by_waiting_holder


class CandidateFinder:
    """Lives for one scheduling cycle. `refresh` and `schedule_time_slice_timers` change the state; the rest is pure."""

    def __init__(self, state: SchedulerState, nominated_replicas: set[Replica]) -> None:
        self._state = state
        self._nominated_replicas = nominated_replicas  # by earlier queues
        self._idle_candidates = CandidateIndex()
        self._refreshed_for: tuple[int, int] | None = None

    def refresh(self) -> CandidateIndex:
        """Update the grace periods, and return the candidates that any queue may evict."""
        state = self._state
        if self._refreshed_for != (inputs := (state.version, len(self._nominated_replicas))):
            self._refreshed_for = inputs
            for replica in state.replicas:
                if replica.state is ReplicaState.READY and not replica.model.is_service and _is_surplus(replica):
                    update_grace_period(state, replica, self._pending_demand)
            replicas = (replica for replica in state.replicas if replica not in self._nominated_replicas)
            self._idle_candidates = CandidateIndex(
                candidate for replica in replicas for candidate in self._find(replica)
            )
        return self._idle_candidates

    def schedule_time_slice_timers(self, queue: RequestQueue) -> None:
        for replica in self._state.replicas:
            if not (replica.is_in_transition or replica.bindings) and self._may_drain(queue, replica):
                self._state.schedule_timer(self._get_time_slice_end_s(replica, queue))

    def get_drain_candidates(
        self, queue: RequestQueue, preemptible_leases: Collection[LeaseRecord] = (), ignores_nominations: bool = False
    ) -> CandidateIndex:
        """Return what a starving or higher-priority queue may evict or wait for, once `preemptible_leases` yield."""
        excluded = set() if ignores_nominations else set(self._nominated_replicas)
        if queue.is_nested:
            leases = get_blocked_leases(self._state)
            excluded.update(replica for lease in leases if lease.is_running for replica in lease.replicas)
        return CandidateIndex(
            candidate
            for replica in self._state.replicas
            if replica not in excluded
            for candidate in self._find(replica, queue if self._may_drain(queue, replica) else None, preemptible_leases)
        )

    def _find(
        self, replica: Replica, queue: RequestQueue | None = None, preemptible_leases: Collection[LeaseRecord] = ()
    ) -> Iterator[EvictionCandidate]:
        """Yield the replica's candidates for `queue`; for None, those for a queue that may not drain it.

        A replica that is paused or preloaded yields one candidate for its offload, and a separate one for its unload.
        """
        if replica.target_allocation is EMPTY_ALLOCATION or replica.model.is_service:
            return
        running = replica.get_running_leases() if queue else []
        if preemptible_leases and any(
            lease.spec.is_preemptible and lease not in preemptible_leases for lease in running
        ):
            return  # nothing is preempted for a request that would still have to wait for a long job
        idle_class = self._classify_idle(replica)
        eviction_class = self._classify(replica, queue, running, preemptible_leases) if queue else idle_class
        if eviction_class is None:
            return
        cost = policy.get_eviction_cost(replica, self._reuse_distances.get(replica.model.name))
        is_paused = len(running) < len(replica.leases) or any(lease in preemptible_leases for lease in running)
        is_preloaded = replica.bindings or (
            replica.target_state is ReplicaState.OFFLOADED
            and replica.model_state.waiting_count
            and replica.model.loads_offloaded
        )
        allocation = replica.target_allocation
        if not (is_paused or is_preloaded):
            yield EvictionCandidate(replica, eviction_class, cost, allocation)
            return
        resources, offloaded = self._state.resources, self._state.get_offloaded_allocation(replica)
        if replica.model.offload_tiers and not resources.get_shortfall(resources.target_usage, offloaded - allocation):
            offload_class = eviction_class if idle_class is None else idle_class
            yield EvictionCandidate(replica, offload_class, cost, allocation, offloaded)
            allocation = offloaded
        if queue and not is_paused:
            yield EvictionCandidate(replica, eviction_class, cost, allocation)

    def _classify_idle(self, replica: Replica) -> EvictionClass | None:
        """Return None unless any queue may evict the replica now."""
        is_demanded = replica.model_state.waiting_count > 0
        if replica.is_in_transition:
            is_cancellable = replica.is_prefetched and replica.state is ReplicaState.LOADING and not is_demanded
            return EvictionClass.IDLE if is_cancellable else None
        if replica.leases:
            return None
        if replica.model.is_cache:
            return EvictionClass.CACHE
        is_ready = replica.state is ReplicaState.READY
        if is_ready and (not _is_surplus(replica) or replica.is_in_grace_period(self._state.now_s)):
            return None
        return EvictionClass.DEMANDED if is_demanded else EvictionClass.IDLE

    def _classify(
        self,
        replica: Replica,
        queue: RequestQueue,
        running: Collection[LeaseRecord],
        preemptible_leases: Collection[LeaseRecord],
    ) -> EvictionClass:
        now_s = self._state.now_s
        remaining = (lease for lease in running if lease not in preemptible_leases)
        if any(policy.get_long_running_at_s(lease, queue.starvation_timeout_s) <= now_s for lease in remaining):
            return EvictionClass.INDEFINITE
        if replica.bindings:
            is_stalled = not running and self._may_revoke_bindings(replica, queue)
            return EvictionClass.STALLED if is_stalled else EvictionClass.DEFERRED
        if (idle_class := self._classify_idle(replica)) is not None:
            return idle_class
        if replica.is_in_transition or now_s < self._get_time_slice_end_s(replica, queue):
            return EvictionClass.DEFERRED
        if running:
            return EvictionClass.DRAINING if replica.is_draining or replica.termination else EvictionClass.BUSY
        return EvictionClass.DEMANDED

    def _may_drain(self, queue: RequestQueue, replica: Replica) -> bool:
        priority, replica_priority = queue.head.priority, self._get_priority(replica)
        if queue.is_priority_boosted or queue.is_nested or priority > replica_priority:
            return True
        is_yielding = any(lease.is_paused or lease.spec.is_reclaimable for lease in replica.leases)
        return is_yielding or (queue.is_starving and priority == replica_priority)

    def _get_priority(self, replica: Replica) -> int:
        """An idle replica that is kept only for waiting requests has no higher priority than they do."""
        if replica.leases or replica.is_in_grace_period(self._state.now_s):
            return replica.priority
        return min(replica.priority, self._waiting_priorities.get(replica.model_state, replica.priority))

    def _get_time_slice_end_s(self, replica: Replica, queue: RequestQueue) -> float:
        is_paused = replica.leases and not any(lease.is_running for lease in replica.leases)
        if queue.head.priority > replica.priority or replica.termination or replica.is_reservation or is_paused:
            return -math.inf
        has_default_timeout = policy.get_configured_starvation_timeout_s(queue, self._state.machine) is None
        max_extension_s = queue.starvation_timeout_s if has_default_timeout else 0.0
        oldest_arrival_s = self._oldest_arrivals_s.get(replica.model_state, math.inf)
        return policy.get_time_slice_end_s(replica, oldest_arrival_s, max_extension_s)

    def _may_revoke_bindings(self, replica: Replica, queue: RequestQueue) -> bool:
        """A binding is revoked only to break a cycle: its request cannot run until `queue` has been served."""
        return not replica.is_in_transition and all(
            request.queue and self._depends_on(request.queue, request, queue) for request in replica.bindings
        )

    def _depends_on(self, bound_queue: RequestQueue, bound: BaseRequest, queue: RequestQueue) -> bool:
        state, request, reason = self._state, queue.head, bound_queue.block_reason
        is_holder = queue.is_nested or bool(queue.paused_leases)
        if bound_queue.lacks_capacity:  # then it can only be waiting for other requests that lack capacity
            competing_queues = (other.queue for victim in reason.replicas for other in victim.bindings)
            is_cycle = request.bindings and any(other and other.lacks_capacity for other in competing_queues)
            if is_holder or (is_cycle and request.arrived_at_s <= bound.arrived_at_s):
                return True
        if is_holder:
            replicas = reason.replicas if reason.kind is BlockKind.SLOTS else bound.bindings
            return (
                is_behind_resume(state, bound_queue)
                or is_blocked_by_waiting_holder(state, bound, replicas)
                or (queue.is_nested and reason.kind is BlockKind.EARLIER_REQUEST)
            )
        # Paused leases count too, so that a plan which needs their preemption is still valid once they have yielded.
        paused = (lease for resume in state.resume_requests for lease in resume.paused_leases)
        is_behind_preemptible = (
            is_behind_resume(state, bound_queue)
            or any(lease.spec.is_preemptible for lease in get_conflicting_leases(state, bound))
            or any(lease.spec.is_exclusive or bound.spec.is_exclusive for lease in paused)
        )
        return is_behind_preemptible and request.priority > bound.priority and not bound_queue.paused_leases

    @cached_property
    def _reuse_distances(self) -> dict[str, int]:
        return self._state.workload.predictor.predict_reuse_distances()

    @cached_property
    def _pending_demand(self) -> PendingDemand:
        return get_pending_demand(self._state)

    @cached_property
    def _waiting_priorities(self) -> dict[ModelState, int]:
        priorities: dict[ModelState, int] = {}
        for queue in self._state.window.active:
            if len(queue.models) == 1:
                [model] = queue.models
                priorities[model] = max(priorities.get(model, queue.head.priority), queue.head.priority)
        return priorities

    @cached_property
    def _oldest_arrivals_s(self) -> dict[ModelState, float]:
        arrivals_s: dict[ModelState, float] = {}
        for queue in self._state.window.active:
            for model in queue.models:
                arrivals_s[model] = min(arrivals_s.get(model, math.inf), queue.head.arrived_at_s)
        return arrivals_s


def get_eventual_candidates(
    state: SchedulerState, blocked_replicas: Collection[Replica] = (), ranks_by_cost_only: bool = False
) -> CandidateIndex:
    """Return every replica that can be evicted eventually. One in `blocked_replicas` can be offloaded if paused."""
    reuse_distances = state.workload.predictor.predict_reuse_distances()
    candidates = []
    for replica in state.replicas:
        is_busy = (replica.leases or replica.bindings) and not ranks_by_cost_only
        eviction_class = EvictionClass.BUSY if is_busy else EvictionClass.IDLE
        cost = policy.get_eviction_cost(replica, reuse_distances.get(replica.model.name))
        if replica not in blocked_replicas:
            if not replica.model.is_service:
                candidates.append(EvictionCandidate(replica, eviction_class, cost, replica.target_allocation))
        elif replica.model.offload_tiers and not replica.get_running_leases():
            offloaded = state.get_offloaded_allocation(replica)
            candidates.append(EvictionCandidate(replica, eviction_class, cost, replica.target_allocation, offloaded))
    return CandidateIndex(candidates)


def _is_surplus(replica: Replica) -> bool:
    """Return whether a ready replica has no lease, and no waiting request could run on it."""
    # A request that still lacks capacity for its other replicas keeps its binding, but not the device memory.
    if replica.leases or any(request.queue and not request.queue.lacks_capacity for request in replica.bindings):
        return False
    model = replica.model_state
    if not model.single_model_waiting_count:
        return True
    older = (other for other in model.replicas if other.id < replica.id and other.state is ReplicaState.READY)
    free_slot_count = sum(
        (other.model.slots or math.inf) - len(other.lease_counts_by_caller) for other in older if not other.termination
    )
    return model.single_model_waiting_count <= free_slot_count
