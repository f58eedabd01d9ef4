"""The scheduling cycle: one pass over the queues in order, in which each is granted, allocated for, or blocked.

A cycle plans from the current state alone, so a cancelled request or a crash leaves nothing to undo.
"""

import heapq
import itertools
import math

from hotseat.core import policy
from hotseat.core.allocator import Allocator
from hotseat.core.concurrency import exceeds_max_running, get_conflicting_leases, get_saturated_replicas, select_replica
from hotseat.core.draining import Drains
from hotseat.core.elasticity import apply_min_grants
from hotseat.core.events import NotifyRequest
from hotseat.core.placement import ReplicaDemand, build_demand
from hotseat.core.preemption import (
    Preemptions,
    get_preemptible_leases,
    is_preemption_sufficient,
    resume_leases,
    signal_leases,
)
from hotseat.core.replica import Replica, ReplicaState
from hotseat.core.request import BaseRequest, LeaseRecord, Request
from hotseat.core.request_queue import BlockKind, BlockReason, RequestQueue
from hotseat.core.state import SchedulerState
from hotseat.core.wait_graph import get_replicas_awaited_by_holders, has_blocking_dependent, is_behind_resume

# It waits for no transition, as its replicas are ready: it re-enters the order to compete for slots.
_REQUEUE = BlockReason(BlockKind.TRANSITION, [])


class SchedulingCycle:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._drains = Drains(state)
        self._preemptions = Preemptions(state)
        self._victim_reload_s = policy.estimate_victim_reload_s(state.replicas, state.now_s) if state.queues else 0.0
        self._tie_breakers = itertools.count()
        self.allocator = Allocator(state, self._drains, self._preemptions)

    def run(self) -> bool:
        """Return whether the decisions are final. If not, one of them changed the inputs of an earlier one."""
        state, revocation_count = self._state, self._state.revocation_count
        is_order_valid = self._serve_queues()
        newly_blocking = signal_leases(state, self._drains.apply(), self._preemptions.preemptors_by_lease)
        if any(queue.head.priority > state.lowest_priority for queue in state.window.active):
            for lease in state.leases:
                state.schedule_timer(lease.preemptible_at_s)
        has_revoked = state.revocation_count != revocation_count
        return not state.queues or (is_order_valid and not has_revoked and not self._raises_urgency(newly_blocking))

    def _serve_queues(self) -> bool:
        """Serve every queue, and return whether no outcome affects a queue that was served before it."""
        window = self._state.window
        known = set(window.active)
        heap = [self._prioritize_queue(queue) for queue in window.active]
        heapq.heapify(heap)
        visited: set[RequestQueue] = set()
        is_order_valid = True
        while heap:
            queue = heapq.heappop(heap)[-1]
            has_evicted, queue.is_awaiting_eviction = queue.is_awaiting_eviction, False
            reason = self._serve_queue(queue, has_evicted)
            visited.add(queue)
            if reason is None:  # a grant changes what blocks the queues that were visited
                is_order_valid &= len(visited) == 1
            else:
                is_order_valid &= not self._affects_earlier_queues(queue, reason)
                queue.block_reason = reason
                if queue.lacks_capacity:
                    self._revoke_partial_bindings(queue.head)
            if queue.requests and reason in (None, _REQUEUE):
                heapq.heappush(heap, self._prioritize_queue(queue))
            elif not queue.requests and window.active and (successor := next(reversed(window.active))) not in known:
                known.add(successor)
                heapq.heappush(heap, self._prioritize_queue(successor))
        return is_order_valid

    def _affects_earlier_queues(self, queue: RequestQueue, reason: BlockReason) -> bool:
        previous = queue.block_reason
        if queue.is_nested and reason.kind is BlockKind.SLOTS and previous.kind is not BlockKind.SLOTS:
            return True  # a paused lease in one of those slots may now resume out of order
        # A request that has stalled with bindings may have to lose them to break a cycle.
        has_stalled = (previous.kind is BlockKind.TRANSITION and reason.kind is not BlockKind.TRANSITION) or (
            reason.kind is BlockKind.CAPACITY and bool(reason.replicas) and not previous.replicas
        )
        return has_stalled and bool(queue.head.bindings) and (self._state.has_waiting_holders or len(queue.models) > 1)

    def _raises_urgency(self, newly_blocking: list[LeaseRecord]) -> bool:
        """Return whether the holder of a newly blocking lease is itself waiting, and so now precedes other queues."""
        if not newly_blocking:
            return False
        owners = {lease.spec.owner for lease in newly_blocking}
        queues = self._state.window.active
        return bool(self._state.awaiting_leases) or any(
            queue.is_nested and queue.head.spec.owner in owners for queue in queues
        )

    def _revoke_partial_bindings(self, request: BaseRequest) -> None:
        """After one of a request's replicas is lost, its other bindings could make two requests wait for each other."""
        for replica in request.bindings:
            if replica.state is ReplicaState.READY and not replica.model.loads_offloaded:
                self._state.revoke_bindings(replica, request)

    def _prioritize_queue(self, queue: RequestQueue) -> tuple[tuple[float, ...], int, RequestQueue]:
        """Update the queue's starvation state and `sort_key`, and return its heap entry."""
        state, request = self._state, queue.head
        timeout_s = boost_timeout_s = policy.get_configured_starvation_timeout_s(queue, state.machine)
        if timeout_s is None or boost_timeout_s is None:
            mean_lease_s = state.workload.lease_s.value
            timeout_s = policy.get_default_starvation_timeout_s(queue, self._victim_reload_s, mean_lease_s)
            boost_timeout_s = policy.PRIORITY_BOOST_TIMEOUT_S
        starving_at_s, boosted_at_s = request.arrived_at_s + timeout_s, request.arrived_at_s + boost_timeout_s
        queue.starvation_timeout_s = timeout_s
        # Starvation is permanent, although the default timeout can grow with the learned timings.
        queue.is_starving |= state.now_s >= starving_at_s or bool(queue.paused_leases)
        queue.is_priority_boosted = state.now_s >= boosted_at_s
        queue.is_urgent = queue.is_urgent or self._is_urgent(queue)
        state.schedule_timer(starving_at_s)
        state.schedule_timer(boosted_at_s)
        if queue.is_awaiting_eviction:
            queue.sort_key = (0, request.arrived_at_s)
        elif queue.is_urgent:
            queue.sort_key = (1, request.arrived_at_s)
        elif queue.is_priority_boosted:
            queue.sort_key = (2, request.arrived_at_s)
        else:
            rate = math.inf if queue.is_starving else policy.get_service_rate(queue)
            is_new = not queue.paused_leases
            queue.sort_key = (3, -request.priority, is_new, not queue.is_starving, -rate, request.arrived_at_s)
        return queue.sort_key, next(self._tie_breakers), queue

    def _is_urgent(self, queue: RequestQueue) -> bool:
        state, spec = self._state, queue.head.spec
        if queue.paused_leases:
            is_awaited = not get_replicas_awaited_by_holders(state).isdisjoint(queue.paused_replicas)
            return is_awaited or has_blocking_dependent(state, queue.paused_leases)
        if not queue.is_nested:
            return False
        return queue.is_starving or any(
            lease.is_blocking
            or lease.spec.is_exclusive
            or (set(spec.models) <= set(lease.spec.models) and not spec.memory_bytes)  # it re-enters the lease
            for lease in state.get_owner_leases(spec)
        )

    def _serve_queue(self, queue: RequestQueue, has_evicted: bool) -> BlockReason | None:
        """Grant the head of the queue and return None, or return what blocks it."""
        state, drains, request = self._state, self._drains, queue.head
        if is_behind_resume(state, queue):
            return BlockReason(BlockKind.PENDING_RESUME, requests=list(state.resume_requests))
        if earlier := self._preemptions.get_pending_preemptor(queue) or drains.get_reservation_cordon(queue):
            return BlockReason(BlockKind.EARLIER_REQUEST, requests=[earlier])
        demands = apply_min_grants(queue, self._build_demands(queue))
        replicas = [
            demand.replica for demand in demands if demand.replica and demand.replica.state is ReplicaState.READY
        ]
        if len(replicas) < len(demands):
            return self.allocator.allocate(queue, demands, has_evicted)
        if has_evicted:  # it was served early only to take the capacity that was freed for it
            return _REQUEUE
        for target in replicas if queue.is_nested or state.is_service_request(request) else [*replicas, None]:
            if not queue.is_urgent and (earlier := drains.get_cordoning_request(target, request)):
                return BlockReason(BlockKind.EARLIER_REQUEST, requests=[earlier])
        saturated = get_saturated_replicas(request, replicas)
        conflicting = get_conflicting_leases(state, request)
        if saturated or conflicting or exceeds_max_running(state, request):
            return self._await_concurrency_limit(queue, replicas, saturated, conflicting)
        if isinstance(request, Request):
            by_name = {replica.model.name: replica for replica in replicas}
            reserved = (replica for replica in replicas if replica.is_reservation)
            state.dequeue_request(request)
            state.grant_lease(request, (*(by_name[name] for name in request.spec.models), *reserved))
            state.actions.append(NotifyRequest(request))
        else:
            resume_leases(state, queue)
        return None

    def _build_demands(self, queue: RequestQueue) -> list[ReplicaDemand]:
        if queue.paused_leases:
            return [ReplicaDemand(replica.model_state, replica) for replica in queue.paused_replicas]
        is_cordoned = self._drains.get_cordoning_request
        return [
            build_demand(model, select_replica(model, queue.head, queue.is_nested, is_cordoned))
            for model in queue.models
        ]

    def _await_concurrency_limit(
        self, queue: RequestQueue, replicas: list[Replica], saturated: list[Replica], conflicting: list[LeaseRecord]
    ) -> BlockReason:
        state, request = self._state, queue.head
        # A paused lease keeps its slot, so preemption does not help with a saturated replica.
        if not saturated and (preemptible := get_preemptible_leases(state, queue)):
            if not conflicting:  # any one job that yields brings the count below `max_running`
                jobs = [lease for lease in preemptible if lease.spec.models and lease.has_run_slot]
                self._preemptions.request_preemption(jobs, request, needs_all=False)
            elif is_preemption_sufficient(state, queue, conflicting, preemptible):
                self._preemptions.request_preemption([lease for lease in conflicting if lease in preemptible], request)
        slot_holders = [lease for replica in saturated for lease in replica.leases]
        if self._drains.record_blockers(queue, conflicting + slot_holders):
            if queue.is_starving:
                self.allocator.nominations.replicas.update(replicas)
            # One free slot goes to the first queue anyway; several at once must be accumulated.
            if request.spec.is_exclusive or len(replicas) > 1:
                self._drains.cordon(queue, [*replicas, None] if request.spec.is_exclusive else replicas)
        if saturated:
            return BlockReason(BlockKind.SLOTS, saturated)
        return BlockReason(BlockKind.CONCURRENCY_LIMIT, leases=conflicting)
