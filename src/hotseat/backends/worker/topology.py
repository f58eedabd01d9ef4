"""Maps a pool, which is configured as one machine, onto its nodes."""

from collections import Counter
from itertools import cycle, islice
from typing import NamedTuple

from msgspec.structs import replace

from hotseat.backends.node import (
    NodeRegistry,
    get_local_name,
    get_qualified_name,
    list_qualified_devices,
    select_schedulable_nodes,
)
from hotseat.backends.worker.measured_model import DeviceAssignment
from hotseat.backends.worker.node import WorkerNode, WorkerNodeConfig
from hotseat.core import RAM, UNKNOWN_CAPACITY, WORKERS, DeviceSpec, MachineSpec
from hotseat.status import Status


class WorkerLayout(NamedTuple):
    machine: MachineSpec  # of all live nodes, with qualified names
    worker_counts: Counter[str]  # by node name


class PoolTopology:
    """A pool names devices as its largest node did at the start. The n-th name means the n-th device of each node."""

    def __init__(self, nodes: NodeRegistry[WorkerNode], config: WorkerNodeConfig) -> None:
        self.nodes = nodes
        self.config = config
        self.device_names = [device.name for device in self._get_largest_node().devices]

    @property
    def is_ram_device(self) -> bool:
        return self._get_largest_node().info.is_ram_device

    def compute_layout(self) -> WorkerLayout:
        """Distribute the workers evenly over the schedulable nodes."""
        nodes = self.nodes.list_live_nodes()
        assigned_nodes = list(islice(cycle(select_schedulable_nodes(nodes)), self.config.worker_count))
        worker_counts = Counter(node.name for node in assigned_nodes)
        limits = {
            get_qualified_name(node.name, resource): amount
            for node in nodes
            for resource, amount in {**node.machine.limits, WORKERS: worker_counts[node.name]}.items()
        }
        devices = list_qualified_devices(nodes, assigned_nodes)
        return WorkerLayout(replace(self.config.base_machine, devices=devices, limits=limits), worker_counts)

    def resolve_device(self, pool_device_name: str) -> tuple[str, ...]:
        """Return the device's qualified name on each node. Those that have left count, so it is never empty."""
        index = self.device_names.index(pool_device_name)
        nodes = (node for node in self.nodes.list_known_nodes() if index < len(node.devices))
        return tuple(get_qualified_name(node.name, node.devices[index].name) for node in nodes)

    def get_allocatable_bytes(self, pool_device_name: str) -> int:
        """Return the device's allocatable capacity on the largest node."""
        return self._get_largest_node().devices[self.device_names.index(pool_device_name)].allocatable_bytes

    def get_allocatable_ram_bytes(self) -> int:
        """Return the limit on host RAM of the largest node."""
        return self._get_largest_node().machine.limits.get(RAM, UNKNOWN_CAPACITY)

    def get_device_assignment(self, device: DeviceSpec) -> DeviceAssignment:
        return self.nodes.get_node(device.node).info.device_assignments[get_local_name(device.node, device.name)]

    def _get_largest_node(self) -> WorkerNode:
        return max(self.nodes.list_known_nodes(), key=lambda node: (node.rank, node.devices[0].capacity_bytes))


def extract_node_status(status: Status, node_name: str) -> Status:
    """Return one node's devices, RAM usage and replicas, with node-local device and limit names."""
    devices = (device for device in status.devices if device.node == node_name)
    return Status(
        devices=tuple(replace(device, name=get_local_name(node_name, device.name)) for device in devices),
        limits={RAM: status.limits.get(get_qualified_name(node_name, RAM), (0, 0))},
        models={},
        seats=tuple(replica for replica in status.seats if replica.node == node_name),
        leases=(),
        queue=(),
        waiting=0,
    )
