"""The offloader protocol."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from hotseat.backends.server.control_client import ControlClient
from hotseat.config import ServerConfig
from hotseat.memory.process_meter import NOISE_BYTES, RELEASE_TIMEOUT_S

_ASYNCHRONOUS_FREE_TIMEOUT_S = 3


class OffloadTarget(NamedTuple):
    """A running server, as it was just before it was offloaded."""

    server: ServerConfig
    client: ControlClient
    gpu_pids: Sequence[int]
    device_bytes: int
    measure_device_bytes: Callable[[], Awaitable[int]]  # returns its current usage


class Offloader(Protocol):
    """Moves a server into one residency tier and back. It is stateless, and every failure is an `OSError`."""

    @property
    def tier(self) -> str:
        """The name of its `TierSpec`, under which the core learns its timings."""

    def is_enabled(self, server: ServerConfig, can_checkpoint: bool, has_budget: bool) -> bool:
        """Return whether it applies to the server. `can_checkpoint` is as in `ServerUsage`."""

    def prepare_server(self, server: ServerConfig) -> ServerConfig:
        """Return `server` with the flags and variables that offloading requires."""

    def estimate_device_bytes(self, resident_bytes: int) -> int:
        """Return the device memory that stays in use in this tier, until it has been measured."""

    def estimate_ram_bytes(self, resident_bytes: int) -> int:
        """Return the additional host memory that is used in this tier, until it has been measured."""

    def get_stop_timeout_s(self, server: ServerConfig) -> float:
        """Return the time between SIGTERM and SIGKILL for a server in this tier."""

    async def offload(self, target: OffloadTarget) -> None:
        """Return once the memory is seen to be free."""

    async def restore(self, target: OffloadTarget) -> None: ...


async def wait_for_memory_release(target: OffloadTarget, frees_asynchronously: bool = False) -> None:
    """Wait until the server's device memory has stopped decreasing."""
    start_s, previous_bytes = time.monotonic(), target.device_bytes
    while (waited_s := time.monotonic() - start_s) < RELEASE_TIMEOUT_S:
        current_bytes = await target.measure_device_bytes()
        has_decreased = current_bytes < target.device_bytes - NOISE_BYTES
        is_pending = frees_asynchronously and not has_decreased and waited_s <= _ASYNCHRONOUS_FREE_TIMEOUT_S
        if not is_pending and current_bytes >= previous_bytes - NOISE_BYTES:
            return
        previous_bytes = current_bytes
        await asyncio.sleep(0.25 if frees_asynchronously else 0.02)
