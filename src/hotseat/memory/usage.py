"""Measures the memory that a pool's models use, in this process or in worker processes."""

import os
import sys
from collections.abc import Mapping

import psutil

from hotseat.core import RAM
from hotseat.memory.capacity import CapacityTracker
from hotseat.memory.process_meter import ProcessMeter
from hotseat.status import Status
from hotseat.system.ram import measure_resident_memory


def measure_process_ram_bytes() -> int:
    return measure_resident_memory([psutil.Process()]).total_bytes


def measure_process_bytes(capacity: CapacityTracker, device: str) -> int | None:
    """Return this process's usage of `device`, or None if it cannot be read. Only differences are meaningful."""
    if capacity.is_ram_device:
        return measure_process_ram_bytes()
    gpus = [gpu for gpu in capacity.gpus if device in (gpu.name, "gpu")]
    # Inside a container, the driver may not report this process's id.
    return sum(gpu.read_process_bytes().get(os.getpid()) or gpu.read_used_bytes() for gpu in gpus) if gpus else None


def measure_process_usage(capacity: CapacityTracker, status: Status) -> Mapping[str, int]:
    """Return this process's usage, capped at what the scheduler has allocated. The excess counts as external."""
    allocated = _get_allocated_bytes(capacity, status)
    usage = {RAM: min(allocated[RAM], measure_resident_memory([psutil.Process()]).private_bytes)}
    for gpu in capacity.gpus:
        max_bytes = allocated.get(gpu.name, 0) + _get_torch_cache_bytes(gpu.name)
        usage[gpu.name] = min(max_bytes, measure_process_bytes(capacity, gpu.name) or 0)
    return usage


def measure_worker_usage(capacity: CapacityTracker, meter: ProcessMeter, status: Status) -> Mapping[str, int] | None:
    """Return the workers' usage, capped at what the scheduler has allocated, or None while one starts or stops.

    The excess, such as their CUDA contexts, counts as external.
    """
    meter.measure_accounts()
    allocated = _get_allocated_bytes(capacity, status)
    usage = meter.get_own_usage()
    return usage and {name: min(size_bytes, allocated.get(name, 0)) for name, size_bytes in usage.items()}


def _get_allocated_bytes(capacity: CapacityTracker, status: Status) -> dict[str, int]:
    device_bytes = {device.name: device.used_bytes for device in status.devices}
    ram_bytes = sum(device_bytes.values()) if capacity.is_ram_device else status.limits.get(RAM, (0, 0))[0]
    return {**device_bytes, RAM: ram_bytes}


def _get_torch_cache_bytes(device: str) -> int:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda.memory_reserved(device) - cuda.memory_allocated(device) if cuda and cuda.is_initialized() else 0
