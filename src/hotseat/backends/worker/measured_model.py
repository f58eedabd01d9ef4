"""A worker's one model, and the measurements of it that the worker reports to its pool."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from hotseat.backends.inprocess.model_instance import ModelInstance
from hotseat.backends.inprocess.model_source import ModelSource
from hotseat.backends.worker.memory_meter import WorkerMemoryMeter, get_gpu_tensor_bytes, may_have_children
from hotseat.memory import CapacityTracker
from hotseat.memory.process_meter import NOISE_BYTES
from hotseat.memory.usage import measure_process_bytes
from hotseat.weights import Footprint

if TYPE_CHECKING:
    from hotseat.weights.manager import WeightManager
    from hotseat.weights.offloader import WeightOffloader

CHILD_MEASUREMENT_INTERVAL_S = 1.0
MIN_GROWTH_BYTES_FOR_GC = 48 << 20


class DeviceAssignment(NamedTuple):
    device_name: str  # node-local
    torch_device: str | None  # None: the best device that torch has
    max_pinned_bytes: int


class ModelMeasurement(NamedTuple):
    footprint: Footprint | None  # set if a `WeightOffloader` manages the model
    loads_to_ram: bool
    is_resident: bool
    has_been_resident: bool
    device_bytes: int  # measured only if there is neither a footprint nor a declared size
    loaded_ram_bytes: int  # the host RAM that `load` allocated
    ram_bytes: int  # the host RAM that `load` and the later transitions have allocated
    ram_growth_bytes: int  # what jobs have added to that
    gpu_growth_bytes: int  # of the tensors that jobs have left on GPUs
    has_modified_weights: bool  # as of the latest measurement of growth


class MeasuredModel:
    """It attributes each change in the worker's memory either to a transition of the model or to a job.

    `initial_ram_bytes` is the meter's value from before `source` arrived, if that contains the model.
    """

    def __init__(
        self,
        name: str,
        source: ModelSource,
        assignment: DeviceAssignment,
        has_declared_size: bool,
        meter: WorkerMemoryMeter,
        initial_ram_bytes: int | None,
    ) -> None:
        self.instance = ModelInstance(source, self._register_weights)
        self._name = name
        self._assignment = assignment
        self._meter = meter
        self._loads_to_ram = self._is_resident = self._has_been_resident = False
        current_ram_bytes = meter.measure_host_bytes()
        self._initial_ram_bytes = current_ram_bytes if initial_ram_bytes is None else initial_ram_bytes
        self._ram_bytes = current_ram_bytes - self._initial_ram_bytes
        self._initial_gpu_bytes = get_gpu_tensor_bytes()
        self._initial_process_bytes = None if has_declared_size else self._measure_process_bytes()
        self._device_bytes = self._loaded_ram_bytes = self._gpu_bytes = 0
        self._ram_growth_bytes = self._gpu_growth_bytes = self._collected_growth_bytes = 0
        self._sampled_bytes, self._sampled_at_s = 0, 0.0
        self._parameter_versions: list[int] = []  # after the latest transition
        self._has_modified_weights = False

    def load(self) -> None:
        with self._measure_transition():
            self.instance.load()
        self._loaded_ram_bytes = self._ram_bytes

    def restore(self, granted_bytes: int | None) -> None:
        with self._measure_transition():
            self.instance.restore(granted_bytes)
        if not (self._has_been_resident or self.instance.offloader or self._initial_process_bytes is None):
            self._device_bytes = max(0, (self._measure_process_bytes() or 0) - self._initial_process_bytes)
        self._is_resident = self._has_been_resident = True

    def offload(self, retained_bytes: int) -> None:
        with self._measure_transition():
            self.instance.offload(retained_bytes)
        self._is_resident = False

    def may_have_grown(self) -> bool:
        """Return whether `measure_growth` could give another result. It is fast enough to call after every job."""
        if abs(self._sample_bytes() - self._sampled_bytes) > NOISE_BYTES:
            return True
        if (now_s := time.monotonic()) < self._sampled_at_s + CHILD_MEASUREMENT_INTERVAL_S:
            return False
        self._sampled_at_s = now_s
        return may_have_children()

    def measure_growth(self) -> None:
        self._detect_modified_weights()
        self._read_growth()
        if self._ram_growth_bytes + self._gpu_growth_bytes > self._collected_growth_bytes + MIN_GROWTH_BYTES_FOR_GC:
            gc.collect()
            self._read_growth()
            self._collected_growth_bytes = self._ram_growth_bytes + self._gpu_growth_bytes

    def get_measurement(self) -> ModelMeasurement:
        offloader = self.instance.offloader
        return ModelMeasurement(
            offloader.footprint if offloader else None,
            self._loads_to_ram,
            self._is_resident,
            self._has_been_resident,
            self._device_bytes,
            self._loaded_ram_bytes,
            self._ram_bytes,
            self._ram_growth_bytes,
            self._gpu_growth_bytes,
            self._has_modified_weights,
        )

    @contextmanager
    def _measure_transition(self) -> Iterator[None]:
        self._detect_modified_weights()
        ram_before_bytes, gpu_before_bytes = self._meter.measure_host_bytes(), get_gpu_tensor_bytes()
        try:
            yield
        finally:
            self._ram_bytes += self._meter.measure_host_bytes() - ram_before_bytes
            self._gpu_bytes += get_gpu_tensor_bytes() - gpu_before_bytes
            self._sampled_bytes, self._sampled_at_s = self._sample_bytes(), 0.0
            self._parameter_versions = self._list_parameter_versions()

    def _detect_modified_weights(self) -> None:
        self._has_modified_weights |= self._list_parameter_versions() != self._parameter_versions

    def _list_parameter_versions(self) -> list[int]:
        """torch increments a tensor's version at each in-place operation."""
        if not self.instance.offloader:
            return []
        from torch.nn import Parameter

        from hotseat.weights.inspection import inspect_model

        weights = inspect_model(self.instance.model).weights
        return [weight._version for weight in weights if isinstance(weight, Parameter) and not weight.is_inference()]

    def _read_growth(self) -> None:
        self._ram_growth_bytes = max(0, self._meter.measure_host_bytes() - self._initial_ram_bytes - self._ram_bytes)
        self._gpu_growth_bytes = max(0, get_gpu_tensor_bytes() - self._initial_gpu_bytes - self._gpu_bytes)
        self._sampled_bytes, self._sampled_at_s = self._sample_bytes(), time.monotonic()

    def _sample_bytes(self) -> int:
        return self._meter.sample_host_bytes() + get_gpu_tensor_bytes()

    def _measure_process_bytes(self) -> int | None:
        device_name = self._assignment.device_name
        return measure_process_bytes(_get_capacity_tracker(device_name), device_name)

    def _register_weights(self, model: object) -> WeightOffloader:
        self._loads_to_ram = get_gpu_tensor_bytes() <= self._initial_gpu_bytes
        return _get_weight_manager(self._assignment).register(self._name, model)


@cache
def _get_capacity_tracker(device_name: str) -> CapacityTracker:
    return CapacityTracker(None, None if device_name == "gpu" else device_name)


@cache
def _get_weight_manager(assignment: DeviceAssignment) -> WeightManager:
    from hotseat.weights.manager import WeightManager

    return WeightManager(assignment.torch_device, assignment.max_pinned_bytes)
