"""Admission: validates, grants or enqueues each request, and releases it.

`submit_request` and `release_request` return whether a scheduling cycle is needed. Most requests need none.
"""

import copy
import difflib
import math

from msgspec.structs import replace

from hotseat.core.concurrency import exceeds_max_running, select_replica
from hotseat.core.events import NotifyRequest
from hotseat.core.model_state import ModelState
from hotseat.core.preemption import update_resume_requests
from hotseat.core.reconciliation import needs_more_replicas
from hotseat.core.replica import Replica, ReplicaState
from hotseat.core.request import BaseRequest, LeaseRecord, Request, RequestSpec, RequestState
from hotseat.core.request_queue import BlockKind, RequestQueue
from hotseat.core.specs import DEVICE, WHOLE_DEVICE, LearnedStats, ModelSpec, TierSpec
from hotseat.core.state import SchedulerState
from hotseat.core.stats import ModelStats
from hotseat.errors import Closed, Error, UnknownModel

MAX_CYCLE_DELAY_S = 1.0  # after a grant with no cycle, until the new lease is checked for blocking a starving request
MAX_NAME_LENGTH_IN_ERRORS = 200
MAX_MODELS_IN_ERRORS = 20


def submit_request(state: SchedulerState, request: Request) -> bool:
    assert request.state is RequestState.NEW, request
    request.arrived_at_s = state.now_s
    spec = request.spec
    owner_leases = state.get_owner_leases(spec)
    if error := _get_admission_error(state, spec, is_holder=bool(owner_leases)):
        state.end_request(request, error)
        return False
    models = [state.models[name] for name in dict.fromkeys(spec.models)]
    priority = max([model.spec.priority for model in models] or [0]) if spec.priority is None else spec.priority
    for lease in owner_leases:  # priority inheritance
        priority = max(priority, lease.priority)
    request.priority = priority
    state.lowest_priority = min(state.lowest_priority, -math.inf if spec.is_reclaimable else priority)
    for model in models:
        if model.spec.is_exclusive:
            request.spec = replace(spec, is_exclusive=True)
        model.stats.record_request(state.now_s)
        state.workload.predictor.record_request(model.spec.name)
    if models:
        has_other_jobs = state.running_job_count > models[0].lease_count + len(owner_leases)
        state.workload.contention.add(bool(state.queues) or has_other_jobs)

    if not state.queues and (replica := _find_available_replica(state, request)):
        state.grant_lease(request, (replica,))
        return False
    queue = _enqueue_request(state, request, models)
    # A request behind the head matters only if it shortens a grace period or justifies another replica.
    return queue.head is request or state.now_s < state.latest_grace_period_end_s or needs_more_replicas(state, queue)


def release_request(state: SchedulerState, request: BaseRequest, error: Error | None = None) -> bool:
    state.awaiting_leases.pop(request, None)
    if request.state is RequestState.WAITING and error:
        state.end_request(request, error)
    elif request.state is RequestState.WAITING:
        state.dequeue_request(request)
    if not (isinstance(request, Request) and request.state is RequestState.GRANTED):
        request.state = RequestState.ENDED
        return True
    lease = request.get_lease()
    was_preempted = lease.is_paused or bool(lease.preemptor)
    state.release_lease(lease)
    _record_lease_stats(state, lease, request.caused_load)
    needs_cycle = was_preempted or state.is_overcommitted or state.is_shutting_down
    for replica in lease.replicas:
        needs_cycle |= replica.granted_bytes is not None
        needs_cycle = needs_cycle or bool(replica.termination) or replica.is_reservation or replica.ttl_s == 0
        state.schedule_timer(state.now_s + (replica.ttl_s or math.inf))
    if was_preempted:
        update_resume_requests(state)
    return needs_cycle or (bool(state.queues) and not _grant_next_in_only_queue(state))


def record_awaiting_holders(state: SchedulerState, request: Request, holders: tuple[Request, ...]) -> None:
    """Record who waits for `request`. If it is still queued, it becomes a nested request of the first holder."""
    state.awaiting_leases.pop(request, None)
    leases = tuple(holder.get_lease() for holder in holders if holder.state is RequestState.GRANTED)
    if not leases or request.state is RequestState.ENDED:
        return
    state.awaiting_leases[request] = leases
    if (queue := request.queue) and not queue.is_nested:
        bindings = [replica for replica in request.bindings if not replica.is_reservation]
        state.dequeue_request(request)
        request.spec = replace(request.spec, owner=leases[0].spec.owner, is_detached=True)
        request.priority = max(request.priority, *(lease.priority for lease in leases))
        _enqueue_request(state, request, [model for model in queue.models if not model.is_reservation])
        state.bind_replicas(request, bindings)


def _get_admission_error(state: SchedulerState, spec: RequestSpec, is_holder: bool) -> Error | None:
    if state.is_shutting_down and not is_holder:
        return Closed("hotseat is shutting down, and accepts no new requests.")
    for name in spec.models:
        model = state.models.get(name)
        if model is None or model.is_removed:
            return _build_unknown_model_error(state, name[:MAX_NAME_LENGTH_IN_ERRORS])
        if state.now_s < model.retry_at_s and not model.has_ready_target:
            return _build_backoff_error(model, state.now_s)
    return None


def _build_unknown_model_error(state: SchedulerState, name: str) -> UnknownModel:
    names = [known for known, model in state.models.items() if not model.is_removed]
    similar = " or ".join(map(repr, difflib.get_close_matches(name, names)))
    hint = f"Did you mean {similar}?" if similar else f"Known: {', '.join(names[:MAX_MODELS_IN_ERRORS]) or 'none'}."
    return UnknownModel(f"There is no model {name!r}. {hint}")


def _build_backoff_error(model: ModelState, now_s: float) -> Error:
    assert model.last_failure, model
    error = copy.copy(model.last_failure)
    retry = f"It failed {model.failure_count} times; the next attempt is in {model.retry_at_s - now_s:.0f} s."
    error.args = (f"{model.last_failure}\n{retry}",)
    error.__cause__ = model.last_failure.__cause__
    return error


def _find_available_replica(state: SchedulerState, request: BaseRequest) -> Replica | None:
    """The fast path: return the replica that a cycle would grant if no other queue were waiting."""
    spec = request.spec
    if len(spec.models) != 1 or state.running_exclusive_leases or spec.is_exclusive or spec.memory_bytes:
        return None
    replica = select_replica(state.models[spec.models[0]], request)
    is_available = replica and replica.state is ReplicaState.READY and replica.has_slot(spec)
    if replica and replica.granted_bytes is not None:  # a cycle may enlarge it first
        return None
    return replica if is_available and not exceeds_max_running(state, request) else None


def _grant_next_in_only_queue(state: SchedulerState) -> bool:
    """The fast path for a release: pass the slot to the head of the only queue. Return whether that is all to do."""
    if len(state.queues) != 1 or state.has_waiting_holders:
        return False
    [queue] = state.queues.values()
    request = queue.head
    if queue.block_reason.kind not in (BlockKind.SLOTS, BlockKind.CONCURRENCY_LIMIT) or len(queue.requests) == 1:
        return False
    if not (isinstance(request, Request) and (replica := _find_available_replica(state, request))):
        return False
    state.dequeue_request(request)
    state.grant_lease(request, (replica,))
    state.actions.append(NotifyRequest(request))
    state.schedule_timer(state.now_s + MAX_CYCLE_DELAY_S)
    return not _find_available_replica(state, queue.head)


def _enqueue_request(state: SchedulerState, request: Request, models: list[ModelState]) -> RequestQueue:
    spec = request.spec
    is_nested = any(lease.is_running for lease in state.get_owner_leases(spec))
    shape = spec.models, request.priority, spec.is_exclusive, spec.memory_bytes, spec.can_offload_memory, spec.devices
    key = (shape, spec.owner, spec.caller, spec.is_detached) if is_nested else shape
    if not (queue := state.queues.get(key)):
        reservations = [_build_reservation_model(state, spec)] if spec.memory_bytes else []
        queue = RequestQueue(key, request, (*models, *reservations), is_nested)
    state.enqueue_request(request, queue)
    return queue


def _build_reservation_model(state: SchedulerState, spec: RequestSpec) -> ModelState:
    # Beside models of unknown size, the only safe reservation is the whole device.
    has_unknown_capacity = not all(device.has_known_capacity for device in state.machine.devices)
    size_bytes = WHOLE_DEVICE if has_unknown_capacity and not spec.models else spec.memory_bytes
    tiers = (TierSpec(),) if spec.can_offload_memory else ()
    model = ModelSpec("", {DEVICE: size_bytes}, tiers, devices=spec.devices, slots=1)
    return ModelState(model, ModelStats(state.workload, LearnedStats()))


def _record_lease_stats(state: SchedulerState, lease: LeaseRecord, caused_load: bool) -> None:
    if caused_load:
        state.workload.last_swap_grant_s = max(state.workload.last_swap_grant_s, lease.granted_at_s)
    for replica in lease.replicas if lease.uses_slot else ():  # background work says nothing about requests
        if not replica.is_reservation:
            replica.model_state.stats.lease_s.add(state.now_s - lease.granted_at_s)
