"""The supervisor that runs and measures servers on this machine."""

import asyncio
import logging
import os
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from hotseat.backends.server.adapters import EngineAdapter, PromptCache, find_adapter, get_adapter
from hotseat.backends.server.address import PortInUse, ServerAddress
from hotseat.backends.server.control_client import ControlClient
from hotseat.backends.server.conversation_log import Conversation
from hotseat.backends.server.delegated_servers import DelegatedServer, DelegatedServerTracker
from hotseat.backends.server.inspection import ServerInspector
from hotseat.backends.server.launchers import Launcher, RelaunchRequired, create_launchers
from hotseat.backends.server.messages import LaunchRequest, ServerCapacity, ServerInspection, ServerUsage, StartedServer
from hotseat.backends.server.offloaders import Offloader, OffloadTarget, select_offloaders
from hotseat.backends.server.prefetch import WeightPrefetcher
from hotseat.backends.server.process import ServerProcess
from hotseat.backends.server.supervisor import SupervisorCallbacks
from hotseat.backends.server.swap_timer import PhaseDurations, PhaseStopwatch, SwapPhase
from hotseat.backends.server.threads import run_in_thread
from hotseat.config import ServerConfig
from hotseat.core import RAM
from hotseat.errors import LoadFailed
from hotseat.formats.command_line import CommandLine
from hotseat.memory import CapacityTracker
from hotseat.memory.capacity import PCI_BUS_ORDER_ENV, compute_headroom_bytes
from hotseat.memory.gpus import VISIBLE_DEVICES_VARIABLE
from hotseat.memory.process_meter import RELEASE_TIMEOUT_S, MemoryAccount, ProcessMeter
from hotseat.system.cuda_checkpoint import is_checkpoint_supported
from hotseat.system.ports import find_free_port
from hotseat.system.processes import ProcessReaper
from hotseat.system.state_directory import get_state_directory
from hotseat.system.tree_records import TreeRecordStore
from hotseat.units import Budget

log = logging.getLogger("hotseat")

_MIN_MARGIN_BYTES = 128 << 20


@dataclass(eq=False)
class _LaunchRecord:
    """What `stop_server` must release, whether or not the server became ready."""

    port: int
    devices: tuple[str, ...]
    account: MemoryAccount
    process: ServerProcess | None = None


@dataclass(eq=False)
class _RunningServer:
    process: ServerProcess
    account: MemoryAccount
    client: ControlClient
    offloads: list[tuple[Offloader, OffloadTarget]] = field(default_factory=list)  # begun and not undone, in order

    @property
    def is_resident(self) -> bool:
        return not self.offloads

    def get_stop_timeout_s(self) -> float:
        server = self.process.server
        timeouts_s = (offloader.get_stop_timeout_s(server) for offloader, _ in self.offloads)
        return min(timeouts_s, default=server.unload_timeout_s)


class LocalSupervisor:
    """Implements `Supervisor`, which documents the methods."""

    def __init__(self, callbacks: SupervisorCallbacks) -> None:
        self._callbacks = callbacks
        self._tree_records = TreeRecordStore(get_state_directory() / "processes")
        self._reaper = ProcessReaper(self._tree_records)
        self._delegated_servers = DelegatedServerTracker()
        self._private_keys: dict[str, str] = defaultdict(secrets.token_hex)  # by model id
        self._launchers = create_launchers(self._reaper, callbacks.host_caches)
        self._prompt_caches: dict[EngineAdapter, PromptCache | None] = {}
        self._launches: dict[int, _LaunchRecord] = {}
        self._running_servers: dict[int, _RunningServer] = {}
        self._api_keys: Collection[str] = ()
        self._budgets: tuple[Budget | None, int | None] | None = None
        self._meter = ProcessMeter(())
        self._latest_devices: dict[str, tuple[str, ...]] = {}  # by model id
        self._prefetcher = WeightPrefetcher()
        self._reaper.start()

    async def configure(self, budget: Budget | None, ram_budget_bytes: int | None, api_keys: Collection[str]) -> None:
        if self._budgets is None:
            await run_in_thread(self._tree_records.stop_orphaned_trees)
        if self._budgets != (budget, ram_budget_bytes):
            own_usage = self._get_own_usage()
            self._capacity = await run_in_thread(CapacityTracker, budget, None, ram_budget_bytes, own_usage)
            self._budgets, self._meter.gpus = (budget, ram_budget_bytes), self._capacity.gpus
            self._inspector = ServerInspector(self._capacity)
        self._api_keys = api_keys

    def get_capacity(self) -> ServerCapacity:
        capacity = self._capacity
        return ServerCapacity(capacity.devices, {"": capacity.allocatable_ram_bytes}, capacity.needs_polling)

    def get_reservable_devices(self, client_address: str) -> tuple[str, ...]:
        return ()

    def get_device_environment(self, devices: tuple[str, ...]) -> dict[str, str]:
        return self._capacity.build_environment(devices)

    async def describe_occupant(self, devices: tuple[str, ...]) -> str:
        return await self._delegated_servers.describe_occupant(devices)

    async def inspect_servers(self, servers: Sequence[ServerConfig]) -> list[ServerInspection]:
        return await run_in_thread(lambda: [self._inspector.inspect_server(server) for server in servers])

    async def prepare_start(self, request: LaunchRequest) -> None:
        usages = [running.account.ram for running in self._running_servers.values()]
        mapped_bytes = sum(ram.total_bytes - ram.private_bytes for ram in usages) if self._capacity.is_ram_device else 0
        await asyncio.gather(
            self._prefetcher.prefetch_weights(request.server, mapped_bytes), self._prepare_launcher(request)
        )

    async def start_server(self, replica_id: int, request: LaunchRequest) -> StartedServer:
        stopwatch = PhaseStopwatch()
        await self._delegated_servers.raise_if_occupied(request.model_id, request.devices)
        (inspection,) = await self.inspect_servers([request.server])
        try:
            process = await self._launch_server(replica_id, request, request.port or find_free_port(), stopwatch)
        except PortInUse:
            if not request.server.has_port_placeholder:
                raise
            await self.stop_server(replica_id)
            process = await self._launch_server(replica_id, request, find_free_port(), stopwatch)
        account, server = self._launches[replica_id].account, process.server
        account.is_delegated = process.is_delegated
        api_key = process.adapter.get_api_key(CommandLine(server.argv, server.env))
        client = ControlClient(process.client.url, api_key, server.health_timeout_s)
        if prompt_cache := self._get_prompt_cache(server):
            await prompt_cache.restore(request.model_id, inspection.fingerprint, server, client)
        context_length = await process.adapter.fetch_context_length(client) if inspection.is_elastic else None
        await run_in_thread(self._meter.end_transition, account)
        free_device_bytes = await run_in_thread(self._capacity.read_free_bytes, request.devices)
        running = self._running_servers[replica_id] = _RunningServer(process, account, client)
        process.exit_status.add_done_callback(lambda _: self._report_exit(replica_id, running))
        headers = client.headers if server.is_private else {}
        return StartedServer(
            process.client.url,
            inspection,
            self._get_usage(account),
            headers,
            stopwatch.durations_s,
            free_device_bytes,
            context_length,
        )

    async def offload_server(self, replica_id: int, tier: str) -> ServerUsage:
        running = self._running_servers[replica_id]
        account, server = running.account, running.process.server
        offloader = select_offloaders(server)[tier]
        if running.is_resident:
            await self._save_prompt_cache(running)
        async with self._measure_transition(running, "offloaded"):
            gpu_pids, measure = account.gpu_pids, partial(self._measure_device_bytes, account)
            target = OffloadTarget(server, running.client, gpu_pids, await measure(), measure)
            running.offloads.append((offloader, target))
            await offloader.offload(target)
        return self._get_usage(account)

    async def restore_server(self, replica_id: int) -> ServerUsage:
        running = self._running_servers[replica_id]
        await self._delegated_servers.raise_if_occupied(running.process.model_id, self._launches[replica_id].devices)
        async with self._measure_transition(running, "restored"):
            while running.offloads:
                offloader, target = running.offloads[-1]
                await offloader.restore(target)
                running.offloads.pop()
        return self._get_usage(running.account)

    async def stop_server(
        self, replica_id: int, may_restart: bool = False, conversations: Sequence[Conversation] = ()
    ) -> PhaseDurations:
        running, launch = self._running_servers.pop(replica_id, None), self._launches.get(replica_id)
        if running:
            if may_restart and running.is_resident:
                await self._save_prompt_cache(running, conversations)
            running.client.close()
        if not launch:
            return {}
        stopwatch = PhaseStopwatch()
        if process := launch.process:
            process.client.close()
            timeout_s = running.get_stop_timeout_s() if running else process.server.unload_timeout_s

            def stop_process() -> None:
                self._stop_process(process, launch.devices, timeout_s)
                stopwatch.end_phase(SwapPhase.STOP)

            if not await run_in_thread(self._meter.close_account, launch.account, stop_process):
                message = "%s has exited, but after %d s its GPU memory is not seen free"
                if process.is_delegated:
                    message += ". Check that its cmdStop stops its server"
                log.warning(message, process.model_id, RELEASE_TIMEOUT_S)
        else:
            await run_in_thread(self._meter.close_account, launch.account, lambda: None)
        del self._launches[replica_id]
        stopwatch.end_phase(SwapPhase.MEMORY_FREED)
        return stopwatch.durations_s

    async def is_healthy(self, replica_id: int) -> bool:
        running = self._running_servers.get(replica_id)
        return running is not None and await running.process.is_healthy()

    async def is_busy(self, replica_id: int) -> bool | None:
        running = self._running_servers.get(replica_id)
        if not (running and running.is_resident) or running.process.exit_status.done():
            return False
        setting = running.process.server.busy_probe
        probe = get_adapter(setting).busy_probe if isinstance(setting, str) else setting
        try:
            return probe is not None and await running.client.evaluate_probe(probe)
        except OSError as error:
            log.debug("%s: its busy probe failed: %s", running.process.model_id, error)
            return None

    async def measure_server(self, replica_id: int) -> ServerUsage | None:
        running = self._running_servers.get(replica_id)
        if not (running and running.is_resident):
            return None
        running.account.activity = 1
        await run_in_thread(self._meter.measure_accounts, [running.account])
        return self._get_usage(running.account)

    async def poll_usage(
        self, activity_levels: Mapping[int, int], reserved_bytes: Mapping[str, int]
    ) -> dict[int, ServerUsage]:
        stable_servers = {
            replica_id: running
            for replica_id, running in self._running_servers.items()
            if not running.account.is_in_transition
        }
        for replica_id, running in stable_servers.items():
            running.account.activity = activity_levels.get(replica_id, 0)

        def measure_all() -> None:
            self._meter.measure_accounts([running.account for running in stable_servers.values()])
            if (own_usage := self._get_own_usage()) is not None:
                self._capacity.refresh_usage(own_usage, reserved_bytes)

        await run_in_thread(measure_all)
        return {
            replica_id: self._get_usage(running.account)
            for replica_id, running in stable_servers.items()
            if running.is_resident and not running.account.is_in_transition
        }

    async def close(self) -> None:
        self._running_servers.clear()
        await run_in_thread(self._reaper.close)

    async def _launch_server(
        self, replica_id: int, request: LaunchRequest, port: int, stopwatch: PhaseStopwatch
    ) -> ServerProcess:
        server = self._build_final_server(request, port)
        address = ServerAddress(server.proxy_url)
        device_env = self.get_device_environment(request.devices)
        is_port_assigned = any(other.port == port for other in self._launches.values())
        # A server with a stop command may be a container, which does not inherit `device_env`.
        is_confined = VISIBLE_DEVICES_VARIABLE in device_env.keys() - server.env.keys() and not server.stop_argv
        account = MemoryAccount(list, request.devices if is_confined else ())
        launch = self._launches[replica_id] = _LaunchRecord(port, request.devices, account)
        if (is_port_assigned and request.server.has_port_placeholder) or await address.find_listening_host():
            raise address.build_in_use_error()
        self._latest_devices[request.model_id] = request.devices
        env, launcher = self._build_environment(server, request.devices), self._select_launcher(request)
        env |= self._build_margin_environment(server) if request.is_size_reserved else {}
        await run_in_thread(self._meter.begin_transition, account)
        on_output = partial(self._callbacks.on_output, request.model_id, replica_id)
        process = launch.process = await ServerProcess.start(request, server, env, launcher, on_output)
        account.list_processes = process.launched.list_processes
        stopwatch.end_phase(SwapPhase.START)
        try:
            await self._wait_until_ready(process)
        except RelaunchRequired:
            await self.stop_server(replica_id)
            return await self._launch_server(replica_id, request, port, stopwatch)
        stopwatch.end_phase(SwapPhase.READY)
        return process

    async def _prepare_launcher(self, request: LaunchRequest) -> None:
        """The environment names the devices, so assume those of the latest start, or the only one."""
        devices = self._latest_devices.get(request.model_id)
        if devices is None and len(self._capacity.devices) <= 1:
            devices = tuple(device.name for device in self._capacity.devices)
        if devices is not None:
            server = self._build_final_server(request, port=0)
            await self._select_launcher(request).prepare(request, server, self._build_environment(server, devices))

    def _select_launcher(self, request: LaunchRequest) -> Launcher:
        return next(launcher for launcher in self._launchers if launcher.can_launch(request))

    def _build_final_server(self, request: LaunchRequest, port: int) -> ServerConfig:
        """Return `request.server` with its port, and with the flags and variables that hotseat adds."""
        server = request.server.bind_port(port)
        adapter = find_adapter(CommandLine(server.argv, server.env))
        address = ServerAddress(server.proxy_url)
        if address.loopback_hosts:
            server = adapter.bind_to_loopback(server, address.loopback_hosts[0])
        if server.is_private:
            server = adapter.require_api_key(server, self._private_keys[request.model_id])
        for offloader in select_offloaders(server).values():
            server = offloader.prepare_server(server)
        prompt_cache = self._get_prompt_cache(server)
        return prompt_cache.prepare_server(server) if prompt_cache else server

    def _build_environment(self, server: ServerConfig, devices: tuple[str, ...]) -> dict[str, str]:
        device_env, command = self.get_device_environment(devices), CommandLine(server.argv, server.env)
        if {f"cuda:{index}" for index in find_adapter(command).list_gpu_indices(command)} == set(devices):
            device_env = PCI_BUS_ORDER_ENV if device_env else {}  # hiding other GPUs would renumber those it names
        return {"PYTHONUNBUFFERED": "1", **self._get_inherited_environment(), **device_env, **server.env}

    def _build_margin_environment(self, server: ServerConfig) -> dict[str, str]:
        """Return the variables with which the server accepts the budget's margin, which is smaller than its own."""
        if self._capacity.is_ram_device:
            return {}
        total_bytes = min((gpu.total_bytes for gpu in self._capacity.gpus), default=0)
        margin_bytes = max(_MIN_MARGIN_BYTES, compute_headroom_bytes(total_bytes) // 2)
        command = CommandLine(server.argv, server.env)
        return find_adapter(command).build_margin_environment(command, margin_bytes)

    async def _wait_until_ready(self, process: ServerProcess) -> None:
        try:
            await process.wait_until_ready()
        except PortInUse:
            raise
        except LoadFailed as error:
            process.launched.handle_start_failure(error)
            raise
        await process.launched.verify_start()

    def _get_own_usage(self) -> dict[str, int] | None:
        usage = self._meter.get_own_usage()
        return usage and {**usage, RAM: usage[RAM] + sum(launcher.get_ram_bytes() for launcher in self._launchers)}

    def _stop_process(self, process: ServerProcess, devices: tuple[str, ...], timeout_s: float) -> None:
        """Blocking. The exit of a container's client does not imply the exit of its server."""
        process.launched.stop(timeout_s)
        if process.is_delegated:
            address, has_stop_command = ServerAddress(process.client.url), bool(process.server.stop_argv)
            server = DelegatedServer(process.model_id, address, devices, has_stop_command)
            self._delegated_servers.wait_for_exit(server, process.server.unload_timeout_s)

    def _get_inherited_environment(self) -> dict[str, str]:
        """Return this process's environment, without the gateway's API keys."""
        return {
            name: value
            for name, value in os.environ.items()
            if name != "HOTSEAT_API_KEY" and not any(part in self._api_keys for part in value.split(","))
        }

    @asynccontextmanager
    async def _measure_transition(self, running: _RunningServer, outcome: str) -> AsyncIterator[None]:
        await run_in_thread(self._meter.begin_transition, running.account)
        try:
            yield
        except OSError as error:
            raise LoadFailed(f"Model {running.process.model_id!r} could not be {outcome}: {error}.") from error
        await run_in_thread(self._meter.end_transition, running.account)

    def _get_prompt_cache(self, server: ServerConfig) -> PromptCache | None:
        if not server.saves_slots:
            return None
        adapter = find_adapter(CommandLine(server.argv, server.env))
        if adapter not in self._prompt_caches:
            # A cache enforces its disk limit across models, so adapters share the instance of each type.
            cache = adapter.create_prompt_cache(self._reaper)
            existing_caches = (other for other in self._prompt_caches.values() if type(other) is type(cache))
            self._prompt_caches[adapter] = next(existing_caches, cache)
        return self._prompt_caches[adapter]

    async def _save_prompt_cache(self, running: _RunningServer, conversations: Sequence[Conversation] = ()) -> None:
        process = running.process
        if (prompt_cache := self._get_prompt_cache(process.server)) and not process.exit_status.done():
            await prompt_cache.save(process.model_id, process.server, running.client, conversations)

    def _report_exit(self, replica_id: int, running: _RunningServer) -> None:
        if self._running_servers.get(replica_id) is running:
            reason = f"Model {running.process.model_id!r} {running.process.describe_exit()}"
            self._callbacks.on_server_lost(replica_id, reason)

    async def _measure_device_bytes(self, account: MemoryAccount) -> int:
        await run_in_thread(self._meter.measure_accounts, [account])
        return self._get_usage(account).device_bytes or 0

    def _get_usage(self, account: MemoryAccount) -> ServerUsage:
        gpu_bytes = sum(account.gpu_bytes.values())
        if self._capacity.is_ram_device:
            return ServerUsage(account.ram.total_bytes + gpu_bytes, 0)
        is_measured = self._capacity.is_measurable and account.is_exact
        can_checkpoint = bool(account.gpu_pids) and not account.is_delegated and is_checkpoint_supported()
        return ServerUsage(gpu_bytes if is_measured else None, account.ram.private_bytes, can_checkpoint)
