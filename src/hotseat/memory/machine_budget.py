"""Converts a pool's budget to the scheduler's `MachineSpec`, and updates it as other programs' usage changes."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import structs

from hotseat.core import RAM, MachineSpec
from hotseat.memory.capacity import CapacityTracker
from hotseat.status import Status
from hotseat.units import parse_budget

# Returns what the pool's models use of each device and of RAM, or None if that cannot be measured now.
type MeasureUsage = Callable[[Status], Mapping[str, int] | None]


def format_device_name(device: Any) -> str | None:
    """Return the name of a `device` parameter, which is an index, a name, a `torch.device` or None."""
    return f"cuda:{device}" if isinstance(device, int) else device and str(device)


class MachineBudget:
    """`budget` and `device` are the pool's parameters. `base_machine` has the limits other than memory."""

    def __init__(self, budget: Mapping[str, str | int] | str | int, device: Any, base_machine: MachineSpec) -> None:
        device_name = format_device_name(device)
        self._device_name: str | None = "cuda:0" if device_name == "cuda" else device_name
        self._is_per_device = isinstance(budget, Mapping)
        # A user's `load` function receives no device, so without a per-device budget only torch's default is used.
        default_device_name = None if self._is_per_device else "cuda:0"
        self.capacity = CapacityTracker(
            parse_budget(budget), self._device_name or default_device_name, uses_cuda_order=True
        )
        self.retained_ram_bytes = 0  # held by the pool itself, and so not available to replicas
        self._base_machine = base_machine

    @property
    def machine(self) -> MachineSpec:
        limits = dict(self._base_machine.limits)
        if (ram_bytes := self.capacity.allocatable_ram_bytes) is not None:
            limits[RAM] = max(0, ram_bytes - self.retained_ram_bytes)
        return structs.replace(self._base_machine, devices=self.capacity.devices, limits=limits)

    def get_torch_device(self, name: str) -> str | None:
        """Return the torch device for a replica that is placed on device `name`. None: torch's best available one."""
        return self._device_name or (name if self._is_per_device else None)

    def poll_machine(self, status: Status, measure_usage: MeasureUsage) -> MachineSpec | None:
        """Sample the devices once, and return the new machine if it changed. This blocks."""
        # During a transition, a replica's memory could be mistaken for another program's.
        if any(replica.is_in_transition for replica in status.seats):
            return None
        own_usage = measure_usage(status)
        return self.machine if own_usage is not None and self.capacity.refresh_usage(own_usage) else None
