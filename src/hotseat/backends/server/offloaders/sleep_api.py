"""Offloads a server through its own sleep and wake HTTP calls."""

import asyncio
from collections.abc import Sequence

from hotseat.backends.server.adapters import SleepApi, get_adapter
from hotseat.backends.server.adapters.base import extend_server
from hotseat.backends.server.control_client import ControlClient
from hotseat.backends.server.offloaders.base import OffloadTarget, wait_for_memory_release
from hotseat.config import HttpCall, ServerConfig
from hotseat.core import OFFLOADED_TIER
from hotseat.formats.command_line import CommandLine

_TYPICAL_SLEEPING_BYTES = 1 << 30  # that a sleeping server keeps on a GPU
_PROBE_ATTEMPT_COUNT = 100
_PROBE_INTERVAL_S = 0.05


class SleepApiOffloader:
    tier = OFFLOADED_TIER

    def is_enabled(self, server: ServerConfig, can_checkpoint: bool, has_budget: bool) -> bool:
        return bool(server.sleep)

    def prepare_server(self, server: ServerConfig) -> ServerConfig:
        api = _get_sleep_api(server)
        return extend_server(server, api.program, _list_missing_flags(server, api), api.required_env)

    def estimate_device_bytes(self, resident_bytes: int) -> int:
        return min(_TYPICAL_SLEEPING_BYTES, resident_bytes // 8)

    def estimate_ram_bytes(self, resident_bytes: int) -> int:
        return resident_bytes

    def get_stop_timeout_s(self, server: ServerConfig) -> float:
        return server.unload_timeout_s

    async def offload(self, target: OffloadTarget) -> None:
        api = _get_sleep_api(target.server)
        probe = api.retains_weights_probe
        if probe and _list_missing_flags(target.server, api) and not await target.client.evaluate_probe(probe):
            raise OSError(f"it would lose its weights. Add {' '.join(api.required_flags)} to its cmd")
        await _send_and_confirm(target.client, api, api.sleep_calls, expects_sleeping=True)
        await wait_for_memory_release(target, api.frees_asynchronously)

    async def restore(self, target: OffloadTarget) -> None:
        api = _get_sleep_api(target.server)
        await _send_and_confirm(target.client, api, api.wake_calls, expects_sleeping=False)


def _get_sleep_api(server: ServerConfig) -> SleepApi:
    if not isinstance(server.sleep, str):
        return SleepApi(server.sleep, server.wake_calls)
    api = get_adapter(server.sleep).sleep_api
    assert api, f"{server.sleep} is not a sleep preset"
    return api


def _list_missing_flags(server: ServerConfig, api: SleepApi) -> list[str]:
    command = CommandLine(server.argv, server.env)
    return [flag for flag in api.required_flags if not command.has_flag(flag)]


async def _send_and_confirm(
    client: ControlClient, api: SleepApi, calls: Sequence[HttpCall], expects_sleeping: bool
) -> None:
    for call in calls:
        await client.send_call(call)
    if not (probe := api.is_sleeping_probe):
        return
    for _ in range(_PROBE_ATTEMPT_COUNT):
        if await client.evaluate_probe(probe) == expects_sleeping:
            return
        await asyncio.sleep(_PROBE_INTERVAL_S)
    raise OSError(
        f"it accepted the call, but {probe.path} still reports it {'awake' if expects_sleeping else 'asleep'}"
    )
