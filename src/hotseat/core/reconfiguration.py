"""Handles changed model and machine specs, unload requests and shutdown."""

from hotseat.core.events import SpecsChanged
from hotseat.core.model_state import ModelState
from hotseat.core.replica import Replica, ReplicaState, TransitionCause
from hotseat.core.specs import DEVICE, MachineSpec, ModelSpec
from hotseat.core.state import SchedulerState
from hotseat.core.stats import ModelStats
from hotseat.core.transitions import handle_lost_replica, update_allocations
from hotseat.errors import Closed, UnknownModel, WorkerLost


def apply_specs(state: SchedulerState, event: SpecsChanged) -> None:
    if event.machine:
        _set_machine(state, event.machine)
    for spec in event.models:
        _set_model(state, spec)
    for name in event.removed_models:
        if model := state.models.get(name):
            _remove_model(state, model)
    state.workload.model_count = len(state.models)
    if event.machine or state.service_replicas:
        update_allocations(state)
    else:
        update_allocations(state, [state.models[spec.name] for spec in event.models if spec.name in state.models])


def request_unload(state: SchedulerState, model_name: str | None) -> None:
    state.workload.predictor.discard_prediction()
    for replica in state.replicas:
        if model_name in (None, replica.model.name) and not replica.is_reservation:
            state.terminate_replica(replica, TransitionCause.USER_REQUEST, "an unload was requested")


def start_shutdown(state: SchedulerState) -> None:
    state.is_shutting_down = True
    for queue in [queue for queue in state.queues.values() if not (queue.is_nested or queue.paused_leases)]:
        state.fail_queue(queue, Closed("hotseat is shutting down, and this request had not started."))
    for replica in state.replicas:
        state.terminate_replica(replica, TransitionCause.SHUTDOWN, "shutting down")


def _set_model(state: SchedulerState, spec: ModelSpec) -> None:
    model = state.models.get(spec.name)
    if model is None:
        state.models[spec.name] = ModelState(spec, ModelStats(state.workload, spec.learned_stats))
        return
    has_same_backend = spec.backend_config == model.spec.backend_config
    if model.is_removed or not has_same_backend:
        model.stats, model.failure_count, model.retry_at_s = ModelStats(state.workload, spec.learned_stats), 0, 0.0
        for replica in model.replicas:
            state.terminate_replica(replica, TransitionCause.RECONFIGURATION, "its configuration changed")
    elif spec.resources.get(DEVICE) != model.spec.resources.get(DEVICE):
        model.stats.oom_floor_bytes = 0  # a measured size supersedes the one inferred from running out of memory
    for replica in model.replicas:
        if replica.model is model.spec and has_same_backend:
            if replica.ttl_s == replica.model.ttl_s:  # otherwise a request has overridden it
                replica.ttl_s = spec.ttl_s
            replica.model = spec
            _limit_oversized_load(state, replica)
    model.spec, model.is_removed = spec, False


def _limit_oversized_load(state: SchedulerState, replica: Replica) -> None:
    """If a load finds that an elastic model cannot be whole on its device, it continues with what it was allocated."""
    spec, device = replica.model, replica.placement[0].name
    is_becoming_ready = replica.state is ReplicaState.LOADING and replica.target_state is ReplicaState.READY
    if is_becoming_ready and spec.is_elastic and replica.granted_bytes is None:
        shared_bytes = sum(spec.shared_bytes.values())
        if spec.preferred_device_bytes + shared_bytes > state.resources.get_whole_device_bytes(device):
            state.set_grant(replica, max(0, replica.allocation.get_amount(device) - shared_bytes))


def _remove_model(state: SchedulerState, model: ModelState) -> None:
    name = model.spec.name
    for queue in list(model.queues):
        state.fail_queue(queue, UnknownModel(f"Model {name!r} was removed while this request waited."))
    model.is_removed = True
    for replica in model.replicas:
        state.terminate_replica(replica, TransitionCause.RECONFIGURATION, "it was removed")
    if not model.replicas:
        del state.models[name]


def _set_machine(state: SchedulerState, machine: MachineSpec) -> None:
    nodes = {device.node for device in machine.devices}
    if any(device.node and device.node not in nodes for device in state.machine.devices):
        state.last_node_loss_s = state.now_s
    state.machine = machine
    state.resources.set_machine(machine)
    for replica in list(state.replicas):
        if missing := [device.name for device in replica.placement if device.name not in state.resources.devices]:
            name = replica.model.name or "Reserved memory"
            handle_lost_replica(state, replica, WorkerLost(f"{name} was on {missing[0]}, which is gone."))
