"""Keeps an agent on each usable Ray node, and a `NodeRegistry` up to date, as nodes join and leave."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import ray
from ray._private.state import available_resources_per_node

from hotseat.backends.node import Node, NodeRegistry
from hotseat.cluster.actors import summarize_error
from hotseat.cluster.agent import AgentClient, NodeAgent, RayNodeEntry, compute_node_rank
from hotseat.errors import Error
from hotseat.units import Budget

log = logging.getLogger("hotseat")

DISCOVERY_INTERVAL_S = 0.5
JOIN_RETRY_DELAY_S = 15
GPU_RELEASE_TIMEOUT_S = 8  # at startup, for GPUs that a job which has just ended still holds


class ClusterMembership[A: NodeAgent, N: Node]:
    """Each node has a thread, which starts its agent, calls `register_node`, and removes the node when it is lost.

    `register_node` configures the agent, adds its node to `nodes`, and returns that node. It may block.
    """

    def __init__(
        self,
        agent_type: type[A],
        nodes: NodeRegistry[N],
        register_node: Callable[[AgentClient[A]], N],
        max_gpus_per_node: int | None,
        max_nodes: int | None = None,
    ) -> None:
        self._agent_type = agent_type
        self._nodes = nodes
        self._register_node = register_node
        self._max_gpus_per_node = max_gpus_per_node
        self._max_nodes = max_nodes
        self._node_threads: dict[AgentClient[A], threading.Thread] = {}
        self._assigned_names: dict[AgentClient[A], str] = {}
        self._joined_agents: set[AgentClient[A]] = set()
        self._join_errors: dict[str, str] = {}  # by node id
        self._retry_at_s: dict[str, float] = {}  # by node id
        self._highest_rank = 0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._discovery_thread = threading.Thread(target=self._run_discovery, name="hotseat-nodes", daemon=True)

    def start(self) -> None:
        """Return once each current node has joined or failed to. Raise `Error` if none has joined."""
        deadline_s = time.monotonic() + GPU_RELEASE_TIMEOUT_S
        try:
            while not self._closed.is_set():
                self._discover_nodes()
                has_failed = bool(self._retry_at_s) or time.monotonic() > deadline_s
                if self._joined_agents.issuperset(list(self._node_threads)) and (self._joined_agents or has_failed):
                    break
                time.sleep(0.05)
            if not self._joined_agents:
                raise Error(" ".join(["No node of the Ray cluster can be used.", *self._join_errors.values()]))
        except BaseException:
            self.close()
            raise
        for message in list(self._join_errors.values()):
            log.warning("%s", message)
        self._discovery_thread.start()

    def close(self) -> None:
        """Kill every agent, which returns its GPUs to Ray."""
        with self._lock:
            self._closed.set()
            node_threads = dict(self._node_threads)
        for agent in node_threads:
            agent.mark_lost("hotseat is shutting down")
        for agent, thread in node_threads.items():
            agent.close()
            thread.join()

    def _run_discovery(self) -> None:
        while not self._closed.wait(DISCOVERY_INTERVAL_S) and ray.is_initialized():
            with suppress(ray.exceptions.RayError):  # the head may be restarting
                self._discover_nodes()

    def _discover_nodes(self) -> None:
        live_entries = _list_live_entries()
        agents = {agent.node_id: agent for agent in list(self._node_threads)}
        for node_id in agents.keys() - live_entries.keys():
            agents[node_id].mark_lost("it left the Ray cluster")
        self._highest_rank = rank = max([self._highest_rank, *map(compute_node_rank, live_entries.values())])
        new_entries = {
            node_id: entry
            for node_id, entry in live_entries.items()
            if node_id not in agents and compute_node_rank(entry) == rank
        }
        free_resources = available_resources_per_node() if new_entries else {}  # type: ignore[no-untyped-call]
        for node_id, entry in new_entries.items():
            is_full = sum(agent.rank == rank for agent in list(self._node_threads)) == self._max_nodes
            if not is_full and time.monotonic() >= self._retry_at_s.get(node_id, 0):
                self._start_node_thread(entry, int(free_resources.get(node_id, {}).get("GPU", 0)))

    def _start_node_thread(self, entry: RayNodeEntry, free_gpu_count: int) -> None:
        agent = AgentClient(self._agent_type, entry, min(free_gpu_count, self._max_gpus_per_node or free_gpu_count))
        if entry["Resources"].get("GPU") and not free_gpu_count:
            message = f"Node {agent.node_name} is not used until other Ray jobs leave one of its GPUs free."
            self._join_errors[agent.node_id] = message
            return
        with self._lock:
            if not self._closed.is_set():
                thread = threading.Thread(target=self._supervise_node, args=[agent], name="hotseat-node", daemon=True)
                self._node_threads[agent] = thread
                thread.start()

    def _supervise_node(self, agent: AgentClient[A]) -> None:
        try:
            if node := self._join_node(agent):
                agent.lost.wait()
                if not self._closed.is_set():
                    log.warning("node %s is gone: %s", agent.node_name, agent.loss_reason)
                self._nodes.remove_node(node)
        finally:
            agent.close()
            with self._lock:
                self._assigned_names.pop(agent, None)
                del self._node_threads[agent]
                self._joined_agents.discard(agent)

    def _join_node(self, agent: AgentClient[A]) -> N | None:
        """Return None if the node cannot be used."""
        try:
            agent.start_agent()
            self._assign_unique_name(agent)
            node = self._register_node(agent)
        except Exception as error:
            cause = str(error) if isinstance(error, Error) else f"{summarize_error(error)}."
            self._record_join_error(agent.node_id, f"Node {agent.node_name} cannot be used: {cause}")
            return None
        self._join_errors.pop(agent.node_id, None)
        self._joined_agents.add(agent)
        log.info("node %s has joined%s", agent.node_name, f", with {agent.gpu_count} GPU(s)" if agent.gpu_count else "")
        return node

    def _assign_unique_name(self, agent: AgentClient[A]) -> None:
        base_name = agent.node_name
        candidates = itertools.chain([base_name], (f"{base_name}-{number}" for number in itertools.count(2)))
        with self._lock:
            name = next(candidate for candidate in candidates if candidate not in self._assigned_names.values())
            agent.node_name = self._assigned_names[agent] = name

    def _record_join_error(self, node_id: str, message: str) -> None:
        # `start` logs the errors from before it returns. Ray lists a dead node as alive until its health check fails.
        is_new = self._join_errors.get(node_id) != message and self._discovery_thread.is_alive()
        if is_new and not self._closed.is_set() and ray.is_initialized() and node_id in _list_live_entries():
            log.warning("%s", message)
        self._join_errors[node_id], self._retry_at_s[node_id] = message, time.monotonic() + JOIN_RETRY_DELAY_S


def count_budget_gpus(budget: Budget | None) -> int | None:
    """Return how many GPUs of each node a per-device budget needs, or None if it names no GPU."""
    indices = [name.removeprefix("cuda:") for name in budget] if isinstance(budget, Mapping) else []
    return max((int(index) + 1 for index in indices if index.isdecimal()), default=None)


def _list_live_entries() -> dict[str, RayNodeEntry]:
    return {entry["NodeID"]: entry for entry in ray.nodes() if entry["Alive"]}  # type: ignore[no-untyped-call]
