"""Offloads any server, without its cooperation, through the CUDA driver's process checkpoint API."""

import asyncio
from collections.abc import Callable, Sequence

from hotseat.backends.server.offloaders.base import OffloadTarget, wait_for_memory_release
from hotseat.backends.server.threads import run_in_thread
from hotseat.config import ServerConfig
from hotseat.core import OFFLOADED_TIER
from hotseat.system.cuda_checkpoint import resume_processes, suspend_processes

# A checkpoint or restore times out after CHECKPOINT_TIMEOUT_S plus the time for its bytes at the minimum rate.
CHECKPOINT_TIMEOUT_S = 30
MIN_CHECKPOINT_BYTES_PER_S = 200e6
# A suspended process can handle SIGTERM and write its files, but blocks at its first CUDA call.
SUSPENDED_STOP_TIMEOUT_S = 1


class CudaCheckpointOffloader:
    tier = OFFLOADED_TIER

    def is_enabled(self, server: ServerConfig, can_checkpoint: bool, has_budget: bool) -> bool:
        if server.uses_cuda_checkpoint is not None:
            return can_checkpoint and server.uses_cuda_checkpoint
        # Without a budget, the RAM of running servers is not accounted. `cmdStop` expects to run at each eviction.
        return can_checkpoint and has_budget and not server.stop_argv

    def prepare_server(self, server: ServerConfig) -> ServerConfig:
        return server

    def estimate_device_bytes(self, resident_bytes: int) -> int:
        return 0

    def estimate_ram_bytes(self, resident_bytes: int) -> int:
        return resident_bytes

    def get_stop_timeout_s(self, server: ServerConfig) -> float:
        return min(server.unload_timeout_s, SUSPENDED_STOP_TIMEOUT_S)

    async def offload(self, target: OffloadTarget) -> None:
        await _call_driver(suspend_processes, target, "checkpoint")
        await wait_for_memory_release(target)

    async def restore(self, target: OffloadTarget) -> None:
        await _call_driver(resume_processes, target, "restore")


async def _call_driver(operation: Callable[[Sequence[int]], None], target: OffloadTarget, operation_name: str) -> None:
    timeout_s = CHECKPOINT_TIMEOUT_S + target.device_bytes / MIN_CHECKPOINT_BYTES_PER_S
    try:
        await asyncio.wait_for(run_in_thread(operation, target.gpu_pids), timeout_s)
    except TimeoutError:
        raise TimeoutError(f"the CUDA driver's {operation_name} timed out after {timeout_s:.0f} s") from None
