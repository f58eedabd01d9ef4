"""The scheduler's state, and the primitive mutations that keep its indexes consistent. It makes no decisions."""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from hotseat.core.events import Action, CancelLoad, NotifyRequest, Transition
from hotseat.core.model_state import ModelState
from hotseat.core.replica import LEGAL_TRANSITIONS, Replica, ReplicaState, Termination, TransitionCause, TransitionKind
from hotseat.core.request import (
    BaseRequest,
    LeaseRecord,
    LeaseState,
    Request,
    RequestSpec,
    RequestState,
    ResumeRequest,
)
from hotseat.core.request_queue import RequestQueue
from hotseat.core.resources import EMPTY_ALLOCATION, Allocation, ResourceTracker
from hotseat.core.specs import MachineSpec, Placement
from hotseat.core.stats import WorkloadStats
from hotseat.core.window import SchedulingWindow
from hotseat.errors import Error

MAX_AFFINITIES_PER_REPLICA = 1024


class CompletedLoad(NamedTuple):
    model: str
    started_at_s: float
    duration_s: float


class SchedulerState:
    def __init__(self, machine: MachineSpec) -> None:
        self.machine = machine
        self.resources = ResourceTracker(machine)
        self.workload = WorkloadStats()
        self.models: dict[str, ModelState] = {}
        self.replicas: dict[Replica, None] = {}
        self.queues: OrderedDict[Hashable, RequestQueue] = OrderedDict()  # oldest first
        self.window = SchedulingWindow()
        self.leases: dict[LeaseRecord, Request] = {}
        self.delayed_transitions: dict[Replica, Transition] = {}  # accounted for, but not yet sent to the backend
        self.awaiting_leases: dict[BaseRequest, tuple[LeaseRecord, ...]] = {}  # cannot end before the request has

        # Indexes, which `validate_state` checks against the collections above.
        self.leases_by_owner: dict[Hashable, list[LeaseRecord]] = {}
        self.running_exclusive_leases: dict[LeaseRecord, None] = {}
        self.signalled_leases: set[LeaseRecord] = set()  # with `preemptor` or `is_blocking` set
        self.resume_requests: dict[ResumeRequest, None] = {}
        self.service_replicas: dict[Replica, None] = {}
        self.transient_replicas: dict[Replica, None] = {}  # terminating or reserved: unloaded as soon as unused
        self.partial_replicas: dict[Replica, None] = {}  # ready or becoming ready, with `granted_bytes` set
        self.draining_replicas: set[Replica] = set()
        self.nested_request_count = 0
        self.running_job_count = 0  # the running leases that count towards `max_running`
        self.loading_count = 0

        self.lowest_priority: float = 0  # ever seen; only a request above it can preempt anything
        self.latest_grace_period_end_s = 0.0
        self.last_node_loss_s = -math.inf
        self.recent_loads: deque[CompletedLoad] = deque(maxlen=12)
        self.has_exclusive_loads = False  # a model with `needs_stable_memory` has been loaded at some time
        self.has_reported_thrashing = False
        self.requested_cache: str | None = None  # during the step that requested it
        self.is_overcommitted = False
        self.is_shutting_down = False
        self.has_converged = True  # the last scheduling cycle invalidated none of its own decisions
        self.version = 0  # incremented by every change to a replica, its leases or its bindings
        self.sizes_version = 0  # incremented when a size or a capacity may have changed
        self.revocation_count = 0  # incremented when a waiting request loses a replica that it counted on

        self.now_s = 0.0
        self.timer_at_s = math.inf
        self.actions: list[Action] = []
        self._replica_ids = itertools.count(1)
        self._lease_ids = itertools.count(1)

    def schedule_timer(self, at_s: float) -> None:
        """Request a `TimerFired` event no later than `at_s`, if that is in the future."""
        if self.now_s < at_s < self.timer_at_s:
            self.timer_at_s = at_s

    # Queries

    @property
    def has_waiting_holders(self) -> bool:
        return bool(self.resume_requests or self.nested_request_count)

    def get_owner_leases(self, spec: RequestSpec) -> Sequence[LeaseRecord]:
        """Return the leases of `spec.owner`, oldest first."""
        return self.leases_by_owner.get(spec.owner, ())

    def get_caller_leases(self, lease: LeaseRecord) -> list[LeaseRecord]:
        """Return the leases of the same caller, including `lease`."""
        caller_key = lease.caller_key
        return [other for other in self.get_owner_leases(lease.spec) if other.caller_key == caller_key] or [lease]

    def is_service_request(self, request: BaseRequest) -> bool:
        if isinstance(request, ResumeRequest):
            return request.paused_leases[0].is_service
        return bool(request.spec.models) and self.models[request.spec.models[0]].spec.is_service

    def get_resident_allocation(self, replica: Replica) -> Allocation:
        model, spec = replica.model_state, replica.model
        device_bytes = model.get_device_bytes(spec)
        if replica.granted_bytes is not None and replica.target_state is ReplicaState.READY:
            granted_bytes = max(replica.granted_bytes, model.get_min_grant_bytes(spec) if spec.is_elastic else 0)
            device_bytes = min(granted_bytes, model.get_preferred_bytes(spec))
        return self.resources.get_resident_allocation(spec, replica.placement, device_bytes)

    def get_offloaded_allocation(self, replica: Replica, tier: str = "", retained_bytes: int = 0) -> Allocation:
        """`tier` defaults to `replica.nearest_tier`."""
        tier = tier or replica.nearest_tier
        return self.resources.get_offloaded_allocation(replica.model, replica.placement, tier, retained_bytes)

    # Requests

    def enqueue_request(self, request: BaseRequest, queue: RequestQueue) -> None:
        if not queue.requests:
            self.queues[queue.key] = queue
            self.window.activate(queue)
            for model in queue.models:
                model.queues[queue] = None
        request.queue = queue
        queue.requests[request] = None
        request.state = RequestState.WAITING
        if isinstance(request, ResumeRequest):
            self.resume_requests[request] = None
        self._update_waiting_counts(queue, 1)

    def dequeue_request(self, request: BaseRequest) -> None:
        queue = request.queue
        assert queue, request
        del queue.requests[request]
        if not queue.requests:
            del self.queues[queue.key]
            self.window.remove(queue)
            for model in queue.models:
                del model.queues[queue]
        elif queue.head is request:
            queue.head = next(iter(queue.requests))
            queue.is_awaiting_eviction = queue.is_starving = queue.is_urgent = False
        self._update_waiting_counts(queue, -1)
        if isinstance(request, ResumeRequest):
            del self.resume_requests[request]
        request.queue = None
        for replica in request.bindings:
            del replica.bindings[request]
        request.bindings = ()

    def end_request(self, request: BaseRequest, error: Error | None = None) -> None:
        """End a request that has no lease."""
        if request.queue:
            self.dequeue_request(request)
        request.error, request.state = error, RequestState.ENDED  # in this order, for readers outside the lock
        self.actions.append(NotifyRequest(request))

    def fail_queue(self, queue: RequestQueue, error: Error) -> None:
        for request in list(queue.requests):
            self.end_request(request, error)

    def bind_replicas(self, request: BaseRequest, replicas: Iterable[Replica]) -> None:
        for replica in replicas:
            if request not in replica.bindings:
                self.version += 1
                replica.bindings[request] = None
                request.bindings += (replica,)
                replica.is_prefetched = False

    def revoke_bindings(self, replica: Replica, only_request: BaseRequest | None = None) -> None:
        for request in [request for request in replica.bindings if only_request in (None, request)]:
            self.version += 1
            self.revocation_count += 1
            request.bindings = tuple(other for other in request.bindings if other is not replica)
            del replica.bindings[request]

    def _update_waiting_counts(self, queue: RequestQueue, delta: int) -> None:
        self.nested_request_count += delta * queue.is_nested
        for model in queue.models:
            model.waiting_count += delta
            if len(queue.models) == 1:
                model.single_model_waiting_count += delta

    # Leases

    def grant_lease(self, request: Request, replicas: tuple[Replica, ...], uses_slot: bool = True) -> None:
        spec = request.spec
        is_service = bool(replicas) and replicas[0].model.is_service
        lease = LeaseRecord(spec, replicas, request.priority, self.now_s, uses_slot, is_service, next(self._lease_ids))
        self.leases[lease] = request
        caller_key = lease.caller_key
        for replica in replicas:
            if lease not in replica.leases:
                replica.leases[lease] = None
                if uses_slot:
                    replica.lease_counts_by_caller[caller_key] = replica.lease_counts_by_caller.get(caller_key, 0) + 1
                replica.model_state.lease_count += 1
                replica.priority, replica.is_prefetched = lease.priority, False
                if spec.affinity is not None:
                    _record_affinity(replica, spec.affinity)
        if spec.owner is not None:
            self.leases_by_owner.setdefault(spec.owner, []).append(lease)
        self._update_running_counts(lease, 1)
        request.lease, request.state = lease, RequestState.GRANTED  # in this order, for readers outside the lock

    def release_lease(self, lease: LeaseRecord) -> None:
        self.set_lease_state(lease, LeaseState.ENDED)
        self.leases.pop(lease).state = RequestState.ENDED
        lease.preemptor, lease.is_blocking = None, False
        self.signalled_leases.discard(lease)
        if (owner := lease.spec.owner) is not None:
            self.leases_by_owner[owner].remove(lease)
            if not self.leases_by_owner[owner]:
                del self.leases_by_owner[owner]
        for replica in lease.replicas:
            if lease in replica.leases:
                self.detach_lease(lease, replica)

    def detach_lease(self, lease: LeaseRecord, replica: Replica) -> None:
        del replica.leases[lease]
        caller_key = lease.caller_key
        if lease.uses_slot and (count := replica.lease_counts_by_caller.pop(caller_key) - 1):
            replica.lease_counts_by_caller[caller_key] = count
        model = replica.model_state
        model.lease_count -= 1
        if model.waiting_count:
            self.window.activate_model(model.spec.name)
        if not replica.leases:
            replica.idle_since_s = self.now_s
            replica.ttl_s = model.spec.ttl_s if lease.spec.ttl_s is None else lease.spec.ttl_s
            if not (model.lease_count or model.waiting_count):
                model.stats.idle_since_s = self.now_s

    def set_lease_state(self, lease: LeaseRecord, lease_state: LeaseState) -> None:
        used_run_slot, lease.state = lease.uses_run_slot, lease_state
        self._update_running_counts(lease, lease.uses_run_slot - used_run_slot)

    def release_run_slot(self, lease: LeaseRecord) -> None:
        self._update_running_counts(lease, -lease.uses_run_slot)
        lease.has_run_slot = False

    def _update_running_counts(self, lease: LeaseRecord, delta: int) -> None:
        self.version += 1
        if lease.spec.models and not lease.is_service:
            self.running_job_count += delta
        if lease.spec.is_exclusive:
            if delta > 0:
                self.running_exclusive_leases[lease] = None
            elif delta < 0:
                del self.running_exclusive_leases[lease]

    # Replicas

    def create_replica(self, model: ModelState, placement: Placement) -> Replica:
        spec = model.spec
        replica = Replica(next(self._replica_ids), spec, placement, spec.first_tier, model_state=model)
        replica.ttl_s = spec.ttl_s
        self.replicas[replica] = None
        model.replicas.append(replica)
        model.last_device = placement[0].name
        if spec.is_service:
            self.service_replicas[replica] = None
        if model.is_reservation or self.is_shutting_down:
            self.transient_replicas[replica] = None
        return replica

    def terminate_replica(self, replica: Replica, cause: TransitionCause, reason: str) -> None:
        """Unload the replica once it has no leases and no bindings. A load with no bindings is cancelled."""
        self.revocation_count += replica.termination is None
        replica.termination = Termination(cause, reason)
        self.transient_replicas[replica] = None
        self.update_allocation(replica)
        if replica.is_load_cancelled:
            self.actions.append(CancelLoad(replica))

    def set_grant(self, replica: Replica, granted_bytes: int | None) -> None:
        """Set the size for the load or restore that follows."""
        is_full = granted_bytes is None or granted_bytes >= replica.model_state.get_preferred_bytes(replica.model)
        replica.granted_bytes = None if is_full else granted_bytes

    def start_transition(self, replica: Replica, kind: TransitionKind, cause: TransitionCause, reason: str) -> None:
        """For an offload, set `tier` and what the replica retains first."""
        next_state = LEGAL_TRANSITIONS[replica.state, kind]
        is_eviction = kind in (TransitionKind.OFFLOAD, TransitionKind.UNLOAD)
        assert not (is_eviction and replica.get_running_leases()), f"{replica} is in use"
        self.loading_count += (next_state is ReplicaState.LOADING) - (replica.state is ReplicaState.LOADING)
        if kind is TransitionKind.UNLOAD:
            replica.target_state = ReplicaState.UNLOADED
            self.revoke_bindings(replica)
        elif kind is TransitionKind.OFFLOAD or (kind is TransitionKind.LOAD and replica.model.loads_offloaded):
            replica.target_state = ReplicaState.OFFLOADED
        else:
            replica.target_state = ReplicaState.READY
        if kind is not TransitionKind.OFFLOAD:
            replica.retained_bytes = 0
        replica.state, replica.state_since_s = next_state, self.now_s
        model = replica.model_state
        model.transition_reason = reason
        self.has_exclusive_loads |= replica.is_in_exclusive_load
        model.uses_min_size &= model.waiting_count > 0 or bool(replica.leases)
        self.update_allocation(replica)
        if model.is_reservation:
            self.finish_transition(replica, replica.target_state)
        elif self.has_exclusive_loads:
            self.delayed_transitions[replica] = Transition(replica, kind, cause, reason)
        else:
            self.actions.append(Transition(replica, kind, cause, reason))

    def finish_transition(self, replica: Replica, final_state: ReplicaState) -> None:
        self.loading_count -= replica.state is ReplicaState.LOADING
        self.window.activate_model(replica.model.name)
        for request in replica.bindings:
            assert request.queue, request
            self.window.activate(request.queue)
        if replica.state is not ReplicaState.OFFLOADING:
            replica.idle_since_s = self.now_s
        replica.state = replica.target_state = final_state
        replica.state_since_s = self.now_s
        self.update_allocation(replica)
        if final_state is ReplicaState.UNLOADED:
            model = replica.model_state
            del self.replicas[replica]
            self.service_replicas.pop(replica, None)
            self.transient_replicas.pop(replica, None)
            model.replicas.remove(replica)
            if model.is_removed and not model.replicas:
                del self.models[model.spec.name]

    def update_allocation(self, replica: Replica) -> None:
        """Recompute the replica's allocations from its state and its model's size."""
        final = EMPTY_ALLOCATION
        if replica.granted_bytes is not None and replica.target_state is ReplicaState.READY:
            self.partial_replicas[replica] = None
        elif self.partial_replicas:
            self.partial_replicas.pop(replica, None)
        if replica.target_state is ReplicaState.READY:
            final = self.get_resident_allocation(replica)
        elif replica.target_state is ReplicaState.OFFLOADED:
            final = self.get_offloaded_allocation(replica, retained_bytes=replica.retained_bytes)
            if names := replica.retained_allocations:
                final |= Allocation(
                    shared=frozenset(shared for shared in replica.allocation.shared if shared.name in names)
                )
        current = replica.allocation | final if replica.is_in_transition else final
        target = EMPTY_ALLOCATION if replica.is_load_cancelled else final
        self.version += 1
        self.resources.current_usage.replace(replica.allocation, current)
        self.resources.target_usage.replace(replica.target_allocation, target)
        replica.allocation, replica.target_allocation = current, target


def _record_affinity(replica: Replica, affinity: Hashable) -> None:
    for sibling in replica.model_state.replicas:
        sibling.affinities.pop(affinity, None)
    if len(replica.affinities) >= MAX_AFFINITIES_PER_REPLICA:
        del replica.affinities[next(iter(replica.affinities))]
    replica.affinities[affinity] = None
