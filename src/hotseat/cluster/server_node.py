"""A Ray node that runs the gateway's servers."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import msgspec

from hotseat.backends.http import HttpResponse
from hotseat.backends.node import get_qualified_name
from hotseat.backends.server.local_supervisor import LocalSupervisor
from hotseat.backends.server.messages import ServerUsage
from hotseat.backends.server.supervisor import SupervisorCallbacks
from hotseat.cluster.agent import AgentClient
from hotseat.cluster.server_agent import (
    AgentEvent,
    AgentLogEvent,
    AgentOutputEvent,
    AgentServerLostEvent,
    ServerAgent,
    SupervisorSettings,
)
from hotseat.core import DeviceSpec
from hotseat.errors import LoadFailed, OutOfMemory

log = logging.getLogger("hotseat")

_EVENT_DECODER: msgspec.json.Decoder[AgentEvent] = msgspec.json.Decoder(AgentEvent)


class RayServerNode:
    """A `Node` whose coroutines run on the gateway's event loop. The constructor blocks, on the node's own thread."""

    def __init__(self, agent: AgentClient[ServerAgent], settings: SupervisorSettings) -> None:
        self.name = agent.node_name
        self.rank = agent.rank
        self.address = agent.address
        self._agent = agent
        self.configure_during_startup(settings)

    @property
    def devices(self) -> tuple[DeviceSpec, ...]:
        return self.capacity.devices

    async def call_agent[*Args, R](self, method: Callable[[ServerAgent, *Args], Awaitable[R]], *args: *Args) -> R:
        try:
            return await asyncio.wrap_future(self._agent.call(method, *args))
        except (LoadFailed, OutOfMemory) as error:
            raise type(error)(f"On node {self.name}: {error}") from None

    async def call_supervisor[*Args, R](
        self, method: Callable[[LocalSupervisor, *Args], Awaitable[R]], *args: *Args
    ) -> R:
        result: R = await self.call_agent(ServerAgent.call_supervisor, method, args)
        return result

    def configure_during_startup(self, settings: SupervisorSettings) -> None:
        self.capacity, self.device_environments = self._agent.call_during_startup(ServerAgent.configure, settings)
        self.settings = settings  # that `capacity` reflects

    async def configure(self, settings: SupervisorSettings) -> None:
        self.capacity, self.device_environments = await self.call_agent(ServerAgent.configure, settings)
        self.settings = settings

    async def poll_usage(
        self, activity_levels: Mapping[int, int], reserved_bytes: Mapping[str, int]
    ) -> dict[int, ServerUsage]:
        """Refresh `capacity`, and return the usage of this node's servers. `reserved_bytes` has qualified names."""
        local_reserved_bytes = {
            device.name: reserved_bytes.get(get_qualified_name(self.name, device.name), 0) for device in self.devices
        }
        settings = self.settings
        capacity, usages = await self.call_agent(ServerAgent.poll_usage, activity_levels, local_reserved_bytes)
        if settings is self.settings:  # otherwise a reload has superseded this capacity
            self.capacity = capacity
        return usages

    async def dispatch_events(self, stream: HttpResponse, callbacks: SupervisorCallbacks) -> None:
        """Handle the agent's events until its stream closes, and then mark the node as lost.

        If the agent dies but its machine does not, the stream closes seconds before Ray reports the death.
        """
        partial_line = b""
        with stream, suppress(OSError):
            async for chunk in stream:
                *lines, partial_line = (partial_line + chunk).split(b"\n")
                for line in lines:
                    match _EVENT_DECODER.decode(line):
                        case AgentOutputEvent(model_id, replica_id, data):
                            callbacks.on_output(model_id, replica_id, data)
                        case AgentServerLostEvent(replica_id, reason):
                            callbacks.on_server_lost(replica_id, f"On node {self.name}: {reason}")
                        case AgentLogEvent(level, message):
                            log.log(level, "node %s: %s", self.name, message.decode())
        self._agent.mark_lost("its connection closed")
