"""The gateway's agent on a Ray node: the `LocalSupervisor` of a single-machine gateway, behind a `NodeProxy`."""

import asyncio
import logging
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hotseat.backends.server.conversation_log import Conversation
from hotseat.backends.server.local_supervisor import LocalSupervisor
from hotseat.backends.server.messages import LaunchRequest, ServerCapacity, ServerUsage, StartedServer
from hotseat.backends.server.supervisor import SupervisorCallbacks
from hotseat.backends.server.swap_timer import PhaseDurations
from hotseat.cluster.agent import NodeAgent, get_claimed_gpu_environment
from hotseat.cluster.node_proxy import TOKEN_HEADER, NodeProxy
from hotseat.units import Budget

MAX_BUFFERED_OUTPUT_BYTES = 1 << 20  # a server's output is dropped while the event stream has this much unsent


class AgentOutputEvent(Struct, frozen=True, tag=True):
    model_id: str
    replica_id: int
    data: bytes


class AgentServerLostEvent(Struct, frozen=True, tag=True):
    replica_id: int
    reason: str


class AgentLogEvent(Struct, frozen=True, tag=True):
    level: int
    message: bytes  # UTF-8


# One JSON line of an agent's event stream.
type AgentEvent = AgentOutputEvent | AgentServerLostEvent | AgentLogEvent


class SupervisorSettings(NamedTuple):
    budget: Budget | None
    ram_budget_bytes: int | None
    api_keys: Collection[str]


class ServerAgentReport(NamedTuple):
    """It has node-local device names."""

    capacity: ServerCapacity
    device_environments: dict[str, dict[str, str]]  # the variables that restrict a process to each device


class _LogForwarder(logging.Handler):
    """Sends log records from any thread to the event stream."""

    def __init__(self, send_event: Callable[[AgentEvent], None]) -> None:
        super().__init__()
        self._send_event = send_event
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        event = AgentLogEvent(record.levelno, record.getMessage().encode(errors="replace"))
        self._loop.call_soon_threadsafe(self._send_event, event)


class ServerAgent(NodeAgent):
    def __init__(self) -> None:
        self._proxy = NodeProxy()
        self._tokens: dict[int, str] = {}  # by replica id
        self._start_tasks: dict[int, asyncio.Future[StartedServer]] = {}
        self._stopped_before_start: set[int] = set()  # Ray does not deliver calls in order
        self._event_writer: StreamWriter | None = None

    async def start_proxy(self, host: str) -> tuple[str, str]:
        """Return the proxy's URL, and the token of the event stream."""
        callbacks = SupervisorCallbacks(
            on_output=lambda *fields: self._send_event(AgentOutputEvent(*fields)),
            on_server_lost=lambda replica_id, reason: self._send_event(AgentServerLostEvent(replica_id, reason)),
            on_capacity_changed=lambda: None,  # one machine has no membership changes
        )
        self._supervisor = LocalSupervisor(callbacks)
        logging.getLogger("hotseat").addHandler(_LogForwarder(self._send_event))
        self._proxy_url = await self._proxy.start(host)
        return self._proxy_url, self._proxy.issue_token(self._serve_event_stream)

    async def configure(self, settings: SupervisorSettings) -> ServerAgentReport:
        await self._supervisor.configure(*settings)
        capacity = self._supervisor.get_capacity()
        environments = {
            device.name: get_claimed_gpu_environment() | self._supervisor.get_device_environment((device.name,))
            for device in capacity.devices
        }
        return ServerAgentReport(capacity, environments)

    async def start_server(self, replica_id: int, request: LaunchRequest) -> StartedServer:
        """Return the server as it is reached through the proxy. Raise LookupError if it was stopped first."""
        if replica_id in self._stopped_before_start:
            raise LookupError(replica_id)
        task = self._start_tasks[replica_id] = asyncio.ensure_future(self._supervisor.start_server(replica_id, request))
        await asyncio.wait([task])
        if replica_id not in self._start_tasks or task.cancelled():
            raise LookupError(replica_id)
        server = task.result()
        token = self._tokens[replica_id] = self._proxy.issue_token(partial(self._proxy.forward_connection, server.url))
        url = self._proxy_url + urlsplit(server.url).path
        return replace(server, url=url, headers={**server.headers, TOKEN_HEADER: token})

    async def stop_server(
        self, replica_id: int, may_restart: bool, conversations: Sequence[Conversation] = ()
    ) -> PhaseDurations:
        if task := self._start_tasks.pop(replica_id, None):
            task.cancel()
            await asyncio.wait([task])
        else:
            self._stopped_before_start.add(replica_id)
        self._proxy.revoke_token(self._tokens.pop(replica_id, ""))
        return await self._supervisor.stop_server(replica_id, may_restart, conversations)

    async def poll_usage(
        self, activity_levels: Mapping[int, int], reserved_bytes: Mapping[str, int]
    ) -> tuple[ServerCapacity, dict[int, ServerUsage]]:
        usages = await self._supervisor.poll_usage(activity_levels, reserved_bytes)
        return self._supervisor.get_capacity(), usages

    async def call_supervisor(self, method: Callable[..., Awaitable[Any]], args: tuple[Any, ...]) -> Any:
        """`RayServerNode.call_supervisor` has the typed signature: Ray cannot pickle one with type parameters."""
        return await method(self._supervisor, *args)

    async def _serve_event_stream(self, _: bytes, reader: StreamReader, writer: StreamWriter) -> None:
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        self._event_writer = writer
        with suppress(OSError):
            await reader.read(1)
        self._event_writer = None
        await self._supervisor.close()  # the gateway has disconnected, so no client can reach the servers

    def _send_event(self, event: AgentEvent) -> None:
        writer = self._event_writer
        if not writer or writer.is_closing():
            return
        is_buffer_full = writer.transport.get_write_buffer_size() >= MAX_BUFFERED_OUTPUT_BYTES
        if not (is_buffer_full and isinstance(event, AgentOutputEvent)):
            writer.write(msgspec.json.encode(event) + b"\n")
