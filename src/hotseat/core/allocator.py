"""The allocator: starts the transitions that make a queue's replicas ready, evicting or draining others for them."""

import math
from collections.abc import Hashable

from msgspec.structs import replace

from hotseat.core.candidates import CandidateFinder, get_eventual_candidates
from hotseat.core.concurrency import get_conflicting_leases, get_saturated_replicas
from hotseat.core.draining import Drains
from hotseat.core.elasticity import apply_min_grants, enlarge_grants, list_shrinkable_replicas, release_grant
from hotseat.core.eviction import evict_victims
from hotseat.core.nominations import Nominations
from hotseat.core.placement import PlacementPlan, ReplicaDemand, describe_eviction, plan_placement, start_plan
from hotseat.core.preemption import Preemptions, get_preemptible_leases, is_preemption_sufficient
from hotseat.core.replica import Replica, ReplicaState, TransitionCause
from hotseat.core.request_queue import NO_CAPACITY, BlockKind, BlockReason, RequestQueue
from hotseat.core.specs import DEVICE
from hotseat.core.state import SchedulerState
from hotseat.core.victims import CandidateIndex, EvictionClass
from hotseat.core.wait_graph import get_blocked_leases, is_blocked_by_waiting_holder
from hotseat.units import format_duration


class Allocator:
    """Lives for one scheduling cycle."""

    def __init__(self, state: SchedulerState, drains: Drains, preemptions: Preemptions) -> None:
        self.nominations = Nominations(state)
        self.candidates = CandidateFinder(state, self.nominations.replicas)
        self._state = state
        self._drains = drains
        self._preemptions = preemptions
        self._smallest_rejected_bytes: dict[Hashable, int] = {}  # by equivalence class

    def allocate(self, queue: RequestQueue, demands: list[ReplicaDemand], has_evicted: bool) -> BlockReason:
        """Advance `demands`, and return what the queue waits for next. `has_evicted`: its victims are evicted."""
        state, request = self._state, queue.head
        equivalence_class, size_bytes = self._get_equivalence_class(queue, demands)
        is_rejected = size_bytes >= self._smallest_rejected_bytes.get(equivalence_class, math.inf)
        if is_rejected and not (self._may_drain(queue) or get_preemptible_leases(state, queue)):
            return NO_CAPACITY
        replicas = [demand.replica for demand in demands if demand.replica]
        if reason := self._await_transitions(queue, demands, replicas):
            return reason
        if state.has_waiting_holders and is_blocked_by_waiting_holder(state, request, replicas):
            if saturated := get_saturated_replicas(request, replicas):
                return BlockReason(BlockKind.SLOTS, saturated)
            return BlockReason(BlockKind.CONCURRENCY_LIMIT, leases=get_conflicting_leases(state, request))
        if queue.partial_models and (reason := self._shrink_own_replicas(queue, demands)):
            return reason

        is_device_bound = replicas or any(demand.target_state is ReplicaState.OFFLOADED for demand in demands)
        has_alternatives = len(state.resources.devices) > 1 or any(replica.termination for replica in replicas)
        if is_device_bound and has_alternatives and not (demands := self._pin_placements(queue, demands)):
            return NO_CAPACITY
        if preloads := [demand for demand in demands if demand.target_state is ReplicaState.OFFLOADED]:
            demands = preloads
            replicas = [replica for replica in replicas if replica.target_state is ReplicaState.OFFLOADED]
        elif not has_evicted and self._is_premature(queue, replicas):
            return BlockReason(BlockKind.CONCURRENCY_LIMIT, leases=get_conflicting_leases(state, request))
        ignores_nominations = request.bindings or queue.paused_leases or queue.is_urgent
        if not (ignores_nominations or self.nominations.replicas.isdisjoint(replicas)):
            return NO_CAPACITY

        if not (plan := self._find_plan(queue, demands)):
            if equivalence_class:
                self._smallest_rejected_bytes[equivalence_class] = size_bytes
            return NO_CAPACITY
        if all(victim.eviction_class.is_immediate for victim in plan.victims):
            if queue.partial_models:
                plan = enlarge_grants(state.resources, plan, demands, self.candidates.refresh())
            return self._execute_plan(queue, plan, replicas)
        return self._await_victims(queue, plan, replicas)

    def _get_equivalence_class(self, queue: RequestQueue, demands: list[ReplicaDemand]) -> tuple[Hashable, int]:
        """Return a key that is equal for new replicas that differ only in size, so one rejection covers larger ones."""
        model = demands[0].model
        spec = model.spec
        has_constraints = spec.shared_bytes or self._state.machine.colocation_rules or queue.is_nested
        if len(demands) > 1 or model.replicas or has_constraints or queue.partial_models:
            return None, 0
        if spec.loads_offloaded:
            resources = dict(spec.get_tier_resources(spec.first_tier))
        else:
            resources = {**spec.resources, DEVICE: model.get_device_bytes()}
        size_bytes = resources.pop(DEVICE, 0)
        return (self._state.version, spec.devices, spec.device_count, *resources.items()), size_bytes

    def _await_transitions(
        self, queue: RequestQueue, demands: list[ReplicaDemand], replicas: list[Replica]
    ) -> BlockReason | None:
        """Return the running transitions that must finish before the queue can start any, and bind their replicas."""
        state, request = self._state, queue.head
        in_transition = [replica for replica in replicas if replica.is_in_transition]
        if len(replicas) == len(demands) and all(replica.target_state is ReplicaState.READY for replica in replicas):
            if request.bindings or any(not replica.bindings for replica in in_transition):
                state.bind_replicas(request, replicas)
            return BlockReason(BlockKind.TRANSITION, in_transition)
        awaited = [replica for replica in in_transition if replica.target_state is ReplicaState.OFFLOADED]
        unbound_loads = (
            replica for replica in awaited if replica.state is ReplicaState.LOADING and not replica.bindings
        )
        state.bind_replicas(request, unbound_loads)
        models_to_load = [demand.model for demand in demands if demand.requires_load]
        for model in models_to_load:
            for replica in model.replicas if queue.is_nested else ():
                if replica.termination and not replica.is_in_transition:
                    self._revoke_stalled_bindings(replica)
            if len(model.replicas) >= model.spec.max_replicas:
                awaited += model.replicas
        if awaited:
            return BlockReason(BlockKind.TRANSITION, awaited)
        return BlockReason(BlockKind.LOAD_LIMIT) if models_to_load and not self.nominations.may_start_load() else None

    def _shrink_own_replicas(self, queue: RequestQueue, demands: list[ReplicaDemand]) -> BlockReason | None:
        """Take back the grants of the queue's elastic replicas, if the rest of its demands cannot fit beside them."""
        state, resources = self._state, self._state.resources
        blocked = self._get_blocked_replicas(queue)
        running = {replica for replica in blocked if replica.get_running_leases()}
        if not (shrinkable := [replica for replica in list_shrinkable_replicas(demands) if replica not in running]):
            return None
        resident_demands = [replace(demand, target_state=ReplicaState.READY) for demand in demands]
        if plan_placement(resources, resources.target_usage, resident_demands, get_eventual_candidates(state, blocked)):
            return None
        reason = f"to fit the rest of the request for {queue.head.spec.name}"
        for replica in shrinkable:
            # A request that a restore was started for runs first, unless it may be waiting for this one.
            is_claimed = any(
                request.queue and request.queue.block_reason.kind is BlockKind.TRANSITION and request is not queue.head
                for request in replica.bindings
            )
            if not (replica.is_in_transition or replica.get_running_leases() or is_claimed):
                release_grant(state, replica, replica.model_state.get_min_grant_bytes(replica.model), reason)
        leases = [lease for replica in shrinkable for lease in replica.get_running_leases()]
        if self._may_drain(queue) and self._drains.record_blockers(queue, leases):
            self._drains.drain(queue, shrinkable)
        if any(replica.is_in_transition for replica in shrinkable):
            self.nominations.replicas.update(shrinkable)
            queue.is_awaiting_eviction = True
        return BlockReason(BlockKind.CAPACITY, shrinkable)

    def _get_blocked_replicas(self, queue: RequestQueue) -> set[Replica]:
        """Return the replicas of waiting holders, which a nested request cannot wait for."""
        blocked_leases = get_blocked_leases(self._state) if queue.is_nested else ()
        return {replica for lease in blocked_leases for replica in lease.replicas}

    def _pin_placements(self, queue: RequestQueue, demands: list[ReplicaDemand]) -> list[ReplicaDemand]:
        """Restrict each demand to a placement where the whole request can run, since a replica never changes device.

        If its existing replicas make that impossible and new ones would not, terminate them and return no demands.
        """
        state, resources = self._state, self._state.resources
        blocked = self._get_blocked_replicas(queue)
        candidates = get_eventual_candidates(state, blocked)
        resident_demands = apply_min_grants(queue, [ReplicaDemand(demand.model, demand.replica) for demand in demands])
        if plan := plan_placement(resources, resources.target_usage, resident_demands, candidates):
            placements = {demand.model: [placement] for demand, placement, _ in plan.assignments}
            return [replace(demand, placements=placements.get(demand.model)) for demand in demands]
        replaceable = [demand.replica for demand in demands if demand.replica and demand.replica not in blocked]
        new_demands = [
            ReplicaDemand(demand.model, None, placements=resources.get_placements(demand.model.spec))
            if demand.replica in (None, *replaceable)
            else demand
            for demand in demands
        ]
        if queue.paused_leases or not replaceable:
            return demands
        if not plan_placement(resources, resources.target_usage, apply_min_grants(queue, new_demands), candidates):
            return demands
        for replica in replaceable:
            state.revoke_bindings(replica, queue.head)
            if queue.is_nested:
                self._revoke_stalled_bindings(replica)
            reason = f"{queue.head.spec.name} does not fit on {replica.placement[0].name}"
            state.terminate_replica(replica, TransitionCause.CAPACITY, reason)
        return []

    def _revoke_stalled_bindings(self, replica: Replica) -> None:
        """A bound request may be waiting for the holder that needs the replica gone, unless it is about to run."""
        for request in list(replica.bindings):
            assert request.queue, request
            reason = request.queue.block_reason
            is_about_to_run = (
                request is request.queue.head
                and reason.kind is BlockKind.TRANSITION
                and all(awaited in request.bindings for awaited in reason.replicas)
            )
            if not is_about_to_run:
                self._state.revoke_bindings(replica, request)

    def _is_premature(self, queue: RequestQueue, replicas: list[Replica]) -> bool:
        """Return whether allocating now would only take device memory from running jobs, as it cannot run yet."""
        state = self._state
        conflicting = get_conflicting_leases(state, queue.head)
        if not conflicting:
            return False
        preemptible = get_preemptible_leases(state, queue)
        is_excluded = any(lease.spec.is_exclusive and lease not in preemptible for lease in conflicting)
        if not queue.head.spec.models:
            return is_excluded or not (queue.is_starving or queue.is_nested or preemptible or state.resume_requests)
        return is_excluded and any(replica.target_state is ReplicaState.OFFLOADED for replica in replicas)

    def _may_drain(self, queue: RequestQueue) -> bool:
        if queue.is_nested or queue.paused_leases or (queue.is_starving and queue.head.bindings):
            return True
        has_precedence = queue.is_starving or queue.head.priority > self._state.lowest_priority
        return has_precedence and self.nominations.may_start_drain()

    def _find_plan(self, queue: RequestQueue, demands: list[ReplicaDemand]) -> PlacementPlan | None:
        """Plan with idle victims; failing that, with preemption; failing that, with victims that must drain."""
        state, request, is_exempt = self._state, queue.head, self.nominations.is_exempt(queue)
        usage = self.nominations.get_usage(includes_tentative=not is_exempt)
        plan = plan_placement(state.resources, usage, demands, CandidateIndex())  # avoids indexing the candidates
        if plan := plan or plan_placement(state.resources, usage, demands, self.candidates.refresh()):
            return plan
        preemptible = get_preemptible_leases(state, queue)
        may_drain = self._may_drain(queue)
        if preemptible or may_drain:
            self.candidates.schedule_time_slice_timers(queue)
        if (
            preemptible
            and not get_saturated_replicas(request, (demand.replica for demand in demands if demand.replica))
            and is_preemption_sufficient(state, queue, get_conflicting_leases(state, request), preemptible)
        ):
            candidates = self.candidates.get_drain_candidates(queue, preemptible)
            plan = plan_placement(state.resources, usage, demands, candidates)
            slow_classes = (EvictionClass.DEFERRED, EvictionClass.INDEFINITE)
            if plan and all(victim.eviction_class not in slow_classes for victim in plan.victims):
                leases = [lease for victim in plan.victims for lease in victim.replica.leases if lease in preemptible]
                self._preemptions.request_preemption(leases, request)
                return plan
        if not may_drain:
            return None
        if not (queue.is_nested or request.bindings):
            demands = [self.nominations.exclude_draining_devices(demand) for demand in demands]
        candidates = self.candidates.get_drain_candidates(queue, ignores_nominations=is_exempt)
        return plan_placement(state.resources, usage, demands, candidates)

    def _execute_plan(self, queue: RequestQueue, plan: PlacementPlan, replicas: list[Replica]) -> BlockReason:
        state, request, request_count = self._state, queue.head, len(queue.requests)
        reason = describe_eviction(state.resources, plan, request.spec.name)
        if queue.is_starving:
            reason += f", which has waited {format_duration(state.now_s - request.arrived_at_s)}"
        evict_victims(state, plan.victims, plan.final_usage, TransitionCause.CAPACITY, reason)
        reason = f"{request_count} requests are waiting" if request_count > 1 else "1 request is waiting"
        started = start_plan(state, plan, TransitionCause.DEMAND, reason)
        request.caused_load |= any(not demand.model.is_reservation for demand, _, _ in plan.assignments)
        if started is not None:
            state.bind_replicas(request, replicas + started)
            return BlockReason(BlockKind.TRANSITION, [replica for replica in started if replica.is_in_transition])
        # The plan can still fail, so the request does not yet share a load that was started for another.
        state.bind_replicas(
            request, [replica for replica in replicas if not (replica.bindings and replica.is_in_transition)]
        )
        queue.is_awaiting_eviction = True
        self.nominations.commit_plan(plan)
        shrinking = [replica for replica in state.replicas if replica.allocation != replica.target_allocation]
        return BlockReason(BlockKind.CAPACITY, shrinking)

    def _await_victims(self, queue: RequestQueue, plan: PlacementPlan, replicas: list[Replica]) -> BlockReason:
        victims = list(dict.fromkeys(victim.replica for victim in plan.victims))
        blockers = get_conflicting_leases(self._state, queue.head)
        blockers += (lease for victim in victims for lease in victim.get_running_leases())
        may_nominate = queue.is_nested or not self.nominations.overlaps_drain(plan)
        # Draining one victim while another cannot yet be drained would only leave the first idle.
        may_drain = all(victim.eviction_class is not EvictionClass.DEFERRED for victim in plan.victims)
        if not may_drain and any(lease.is_paused for victim in victims for lease in victim.leases):
            may_nominate = False  # the holder yielded for a later queue, and would otherwise resume at once
        if may_nominate and self._drains.record_blockers(queue, blockers):
            self.nominations.nominate_plan(plan, replicas)
            if may_drain:
                self._drains.drain(queue, victims)
        return BlockReason(BlockKind.CAPACITY, victims)
