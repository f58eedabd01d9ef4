"""A configured model with its measurements, and the `ModelSpec` that follows from them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from hotseat.backends.server.adapters import get_adapter
from hotseat.backends.server.context_sizing import BASE_LENGTH, ContextSizer
from hotseat.backends.server.messages import ServerInspection, ServerUsage, StartedServer
from hotseat.backends.server.offloaders import Offloader, select_offloaders
from hotseat.config import ModelConfig, ServerConfig
from hotseat.core import (
    DEVICE,
    OFFLOADED_TIER,
    RAM,
    REPLICAS,
    UNKNOWN_CAPACITY,
    WHOLE_DEVICE,
    DeviceSpec,
    MachineSpec,
    ModelSpec,
    ResourceAmounts,
    TierSpec,
    list_placements,
)
from hotseat.memory.capacity import compute_headroom_bytes
from hotseat.memory.profile_store import MemoryProfile
from hotseat.units import Budget

_FIRST_LOAD_RAM_BYTES = 4 << 30
_PEAK_DECAY = 0.875  # the fraction of the peak's excess over the loaded size that each load keeps
_SHRINK_MARGIN_BYTES = 1 << 30  # with less free memory than this to spare, a server may shrink
_SHRUNK_FRACTION = 0.97  # of the expected size
_FULL_DEVICE_FRACTION = 0.8  # an elastic server of this size has grown into all that was free


@dataclass(eq=False)
class ServerModel:
    """Implements `engine.RegisteredModel`."""

    config: ModelConfig
    budget: Budget | None
    inspection: ServerInspection
    profile: MemoryProfile
    port_resource: str | None = None  # stands for a fixed port that other models use too
    context_length: int | None = None  # set if hotseat chooses it; another length is another `ServerModel`
    reported_context_length: int | None = None  # by its running, elastic server
    current_bytes: int = 0
    can_checkpoint: bool = False
    has_offload_failed: bool = False
    # Only the first tier's usage is stored in `profile`.
    _later_tier_usages: dict[str, ServerUsage] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.config.id

    @cached_property
    def server(self) -> ServerConfig:
        """The configured server, with the chosen context length."""
        server, sizes = self.config.server, self.inspection.context_sizes
        if sizes and self.context_length:
            return replace(server, argv=(*server.argv, *sizes.build_arguments(self.context_length)))
        return server

    @property
    def profile_key(self) -> str:
        return self.inspection.fingerprint + (f"-{self.context_length}" if self.context_length else "")

    @property
    def estimated_bytes(self) -> int | None:
        if (sizes := self.inspection.context_sizes) and self.context_length:
            return sizes.estimate_bytes(self.context_length) if sizes.includes_weights else None
        return self.inspection.estimated_bytes

    @property
    def expected_bytes(self) -> int:
        """Its size after a load with enough free memory, or 0 if that is unknown."""
        return self.profile.loaded_bytes or self.estimated_bytes or 0

    @property
    def allocates_per_job(self) -> bool:
        preset = self.config.server.busy_probe
        return isinstance(preset, str) and get_adapter(preset).allocates_per_job

    def is_size_reserved(self, spec: ModelSpec) -> bool:
        """Return whether `spec` allocates all that the server would use of an empty device."""
        size_bytes, physical_bytes = spec.resources[DEVICE], self.inspection.physical_bytes or UNKNOWN_CAPACITY
        fills_device = self.inspection.is_elastic and size_bytes > _FULL_DEVICE_FRACTION * physical_bytes
        return self.budget is not None and size_bytes != WHOLE_DEVICE and not fills_device

    def is_load_constrained(self, started: StartedServer) -> bool:
        """Return whether the server may have shrunk for lack of memory, so that its size must not be learned."""
        size_bytes, free_bytes = started.usage.device_bytes, started.free_device_bytes
        if not self.inspection.adapts_to_free_memory or not size_bytes or free_bytes is None:
            return False
        if not (expected_bytes := self.expected_bytes):
            return free_bytes < _SHRINK_MARGIN_BYTES * 3 // 2
        margin_bytes = max(_SHRINK_MARGIN_BYTES, expected_bytes // 8)
        return (
            size_bytes < _SHRUNK_FRACTION * expected_bytes and size_bytes + free_bytes < expected_bytes + margin_bytes
        )

    def create_context_sizer(self, machine: MachineSpec, reserved_bytes: Mapping[str, int]) -> ContextSizer:
        """`reserved_bytes`, by device, is excluded if the model fits beside it. Otherwise it must wait anyway."""
        sizes, devices = self.inspection.context_sizes, self._list_allowed_devices(machine)
        assert sizes
        can_exceed_capacity = self.budget in (None, "auto")
        if not all(device.has_known_capacity for device in devices):
            physical_bytes = self.inspection.physical_bytes
            capacities = [physical_bytes - compute_headroom_bytes(physical_bytes)] if physical_bytes else None
            return ContextSizer(sizes, capacities, can_exceed_capacity)

        def list_capacities(excluded_bytes: Mapping[str, int]) -> list[int]:
            return [
                max(
                    sum(device.allocatable_bytes - excluded_bytes.get(device.name, 0) for device in run)
                    for run in placements
                )
                for count in range(1, len(devices) + 1)
                if (placements := list_placements(devices, count))
            ]

        capacities = list_capacities(reserved_bytes)
        if max(capacities, default=0) < sizes.estimate_bytes(min(BASE_LENGTH, sizes.max_length)):
            capacities = list_capacities({})
        return ContextSizer(sizes, capacities, can_exceed_capacity)

    def get_default_context_length(self) -> int | None:
        """Return the `num_ctx` of its Modelfile."""
        length = self.config.listing.parameters.get("num_ctx")
        return length if type(length) is int and length > 0 else None

    def record_load(self, usage: ServerUsage) -> None:
        profile = self.profile
        if usage.device_bytes is not None:
            profile.loaded_bytes = usage.device_bytes
            # Background work cannot be made to wait for free capacity, so the peak of such a server never decays.
            if not self.config.server.busy_probe:
                profile.peak_bytes = int(profile.peak_bytes * _PEAK_DECAY + usage.device_bytes * (1 - _PEAK_DECAY))
        self.record_usage(usage, is_after_use=False)

    def record_usage(self, usage: ServerUsage, is_after_use: bool) -> None:
        profile = self.profile
        profile.ram_bytes = max(profile.ram_bytes, usage.ram_bytes)
        self.can_checkpoint = usage.can_checkpoint
        if usage.device_bytes is not None:
            self.current_bytes = usage.device_bytes
            profile.peak_bytes = max(profile.peak_bytes, usage.device_bytes)
            profile.is_measured_after_use |= is_after_use

    def record_offload(self, tier: str, usage: ServerUsage) -> None:
        self.current_bytes = 0
        if tier == OFFLOADED_TIER:
            self.profile.offloaded_bytes, self.profile.offloaded_ram_bytes = usage.device_bytes, usage.ram_bytes
        else:
            self._later_tier_usages[tier] = usage

    def build_spec(self, machine: MachineSpec) -> ModelSpec:
        config, profile = self.config, self.profile
        allowed_names, devices = self._allowed_names, self._list_allowed_devices(machine)
        device_count = self._choose_device_count(devices)
        placements = list_placements(devices, device_count)
        capacity_bytes = max((sum(device.capacity_bytes for device in run) for run in placements), default=0)
        allocatable_bytes = max((sum(device.allocatable_bytes for device in run) for run in placements), default=0)
        size_bytes = self._get_size_bytes(capacity_bytes, allocatable_bytes)

        ram_limit_bytes = _get_node_limit(machine, RAM)
        ram_bytes = 0 if ram_limit_bytes is None else self._get_ram_bytes(ram_limit_bytes)
        port = {self.port_resource: 1} if self.port_resource else {}
        resources = {DEVICE: size_bytes, **port}
        if ram_bytes:
            resources[RAM] = ram_bytes
        if _get_node_limit(machine, REPLICAS) is not None:
            resources[REPLICAS] = 1

        offloaders = select_offloaders(config.server, self.can_checkpoint, has_budget=self.budget is not None)
        tiers = tuple(
            TierSpec({**self._get_tier_resources(offloader, size_bytes, ram_bytes, ram_limit_bytes), **port}, tier)
            for tier, offloader in offloaders.items()
            if not self.has_offload_failed
        )
        max_replicas = config.max_replicas or (max(1, len(devices) // device_count) if self._can_replicate else 1)
        # Running out of memory under a larger budget must not make the model unschedulable under this one.
        oom_floor_bytes = min(profile.learned_stats.oom_floor_bytes, allocatable_bytes)
        return ModelSpec(
            config.id,
            resources=resources,
            offload_tiers=tiers,
            devices=(tuple(device.name for device in devices) or allowed_names) if allowed_names else (),
            device_count=device_count,
            # The core adds a replica only for a queue that it can see, so the server must not queue internally.
            slots=config.slots or (self.inspection.slot_count if max_replicas > 1 else None),
            max_replicas=max_replicas,
            priority=config.priority,
            starvation_timeout_s=config.starvation_timeout_s,
            ttl_s=config.ttl_s,
            eviction_cost_factor=config.eviction_cost_factor,
            learned_stats=replace(profile.learned_stats, oom_floor_bytes=oom_floor_bytes),
            needs_stable_memory=self.inspection.needs_stable_memory,
            backend_config=self.server,
        )

    @property
    def _allowed_names(self) -> tuple[str, ...]:
        """Empty: any device. With a larger `span`, the command's flags count within the devices that it is given."""
        pinned_devices = self.inspection.pinned_devices
        return self.config.devices or (pinned_devices if self.config.device_count <= len(pinned_devices) else ())

    def _list_allowed_devices(self, machine: MachineSpec) -> list[DeviceSpec]:
        names = self._allowed_names
        return [device for device in machine.devices if not names or _is_named(device, names)]

    @property
    def _can_replicate(self) -> bool:
        """A second replica needs a port and a device that hotseat chooses, and must hold no state of its own."""
        server = self.config.server
        return server.has_port_placeholder and not (
            server.stop_argv or server.busy_probe or self.inspection.pinned_devices
        )

    def _choose_device_count(self, devices: Sequence[DeviceSpec]) -> int:
        """Return the configured count, or else the fewest devices that the command allows and the model fits on."""
        if self.config.device_count > 1:
            return self.config.device_count
        min_count = max(self.inspection.device_count, len(self.inspection.pinned_devices))
        max_count = max(Counter(device.node for device in devices).values(), default=1)
        required_bytes = self.config.memory_bytes or self.expected_bytes
        for count in range(min_count, max_count):
            placements = list_placements(devices, count)
            if any(sum(device.capacity_bytes for device in run) >= required_bytes for run in placements):
                return count
        return max_count

    def _get_size_bytes(self, capacity_bytes: int, allocatable_bytes: int) -> int:
        declared_bytes, profile = self.config.memory_bytes, self.profile
        if self.budget is None:
            return max(declared_bytes or 0, profile.peak_bytes)
        estimated_bytes = 0 if declared_bytes or profile.is_measured_after_use else self.estimated_bytes or 0
        is_measured = profile.loaded_bytes is not None and (profile.is_measured_after_use or not self.allocates_per_job)
        if capacity_bytes >= UNKNOWN_CAPACITY or not (declared_bytes or estimated_bytes or is_measured):
            return WHOLE_DEVICE
        # Only a declared size or a fixed budget may reject a model: the server may adapt to the free memory.
        max_loaded_bytes = allocatable_bytes if self.inspection.is_elastic else capacity_bytes
        is_too_large = estimated_bytes > allocatable_bytes or (profile.loaded_bytes or 0) > max_loaded_bytes
        if self.budget == "auto" and is_too_large and not declared_bytes:
            return WHOLE_DEVICE
        # Caches grow into whatever is free, so a peak must not make the model permanently unschedulable.
        grown_bytes = max(min(profile.peak_bytes, allocatable_bytes), min(self.current_bytes, capacity_bytes))
        return max(declared_bytes or 0, estimated_bytes, profile.loaded_bytes or 0, grown_bytes)

    def _get_ram_bytes(self, ram_limit_bytes: int) -> int:
        declared_bytes = self.config.ram_bytes or 0
        if self.budget is None:
            return declared_bytes
        if declared_bytes or self.profile.ram_bytes:
            return max(declared_bytes, min(self.profile.ram_bytes, ram_limit_bytes))
        # A server's first load reserves RAM, since offloaded servers could otherwise hold all of it.
        return min(_FIRST_LOAD_RAM_BYTES, ram_limit_bytes // 8)

    def _get_tier_resources(
        self, offloader: Offloader, size_bytes: int, resident_ram_bytes: int, ram_limit_bytes: int | None
    ) -> ResourceAmounts:
        if offloader.tier == OFFLOADED_TIER:
            measured = ServerUsage(self.profile.offloaded_bytes, self.profile.offloaded_ram_bytes or 0)
        else:
            measured = self._later_tier_usages.get(offloader.tier, ServerUsage(None, 0))
        if ram_limit_bytes is None:  # RAM is the device itself
            return {DEVICE: measured.device_bytes or 0}
        size_bytes = self.profile.peak_bytes if size_bytes == WHOLE_DEVICE else size_bytes
        estimated_ram_bytes = resident_ram_bytes + offloader.estimate_ram_bytes(self.current_bytes or size_bytes)
        is_measured = measured.device_bytes is not None
        return {
            DEVICE: (measured.device_bytes or 0) if is_measured else offloader.estimate_device_bytes(size_bytes),
            RAM: max(resident_ram_bytes, measured.ram_bytes or estimated_ram_bytes),
        }


def _is_named(device: DeviceSpec, names: Sequence[str]) -> bool:
    """In a cluster, the `devices` setting may also name a node, or the same GPU of every node."""
    return not {device.name, device.node, device.name.rpartition("/")[2]}.isdisjoint(names)


def _get_node_limit(machine: MachineSpec, resource: str) -> int | None:
    """Return the largest limit on `resource` that any node has."""
    return max((limit for name, limit in machine.limits.items() if name.rpartition("/")[2] == resource), default=None)
