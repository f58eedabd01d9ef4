"""The GPU protocol, and the reading of NVIDIA GPUs through NVML, which creates no CUDA context on them."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from types import ModuleType
from typing import Protocol

from hotseat.system.gpu_detection import has_discrete_gpu, list_uuids_in_cuda_order

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"


class GpuUnreadable(Exception):
    """The machine has a GPU whose memory cannot be read."""


class Gpu(Protocol):
    name: str
    total_bytes: int  # 0: it has no dedicated memory, and shares the host's RAM

    def has_id(self, device_id: str) -> bool:
        """Return whether an entry of CUDA_VISIBLE_DEVICES selects it."""

    def read_used_bytes(self) -> int: ...

    def read_process_bytes(self, pids: Collection[int] = ()) -> dict[int, int]:
        """Return the memory in use by process id. It covers this process and `pids`, if the driver reports them."""


class NvidiaGpu:
    """Implements `Gpu`."""

    def __init__(self, name: str, index: int) -> None:
        nvml = _import_nvml()
        self.name = name
        self._index = index
        self._handle = handle = nvml.nvmlDeviceGetHandleByIndex(index)
        self._used_bytes = 0
        self.total_bytes = 0
        try:
            self.total_bytes = nvml.nvmlDeviceGetMemoryInfo(handle).total
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
                raise

    def has_id(self, device_id: str) -> bool:
        return _has_id(self._index, device_id)

    def read_used_bytes(self) -> int:
        """Return the memory in use, or the last value read if the GPU has stopped responding."""
        if not self.total_bytes:  # NVML reports only its processes
            return sum(self.read_process_bytes().values())
        nvml = _import_nvml()
        with suppress(nvml.NVMLError):
            self._used_bytes = self.total_bytes - nvml.nvmlDeviceGetMemoryInfo(self._handle).free
        return self._used_bytes

    def read_process_bytes(self, pids: Collection[int] = ()) -> dict[int, int]:
        nvml, bytes_by_pid = _import_nvml(), {}
        for list_processes in (nvml.nvmlDeviceGetGraphicsRunningProcesses, nvml.nvmlDeviceGetComputeRunningProcesses):
            with suppress(nvml.NVMLError):
                for process in list_processes(self._handle):
                    if process.usedGpuMemory:
                        bytes_by_pid[process.pid] = process.usedGpuMemory
        return bytes_by_pid


def get_visible_device_ids() -> list[str] | None:
    """Return the entries of CUDA_VISIBLE_DEVICES, or None if it is unset. Like CUDA, stop at one such as -1."""
    if VISIBLE_DEVICES_VARIABLE not in os.environ:
        return None
    entries = (entry.strip() for entry in os.environ[VISIBLE_DEVICES_VARIABLE].split(","))
    return list(takewhile(lambda entry: entry.isdigit() or entry.startswith(("GPU-", "MIG-")), entries))


def find_reordered_device_ids() -> list[str] | None:
    """Return the UUIDs of the visible GPUs in CUDA's order, which is fastest first, if it may differ from NVML's."""
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or get_visible_device_ids() == []:
        return None
    nvml = _import_nvml()
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        if len({nvml.nvmlDeviceGetName(handle) for handle in handles}) > 1:
            return list_uuids_in_cuda_order() or None
    return None


def list_visible_gpus(device_ids: Sequence[str] | None = None) -> list[Gpu]:
    """Return the NVIDIA GPUs in `device_ids`, or else those that this process may use, named cuda:0, cuda:1 and so on.

    Raise `GpuUnreadable` if there is none, although the machine has a discrete GPU.
    """
    device_ids = device_ids or get_visible_device_ids()
    if device_ids == []:
        return []
    nvml = _import_nvml()
    gpus: list[Gpu] = []
    try:
        nvml.nvmlInit()
        indices = range(nvml.nvmlDeviceGetCount())
        for device_id in device_ids or map(str, indices):
            index = next((index for index in indices if _has_id(index, device_id)), None)
            if index is None:  # CUDA stops at the first entry that names no GPU
                break
            gpus.append(NvidiaGpu(f"cuda:{len(gpus)}", index))
    except nvml.NVMLError as error:
        gpus, reason = [], f"NVML: {error}"
    else:
        reason = "NVML does not list it"
    if not gpus and has_discrete_gpu():
        raise GpuUnreadable(reason)
    return gpus


def _has_id(index: int, device_id: str) -> bool:
    """Return whether `device_id` is the index, or a prefix of the UUID, of the GPU that NVML lists at `index`."""
    if device_id.isdecimal():
        return int(device_id) == index
    nvml = _import_nvml()
    with suppress(nvml.NVMLError):  # the GPU may be faulty or inaccessible
        uuid: str = nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(index))
        return bool(device_id) and uuid.startswith(device_id)
    return False


@cache
def _import_nvml() -> ModuleType:
    import pynvml

    module: ModuleType = pynvml
    return module
