"""The arguments and results of a `Supervisor`. All can be pickled, since it may run on another node."""

from collections.abc import Mapping

from msgspec import Struct

from hotseat.backends.server.adapters import ContextSizes
from hotseat.backends.server.swap_timer import PhaseDurations
from hotseat.config import ServerConfig
from hotseat.core import DeviceSpec


class LaunchRequest(Struct, frozen=True):
    model_id: str
    server: ServerConfig
    port: int | None = None  # the first to try
    devices: tuple[str, ...] = ()
    is_size_reserved: bool = False  # its devices have the memory that it needs, so it must not shrink


class ServerInspection(Struct, frozen=True):
    """What is known about a server without starting it."""

    fingerprint: str  # the key of its learned sizes and timings
    estimated_bytes: int | None = None
    device_count: int = 1
    slot_count: int | None = None  # the server itself queues requests beyond it
    pinned_devices: tuple[str, ...] = ()  # the devices that its own environment or flags restrict it to
    needs_stable_memory: bool = False  # see `EngineAdapter.needs_stable_memory`
    adapts_to_free_memory: bool = False  # see `EngineAdapter`; never true where RAM is the device
    is_elastic: bool = False  # likewise
    context_length: int | None = None  # of one request
    context_sizes: ContextSizes | None = None  # set if hotseat chooses the context length
    physical_bytes: int | None = None  # of all GPUs together, or of the RAM if that is the device; None: unknown


class ServerUsage(Struct, frozen=True):
    device_bytes: int | None  # None: it cannot be measured
    ram_bytes: int  # 0 where RAM is the device itself
    can_checkpoint: bool = False  # the CUDA driver can checkpoint its processes


class StartedServer(Struct, frozen=True):
    url: str
    inspection: ServerInspection
    usage: ServerUsage
    headers: Mapping[str, str] = {}  # required in every request to `url`
    phase_durations_s: PhaseDurations = {}
    free_device_bytes: int | None = None  # on its GPUs, once it was ready
    context_length: int | None = None  # as an elastic server chose it


class ServerCapacity(Struct, frozen=True):
    devices: tuple[DeviceSpec, ...] = ()
    ram_bytes_by_node: Mapping[str, int | None] = {}  # a single machine is ""; None where RAM is the device itself
    needs_polling: bool = False  # it can change, so `Supervisor.poll_usage` must be called even with no server
