"""Launches any command as a child process."""

import subprocess
from collections.abc import Mapping, Sequence
from typing import IO

import psutil

from hotseat.backends.server.launchers.base import LaunchedProcess
from hotseat.backends.server.messages import LaunchRequest
from hotseat.config import ServerConfig
from hotseat.errors import LoadFailed
from hotseat.system.processes import ManagedProcess, ProcessReaper


class SubprocessLauncher:
    def __init__(self, reaper: ProcessReaper) -> None:
        self._reaper = reaper

    def can_launch(self, request: LaunchRequest) -> bool:
        return True

    def get_ram_bytes(self) -> int:
        return 0

    async def prepare(self, request: LaunchRequest, server: ServerConfig, env: Mapping[str, str]) -> None:
        """Do nothing: a new process may allocate device memory at once."""

    async def launch(self, request: LaunchRequest, server: ServerConfig, env: Mapping[str, str]) -> LaunchedProcess:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return ChildProcessTree(self._reaper.spawn(server.argv, env, True, server.stop_argv, bufsize=0, **pipes))


class ChildProcessTree:
    """Implements `LaunchedProcess`."""

    def __init__(self, process: ManagedProcess) -> None:
        assert process.popen.stdout
        self.output: IO[bytes] = process.popen.stdout
        self._process = process

    def list_processes(self) -> Sequence[psutil.Process]:
        return self._process.list_processes()

    def wait(self) -> int:
        return self._process.popen.wait()

    async def verify_start(self) -> None:
        """A normal start is always valid."""

    def handle_start_failure(self, error: LoadFailed) -> None:
        """There is no other way to start it."""

    def stop(self, timeout_s: float) -> None:
        self._process.stop(timeout_s)
