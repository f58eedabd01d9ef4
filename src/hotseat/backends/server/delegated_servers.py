"""Confirms that a server outside hotseat's process trees, such as a container, has stopped."""

import logging
import time
from dataclasses import dataclass

from hotseat.backends.server.address import ServerAddress
from hotseat.backends.server.threads import run_in_thread
from hotseat.errors import LoadFailed

log = logging.getLogger("hotseat")

# How long a server may keep listening after its command has exited.
EXIT_UNLOAD_TIMEOUT_COUNT = 3
MIN_EXIT_TIMEOUT_S = 15
_POLL_INTERVAL_S = 0.05


class DeviceOccupied(LoadFailed):
    """A server that could not be stopped still holds the device's memory."""


@dataclass(eq=False)
class DelegatedServer:
    model_id: str
    address: ServerAddress
    devices: tuple[str, ...]
    has_stop_command: bool

    def describe_failure(self) -> str:
        remedy = (
            "Check that its cmdStop stops it, or raise unloadTimeout"
            if self.has_stop_command
            else "Give it a cmdStop, such as `docker stop NAME`"
        )
        return (
            f"The server of model {self.model_id!r} still listens on port {self.address.port} after its command has "
            f"exited, so its memory is not free. Stop it by hand. {remedy}."
        )


class DelegatedServerTracker:
    def __init__(self) -> None:
        self._surviving_servers: set[DelegatedServer] = set()

    def wait_for_exit(self, server: DelegatedServer, unload_timeout_s: float) -> None:
        """Blocking. A server that outlasts the timeout keeps its devices until it stops listening."""
        deadline_s = time.monotonic() + max(MIN_EXIT_TIMEOUT_S, EXIT_UNLOAD_TIMEOUT_COUNT * unload_timeout_s)
        while server.address.is_reachable():
            if time.monotonic() > deadline_s:
                log.error("%s", server.describe_failure())
                self._surviving_servers.add(server)
                return
            time.sleep(_POLL_INTERVAL_S)

    async def raise_if_occupied(self, model_id: str, devices: tuple[str, ...]) -> None:
        if occupant := await self.describe_occupant(devices):
            raise DeviceOccupied(f"Model {model_id!r} cannot load. {occupant}")

    async def describe_occupant(self, devices: tuple[str, ...]) -> str:
        for server in list(self._surviving_servers):
            if not await run_in_thread(server.address.is_reachable):
                self._surviving_servers.discard(server)
            elif not (devices and server.devices and set(devices).isdisjoint(server.devices)):
                return server.describe_failure()
        return ""
