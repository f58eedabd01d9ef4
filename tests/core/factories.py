"""Builds simulations for the core's tests. Sizes are in arbitrary units unless a test needs real ones."""

from hotseat.core import DEVICE, DeviceSpec, MachineSpec, ModelSpec, Notice, TierSpec, TransitionKind, validate_state
from hotseat.simulator import Simulation, TransitionTimes

LOAD, UNLOAD = TransitionKind.LOAD, TransitionKind.UNLOAD
OFFLOAD, RESTORE = TransitionKind.OFFLOAD, TransitionKind.RESTORE


def build_simulation(*models, device_sizes=(24,), load_s=5, unload_s=1, restore_s=1, offload_s=0, **machine_fields):
    """`load_s` is one time for all models, or a time for each. The state is validated after every event."""
    devices = tuple(DeviceSpec(f"gpu{index}", size) for index, size in enumerate(device_sizes))
    load_times_s = load_s if isinstance(load_s, dict) else {model.name: load_s for model in models}
    times = {name: TransitionTimes(time_s, unload_s, restore_s, offload_s) for name, time_s in load_times_s.items()}
    simulation = Simulation(MachineSpec(devices, **machine_fields), models, times)
    simulation.driver.add_listener(lambda *_: simulation.driver.query(lambda state, _: validate_state(state)))
    return simulation


def build_model(name, size=16, **fields):
    return ModelSpec(name, {DEVICE: size}, **fields)


def build_torch_model(name, size=16, **fields):
    return build_model(name, size, offload_tiers=(TierSpec(),), loads_offloaded=True, is_divisible=True, **fields)


def start_client_loop(simulation, names, duration_s, gap_s, at_s=0, **spec_fields):
    """Start a client that requests each model `gap_s` after the previous response. The list grows as it runs."""
    clients, names = [], iter(names)

    def submit_next(at_s):
        if name := next(names, None):
            clients.append(
                simulation.submit_request(
                    name,
                    at_s=at_s,
                    duration_s=duration_s,
                    on_end=lambda: submit_next(simulation.clock.get_time() + gap_s),
                    **spec_fields,
                )
            )

    submit_next(at_s)
    return clients


def list_notices(simulation, kind):
    return [action.text for _, action in simulation.history if isinstance(action, Notice) and action.kind is kind]


def get_device_name(client):
    return client.request.lease.replicas[0].placement[0].name
