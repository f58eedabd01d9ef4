"""The nodes of `ProcessPool(ray=...)`."""

from hotseat.backends.node import NodeRegistry
from hotseat.backends.worker.node import WorkerNode, WorkerNodeConfig
from hotseat.backends.worker.protocol import WorkerHandle
from hotseat.cluster.agent import AgentClient, NodeLost
from hotseat.cluster.membership import ClusterMembership, count_budget_gpus
from hotseat.cluster.worker_actor import RayWorker
from hotseat.cluster.worker_agent import WorkerAgent
from hotseat.core import DeviceSpec
from hotseat.memory.machine_budget import format_device_name
from hotseat.status import Status
from hotseat.units import parse_budget


class RayWorkerNode:
    """The `WorkerNode` of a Ray node. The constructor blocks until its agent is configured."""

    def __init__(self, agent: AgentClient[WorkerAgent], config: WorkerNodeConfig) -> None:
        self.name = agent.node_name
        self.rank = agent.rank
        self.info, self.machine, self._gpu_environment = agent.call_during_startup(WorkerAgent.configure, config)
        self._agent = agent

    @property
    def devices(self) -> tuple[DeviceSpec, ...]:
        return self.machine.devices

    def start_worker(self) -> WorkerHandle:
        return RayWorker(self._agent, self._gpu_environment)

    def refresh_machine(self, status: Status) -> bool:
        previous_machine = self.machine
        try:
            self.machine = self._agent.call(WorkerAgent.refresh_machine, status).result()
        except NodeLost:
            return False
        return self.machine != previous_machine


def start_worker_nodes(
    config: WorkerNodeConfig, nodes: NodeRegistry[WorkerNode]
) -> ClusterMembership[WorkerAgent, WorkerNode]:
    """Keep the cluster's nodes in `nodes`, at most one for each worker, until the returned membership is closed."""
    device = format_device_name(config.device)
    gpu_count = max(count_budget_gpus(parse_budget(config.budget)) or 1, count_budget_gpus({device or "": 0}) or 1)
    config = WorkerNodeConfig(config.budget, device, config.base_machine)  # a `torch.device` would import torch there

    def register_node(agent: AgentClient[WorkerAgent]) -> WorkerNode:
        node = RayWorkerNode(agent, config)
        nodes.add_node(node)
        return node

    membership = ClusterMembership(WorkerAgent, nodes, register_node, gpu_count, max_nodes=config.worker_count)
    membership.start()
    return membership
