"""One server process: its output, its readiness and its exit."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from hotseat.backends.http import HttpClient
from hotseat.backends.server.adapters import GENERIC_ADAPTER, find_adapter
from hotseat.backends.server.address import PortInUse, ServerAddress, is_delegating_program
from hotseat.backends.server.download_monitor import DownloadMonitor
from hotseat.backends.server.launchers import LaunchedProcess, Launcher
from hotseat.backends.server.messages import LaunchRequest
from hotseat.backends.server.startup_log import StartupLog
from hotseat.backends.server.threads import run_in_thread
from hotseat.config import ServerConfig
from hotseat.errors import LoadFailed, OutOfMemory
from hotseat.formats.command_line import CommandLine
from hotseat.system.process_tree import format_exit_status
from hotseat.system.ram import get_oom_kill_count

_DEFAULT_HEALTH_ENDPOINT = "/health"
_DOWNLOAD_SAMPLE_COUNT = 8  # for each `health_timeout_s`
_MAX_DOWNLOAD_SAMPLE_INTERVAL_S = 2
_MAX_PENDING_CHUNKS = 16  # of output that the event loop has not yet handled
_HEALTH_CHECK_TIMEOUT_S = 5
_OUTPUT_CLOSE_TIMEOUT_S = 2  # after the exit; an orphaned child may keep the pipe open
_LOG_PROGRAMS = ("journalctl", "tail")
_OUTPUT_HINT = " Its output is in the gateway's log streams."
_SIGKILL_EXIT_STATUSES = (-9, 137)  # directly, or as a shell reports it


class ServerProcess:
    """`server` is bound to its port."""

    def __init__(
        self, model_id: str, server: ServerConfig, launched: LaunchedProcess, on_output: Callable[[bytes], None]
    ) -> None:
        self.model_id = model_id
        self.server = server
        self.launched = launched
        self.adapter = find_adapter(CommandLine(server.argv, server.env))
        self.client = HttpClient(server.proxy_url)
        self.is_delegated = False  # it serves from outside its own process tree
        self._on_output = on_output
        self._is_ready = False
        self._health_endpoint = server.health_endpoint
        self._downloads = DownloadMonitor()
        self._startup_log = StartupLog(self.adapter.is_out_of_memory, self._downloads.inspect_line)
        self._initial_oom_kill_count = get_oom_kill_count()
        self._loop = asyncio.get_running_loop()
        self._output_closed = self._loop.create_future()
        self.exit_status: asyncio.Future[int] = self._loop.create_future()
        for target in (self._forward_output, self._wait_for_exit):
            threading.Thread(target=target, name=f"hotseat-{model_id}", daemon=True).start()

    @classmethod
    async def start(
        cls,
        request: LaunchRequest,
        server: ServerConfig,
        env: Mapping[str, str],
        launcher: Launcher,
        on_output: Callable[[bytes], None],
    ) -> Self:
        model_id = request.model_id
        try:
            launched = await launcher.launch(request, server, env)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise LoadFailed(
                f"Model {model_id!r} could not start: cannot run {server.argv[0]!r} ({cause}). Check its cmd, and PATH."
            ) from error
        return cls(model_id, server, launched, on_output)

    async def wait_until_ready(self) -> None:
        """Raise `LoadFailed`, `OutOfMemory` or `PortInUse` if it exits, times out or does not own its port.

        The timeout starts again whenever a download progresses.
        """
        server, polling = self.server, asyncio.ensure_future(self._poll_until_healthy())
        futures: list[asyncio.Future[Any]] = [polling, self.exit_status]
        try:
            interval_s = min(server.health_timeout_s / _DOWNLOAD_SAMPLE_COUNT, _MAX_DOWNLOAD_SAMPLE_INTERVAL_S)
            while self._downloads.get_seconds_without_progress() < server.health_timeout_s:
                finished, _ = await asyncio.wait(futures, timeout=interval_s, return_when=asyncio.FIRST_COMPLETED)
                if finished:
                    break
                await run_in_thread(lambda: self._downloads.inspect_files(self.launched.list_processes()))
        finally:
            polling.cancel()
        polling_error = polling.done() and polling.exception()
        if self.exit_status.done():
            raise await self._build_start_error()
        if not polling.done():
            self._startup_log.flush()
            raise LoadFailed(
                f"Model {self.model_id!r} was not ready at {server.proxy_url}{server.health_endpoint or ''} after "
                f"{server.health_timeout_s:g} s. Check its proxy and checkEndpoint, or raise healthCheckTimeout."
                + self._format_startup_output()
            )
        if polling_error:
            raise polling_error
        self._is_ready = True

    async def is_healthy(self) -> bool:
        if not self._health_endpoint:
            return not self.exit_status.done()
        status = await self._fetch_status(self._health_endpoint)
        if status == 404 and self._health_endpoint == _DEFAULT_HEALTH_ENDPOINT and not self._is_ready:
            for endpoint in self.adapter.health_endpoints or GENERIC_ADAPTER.health_endpoints:
                if await self._fetch_status(endpoint) == 200:
                    self._health_endpoint = endpoint
                    return True
        return status == 200

    def describe_exit(self) -> str:
        """It must have exited. No output is quoted: once a server is ready, it may print any client's prompt."""
        return f"{format_exit_status(self.exit_status.result())}.{_OUTPUT_HINT}"

    async def _fetch_status(self, endpoint: str) -> int | None:
        with suppress(OSError):
            status, _ = await self.client.fetch("GET", endpoint, timeout_s=_HEALTH_CHECK_TIMEOUT_S)
            return status
        return None

    async def _poll_until_healthy(self) -> None:
        address, start_s = ServerAddress(self.server.proxy_url), time.monotonic()

        async def back_off() -> None:
            await asyncio.sleep(min(0.004 + (time.monotonic() - start_s) / 100, 0.03))

        if address.loopback_hosts:
            while not (host := await address.find_listening_host()):
                await back_off()
            processes = await run_in_thread(self.launched.list_processes)
            self.is_delegated = await run_in_thread(
                address.verify_listener, host, processes, bool(self.server.stop_argv)
            )
            self.client = HttpClient(address.build_url(host))
        was_running = True
        while not await self.is_healthy():
            was_running = False
            await back_off()
        if not (address.loopback_hosts or was_running):  # a container with an address of its own
            self.is_delegated = await run_in_thread(
                lambda: any(map(is_delegating_program, self.launched.list_processes()))
            )

    async def _build_start_error(self) -> Exception:
        await asyncio.wait([self._output_closed], timeout=_OUTPUT_CLOSE_TIMEOUT_S)
        status, output = self.exit_status.result(), self._startup_log
        output.flush()
        message = f"Model {self.model_id!r} did not start: its command {format_exit_status(status)}."
        missing_files = self.adapter.list_missing_files(CommandLine(self.server.argv, self.server.env))
        message += "".join(f" The file {path!r} does not exist." for path in missing_files)
        message += self._format_startup_output()
        if output.port_in_use_line:
            return PortInUse(message)
        was_killed = status in _SIGKILL_EXIT_STATUSES and get_oom_kill_count() > self._initial_oom_kill_count
        return OutOfMemory(message) if output.out_of_memory_line or was_killed else LoadFailed(message)

    def _format_startup_output(self) -> str:
        command = CommandLine(self.server.argv, self.server.env)
        # A command that follows a log also prints the output of earlier runs, which served requests.
        follows_log = command.runs_program(*_LOG_PROGRAMS) or command.has_flag("logs")
        return _OUTPUT_HINT if follows_log else self._startup_log.format_excerpt()

    def _forward_output(self) -> None:
        pending_chunk_limit = threading.Semaphore(_MAX_PENDING_CHUNKS)

        def handle_chunk(chunk: bytes) -> None:
            pending_chunk_limit.release()
            if not self._is_ready:
                self._startup_log.add_chunk(chunk)
            self._on_output(chunk)

        with self.launched.output as pipe, suppress(RuntimeError):  # the loop has closed
            while chunk := pipe.read(1 << 16):
                pending_chunk_limit.acquire()
                self._loop.call_soon_threadsafe(handle_chunk, chunk)
            self._loop.call_soon_threadsafe(self._output_closed.set_result, None)

    def _wait_for_exit(self) -> None:
        status = self.launched.wait()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.exit_status.set_result, status)
