"""The backend of a `Pool`: it runs transitions on Python objects, and measures their sizes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from hotseat.backends.inprocess.model_instance import ModelInstance
from hotseat.backends.inprocess.model_source import ModelSource
from hotseat.backends.inprocess.registered_model import InProcessModel
from hotseat.backends.inprocess.tensor_size import count_tensor_bytes
from hotseat.core import ModelSpec, Replica
from hotseat.engine import ModelRegistry
from hotseat.errors import ModelTooLarge
from hotseat.memory import MachineBudget
from hotseat.memory.usage import measure_process_bytes, measure_process_ram_bytes
from hotseat.system.ram import get_host_ram
from hotseat.units import format_size

if TYPE_CHECKING:
    from hotseat.weights.manager import WeightManager
    from hotseat.weights.offloader import WeightOffloader


class InProcessBackend:
    """A `Backend` for `ThreadRuntime`. Each model's `backend_config` is a `ModelSource`."""

    def __init__(self, registry: ModelRegistry[InProcessModel], budget: MachineBudget) -> None:
        self._registry = registry
        self._budget = budget
        self._instances: dict[Replica, ModelInstance] = {}
        # Not in the registry, since a removed model's replicas still need their offloader.
        # That of a model which `load` returns exists only while it is loaded.
        self._offloaders: dict[ModelSource, WeightOffloader] = {}
        self._weight_managers: dict[str, WeightManager] = {}  # by device
        self._weight_managers_lock = threading.Lock()

    # Models

    def register_model(self, spec: ModelSpec) -> None:
        source: ModelSource = spec.backend_config
        if source.load is None and source.offload is None:
            self._offloaders[source] = self._get_weight_manager(spec.devices[0]).register(spec.name, source.instance)
        footprint = offloader.footprint if (offloader := self._offloaders.get(source)) else None
        self._registry.register(InProcessModel(spec, footprint, self._budget.capacity.is_ram_device))
        self._publish_retained_ram()

    def unregister_model(self, name: str) -> None:
        self._registry.unregister(name)

    def release_model(self, source: ModelSource) -> None:
        """Return the model's weights to ordinary host memory. Its last replica must have been unloaded."""
        if offloader := self._offloaders.pop(source, None):
            offloader.release()
            self._publish_retained_ram()

    def assume_zero_size(self, names: Iterable[str]) -> None:
        """Let the unmeasured models among `names` load beside others. By default they load alone, to be measured."""
        for model in self._find_models(names):
            if model.needs_measurement:
                with self._registry.update(model):
                    model.assume_zero_size()

    def refresh_oversized_models(self, names: Iterable[str], memory_bytes: int) -> None:
        """Inspect the models again if a request for them would not fit, since they may have shrunk."""
        sources = (model.source for model in self._find_models(names))
        offloaders = [offloader for offloader in map(self._offloaders.get, sources) if offloader]
        required_bytes = memory_bytes + sum(offloader.footprint.weight_bytes for offloader in offloaders)
        if required_bytes > min(device.allocatable_bytes for device in self._registry.machine.devices):
            for offloader in offloaders:
                if not (offloader.is_resident or offloader.is_moving):
                    offloader.refresh_footprint()

    # Leases

    def get_model_object(self, replica: Replica) -> Any:
        return self._instances[replica].model

    def record_use(self, replicas: Sequence[Replica], error: BaseException | None) -> None:
        for replica in replicas:
            if offloader := self._offloaders.get(replica.model.backend_config):
                offloader.record_use(error)

    # Transitions

    def load(self, replica: Replica) -> None:
        source: ModelSource = replica.model.backend_config
        register_weights = partial(self._register_loaded_weights, replica) if source.load else None
        instance = self._instances[replica] = ModelInstance(source, register_weights, self._offloaders.get(source))
        if replica.model.loads_offloaded:
            with self._measure_host_growth(replica, InProcessModel.record_load_growth):
                instance.load()
        else:
            with self._measure_size(replica):
                instance.load()
            if instance.offloader:
                self._check_size(replica)
                instance.restore(replica.granted_bytes)

    def restore(self, replica: Replica) -> None:
        with self._measure_size(replica), self._measure_host_growth(replica, InProcessModel.record_restore_growth):
            self._instances[replica].restore(replica.granted_bytes)

    def offload(self, replica: Replica) -> None:
        with self._measure_host_growth(replica, InProcessModel.record_offload_growth):
            self._instances[replica].offload(replica.retained_bytes, replica.retained_allocations)

    def unload(self, replica: Replica) -> None:
        source: ModelSource = replica.model.backend_config
        if source.load:
            self._offloaders.pop(source, None)
        if instance := self._instances.pop(replica, None):
            instance.unload()

    def _register_loaded_weights(self, replica: Replica, loaded: Any) -> WeightOffloader | None:
        """Return None for a model that cannot be offloaded, or that `load` has put elsewhere on purpose."""
        spec = replica.model
        manager, model = self._get_weight_manager(spec.devices[0]), self._registry.get_model(spec.name)
        if not (model and model.source is spec.backend_config and model.uses_device and manager.can_adopt(loaded)):
            return None
        offloader = self._offloaders[model.source] = manager.register(spec.name, loaded)
        self._publish_footprints([offloader])
        return offloader

    def _check_size(self, replica: Replica) -> None:
        """The size of a model that `load` returns is not known before its first load."""
        spec, device = replica.model, replica.placement[0]
        min_bytes = (spec.elastic_min_bytes or spec.min_device_bytes or 0) + sum(spec.shared_bytes.values())
        if min_bytes > device.capacity_bytes:
            raise ModelTooLarge(
                f"Model {spec.name!r} requires {format_size(min_bytes)} on {device.name}, but its capacity is "
                f"{format_size(device.capacity_bytes)}. Use a smaller model or increase `budget`."
            )

    @contextmanager
    def _measure_host_growth(
        self, replica: Replica, record_growth: Callable[[InProcessModel, int], None]
    ) -> Iterator[None]:
        model = self._registry.get_model(replica.model.name)
        before_bytes = measure_process_ram_bytes() if model and model.needs_host_measurement else None
        yield
        if model and before_bytes is not None:
            with self._registry.update(model):
                record_growth(model, measure_process_ram_bytes() - before_bytes)

    @contextmanager
    def _measure_size(self, replica: Replica) -> Iterator[None]:
        """If the model needs a measurement, record the memory that this process gains in the block as its size."""
        capacity, device = self._budget.capacity, replica.placement[0]
        model = self._registry.get_model(replica.model.name)
        before_bytes = measure_process_bytes(capacity, device.name) if model and model.needs_measurement else None
        yield
        if model and model.needs_measurement and before_bytes is not None:
            growth_bytes = (measure_process_bytes(capacity, device.name) or 0) - before_bytes
            growth_bytes += model.offloaded_host_bytes if capacity.is_ram_device else 0
            tensor_bytes = count_tensor_bytes(self.get_model_object(replica)) if capacity.is_ram_device else 0
            with self._registry.update(model):
                model.record_size(min(max(growth_bytes, tensor_bytes), device.capacity_bytes))

    def _find_models(self, names: Iterable[str]) -> list[InProcessModel]:
        return [model for name in names if (model := self._registry.get_model(name))]

    def _publish_footprints(self, offloaders: Iterable[WeightOffloader]) -> None:
        owners = {
            model: offloader
            for offloader in offloaders
            if (model := self._registry.get_model(offloader.name)) and self._offloaders.get(model.source) is offloader
        }
        with self._registry.update(*owners):
            for model, offloader in owners.items():
                model.record_footprint(offloader.footprint)
        self._publish_retained_ram()

    def _publish_retained_ram(self) -> None:
        if self._budget.capacity.has_fixed_ram_limit:  # otherwise the monitor counts it, as another program's memory
            with self._registry.update():
                self._budget.retained_ram_bytes = sum(
                    each.undeclared_ram_bytes for each in self._registry.list_models()
                )
                self._registry.set_machine(self._budget.machine)

    def _get_weight_manager(self, device: str) -> WeightManager:
        from hotseat.weights.manager import WeightManager  # imports torch

        capacity = self._budget.capacity
        with self._weight_managers_lock:
            if device not in self._weight_managers:
                max_pinned_bytes = capacity.allocatable_ram_bytes or 0
                if not capacity.has_fixed_ram_limit:
                    max_pinned_bytes = min(max_pinned_bytes, get_host_ram().total_bytes // 2)
                max_pinned_bytes //= len(capacity.devices)
                self._weight_managers[device] = WeightManager(
                    self._budget.get_torch_device(device), max_pinned_bytes, self._publish_footprints
                )
            return self._weight_managers[device]
