"""Read-only queries for `Driver.query`. Each takes the state and the current time, and has no side effects."""

import itertools
import math
import operator
from collections import Counter

from hotseat.core import policy
from hotseat.core.diagnostics import describe_block_reason
from hotseat.core.model_state import ModelState
from hotseat.core.replica import Replica, ReplicaState
from hotseat.core.request import BaseRequest, LeaseRecord
from hotseat.core.request_queue import RequestQueue
from hotseat.core.specs import WHOLE_DEVICE, DeviceSpec, LearnedStats
from hotseat.core.state import SchedulerState
from hotseat.status import DeviceStatus, LeaseStatus, ModelStatus, ReplicaStatus, RequestStatus, StateName, Status

MAX_LISTED_REQUESTS_PER_QUEUE = 100
MAX_LISTED_QUEUES = 200
STATES_BY_READINESS = ("ready", "draining", "waking", "loading", "parked", "parking", "freeing", "unloaded")


def get_status(state: SchedulerState, now_s: float) -> Status:
    used = state.resources.current_usage.used
    replicas = {
        replica: _build_replica_status(replica, now_s) for replica in state.replicas if not replica.is_reservation
    }
    requests: list[RequestStatus] = []
    waiting_count = 0
    for index, queue in enumerate(sorted(state.queues.values(), key=lambda queue: queue.sort_key)):
        if index < MAX_LISTED_QUEUES:
            reason = describe_block_reason(state, queue, now_s)
            listed = enumerate(itertools.islice(queue.requests, MAX_LISTED_REQUESTS_PER_QUEUE), waiting_count + 1)
            requests += (_build_request_status(request, queue, position, reason, now_s) for position, request in listed)
        waiting_count += len(queue.requests)
    return Status(
        devices=tuple(_build_device_status(device, used.get(device.name, 0)) for device in state.machine.devices),
        limits={name: (used.get(name, 0), capacity) for name, capacity in state.machine.limits.items()},
        models={
            name: _build_model_status(model, [replicas[replica] for replica in model.replicas], now_s)
            for name, model in state.models.items()
        },
        seats=tuple(replicas.values()),
        leases=tuple(_build_lease_status(lease, now_s) for lease in state.leases),
        queue=tuple(requests),
        waiting=waiting_count,
    )


def get_request_status(state: SchedulerState, now_s: float, request: BaseRequest) -> RequestStatus | None:
    """Return None unless the request is waiting."""
    if not (queue := request.queue):
        return None
    earlier_queues = (other for other in state.queues.values() if other.sort_key < queue.sort_key)
    position = sum(len(other.requests) for other in earlier_queues) + operator.indexOf(queue.requests, request) + 1
    return _build_request_status(request, queue, position, describe_block_reason(state, queue, now_s), now_s)


def get_wait_reason(state: SchedulerState, now_s: float, request: BaseRequest) -> str | None:
    """Return None unless the request is waiting. Unlike `get_request_status`, it does not scan the queues."""
    return describe_block_reason(state, request.queue, now_s) if request.queue else None


def get_queue_positions(state: SchedulerState, now_s: float) -> dict[BaseRequest, int]:
    """Return the position of every waiting request, from 1."""
    queues = sorted(state.queues.values(), key=lambda queue: queue.sort_key)
    return dict(zip((request for queue in queues for request in queue.requests), itertools.count(1)))


def rank_models_by_cost(state: SchedulerState, now_s: float) -> list[str]:
    """Return the models, except services and caches, ordered by the cost of serving one more request."""

    def get_cost(model: ModelState) -> tuple[float, ...]:
        load_s = 0.0 if model.waiting_count else policy.estimate_time_to_ready_s(model)
        return load_s, model.lease_count + model.waiting_count, -model.stats.get_popularity()

    models = (model for model in state.models.values() if not (model.spec.is_service or model.spec.is_cache))
    return [
        model.spec.name for model in sorted(models, key=get_cost) if now_s >= model.retry_at_s and not model.is_removed
    ]


def get_model_state_name(state: SchedulerState, now_s: float, model: str) -> StateName:
    return _get_state_name(state.models[model]) if model in state.models else "unloaded"


def get_learned_stats(state: SchedulerState, now_s: float) -> dict[str, LearnedStats]:
    return {name: model.stats.export() for name, model in state.models.items() if not model.spec.is_cache}


def get_reserved_bytes(state: SchedulerState, now_s: float) -> Counter[str]:
    """Return the memory of all reservations, by device."""
    return sum((Counter(replica.allocation.amounts) for replica in state.replicas if replica.is_reservation), Counter())


def is_unload_complete(state: SchedulerState, now_s: float, model: str | None = None) -> bool:
    """Return whether no replica of `model` (for None, of any model) is terminating or unloading."""
    terminating = (
        replica for replica in state.replicas if replica.termination or replica.state is ReplicaState.UNLOADING
    )
    return not any(model in (None, replica.model.name) for replica in terminating)


def is_empty(state: SchedulerState, now_s: float) -> bool:
    """Return whether there is no replica, lease or waiting request, as at the end of a shutdown."""
    return not (state.replicas or state.leases or state.queues)


def _get_state_name(model: ModelState) -> StateName:
    return min((replica.state_name for replica in model.replicas), key=STATES_BY_READINESS.index, default="unloaded")


def _build_device_status(device: DeviceSpec, used_bytes: int) -> DeviceStatus:
    if not device.has_known_capacity:
        return DeviceStatus(device.name, device.node, None, 0, device.external_bytes)
    return DeviceStatus(device.name, device.node, device.capacity_bytes, used_bytes, device.external_bytes)


def _build_replica_status(replica: Replica, now_s: float) -> ReplicaStatus:
    return ReplicaStatus(
        id=replica.id,
        model=replica.model.name,
        state=replica.state_name,
        age_s=now_s - replica.state_since_s,
        node=replica.placement[0].node,
        device_bytes={
            device.name: replica.allocation.get_amount(device.name) if device.has_known_capacity else 0
            for device in replica.placement
        },
        leases=len(replica.leases),
        held=replica.is_in_grace_period(now_s),
    )


def _build_model_status(model: ModelState, replicas: list[ReplicaStatus], now_s: float) -> ModelStatus:
    size_bytes = model.get_device_bytes() + sum(model.spec.shared_bytes.values())
    expires_in_s = max((_get_remaining_ttl_s(replica, now_s) for replica in model.replicas), default=math.inf)
    return ModelStatus(
        state=_get_state_name(model),
        loads=model.load_count,
        resident_bytes=sum(sum(replica.device_bytes.values()) for replica in replicas),
        size_bytes=size_bytes if 0 < size_bytes < WHOLE_DEVICE else None,
        leases=model.lease_count,
        waiting=model.waiting_count,
        load_s=model.stats.load_s.measured,
        expires_in_s=None if expires_in_s == math.inf else expires_in_s,
        reason=model.transition_reason,
        streamed_bytes=max(map(_get_streamed_bytes, model.replicas), default=0),
    )


def _get_streamed_bytes(replica: Replica) -> int:
    if replica.granted_bytes is None or replica.target_state is not ReplicaState.READY:
        return 0
    whole_bytes = replica.model.min_device_bytes or replica.model.preferred_device_bytes
    return max(0, whole_bytes - replica.target_allocation.amounts.get(replica.placement[0].name, 0))


def _get_remaining_ttl_s(replica: Replica, now_s: float) -> float:
    if replica.ttl_s is None:
        return math.inf
    return replica.ttl_s - (0 if replica.leases or replica.is_in_transition else now_s - replica.idle_since_s)


def _build_lease_status(lease: LeaseRecord, now_s: float) -> LeaseStatus:
    spec, memory_bytes = lease.spec, lease.spec.memory_bytes
    if memory_bytes >= WHOLE_DEVICE:
        devices = (device for replica in lease.replicas if replica.is_reservation for device in replica.placement)
        memory_bytes = sum(device.capacity_bytes for device in devices if device.has_known_capacity)
    age_s = now_s - lease.granted_at_s
    return LeaseStatus(spec.name, spec.models, lease.priority, memory_bytes, spec.is_exclusive, age_s, lease.is_paused)


def _build_request_status(
    request: BaseRequest, queue: RequestQueue, position: int, reason: str, now_s: float
) -> RequestStatus:
    spec, waited_s = request.spec, now_s - request.arrived_at_s
    is_starving = waited_s >= queue.starvation_timeout_s or (queue.is_starving and request is queue.head)
    return RequestStatus(spec.name, spec.models, request.priority, position, waited_s, is_starving, reason)
