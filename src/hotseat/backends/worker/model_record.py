"""Builds a model's spec from its declaration, and from what workers measure once they have loaded it."""

from msgspec.structs import replace

from hotseat.backends.inprocess.footprint import apply_footprint
from hotseat.backends.inprocess.tensor_size import count_tensor_bytes
from hotseat.backends.worker.measured_model import ModelMeasurement
from hotseat.backends.worker.topology import PoolTopology
from hotseat.core import DEVICE, RAM, WHOLE_DEVICE, WORKERS, MachineSpec, ModelSpec, Replica, TierSpec
from hotseat.memory.process_meter import NOISE_BYTES
from hotseat.weights import Footprint, is_torch_model


class WorkerModelRecord:
    """The worker backend's `RegisteredModel`. `service_ram_bytes`, by model name, is shared by a pool's records.

    A declared size is a lower bound. Until a size is known, a load requests all that it could use.
    """

    def __init__(self, spec: ModelSpec, topology: PoolTopology, service_ram_bytes: dict[str, int]) -> None:
        self.name = spec.name
        self.source = spec.backend_config
        self.is_service = spec.is_service
        self.has_declared_size = DEVICE in spec.resources
        self.has_caused_recycling = False  # by the memory that its jobs left in a worker
        # A worker runs one job at a time, so `slots` becomes the number of replicas.
        self._declared_spec = replace(
            spec,
            resources=spec.resources if spec.is_service else {**spec.resources, WORKERS: 1},
            slots=1,
            max_replicas=spec.slots or 1,
        )
        self._topology = topology
        self._service_ram_bytes = service_ram_bytes
        self._loads_to_ram = spec.loads_offloaded or self.source.load is None
        self._instance_bytes = (
            count_tensor_bytes(self.source.instance) if is_torch_model(self.source.instance) else None
        )
        self._footprint: Footprint | None = None
        self._device_bytes: int | None = None
        # Host RAM. None: not measured yet.
        self._loaded_ram_bytes: int | None = None
        self._resident_ram_bytes: int | None = None
        self._offloaded_ram_bytes = 0
        self._growth_bytes: dict[Replica, int] = {}  # what jobs have added to that

    @property
    def size_bytes(self) -> int:
        """The largest of its declared and measured sizes, without what jobs have left behind."""
        declared = self._declared_spec.resources
        sizes = (declared.get(DEVICE), declared.get(RAM), self._device_bytes, self._resident_ram_bytes)
        weight_bytes = self._footprint.weight_bytes if self._footprint else 0
        return max([weight_bytes, *(size for size in sizes if size and size < WHOLE_DEVICE)])

    def declare_loads_to_ram(self) -> None:
        self._loads_to_ram = True

    def record_measurement(self, replica: Replica, measurement: ModelMeasurement) -> None:
        """Sizes only grow, because a new or an offloaded replica uses less than the model needs."""
        if footprint := measurement.footprint:
            peak_bytes = max(footprint.peak_bytes, self._footprint.peak_bytes if self._footprint else 0)
            self._footprint, self._loads_to_ram = replace(footprint, peak_bytes=peak_bytes), measurement.loads_to_ram
        self._loaded_ram_bytes = _apply_size_increase(self._loaded_ram_bytes, measurement.loaded_ram_bytes)
        self._growth_bytes[replica] = _apply_size_increase(0, measurement.ram_growth_bytes)
        if measurement.is_resident:
            self._resident_ram_bytes = _apply_size_increase(self._resident_ram_bytes, measurement.ram_bytes)
            self._device_bytes = max(self._device_bytes or 0, measurement.device_bytes)
        elif measurement.has_been_resident:
            retained_bytes = replica.retained_bytes if self._topology.is_ram_device else 0
            self._offloaded_ram_bytes = _apply_size_increase(
                self._offloaded_ram_bytes, measurement.ram_bytes - retained_bytes
            )

    def record_unload(self, replica: Replica) -> bool:
        """Return whether that may have changed the spec."""
        return bool(self._growth_bytes.pop(replica, 0))

    def build_spec(self, machine: MachineSpec) -> ModelSpec:
        allocatable_bytes = self._topology.get_allocatable_bytes(self._declared_spec.devices[0])
        spec = self._build_device_spec(allocatable_bytes)
        if self._topology.is_ram_device:
            spec = self._add_ram_to_device(spec, allocatable_bytes)
        else:
            spec = self._add_ram_resource(spec, allocatable_bytes)
        return replace(spec, devices=self._topology.resolve_device(spec.devices[0]))

    def _get_growth_bytes(self) -> int:
        return max(list(self._growth_bytes.values()), default=0)  # a copy, since `record_unload` takes no lock

    def _build_device_spec(self, allocatable_bytes: int) -> ModelSpec:
        spec = self._declared_spec
        if self._footprint:
            spec = apply_footprint(_add_ram_tier(spec), self._footprint, allocatable_bytes, self.source.may_stream)
            return replace(spec, loads_offloaded=self._loads_to_ram)
        if not self.has_declared_size:
            size_bytes = self._instance_bytes if self._device_bytes is None else self._device_bytes
            spec = _replace_resource(
                spec, DEVICE, WHOLE_DEVICE if size_bytes is None else min(size_bytes, allocatable_bytes)
            )
        is_known_not_to_offload = self._device_bytes is not None and not self.source.offload
        return _add_ram_tier(spec) if self._loads_to_ram and not is_known_not_to_offload else spec

    def _add_ram_to_device(self, spec: ModelSpec, allocatable_bytes: int) -> ModelSpec:
        """Host RAM is the device, so whatever a worker holds in any tier counts against the device's budget."""
        growth_bytes = self._get_growth_bytes()
        shared_bytes = sum(spec.shared_bytes.values())
        resident_bytes = min((self._resident_ram_bytes or 0) + growth_bytes, allocatable_bytes) - shared_bytes
        if resident_bytes > spec.preferred_device_bytes + NOISE_BYTES:
            min_bytes = spec.preferred_device_bytes if spec.min_device_bytes is None else spec.min_device_bytes
            spec = replace(_replace_resource(spec, DEVICE, resident_bytes), min_device_bytes=min_bytes)
        if spec.offload_tiers:
            offloaded_bytes = min(self._offloaded_ram_bytes + growth_bytes, spec.preferred_device_bytes)
            spec = replace(
                spec, offload_tiers=(TierSpec({**spec.offload_tiers[0].resources, DEVICE: offloaded_bytes}),)
            )
        # Only a load that is known to allocate nothing may run before the model has its capacity.
        allocates_nothing = self._loaded_ram_bytes == 0 and not self._footprint
        return replace(spec, loads_offloaded=spec.loads_offloaded and allocates_nothing)

    def _add_ram_resource(self, spec: ModelSpec, allocatable_bytes: int) -> ModelSpec:
        declared_bytes = spec.resources.get(RAM)
        loaded_bytes = self._loaded_ram_bytes
        if loaded_bytes is None:  # weights usually pass through host RAM
            loaded_bytes = min(spec.preferred_device_bytes, allocatable_bytes) if declared_bytes is None else 0
        growth_bytes = self._get_growth_bytes()
        required_bytes = max(declared_bytes or 0, self._footprint.weight_bytes if self._footprint else 0)
        other_service_bytes = sum(size for name, size in [*self._service_ram_bytes.items()] if name != self.name)
        max_bytes = self._topology.get_allocatable_ram_bytes() - other_service_bytes

        def get_ram_bytes(measured_bytes: int) -> int:
            """An estimate or a measurement may evict every other model, but never makes this one unschedulable."""
            return max(required_bytes, min(max(loaded_bytes, measured_bytes) + growth_bytes, max_bytes))

        spec = _replace_resource(spec, RAM, get_ram_bytes(self._resident_ram_bytes or 0))
        if spec.offload_tiers:
            resources = {**spec.offload_tiers[0].resources, RAM: get_ram_bytes(self._offloaded_ram_bytes)}
            spec = replace(spec, offload_tiers=(TierSpec(resources),))
        if self.is_service:
            self._service_ram_bytes[self.name] = 0 if self._loaded_ram_bytes is None else spec.resources[RAM]
        return spec


def _apply_size_increase(previous_bytes: int | None, measured_bytes: int) -> int:
    """Ignore an increase within the noise of a measurement."""
    previous_bytes = previous_bytes or 0
    return measured_bytes if measured_bytes > previous_bytes + NOISE_BYTES else previous_bytes


def _replace_resource(spec: ModelSpec, resource: str, amount: int) -> ModelSpec:
    return replace(spec, resources={**spec.resources, resource: amount})


def _add_ram_tier(spec: ModelSpec) -> ModelSpec:
    """Return `spec` with an offload tier, which `load` fills, that uses everything except device memory."""
    resources = {resource: amount for resource, amount in spec.resources.items() if resource != DEVICE}
    return replace(spec, offload_tiers=(TierSpec(resources),), loads_offloaded=True)
