"""Handles the end of a transition, the loss of a replica, and background work."""

from hotseat.core.diagnostics import describe_thrashing
from hotseat.core.events import Notice, NoticeKind, NotifyRequest, ReplicaBusy
from hotseat.core.model_state import ModelState
from hotseat.core.replica import Replica, ReplicaState, Termination, TransitionCause, TransitionKind
from hotseat.core.request import Request
from hotseat.core.specs import WHOLE_DEVICE
from hotseat.core.state import CompletedLoad, SchedulerState
from hotseat.core.stats import MovingAverage
from hotseat.errors import Error, LoadFailed, OutOfMemory, WorkerLost
from hotseat.units import format_duration

MAX_BACKOFF_S = 60.0
OOM_GROWTH_FACTOR = 1.25


def handle_finished_transition(
    state: SchedulerState, replica: Replica, error: BaseException | None, overhead_s: float
) -> None:
    assert replica.is_in_transition, replica
    name = replica.model.name
    if isinstance(error, ReplicaBusy) and not replica.is_lost:
        replica.retained_bytes = 0
        state.finish_transition(replica, ReplicaState.READY)
        grant_background_lease(state, replica, error.request)
    elif replica.state is ReplicaState.UNLOADING or not (error or replica.is_lost):
        if error:
            state.actions.append(Notice(NoticeKind.FAILURE, name, f"unloading {name} failed: {error}"))
        _complete_transition(state, replica, max(0.0, state.now_s - replica.state_since_s - overhead_s))
    else:
        _fail_transition(state, replica, error)
        update_allocations(state)


def grant_background_lease(state: SchedulerState, replica: Replica, request: Request) -> None:
    if replica.state is not ReplicaState.READY or replica.is_lost:
        state.end_request(request)
    else:
        request.priority, request.arrived_at_s = replica.priority, state.now_s
        state.grant_lease(request, (replica,), uses_slot=False)


def handle_lost_replica(state: SchedulerState, replica: Replica, error: Error) -> None:
    if replica.is_lost or replica.target_state is ReplicaState.UNLOADED:
        return
    replica.is_lost = True
    replica.termination = replica.termination or Termination(TransitionCause.FAILURE, str(error).partition("\n")[0])
    state.transient_replicas[replica] = None
    for resume_request in [request for request in state.resume_requests if replica in request.replicas]:
        state.end_request(resume_request, error)
    for lease in list(replica.leases):
        state.detach_lease(lease, replica)
        state.leases[lease].error = error
        state.actions.append(NotifyRequest(state.leases[lease]))
    if not replica.is_in_transition or replica.placement[0].name not in state.resources.devices:
        state.revoke_bindings(replica)


def update_allocations(state: SchedulerState, resized_models: list[ModelState] | None = None) -> None:
    """After a size or capacity has changed: recompute allocations and feasibility. None: for every model."""
    service_bytes: dict[str, int] = {}
    for replica in state.service_replicas:
        for device in replica.placement if replica.model.preferred_device_bytes != WHOLE_DEVICE else ():
            size_bytes = replica.target_allocation.get_amount(device.name)
            service_bytes[device.name] = service_bytes.get(device.name, 0) + size_bytes
    state.resources.service_bytes = service_bytes
    for model in resized_models or ():
        state.window.activate_model(model.spec.name)
    resized = (
        state.replicas
        if resized_models is None
        else [replica for model in resized_models for replica in model.replicas]
    )
    for replica in resized:
        state.update_allocation(replica)
    state.sizes_version += 1


def _complete_transition(state: SchedulerState, replica: Replica, duration_s: float) -> None:
    model, name = replica.model_state, replica.model.name
    if not (replica.is_lost or replica.model.is_cache):
        _get_duration_average(replica).add(duration_s)
    state.finish_transition(replica, replica.target_state)
    if replica.state is ReplicaState.READY:
        model.load_count += 1
        model.failure_count, model.last_failure, model.retry_at_s = 0, None, 0.0
        state.actions.append(Notice(NoticeKind.READY, name, f"{name} is ready after {format_duration(duration_s)}"))
    if replica.state is ReplicaState.READY and not replica.model.is_cache:
        state.recent_loads.append(CompletedLoad(name, state.now_s - duration_s, duration_s))
        if not state.has_reported_thrashing and (text := describe_thrashing(state)):
            state.has_reported_thrashing = True
            state.actions.append(Notice(NoticeKind.ADVICE, "", text))
    if replica.model.is_service or state.resume_requests:
        update_allocations(state)


def _get_duration_average(replica: Replica) -> MovingAverage:
    stats = replica.model_state.stats
    match replica.state:
        case ReplicaState.LOADING:
            return stats.load_s
        case ReplicaState.OFFLOADING:
            return stats.ensure_tier(replica.tier).offload_s
        case ReplicaState.RESTORING:
            return stats.ensure_tier(replica.tier).restore_s
        case _:
            return stats.unload_s


def _fail_transition(state: SchedulerState, replica: Replica, error: BaseException | None) -> None:
    name, failed_state, activity = replica.model.name, replica.state, replica.state.name.lower()
    is_cancelled = replica.is_prefetched or (replica.termination and not replica.model_state.waiting_count)
    is_device_lost = any(device.name not in state.resources.devices for device in replica.placement)
    if not (is_cancelled or is_device_lost):
        state.actions.append(Notice(NoticeKind.FAILURE, name, f"{activity} {name} failed: {error or 'it died'}"))
        is_restoring = failed_state is ReplicaState.RESTORING
        if isinstance(error, OutOfMemory) and _raise_oom_floor(state, replica):
            if is_restoring:
                state.finish_transition(replica, ReplicaState.OFFLOADED)
                return
        # If a load yields a ready replica, a failed restore or offload only costs another load.
        elif failed_state is ReplicaState.LOADING or (is_restoring and replica.model.loads_offloaded):
            _record_load_failure(state, replica, error)
    elif replica.is_prefetched:
        state.workload.predictor.discard_prediction()
    termination = replica.termination or Termination(TransitionCause.FAILURE, f"{activity} failed")
    handle_lost_replica(state, replica, LoadFailed(f"{name} was lost while {activity}: {error}"))
    state.start_transition(replica, TransitionKind.UNLOAD, *termination)


def _raise_oom_floor(state: SchedulerState, replica: Replica) -> bool:
    """Raise the model's size above the memory that was available to it. Return False if that was all there is."""
    resources, devices = state.resources, [device.name for device in replica.placement]
    size_bytes = sum(replica.allocation.amounts.get(device, 0) for device in devices)
    available_bytes = size_bytes + sum(
        resources.get_free_capacity(resources.current_usage, device) for device in devices
    )
    max_bytes = sum(map(resources.get_whole_device_bytes, devices)) - sum(replica.model.shared_bytes.values())
    if max(available_bytes, size_bytes) >= max_bytes:
        return False
    floor_bytes = min(max_bytes, max(int(size_bytes * OOM_GROWTH_FACTOR), available_bytes + 1))
    replica.model_state.stats.oom_floor_bytes = floor_bytes if replica.placement[0].has_known_capacity else WHOLE_DEVICE
    return True


def _record_load_failure(state: SchedulerState, replica: Replica, cause: BaseException | None) -> None:
    model, error = replica.model_state, _build_load_error(replica.model.name, cause)
    if isinstance(error, WorkerLost) and replica.bindings:
        for request in list(replica.bindings):
            state.end_request(request, error)
        return
    if replica.model.backend_config != model.spec.backend_config:
        return  # the waiting requests may succeed with the new configuration
    model.failure_count += 1
    model.last_failure = error
    # The first failure may be transient. From the second on, the backoff keeps it from evicting healthy models.
    model.retry_at_s = state.now_s + min(MAX_BACKOFF_S, 2.0 ** min(model.failure_count, 10) - 2)
    if not any(other.state is ReplicaState.READY and not other.termination for other in model.replicas):
        for queue in list(model.queues):
            state.fail_queue(queue, error)


def _build_load_error(name: str, cause: BaseException | None) -> Error:
    if isinstance(cause, Error):
        return cause
    if isinstance(cause, OutOfMemory):
        error = LoadFailed(f"{name} failed to load: it ran out of memory with the whole device available: {cause}")
        error.__cause__ = cause.__cause__ or cause
    else:
        error = LoadFailed(f"{name} failed to load: {type(cause).__name__}: {cause}")
        error.__cause__ = cause
    return error
