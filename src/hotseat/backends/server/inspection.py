"""Inspects a server's command and model files without starting it."""

from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from hotseat.backends.server.adapters import ContextSizes, find_adapter
from hotseat.backends.server.messages import ServerInspection
from hotseat.config import ServerConfig
from hotseat.core import UNKNOWN_CAPACITY
from hotseat.formats.command_line import CommandLine
from hotseat.memory import CapacityTracker
from hotseat.memory.gpus import VISIBLE_DEVICES_VARIABLE
from hotseat.system.ram import get_host_ram

_HEADER_ERRORS = (OSError, ValueError, LookupError, TypeError, ArithmeticError)  # the server will report the cause


class ServerInspector:
    """Blocking. Results are cached by fingerprint."""

    def __init__(self, capacity: CapacityTracker) -> None:
        self._capacity = capacity
        self._gpu_bytes = sum(gpu.total_bytes for gpu in capacity.gpus)
        self._physical_bytes = get_host_ram().total_bytes if capacity.is_ram_device else self._gpu_bytes or None
        self._inspections: dict[tuple[str, bool], ServerInspection] = {}

    def inspect_server(self, server: ServerConfig) -> ServerInspection:
        is_gpu, command = not self._capacity.is_ram_device, CommandLine(server.argv, server.env)
        fingerprint = f"{'gpu' if is_gpu else 'ram'}-{command.compute_fingerprint()}"
        if (key := (fingerprint, server.is_private)) not in self._inspections:
            adapter = find_adapter(command)
            context_sizes = self._estimate_context_sizes(command) if server.is_private else None
            self._inspections[key] = replace(
                inspect_command(command, self._get_gpu_ids(command)),
                fingerprint=fingerprint,
                estimated_bytes=None if context_sizes else self._estimate_bytes(command),
                adapts_to_free_memory=is_gpu and adapter.adapts_to_free_memory(command),
                is_elastic=is_gpu and not context_sizes and adapter.is_elastic(command),
                context_length=None if context_sizes else adapter.get_context_length(command),
                context_sizes=context_sizes,
                physical_bytes=self._physical_bytes,
            )
        return self._inspections[key]

    def _get_gpu_ids(self, command: CommandLine) -> dict[str, str | None]:
        """Return each device's id, spelled as in the command's CUDA_VISIBLE_DEVICES: as an index or a UUID."""
        capacity, command_ids = self._capacity, _list_visible_ids(command)
        gpu_ids = {
            device.name: capacity.build_environment((device.name,)).get(VISIBLE_DEVICES_VARIABLE)
            for device in capacity.devices
        }
        for gpu in capacity.gpus:
            if gpu_ids.get(gpu.name):
                gpu_ids[gpu.name] = next(filter(gpu.has_id, command_ids), gpu_ids[gpu.name])
        return gpu_ids

    def _estimate_bytes(self, command: CommandLine) -> int | None:
        capacity = self._capacity
        if capacity.budget is None:
            return None
        total_bytes = self._gpu_bytes or sum(device.capacity_bytes for device in capacity.devices)
        return estimate_device_bytes(command, capacity.is_ram_device, total_bytes)

    def _estimate_context_sizes(self, command: CommandLine) -> ContextSizes | None:
        with suppress(*_HEADER_ERRORS):
            return find_adapter(command).estimate_context_sizes(command, self._capacity.is_ram_device)
        return None


def inspect_command(command: CommandLine, gpu_ids: Mapping[str, str | None]) -> ServerInspection:
    """Return what the command alone says, reading no file. `gpu_ids` has each device's id in CUDA_VISIBLE_DEVICES."""
    adapter = find_adapter(command)
    return ServerInspection(
        fingerprint="",
        device_count=adapter.get_device_count(command),
        slot_count=adapter.get_slot_count(command),
        pinned_devices=_find_pinned_devices(command, gpu_ids),
        needs_stable_memory=adapter.needs_stable_memory,
    )


def estimate_device_bytes(
    command: CommandLine, is_ram_device: bool, total_device_bytes: int = UNKNOWN_CAPACITY
) -> int | None:
    """Return the adapter's size estimate, or None if it has none or the model's header is corrupt."""
    with suppress(*_HEADER_ERRORS):
        return find_adapter(command).estimate_device_bytes(command, is_ram_device, total_device_bytes)
    return None


def _find_pinned_devices(command: CommandLine, gpu_ids: Mapping[str, str | None]) -> tuple[str, ...]:
    indices = find_adapter(command).list_gpu_indices(command)
    if visible_ids := _list_visible_ids(command):
        selected_ids = [visible_ids[index] for index in indices if index < len(visible_ids)] or visible_ids
        return tuple(device for device, gpu_id in gpu_ids.items() if gpu_id in selected_ids)
    names = tuple(f"cuda:{index}" for index in indices)
    return names if all(map(gpu_ids.get, names)) else ()


def _list_visible_ids(command: CommandLine) -> list[str]:
    return list(filter(None, map(str.strip, command.env.get(VISIBLE_DEVICES_VARIABLE, "").split(","))))
