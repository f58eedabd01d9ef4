"""The protocol between the server backend and whatever runs the server processes: this machine, or a cluster."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from hotseat.backends.server.conversation_log import Conversation
from hotseat.backends.server.host_caches import HostCacheRegistry
from hotseat.backends.server.messages import LaunchRequest, ServerCapacity, ServerInspection, ServerUsage, StartedServer
from hotseat.backends.server.swap_timer import PhaseDurations
from hotseat.config import ServerConfig
from hotseat.units import Budget


class SupervisorCallbacks(NamedTuple):
    """All are called on the event loop."""

    on_output: Callable[[str, int, bytes], None]  # with a model id, a replica id, and a chunk of its server's output
    on_server_lost: Callable[[int, str], None]  # with the replica id of a server that died once ready, and the reason
    on_capacity_changed: Callable[[], None]  # a node joined or left; called before any call to that node fails
    host_caches: HostCacheRegistry | None = None  # None: the core is on another node, so there are no fork servers


class Supervisor(Protocol):
    """Starts, measures and stops servers, on one event loop. It makes no scheduling decision."""

    async def configure(self, budget: Budget | None, ram_budget_bytes: int | None, api_keys: Collection[str]) -> None:
        """Apply the settings, at startup and on each reload. No server inherits a variable that holds an API key."""

    def get_capacity(self) -> ServerCapacity:
        """Return the capacity as of the last `configure`, `poll_usage` or `on_capacity_changed`."""

    def get_reservable_devices(self, client_address: str) -> tuple[str, ...]:
        """Return the devices that a client at this IP address may reserve; empty: any. Raise `Error` if none."""

    def get_device_environment(self, devices: tuple[str, ...]) -> dict[str, str]:
        """Return the environment variables that restrict a process to `devices`."""

    async def describe_occupant(self, devices: tuple[str, ...]) -> str:
        """Return the error of a server that could not be stopped and still uses one of `devices`, or else ""."""

    async def inspect_servers(self, servers: Sequence[ServerConfig]) -> list[ServerInspection]: ...

    async def prepare_start(self, request: LaunchRequest) -> None:
        """Do the part of a start that needs no device memory, until cancelled. `request` has no devices yet."""

    async def start_server(self, replica_id: int, request: LaunchRequest) -> StartedServer:
        """Return once the server is ready. `stop_server` must follow, even after a failure or a cancellation."""

    async def offload_server(self, replica_id: int, tier: str) -> ServerUsage:
        """Move the server to `tier`, and return its usage there."""

    async def restore_server(self, replica_id: int) -> ServerUsage: ...

    async def stop_server(
        self, replica_id: int, may_restart: bool = False, conversations: Sequence[Conversation] = ()
    ) -> PhaseDurations:
        """Return once its process tree has exited and its memory is free.

        If `may_restart`, first save its prompt cache, which holds the latest `conversations`.
        """

    async def is_healthy(self, replica_id: int) -> bool: ...

    async def is_busy(self, replica_id: int) -> bool | None:
        """Return whether its busy probe reports background work. None: unknown, since the probe failed."""

    async def measure_server(self, replica_id: int) -> ServerUsage | None:
        """Measure one server that has just been active. Return None unless it is ready."""

    async def poll_usage(
        self, activity_levels: Mapping[int, int], reserved_bytes: Mapping[str, int]
    ) -> dict[int, ServerUsage]:
        """Refresh the capacity, and return the usage of every ready server by replica id.

        `activity_levels` holds each replica's `MemoryAccount.activity`, and `reserved_bytes` is by device.
        """

    async def close(self) -> None:
        """Kill every server that still runs."""


type SupervisorFactory = Callable[[SupervisorCallbacks], Supervisor]
