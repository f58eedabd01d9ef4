"""The node protocol, and the registry of the nodes that a backend can place replicas on.

The local machine is a node named "". Its devices and limits keep their names; a cluster node's are prefixed with its
name, as in "n1/cuda:0".
"""

import threading
from collections.abc import Callable, Iterable
from typing import Protocol

from msgspec.structs import replace

from hotseat.core import DeviceSpec, qualify_name

LOCAL_NODE_NAME = ""


class Node(Protocol):
    """A machine that runs replicas. A backend extends this protocol with the operations that it needs."""

    @property
    def name(self) -> str: ...

    @property
    def rank(self) -> int:
        """Only the nodes with the highest rank are schedulable, so no model is placed on a head node with no GPU."""

    @property
    def devices(self) -> tuple[DeviceSpec, ...]:
        """Its devices, with node-local names."""


class NodeRegistry[N: Node]:
    """Thread-safe. Listeners run on the thread that changed the membership, outside the lock."""

    def __init__(self) -> None:
        # Both are copy-on-write, so that readers need no lock.
        self._live_nodes: dict[str, N] = {}
        self._known_nodes: dict[str, N] = {}
        self._listeners: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def add_listener(self, listener: Callable[[], object]) -> None:
        """Call `listener` after a node has been added or removed."""
        self._listeners.append(listener)

    def add_node(self, node: N) -> None:
        with self._lock:
            self._known_nodes = {**self._known_nodes, node.name: node}
            self._live_nodes = {**self._live_nodes, node.name: node}
        self._notify_listeners()

    def remove_node(self, node: N) -> None:
        """Idempotent. A newer node with the same name stays."""
        with self._lock:
            self._live_nodes = {name: other for name, other in self._live_nodes.items() if other is not node}
        self._notify_listeners()

    def get_node(self, name: str) -> N:
        """Return the latest node with this name, even if it has left: a transition may still refer to it."""
        return self._known_nodes[name]

    def list_known_nodes(self) -> list[N]:
        """Return the latest node of each name, including those that have left."""
        return list(self._known_nodes.values())

    def list_live_nodes(self) -> list[N]:
        """Return the nodes in the order in which they joined."""
        return list(self._live_nodes.values())

    def _notify_listeners(self) -> None:
        for listener in self._listeners:
            listener()


def select_schedulable_nodes[N: Node](nodes: list[N]) -> list[N]:
    highest_rank = max((node.rank for node in nodes), default=0)
    return [node for node in nodes if node.rank == highest_rank]


def list_qualified_devices[N: Node](nodes: Iterable[N], schedulable_nodes: list[N]) -> tuple[DeviceSpec, ...]:
    """Return the devices of `nodes` for the scheduler. Those of an unschedulable node have no allocatable capacity."""
    return tuple(
        replace(
            device,
            name=get_qualified_name(node.name, device.name),
            node=node.name,
            external_bytes=device.external_bytes if node in schedulable_nodes else device.capacity_bytes,
        )
        for node in nodes
        for device in node.devices
    )


def get_qualified_name(node_name: str, local_name: str) -> str:
    """Return the scheduler's name for a node's device or limit."""
    return local_name if node_name == LOCAL_NODE_NAME else qualify_name(node_name, local_name)


def get_local_name(node_name: str, qualified_name: str) -> str:
    return qualified_name.removeprefix(get_qualified_name(node_name, ""))


def get_node_name(qualified_name: str) -> str:
    return qualified_name.rpartition("/")[0]
