"""Resource accounting: what each replica is allocated, and whether another allocation fits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from hotseat.core.specs import (
    DEVICE,
    UNKNOWN_CAPACITY,
    WHOLE_DEVICE,
    MachineSpec,
    ModelSpec,
    Placement,
    ResourceAmounts,
    list_placements,
    qualify_name,
)


class Resident(NamedTuple):
    """A model that is resident on a node, as the colocation rules count it."""

    node: str
    model: str


class SharedAllocation(NamedTuple):
    resource: str
    name: str
    size_bytes: int


class Allocation(Struct, frozen=True):
    """The resources of one replica."""

    amounts: ResourceAmounts = {}
    shared: frozenset[SharedAllocation] = frozenset()
    resident: Resident | None = None

    def __or__(self, other: Allocation) -> Allocation:
        """The peak during a transition from one allocation to the other."""
        amounts = {name: max(amount, self.amounts.get(name, 0)) for name, amount in other.amounts.items()}
        return Allocation({**self.amounts, **amounts}, self.shared | other.shared, self.resident or other.resident)

    def __sub__(self, other: Allocation) -> Allocation:
        """What this allocation needs in addition to the other."""
        differences = {name: amount - other.amounts.get(name, 0) for name, amount in self.amounts.items()}
        increases = {name: difference for name, difference in differences.items() if difference > 0}
        return Allocation(increases, self.shared - other.shared, self.resident)

    def get_amount(self, resource: str) -> int:
        amount = self.amounts.get(resource, 0)
        if self.shared:
            amount += sum(shared.size_bytes for shared in self.shared if shared.resource == resource)
        return amount


EMPTY_ALLOCATION = Allocation()


class ResourceUsage:
    """A sum of allocations, in which each shared allocation counts once."""

    def __init__(self, allocations: Iterable[Allocation] = ()) -> None:
        self.used: dict[str, int] = {}
        self.shared_counts: dict[SharedAllocation, int] = {}
        self.resident_counts: dict[Resident, int] = {}
        for allocation in allocations:
            self.add(allocation)

    def copy(self) -> ResourceUsage:
        usage = ResourceUsage()
        usage.used = self.used.copy()
        usage.shared_counts = self.shared_counts.copy()
        usage.resident_counts = self.resident_counts.copy()
        return usage

    def add(self, allocation: Allocation) -> None:
        self._update(allocation, 1)

    def remove(self, allocation: Allocation) -> None:
        self._update(allocation, -1)

    def replace(self, old: Allocation, new: Allocation) -> None:
        self._update(old, -1)
        self._update(new, 1)

    def _update(self, allocation: Allocation, sign: int) -> None:
        used = self.used
        for resource, amount in allocation.amounts.items():
            used[resource] = used.get(resource, 0) + sign * amount
        for shared in allocation.shared:
            old_count = self.shared_counts.pop(shared, 0)
            if new_count := old_count + sign:
                self.shared_counts[shared] = new_count
            if not (old_count and new_count):
                used[shared.resource] = used.get(shared.resource, 0) + sign * shared.size_bytes
        if allocation.resident and (count := self.resident_counts.pop(allocation.resident, 0) + sign):
            self.resident_counts[allocation.resident] = count


class ResourceTracker:
    """The machine's capacity, and the usage of its replicas."""

    def __init__(self, machine: MachineSpec) -> None:
        self.current_usage = ResourceUsage()
        self.target_usage = ResourceUsage()  # once every running transition has finished
        self.service_bytes: dict[str, int] = {}  # by device; `WHOLE_DEVICE` excludes them
        self.set_machine(machine)

    def set_machine(self, machine: MachineSpec) -> None:
        self.colocation_rules = machine.colocation_rules
        self.devices = {device.name: device for device in machine.devices}
        self.capacity = {**machine.limits, **{device.name: device.allocatable_bytes for device in machine.devices}}
        self._placement_cache: dict[tuple[tuple[str, ...], int], list[Placement]] = {}

    def get_placements(self, model: ModelSpec) -> list[Placement]:
        """Return every run of `model.device_count` consecutive allowed devices on one node."""
        count = model.device_count
        key = model.devices, count
        if key not in self._placement_cache:
            allowed = [self.devices[name] for name in model.devices or self.devices if name in self.devices]
            self._placement_cache[key] = list_placements(allowed, count)
        return self._placement_cache[key]

    def get_resident_allocation(self, model: ModelSpec, placement: Placement, device_bytes: int) -> Allocation:
        first_device = placement[0]
        # On a device of unknown capacity every replica takes one byte, so that `WHOLE_DEVICE` evicts it.
        min_bytes = 0 if first_device.has_known_capacity or model.is_cache else len(placement)
        amounts = self._resolve_amounts(model.resources, max(device_bytes, min_bytes), placement)
        shared = frozenset(SharedAllocation(first_device.name, *item) for item in model.shared_bytes.items())
        has_rules = self.colocation_rules and model.name and not model.is_cache
        return Allocation(amounts, shared, Resident(first_device.node, model.name) if has_rules else None)

    def get_offloaded_allocation(
        self, model: ModelSpec, placement: Placement, tier: str, retained_bytes: int = 0
    ) -> Allocation:
        resources = model.get_tier_resources(tier)
        return Allocation(self._resolve_amounts(resources, resources.get(DEVICE, 0) + retained_bytes, placement))

    def get_whole_device_bytes(self, device: str) -> int:
        return max(1, self.capacity.get(device, 0) - self.service_bytes.get(device, 0))

    def get_free_capacity(self, usage: ResourceUsage, resource: str) -> int:
        return self.capacity.get(resource, UNKNOWN_CAPACITY) - usage.used.get(resource, 0)

    def get_shortfall(self, usage: ResourceUsage, allocation: Allocation) -> dict[str, int]:
        """Return the amount of each resource that must be freed before `allocation` can be added to `usage`."""
        required = dict(allocation.amounts)
        for shared in allocation.shared:
            if shared not in usage.shared_counts:
                required[shared.resource] = required.get(shared.resource, 0) + shared.size_bytes
        return {
            resource: missing
            for resource, amount in required.items()
            if amount and (missing := amount - self.get_free_capacity(usage, resource)) > 0
        }

    def get_conflict_sets(self, usage: ResourceUsage, allocation: Allocation) -> list[frozenset[Resident]]:
        """Return the sets of residents of which one must be evicted for the colocation rules to admit `allocation`."""
        if not (self.colocation_rules and allocation.resident):
            return [frozenset()]
        node, model = allocation.resident
        residents = frozenset(other.model for other in usage.resident_counts if other.node == node) - {model}
        return [
            frozenset(Resident(node, name) for name in residents - compatible)
            for compatible in self.colocation_rules.get_compatible_sets(model, residents)
        ]

    def can_allocate(self, usage: ResourceUsage, allocation: Allocation) -> bool:
        return not self.get_shortfall(usage, allocation) and frozenset() in self.get_conflict_sets(usage, allocation)

    def _resolve_amounts(self, resources: ResourceAmounts, device_bytes: int, placement: Placement) -> dict[str, int]:
        """Name each resource as the machine does, and split `device_bytes` in proportion to device capacity."""
        amounts = {}
        for resource, amount in resources.items():
            if resource != DEVICE:
                node_resource = qualify_name(placement[0].node, resource)
                amounts[node_resource if node_resource in self.capacity else resource] = amount
        total_capacity = sum(device.capacity_bytes for device in placement) or 1
        for device in placement if device_bytes else ():
            if device_bytes >= WHOLE_DEVICE:
                amounts[device.name] = self.get_whole_device_bytes(device.name)
            else:
                amounts[device.name] = device_bytes * device.capacity_bytes // total_capacity or 1
        return amounts
