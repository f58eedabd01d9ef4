"""Checks that the state's counters, indexes and cross-references agree."""

from collections import Counter

from hotseat.core.replica import ReplicaState
from hotseat.core.request import LeaseState, RequestState, ResumeRequest
from hotseat.core.resources import ResourceUsage
from hotseat.core.state import SchedulerState


def validate_state(state: SchedulerState) -> None:
    """Raise `AssertionError` if the state is inconsistent."""
    assert state.has_converged, "the last scheduling cycle was not final"
    _validate_queues(state)
    _validate_leases(state)
    _validate_replicas(state)
    _validate_usage(state.resources.current_usage, ResourceUsage(replica.allocation for replica in state.replicas))
    _validate_usage(
        state.resources.target_usage, ResourceUsage(replica.target_allocation for replica in state.replicas)
    )


def _validate_queues(state: SchedulerState) -> None:
    queues = state.queues.values()
    for key, queue in state.queues.items():
        assert key == queue.key and queue.head is next(iter(queue.requests)), queue.head
        for request in queue.requests:
            assert request.queue is queue and request.state is RequestState.WAITING, request
            assert all(request in replica.bindings for replica in request.bindings), request
    assert state.window.active.keys() ^ state.window.deferred.keys() == set(queues)
    assert state.nested_request_count == sum(len(queue.requests) for queue in queues if queue.is_nested)
    assert set(state.resume_requests) == {queue.head for queue in queues if isinstance(queue.head, ResumeRequest)}
    waiting = Counter(model for queue in queues for model in queue.models for _ in queue.requests)
    waiting_alone = Counter(queue.models[0] for queue in queues if len(queue.models) == 1 for _ in queue.requests)
    for name, model in state.models.items():
        assert set(model.queues) == {queue for queue in queues if model in queue.models}, name
        assert (model.waiting_count, model.single_model_waiting_count) == (waiting[model], waiting_alone[model]), name


def _validate_leases(state: SchedulerState) -> None:
    for lease, request in state.leases.items():
        assert request.lease is lease and request.state is RequestState.GRANTED, request
        assert lease.state is not LeaseState.ENDED, lease
        for replica in lease.replicas:
            assert lease in replica.leases or replica.is_lost, (lease, replica)
            assert replica.state is ReplicaState.READY or replica.is_lost or lease.is_paused, (lease, replica)
    running = [lease for lease in state.leases if lease.uses_run_slot]
    assert state.running_job_count == sum(bool(lease.spec.models) and not lease.is_service for lease in running)
    assert set(state.running_exclusive_leases) == {lease for lease in running if lease.spec.is_exclusive}
    assert state.signalled_leases == {lease for lease in state.leases if lease.preemptor or lease.is_blocking}
    indexed = {(owner, lease) for owner, leases in state.leases_by_owner.items() for lease in leases}
    assert indexed == {(lease.spec.owner, lease) for lease in state.leases if lease.spec.owner is not None}


def _validate_replicas(state: SchedulerState) -> None:
    for replica in state.replicas:
        assert replica in replica.model_state.replicas, replica
        assert all(lease in state.leases for lease in replica.leases), replica
        assert all(request.queue and replica in request.bindings for request in replica.bindings), replica
        callers = Counter(lease.caller_key for lease in replica.leases if lease.uses_slot)
        assert replica.lease_counts_by_caller == callers, replica
    for name, model in state.models.items():
        assert all(replica in state.replicas for replica in model.replicas), name
        assert model.lease_count == sum(len(replica.leases) for replica in model.replicas), name
        assert model.replicas or not model.is_removed, name
    assert state.loading_count == sum(replica.state is ReplicaState.LOADING for replica in state.replicas)
    assert all(
        replica in state.transient_replicas
        for replica in state.replicas
        if replica.termination or replica.is_reservation
    )
    assert state.draining_replicas >= {replica for replica in state.replicas if replica.is_draining}
    granted = (replica for replica in state.replicas if replica.granted_bytes is not None)
    assert set(state.partial_replicas) == {replica for replica in granted if replica.target_state is ReplicaState.READY}
    assert set(state.service_replicas) == {replica for replica in state.replicas if replica.model.is_service}


def _validate_usage(tracked: ResourceUsage, expected: ResourceUsage) -> None:
    assert Counter(tracked.used) == Counter(expected.used), (tracked.used, expected.used)
    assert (tracked.shared_counts, tracked.resident_counts) == (expected.shared_counts, expected.resident_counts)
