"""The list of launchers."""

from hotseat.backends.server.host_caches import HostCacheRegistry
from hotseat.backends.server.launchers.base import Launcher
from hotseat.backends.server.launchers.fork_server import ForkServerLauncher
from hotseat.backends.server.launchers.subprocess import SubprocessLauncher
from hotseat.system.processes import ProcessReaper


def create_launchers(reaper: ProcessReaper, caches: HostCacheRegistry | None) -> tuple[Launcher, ...]:
    """Return the launchers in order of preference. The last one can launch any server."""
    warm_launchers = (ForkServerLauncher(reaper, caches),) if caches else ()
    return (*warm_launchers, SubprocessLauncher(reaper))
