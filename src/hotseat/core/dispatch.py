"""Delays transitions so that a load which needs stable free memory is the only transition on its devices."""

from hotseat.core.events import CancelLoad
from hotseat.core.replica import Replica
from hotseat.core.state import SchedulerState


def dispatch_delayed_transitions(state: SchedulerState) -> None:
    """Emit, in order, each delayed transition that no longer conflicts with a running or an earlier one."""
    busy_devices: set[str] = set()
    locked_devices: set[str] = set()
    for replica in state.replicas:
        if replica.is_in_transition and replica not in state.delayed_transitions:
            (locked_devices if replica.is_in_exclusive_load else busy_devices).update(_get_device_names(replica))
    for replica, transition in list(state.delayed_transitions.items()):
        devices = _get_device_names(replica)
        if devices & locked_devices or (replica.is_in_exclusive_load and devices & busy_devices):
            locked_devices |= devices
            continue
        (locked_devices if replica.is_in_exclusive_load else busy_devices).update(devices)
        del state.delayed_transitions[replica]
        replica.state_since_s = state.now_s
        state.actions.append(transition)
        if replica.is_load_cancelled:
            state.actions.append(CancelLoad(replica))


def _get_device_names(replica: Replica) -> set[str]:
    return {device.name for device in replica.placement}
