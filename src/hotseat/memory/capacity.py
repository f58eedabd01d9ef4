"""Converts a budget to devices, and tracks how much of them other programs use."""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping

from hotseat.core import RAM, DeviceSpec
from hotseat.errors import Error
from hotseat.memory.drm_gpus import find_drm_gpu, find_rocm_gpu
from hotseat.memory.gpus import (
    VISIBLE_DEVICES_VARIABLE,
    Gpu,
    GpuUnreadable,
    find_reordered_device_ids,
    get_visible_device_ids,
    list_visible_gpus,
)
from hotseat.system.ram import get_host_ram
from hotseat.units import Budget

log = logging.getLogger("hotseat")

CPU = "cpu"
PCI_BUS_ORDER_ENV = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # NVML's order; by default CUDA lists the fastest GPU first
PEAK_WINDOW_S = 15  # memory that another program has freed becomes allocatable once it has stayed free this long


class ExternalUsageGauge:
    """The usage of one device, or of RAM, by other programs: the peak over `PEAK_WINDOW_S`, with hysteresis."""

    def __init__(self, total_bytes: int, read_used_bytes: Callable[[], int], own_bytes: int = 0) -> None:
        self._headroom_bytes = compute_headroom_bytes(total_bytes)
        self._read_used_bytes = read_used_bytes
        self._samples: deque[tuple[float, int]] = deque()
        self.capacity_bytes = total_bytes - self._headroom_bytes
        self.external_bytes = 0
        self.sample_usage(own_bytes)

    def sample_usage(self, own_bytes: int, reserved_bytes: int = 0) -> bool:
        """Return whether `external_bytes` changed."""
        now_s = time.monotonic()
        measured_bytes = min(max(0, self._read_used_bytes() - own_bytes), self.capacity_bytes)
        # An increase within `reserved_bytes` is attributed to the reservations, which the scheduler already counts.
        self._samples.append((now_s, max(measured_bytes - reserved_bytes, min(measured_bytes, self.external_bytes))))
        while self._samples[0][0] < now_s - PEAK_WINDOW_S:
            self._samples.popleft()
        peak_bytes = max(sample_bytes for _, sample_bytes in self._samples)
        has_changed = abs(peak_bytes - self.external_bytes) > self._headroom_bytes // 2
        if has_changed:
            self.external_bytes = peak_bytes
        return has_changed


class CapacityTracker:
    """The devices and the host RAM that a budget makes available on this machine.

    `device`, a torch device name, restricts the choice of GPUs. `own_usage` is as for `refresh_usage`.
    The GPUs are numbered as by `nvidia-smi`, or with `uses_cuda_order` as by torch in this process.
    """

    def __init__(
        self,
        budget: Budget | None,
        device: str | None = None,
        ram_budget_bytes: int | None = None,
        own_usage: Mapping[str, int] | None = None,
        uses_cuda_order: bool = False,
    ) -> None:
        self.budget = budget
        self.gpus: list[Gpu] = []
        self.is_measurable = True  # False: the devices are GPUs whose memory cannot be read
        self._ram_budget_bytes = ram_budget_bytes
        self._gauges: dict[str, ExternalUsageGauge] = {}
        self._reordered_ids: list[str] | None = None
        if device is None or device.startswith("cuda"):
            self._reordered_ids = find_reordered_device_ids() if uses_cuda_order else None
            self._discover_gpus(device)
        discrete_gpus = [gpu for gpu in self.gpus if gpu.total_bytes]
        self.is_ram_device = self.is_measurable and not discrete_gpus  # models run in host RAM
        device_name = discrete_gpus[0].name if len(discrete_gpus) == 1 else CPU if self.is_ram_device else "gpu"

        own_usage = own_usage or {}
        self._static_devices: tuple[DeviceSpec, ...] = ()
        if isinstance(budget, Mapping):
            self._apply_budget_map(budget)
        elif isinstance(budget, int):
            self._static_devices = (DeviceSpec(device_name, budget),)
        elif budget is None or not self.is_measurable:
            self._static_devices = (DeviceSpec(device_name),)
        elif self.is_ram_device and ram_budget_bytes is not None:
            self._static_devices = (DeviceSpec(CPU, ram_budget_bytes),)
        elif self.is_ram_device:
            self._gauges[CPU] = _create_ram_gauge(own_usage.get(RAM, 0))
        else:
            self._gauges = {
                gpu.name: ExternalUsageGauge(gpu.total_bytes, gpu.read_used_bytes, own_usage.get(gpu.name, 0))
                for gpu in discrete_gpus
            }
        if not self.is_ram_device and self._ram_budget_bytes is None:
            self._gauges[RAM] = _create_ram_gauge(own_usage.get(RAM, 0))

    @property
    def devices(self) -> tuple[DeviceSpec, ...]:
        return self._static_devices or tuple(
            DeviceSpec(name, gauge.capacity_bytes, gauge.external_bytes)
            for name, gauge in self._gauges.items()
            if name != RAM
        )

    @property
    def allocatable_ram_bytes(self) -> int | None:
        """The host RAM that models may use. None: RAM is the device itself."""
        if gauge := self._gauges.get(RAM):
            return gauge.capacity_bytes - gauge.external_bytes
        return None if self.is_ram_device else self._ram_budget_bytes

    @property
    def has_fixed_ram_limit(self) -> bool:
        """Whether the budget limits host RAM beside the devices."""
        return not self.is_ram_device and self._ram_budget_bytes is not None

    @property
    def needs_polling(self) -> bool:
        return bool(self._gauges)

    def refresh_usage(self, own_usage: Mapping[str, int], reserved_bytes: Mapping[str, int] | None = None) -> bool:
        """Sample every device, and return whether `devices` or `allocatable_ram_bytes` changed.

        `own_usage` is what hotseat's models use of each device and of `RAM`, excluding the page cache.
        """
        own_usage, reserved_bytes = {CPU: own_usage.get(RAM, 0), **own_usage}, reserved_bytes or {}
        changes = [
            gauge.sample_usage(own_usage.get(name, 0), reserved_bytes.get(name, 0))
            for name, gauge in self._gauges.items()
        ]
        return any(changes)

    def build_environment(self, devices: tuple[str, ...]) -> dict[str, str]:
        """Return the environment variables that restrict a new process to `devices`."""
        indices = [_parse_cuda_index(name) for name in devices]
        visible_ids = self._reordered_ids or get_visible_device_ids()
        if not indices or None in indices:
            return {}
        if len(self.gpus) == 1 and not isinstance(self.budget, Mapping):
            return PCI_BUS_ORDER_ENV if visible_ids and self.budget == "auto" and not self._reordered_ids else {}
        selected_ids = (visible_ids[index] if visible_ids else str(index) for index in indices if index is not None)
        return {VISIBLE_DEVICES_VARIABLE: ",".join(selected_ids), **PCI_BUS_ORDER_ENV}

    def _discover_gpus(self, device: str | None) -> None:
        try:
            self.gpus = [gpu for gpu in self._list_gpus(device) if device in (None, "cuda", gpu.name)]
        except GpuUnreadable as error:
            self.is_measurable = False
            if self.budget == "auto":
                log.warning(
                    "The GPU's memory cannot be read (%s), so one model runs at a time. "
                    "To run several, give the budget a size, such as 24GiB.",
                    error,
                )

    def _list_gpus(self, device: str | None) -> list[Gpu]:
        """Return the NVIDIA GPUs, or else AMD's or Intel's. A budget map cannot name those."""
        can_use_drm = not isinstance(self.budget, Mapping) and get_visible_device_ids() != []
        try:
            gpus = list_visible_gpus(self._reordered_ids)
        except GpuUnreadable:
            if can_use_drm and (gpu := find_rocm_gpu() if device else find_drm_gpu()) and gpu.total_bytes:
                return [gpu]
            raise
        if not gpus and can_use_drm and not device and (integrated_gpu := find_drm_gpu()):
            return [integrated_gpu]
        return gpus

    def read_free_bytes(self, devices: Collection[str]) -> int | None:
        """Return the memory that is free now on `devices` together, or None if they are not measurable GPUs."""
        gpus = [gpu for gpu in self.gpus if gpu.total_bytes and (gpu.name in devices or "gpu" in devices)]
        return sum(gpu.total_bytes - gpu.read_used_bytes() for gpu in gpus) if gpus else None

    def _apply_budget_map(self, budget: Mapping[str, int]) -> None:
        sizes, self._ram_budget_bytes = split_budget_map(budget, self._ram_budget_bytes)
        self.is_ram_device = sizes.keys() == {CPU}
        if self.is_ram_device:
            self.gpus = []
        self.is_measurable = self.is_ram_device or bool(self.gpus)
        gpu_count = len(self.gpus or get_visible_device_ids() or ())
        for name in sizes:
            if gpu_count and (_parse_cuda_index(name) or 0) >= gpu_count:
                visible_names = ", ".join(f"cuda:{index}" for index in range(gpu_count))
                raise Error(
                    f"The budget names {name}, but the visible GPUs are {visible_names}. "
                    f"Check it and {VISIBLE_DEVICES_VARIABLE}."
                )
        self._static_devices = tuple(DeviceSpec(name, size_bytes) for name, size_bytes in sizes.items())


def compute_headroom_bytes(total_bytes: int) -> int:
    """Return the part of a device that the automatic budget leaves free."""
    return min(total_bytes // 32, 1 << 30)


def split_budget_map(budget: Mapping[str, int], ram_budget_bytes: int | None) -> tuple[dict[str, int], int | None]:
    """Return the size of each device, and the limit on host RAM (None: no separate limit). It reads no hardware.

    Beside a GPU, the key `ram` or `cpu` overrides `ram_budget_bytes`. Without one, RAM is the only device.
    """
    if not budget:
        raise Error("The budget names no device. Write it as {cuda:0: 24GiB}, or as one size.")
    if gpu_sizes := {name: size_bytes for name, size_bytes in budget.items() if name not in (CPU, RAM)}:
        return gpu_sizes, budget.get(RAM, budget.get(CPU, ram_budget_bytes))
    return {CPU: min(budget.values())}, None


def _parse_cuda_index(device_name: str) -> int | None:
    device_type, _, index = device_name.partition(":")
    return int(index) if device_type == "cuda" and index.isdigit() else None


def _create_ram_gauge(own_bytes: int) -> ExternalUsageGauge:
    return ExternalUsageGauge(get_host_ram().total_bytes, lambda: get_host_ram().used_bytes, own_bytes)
