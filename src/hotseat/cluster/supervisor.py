"""The gateway's `Supervisor` on a Ray cluster: routes each call to the supervisor on the right node."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address

import ray
from msgspec.structs import replace

from hotseat.backends.http import HttpClient, HttpResponse
from hotseat.backends.node import (
    NodeRegistry,
    get_local_name,
    get_node_name,
    get_qualified_name,
    list_qualified_devices,
    select_schedulable_nodes,
)
from hotseat.backends.server.conversation_log import Conversation
from hotseat.backends.server.local_supervisor import LocalSupervisor
from hotseat.backends.server.messages import LaunchRequest, ServerCapacity, ServerInspection, ServerUsage, StartedServer
from hotseat.backends.server.supervisor import SupervisorCallbacks
from hotseat.backends.server.swap_timer import PhaseDurations
from hotseat.backends.server.threads import run_in_thread
from hotseat.cluster.agent import AgentClient, NodeLost
from hotseat.cluster.membership import ClusterMembership, count_budget_gpus
from hotseat.cluster.node_proxy import TOKEN_HEADER
from hotseat.cluster.server_agent import ServerAgent, SupervisorSettings
from hotseat.cluster.server_node import RayServerNode
from hotseat.config import ServerConfig
from hotseat.errors import Error
from hotseat.memory.gpus import VISIBLE_DEVICES_VARIABLE
from hotseat.units import Budget

PROXY_CONNECT_TIMEOUT_S = 5


class ClusterSupervisor:
    """Construct it on the event loop, after `connect_to_ray`."""

    def __init__(self, callbacks: SupervisorCallbacks) -> None:
        self._callbacks = callbacks
        self._loop = asyncio.get_running_loop()
        self._settings = SupervisorSettings(None, None, ())
        self._nodes = NodeRegistry[RayServerNode]()
        self._nodes.add_listener(lambda: self._loop.call_soon_threadsafe(self._report_capacity_change))
        self._replica_nodes: dict[int, RayServerNode] = {}  # by replica id
        self._membership: ClusterMembership[ServerAgent, RayServerNode] | None = None
        self._is_closed = False

    async def configure(self, budget: Budget | None, ram_budget_bytes: int | None, api_keys: Collection[str]) -> None:
        previous_settings, self._settings = self._settings, SupervisorSettings(budget, ram_budget_bytes, api_keys)
        if not self._membership:
            self._membership = ClusterMembership(
                ServerAgent, self._nodes, self._register_node, count_budget_gpus(budget)
            )
            await run_in_thread(self._membership.start)
            return
        try:
            await self._configure_nodes()
        except Error:
            self._settings = previous_settings
            await self._configure_nodes()
            raise

    def get_capacity(self) -> ServerCapacity:
        nodes = self._nodes.list_live_nodes()
        return ServerCapacity(
            devices=list_qualified_devices(nodes, select_schedulable_nodes(nodes)),
            ram_bytes_by_node={node.name: node.capacity.ram_bytes_by_node[""] for node in nodes},
            needs_polling=any(node.capacity.needs_polling for node in nodes),
        )

    def get_reservable_devices(self, client_address: str) -> tuple[str, ...]:
        """Return the devices of the client's own node, since a program cannot use another machine's memory."""
        if ip_address(client_address).is_loopback:
            client_address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        nodes = self._nodes.list_live_nodes()
        client_nodes = [node for node in nodes if node.address == client_address]
        if not client_nodes:
            node_list = ", ".join(f"{node.name} ({node.address})" for node in nodes)
            raise Error(
                f"The gateway manages no memory at {client_address}. Run this on one of its nodes: {node_list}."
            )
        return tuple(get_qualified_name(node.name, device.name) for node in client_nodes for device in node.devices)

    def get_device_environment(self, devices: tuple[str, ...]) -> dict[str, str]:
        environments_by_device = {
            get_qualified_name(node.name, device_name): environment
            for node in self._nodes.list_live_nodes()
            for device_name, environment in node.device_environments.items()
            if VISIBLE_DEVICES_VARIABLE in environment
        }
        environments = [environments_by_device[name] for name in devices if name in environments_by_device]
        if not environments:
            return {}
        gpu_ids = ",".join(environment[VISIBLE_DEVICES_VARIABLE] for environment in environments)
        return {**environments[0], VISIBLE_DEVICES_VARIABLE: gpu_ids}

    async def describe_occupant(self, devices: tuple[str, ...]) -> str:
        for node in self._nodes.list_live_nodes():
            if node.name == get_node_name(devices[0]):
                local_devices = tuple(get_local_name(node.name, name) for name in devices)
                with suppress(NodeLost):
                    return await node.call_supervisor(LocalSupervisor.describe_occupant, local_devices)
        return ""

    async def inspect_servers(self, servers: Sequence[ServerConfig]) -> list[ServerInspection]:
        """Ask any one node, since all have the same files."""
        for node in sorted(self._nodes.list_live_nodes(), key=lambda node: -node.rank):
            with suppress(NodeLost):
                return await node.call_supervisor(LocalSupervisor.inspect_servers, servers)
        raise Error("The Ray cluster has no usable node. Try again once one has joined.")

    async def prepare_start(self, request: LaunchRequest) -> None:
        """Do nothing: the node that will load the files is not known yet."""

    async def start_server(self, replica_id: int, request: LaunchRequest) -> StartedServer:
        node = self._replica_nodes[replica_id] = self._nodes.get_node(get_node_name(request.devices[0]))
        local_devices = tuple(get_local_name(node.name, name) for name in request.devices)
        return await node.call_agent(ServerAgent.start_server, replica_id, replace(request, devices=local_devices))

    async def offload_server(self, replica_id: int, tier: str) -> ServerUsage:
        return await self._replica_nodes[replica_id].call_supervisor(LocalSupervisor.offload_server, replica_id, tier)

    async def restore_server(self, replica_id: int) -> ServerUsage:
        return await self._replica_nodes[replica_id].call_supervisor(LocalSupervisor.restore_server, replica_id)

    async def stop_server(
        self, replica_id: int, may_restart: bool = False, conversations: Sequence[Conversation] = ()
    ) -> PhaseDurations:
        if node := self._replica_nodes.pop(replica_id, None):
            with suppress(NodeLost):  # the scheduler no longer counts that node's memory
                return await node.call_agent(ServerAgent.stop_server, replica_id, may_restart, conversations)
        return {}

    async def is_healthy(self, replica_id: int) -> bool:
        return bool(await self._query_server(LocalSupervisor.is_healthy, replica_id))

    async def is_busy(self, replica_id: int) -> bool | None:
        return await self._query_server(LocalSupervisor.is_busy, replica_id)

    async def measure_server(self, replica_id: int) -> ServerUsage | None:
        return await self._query_server(LocalSupervisor.measure_server, replica_id)

    async def poll_usage(
        self, activity_levels: Mapping[int, int], reserved_bytes: Mapping[str, int]
    ) -> dict[int, ServerUsage]:
        usages: dict[int, ServerUsage] = {}

        async def poll_node(node: RayServerNode) -> None:
            replica_ids = [replica_id for replica_id, other in self._replica_nodes.items() if other is node]
            if replica_ids or node.capacity.needs_polling:
                node_activity_levels = {replica_id: activity_levels.get(replica_id, 0) for replica_id in replica_ids}
                with suppress(NodeLost):
                    usages.update(await node.poll_usage(node_activity_levels, reserved_bytes))

        await asyncio.gather(*map(poll_node, self._nodes.list_live_nodes()))
        return usages

    async def close(self) -> None:
        self._is_closed = True
        calls = [node.call_supervisor(LocalSupervisor.close) for node in self._nodes.list_live_nodes()]
        await asyncio.gather(*calls, return_exceptions=True)
        if self._membership:
            await run_in_thread(self._membership.close)

    async def _query_server[R](
        self, method: Callable[[LocalSupervisor, int], Awaitable[R]], replica_id: int
    ) -> R | None:
        """Return None if the server or its node is gone."""
        if node := self._replica_nodes.get(replica_id):
            with suppress(NodeLost):
                return await node.call_supervisor(method, replica_id)
        return None

    async def _configure_nodes(self) -> None:
        async def configure_node(node: RayServerNode) -> None:
            with suppress(NodeLost):
                await node.configure(self._settings)

        await asyncio.gather(*map(configure_node, self._nodes.list_live_nodes()))

    # Membership.

    def _register_node(self, agent: AgentClient[ServerAgent]) -> RayServerNode:
        """Run on the node's own thread."""
        proxy_url, token = agent.call_during_startup(ServerAgent.start_proxy, agent.address)
        node = RayServerNode(agent, self._settings)
        stream = asyncio.run_coroutine_threadsafe(_open_event_stream(proxy_url, token), self._loop).result()
        event_task = asyncio.run_coroutine_threadsafe(self._monitor_node(node, stream), self._loop)
        agent.closed.add_done_callback(lambda _: event_task.cancel())
        while not asyncio.run_coroutine_threadsafe(self._add_if_current(node), self._loop).result():
            node.configure_during_startup(self._settings)
        return node

    async def _add_if_current(self, node: RayServerNode) -> bool:
        """Return False, and do not add the node, if the settings were reloaded while it was being configured."""
        if node.settings is not self._settings:
            return False
        self._nodes.add_node(node)
        return True

    async def _monitor_node(self, node: RayServerNode, stream: HttpResponse) -> None:
        await node.dispatch_events(stream, self._callbacks)
        # The scheduler must learn of the loss before the requests whose connections closed at the same time fail.
        self._nodes.remove_node(node)
        self._report_capacity_change()

    def _report_capacity_change(self) -> None:
        if not self._is_closed:
            self._callbacks.on_capacity_changed()


async def _open_event_stream(proxy_url: str, token: str) -> HttpResponse:
    client = HttpClient(proxy_url, {TOKEN_HEADER: token})
    try:
        return await client.send_request("GET", "/", connect_timeout_s=PROXY_CONNECT_TIMEOUT_S)
    except OSError as error:
        raise Error(f"{error}. The gateway must be able to reach every port of each node.") from None
