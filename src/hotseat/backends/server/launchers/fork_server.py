"""Launches Python servers from a fork server that holds their imports: the warm tier."""

import asyncio
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from hotseat.backends.server.adapters import find_adapter
from hotseat.backends.server.host_caches import HostCacheRegistry
from hotseat.backends.server.launchers.base import LaunchedProcess, RelaunchRequired
from hotseat.backends.server.launchers.subprocess import ChildProcessTree, SubprocessLauncher
from hotseat.backends.server.messages import LaunchRequest
from hotseat.backends.server.threads import run_in_thread
from hotseat.config import ServerConfig
from hotseat.errors import LoadFailed
from hotseat.formats.command_line import CommandLine
from hotseat.system.fork_server import ImportPlanStore, TracedProcess, WarmStarter, parse_python_command
from hotseat.system.fork_server.runtime.program import Program
from hotseat.system.processes import ProcessReaper
from hotseat.system.state_directory import get_state_directory

log = logging.getLogger("hotseat")

_INITIAL_RAM_BYTES = 16 << 20  # of a fork server that has never been measured
_MAX_PRELOAD_WAIT_S = 60
_STARTING_TRACE_INTERVAL_S = 0.25
_READY_TRACE_INTERVAL_S = 1
_LIVENESS_INTERVAL_S = 2
_OWN_VARIABLE_PREFIX = "HOTSEAT_"  # such as a server's API key


class _ForkServerGroup:
    """The servers that share one fork server, which holds RAM only while the core admits its cache."""

    def __init__(self, label: str, caches: HostCacheRegistry, create_starter: Callable[[str], WarmStarter]) -> None:
        self.cache = caches.create_cache(label, self.stop_fork_server)
        self.starter = create_starter(self.cache.name)
        self._caches = caches
        self._preload_count = 0  # in progress; the fork server may not be running yet
        self._liveness_timer: asyncio.TimerHandle | None = None

    async def preload_modules(self) -> None:
        starter = self.starter
        size_bytes = starter.ram_bytes or _INITIAL_RAM_BYTES
        if starter.has_pending_modules and self._caches.request_memory(self.cache, size_bytes):
            # A cancelled launch leaves the preload running, and its size must still be published.
            preload = run_in_thread(starter.preload_modules)
            self._preload_count += 1
            preload.add_done_callback(lambda _: self._finish_preload())
            await asyncio.shield(preload)
        if not starter.is_enabled:
            self._caches.release_memory(self.cache)

    async def wait_for_preload(self, model_id: str) -> bool:
        """Return whether the fork server is ready. If not, log why."""
        try:
            await asyncio.wait_for(self.preload_modules(), _MAX_PRELOAD_WAIT_S)
        except TimeoutError:
            log.info("%s starts normally: %s is still importing", model_id, self.cache.name)
            return False
        if self.starter.is_enabled and not self.cache.is_resident:
            log.info("%s starts normally: there is no free RAM for %s", model_id, self.cache.name)
        return self.cache.is_resident

    async def stop_fork_server(self) -> None:
        await run_in_thread(self.starter.stop_fork_server)

    def _finish_preload(self) -> None:
        self._preload_count -= 1
        if self.cache.is_resident:
            self._caches.request_memory(self.cache, self.starter.ram_bytes or _INITIAL_RAM_BYTES)
            self._schedule_liveness_check()

    def _schedule_liveness_check(self) -> None:
        if self._liveness_timer:
            self._liveness_timer.cancel()
        self._liveness_timer = asyncio.get_running_loop().call_later(_LIVENESS_INTERVAL_S, self._check_liveness)

    def _check_liveness(self) -> None:
        """Release the RAM of a fork server that has exited."""
        if self.starter.is_running:
            self._schedule_liveness_check()
        elif not self._preload_count:
            self._caches.release_memory(self.cache)


class _CommandHistory:
    """What the earlier starts of one configured command have shown."""

    def __init__(self) -> None:
        self.has_own_fork_server = False  # it sets other variables than the commands that it shared one with
        self.changed_variables: set[str] = set()  # it set them differently from an earlier start
        self.varying_variables: set[str] = set()  # it did so more than once
        self.has_failed_warm = False  # in its last start, so that the next is a normal one


class ForkServerLauncher:
    def __init__(self, reaper: ProcessReaper, caches: HostCacheRegistry) -> None:
        self._reaper = reaper
        self._caches = caches
        self._store = ImportPlanStore(get_state_directory())
        self._groups: dict[str, _ForkServerGroup] = {}
        self._histories: dict[str, _CommandHistory] = {}

    def can_launch(self, request: LaunchRequest) -> bool:
        server = request.server
        if server.starts_warm is None:
            return sys.platform == "linux" and find_adapter(CommandLine(server.argv, server.env)).starts_warm
        return server.starts_warm

    def get_ram_bytes(self) -> int:
        return sum(group.starter.ram_bytes for group in list(self._groups.values()) if group.cache.is_resident)

    async def prepare(self, request: LaunchRequest, server: ServerConfig, env: Mapping[str, str]) -> None:
        if program := parse_python_command(server.argv, env):
            group, history, _ = self._resolve_group(request, program, env)
            if group.starter.has_verified_plan and not history.has_failed_warm:
                await group.preload_modules()

    async def launch(self, request: LaunchRequest, server: ServerConfig, env: Mapping[str, str]) -> LaunchedProcess:
        if not (program := parse_python_command(server.argv, env)):
            reason = "a warm start needs Linux, and a cmd that runs Python or a Python script directly"
            log.info("%s starts normally: %s", request.model_id, reason)
            return await SubprocessLauncher(self._reaper).launch(request, server, env)
        group, history, variables = self._resolve_group(request, program, env)
        starter = group.starter
        may_fork = starter.has_verified_plan and not history.has_failed_warm
        if may_fork:
            may_fork = await group.wait_for_preload(request.model_id)
        start = run_in_thread(starter.start_process, program.arguments, variables, server.stop_argv, may_fork)
        try:
            run = await asyncio.shield(start)
        except asyncio.CancelledError:
            with suppress(OSError):
                run = await start
                await run_in_thread(_TracedServer(request.model_id, run, group, history).discard)
            raise
        if run.is_warm:
            log.info("%s starts warm, from %s", request.model_id, starter.name)
        return _TracedServer(request.model_id, run, group, history)

    def _resolve_group(
        self, request: LaunchRequest, program: Program, env: Mapping[str, str]
    ) -> tuple[_ForkServerGroup, _CommandHistory, dict[str, str]]:
        """Return the command's group, with a current plan, its history, and the variables that each launch sets."""
        # Only a variable that no preloaded module reads may differ between the servers of one fork server.
        port_names = {name for name, value in request.server.env.items() if value != env[name]}
        variables = {name: env[name] for name in env if name in port_names or name.startswith(_OWN_VARIABLE_PREFIX)}
        shared_env = {name: value for name, value in env.items() if name not in variables}
        history = self._histories.setdefault(repr((request.server.argv, request.server.env)), _CommandHistory())
        configured_env = sorted(request.server.env.items())
        own_argv = request.server.argv if history.has_own_fork_server else ()
        plan_key = repr((program.interpreter_argv, program.entry_point, Path.cwd(), configured_env, own_argv))

        def create_starter(name: str) -> WarmStarter:
            return WarmStarter(self._reaper, self._store, plan_key, program, shared_env, list(variables), name)

        group_key = repr((plan_key, sorted(shared_env.items()), sorted(variables)))
        self._groups = {key: group for key, group in self._groups.items() if not group.cache.is_removed}
        if not (group := self._groups.get(group_key)):
            label = find_adapter(CommandLine(request.server.argv, {})).name or Path(program.entry_point[-1]).name[:40]
            group = self._groups[group_key] = _ForkServerGroup(f"fork server ({label})", self._caches, create_starter)
        group.cache.users[request.model_id] = request.server
        group.starter.discard_outdated_plan()
        return group, history, variables


class _TracedServer(ChildProcessTree):
    """While it runs, its fork server imports whatever it imports. So the first swap is already warm."""

    def __init__(self, model_id: str, run: TracedProcess, group: _ForkServerGroup, history: _CommandHistory) -> None:
        super().__init__(run.process)
        self._model_id, self._run, self._group, self._history = model_id, run, group, history
        self._loop = asyncio.get_running_loop()
        self._trace_task = asyncio.create_task(self._follow_trace())

    async def verify_start(self) -> None:
        starter, history = self._group.starter, self._history
        if history.has_failed_warm and not self._run.is_warm:
            starter.record_failure(f"{self._model_id} started normally, but not warm")
        history.has_failed_warm = False
        if not (names := await run_in_thread(starter.verify_start, self._run)):
            return
        reason = f"it set {', '.join(sorted(names))} differently from the run that {starter.name} learned from"
        if len(self._group.cache.users) > 1 and not history.has_own_fork_server:
            history.has_own_fork_server = True
            del self._group.cache.users[self._model_id]
        else:  # one change may be an edited .env file, but a second is a value that differs for each start
            starter.relearn_plan(names & history.changed_variables)
            if names <= history.varying_variables:
                starter.record_failure(reason)
            history.varying_variables |= names & history.changed_variables
            history.changed_variables |= names
        if self._run.is_warm:
            log.warning("%s starts again, since %s", self._model_id, reason)
            raise RelaunchRequired(reason)

    def handle_start_failure(self, error: LoadFailed) -> None:
        self._history.has_failed_warm = self._run.is_warm
        if self._run.is_warm:
            # Only the first line: the server's output follows it, and may contain secrets.
            reason = str(error).partition("\n")[0].removesuffix(".")
            log.warning("%s starts again, normally, since its warm start failed: %s", self._model_id, reason)
            raise RelaunchRequired(reason) from error

    def stop(self, timeout_s: float) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._trace_task.cancel)
        super().stop(timeout_s)
        self._group.starter.finish_trace(self._run)

    def discard(self) -> None:
        self.stop(0)
        self.output.close()

    async def _follow_trace(self) -> None:
        while self._run.plan:
            await asyncio.sleep(_READY_TRACE_INTERVAL_S if self._run.trace.is_ready else _STARTING_TRACE_INTERVAL_S)
            await run_in_thread(self._group.starter.read_trace, self._run)
            await self._group.preload_modules()
