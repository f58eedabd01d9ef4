"""The registry's record of an in-process model: its declaration, and what is known of its size."""

from __future__ import annotations

from msgspec.structs import replace

from hotseat.backends.inprocess.footprint import apply_footprint
from hotseat.backends.inprocess.model_source import ModelSource
from hotseat.core import DEVICE, RAM, WHOLE_DEVICE, MachineSpec, ModelSpec, TierSpec
from hotseat.weights import Footprint

MIN_MEASURABLE_HOST_BYTES = 8 << 20  # less cannot be told from the allocations of other threads


class InProcessModel:
    """A `RegisteredModel`. Its size is its footprint, else its declared size, else a measurement."""

    def __init__(self, declared_spec: ModelSpec, footprint: Footprint | None, is_ram_device: bool) -> None:
        self.name = declared_spec.name
        self.source: ModelSource = declared_spec.backend_config
        self.footprint = footprint  # for a model that `load` returns, that of its latest replica
        self.needs_measurement = footprint is None and DEVICE not in declared_spec.resources
        # What `load` creates stays in host RAM after `park`, whether or not `ram=` says so.
        self.needs_host_measurement = bool(self.source.load and self.source.offload)
        self._declared_spec = declared_spec
        self._is_ram_device = is_ram_device
        # An unmeasured model requests the whole device, so that nothing else disturbs the measurement.
        self._device_bytes = declared_spec.resources.get(DEVICE, WHOLE_DEVICE)
        self._host_growth_bytes = 0  # during its transitions so far
        self.offloaded_host_bytes = 0

    @property
    def uses_device(self) -> bool:
        return self._declared_spec.resources.get(DEVICE) != 0

    @property
    def undeclared_ram_bytes(self) -> int:
        """The RAM of a host copy that exists for as long as the model is registered, and that no replica counts."""
        if self.source.load or not self.footprint:
            return 0
        return max(0, self.footprint.ram_bytes - self._declared_spec.resources.get(RAM, 0))

    def assume_zero_size(self) -> None:
        if self.needs_measurement:
            self._device_bytes = 0

    def record_footprint(self, footprint: Footprint) -> None:
        self.footprint, self.needs_measurement = footprint, False

    def record_size(self, size_bytes: int) -> None:
        """Keep the first measurement."""
        if self.needs_measurement:
            self._device_bytes, self.needs_measurement = size_bytes, False

    def record_load_growth(self, growth_bytes: int) -> None:
        self._host_growth_bytes = growth_bytes
        self._update_offloaded_host_bytes()

    def record_restore_growth(self, growth_bytes: int) -> None:
        self._host_growth_bytes += growth_bytes

    def record_offload_growth(self, growth_bytes: int) -> None:
        """The first offload completes the measurement."""
        self._host_growth_bytes += growth_bytes
        self._update_offloaded_host_bytes()
        self.needs_host_measurement = False

    def build_spec(self, machine: MachineSpec) -> ModelSpec:
        spec = self._declared_spec
        if not self.footprint:
            spec = replace(spec, resources={**spec.resources, DEVICE: self._device_bytes})
            return self._apply_host_bytes(spec, self.offloaded_host_bytes, machine) if spec.offload_tiers else spec
        device = next(device for device in machine.devices if device.name == spec.devices[0])
        spec = apply_footprint(spec, self.footprint, device.allocatable_bytes, self.source.may_stream)
        if not self.source.load:
            return spec
        host_bytes = self.footprint.ram_bytes
        if not self._is_ram_device:  # a temporary file counts too, so that the disk use is bounded as well
            host_bytes = self.footprint.copied_bytes
        # `load` may allocate on the device, so it needs the memory of a resident replica.
        return self._apply_host_bytes(replace(spec, loads_offloaded=False), host_bytes, machine)

    def _update_offloaded_host_bytes(self) -> None:
        is_measurable = self._host_growth_bytes >= MIN_MEASURABLE_HOST_BYTES
        self.offloaded_host_bytes = self._host_growth_bytes if is_measurable else 0

    def _apply_host_bytes(self, spec: ModelSpec, host_bytes: int, machine: MachineSpec) -> ModelSpec:
        """Count what an offloaded replica keeps in RAM. That may evict others, but never makes it unschedulable."""
        ram_bytes = spec.resources.get(RAM, 0)
        if not self._is_ram_device:
            ram_bytes = max(ram_bytes, min(host_bytes, machine.limits.get(RAM, host_bytes)))
        host_resources = {RAM: ram_bytes} if ram_bytes else {}
        offloaded = dict(host_resources)
        if self._is_ram_device and host_bytes:
            capacity_bytes = max(device.allocatable_bytes for device in machine.devices)
            offloaded[DEVICE] = min(host_bytes, spec.preferred_device_bytes, capacity_bytes)
        return replace(spec, resources={**spec.resources, **host_resources}, offload_tiers=(TierSpec(offloaded),))
