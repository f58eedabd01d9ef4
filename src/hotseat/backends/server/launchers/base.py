"""The launcher protocol."""

from collections.abc import Mapping, Sequence
from typing import IO, Protocol

import psutil

from hotseat.backends.server.messages import LaunchRequest
from hotseat.config import ServerConfig
from hotseat.errors import LoadFailed


class RelaunchRequired(LoadFailed):
    """The way in which the server was launched is at fault. Stop it, and launch it again."""


class LaunchedProcess(Protocol):
    """A server's process tree. `list_processes`, `wait` and `stop` block."""

    @property
    def output(self) -> IO[bytes]:
        """Its merged stdout and stderr, unbuffered. The caller closes it."""

    def list_processes(self) -> Sequence[psutil.Process]: ...

    def wait(self) -> int:
        """Return the exit status of the root process, as `Popen.wait` does."""

    async def verify_start(self) -> None:
        """Called once the server is ready, and before it gets a request. It may raise `RelaunchRequired`."""

    def handle_start_failure(self, error: LoadFailed) -> None:
        """Called if the server exits or times out before it is ready. It may raise `RelaunchRequired`."""

    def stop(self, timeout_s: float) -> None:
        """Terminate the tree, kill it after `timeout_s`, and return once all of it has exited."""


class Launcher(Protocol):
    def can_launch(self, request: LaunchRequest) -> bool: ...

    def get_ram_bytes(self) -> int:
        """Return the host RAM that it holds apart from its servers."""

    async def prepare(self, request: LaunchRequest, server: ServerConfig, env: Mapping[str, str]) -> None:
        """Begin the work of `launch` that needs no device memory, while the request waits. It may be cancelled."""

    async def launch(self, request: LaunchRequest, server: ServerConfig, env: Mapping[str, str]) -> LaunchedProcess:
        """Start `server`, the final form of `request.server`, with exactly `env`.

        Raise OSError or ValueError. A cancelled launch must leave no process.
        """
