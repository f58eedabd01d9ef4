"""Verifies that the process that listens at a server's address is that server."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from hotseat.errors import LoadFailed
from hotseat.system.ports import is_listening

_LOOPBACK_HOSTS = {"localhost": ("127.0.0.1", "::1"), "0.0.0.0": ("127.0.0.1",), "::1": ("::1",), "::": ("::1",)}
# These programs have a daemon run the server, outside their own process tree.
_DELEGATING_PROGRAMS = {
    "docker",
    "docker-compose",
    "podman",
    "podman-compose",
    "nerdctl",
    "systemctl",
    "systemd-run",
    "wsl",
}
_CONNECT_TIMEOUT_S = 0.1  # Windows takes seconds to refuse a connection
_REACHABILITY_TIMEOUT_S = 1


class PortInUse(LoadFailed):
    """Another program listens on the server's port."""


class ServerAddress:
    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        hostname = self._url.hostname or ""
        self.port = self._url.port or (443 if self._url.scheme == "https" else 80)
        # Empty if the address is not on this machine.
        self.loopback_hosts = _LOOPBACK_HOSTS.get(hostname, (hostname,) if hostname.startswith("127.") else ())

    def build_url(self, host: str) -> str:
        """Return the URL with `host` for its name: `localhost` is two addresses, and another program could bind one."""
        if self._url.scheme == "https":
            return self._url.geturl()
        return self._url._replace(netloc=f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}").geturl()

    async def find_listening_host(self) -> str | None:
        """Return the loopback address, if any, that accepts connections on the port."""
        for host in self.loopback_hosts:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with suppress(OSError, TimeoutError), socket.socket(family) as probe:
                probe.setblocking(False)
                # Unbound, the socket could be given this very port as its source, and connect to itself.
                probe.bind((host, 0))
                if probe.getsockname()[1] != self.port:
                    async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                        await asyncio.get_running_loop().sock_connect(probe, (host, self.port))
                    return host
        return None

    def is_reachable(self) -> bool:
        """Blocking. Return whether the address, which may be on another host, accepts connections."""
        address = (self._url.hostname, self.port)
        with suppress(OSError), socket.create_connection(address, _REACHABILITY_TIMEOUT_S) as probe:
            return bool(probe.getsockname() != probe.getpeername())  # a socket can connect to itself
        return False

    def verify_listener(self, host: str, processes: Sequence[psutil.Process], has_stop_command: bool) -> bool:
        """Return whether the server is delegated: it runs outside `processes`, as a container does.

        Raise `PortInUse` if none of `processes` listens and there is no sign of delegation.
        """
        has_foreign_listener = is_listening(processes, host, self.port) is False
        has_delegating_program = any(map(is_delegating_program, processes))
        if has_foreign_listener and not (has_delegating_program or has_stop_command):
            raise self.build_in_use_error()
        return has_delegating_program or has_foreign_listener

    def build_in_use_error(self) -> PortInUse:
        return PortInUse(
            f"Another program listens on port {self.port}, so it was sent nothing. Stop it, or use ${{PORT}} in the "
            "model's cmd. A server that hotseat does not start belongs under `peers`."
        )


def is_delegating_program(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(Path(word).stem in _DELEGATING_PROGRAMS for word in process.cmdline()[:2])
    return False
