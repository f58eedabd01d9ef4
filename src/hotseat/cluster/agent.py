"""hotseat's agent on a Ray node, and the client that calls it."""

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ray.exceptions import RayTaskError

from hotseat.cluster.actors import TypedActor, summarize_error
from hotseat.errors import Error, WorkerLost
from hotseat.memory.gpus import VISIBLE_DEVICES_VARIABLE

STARTUP_TIMEOUT_S = 60  # another job may claim the GPUs between our check and our claim
# Ray would kill the watchdog along with an actor's other children, and leave their children running.
_AGENT_ENVIRONMENT = {"RAY_kill_child_processes_on_worker_exit": "0"}

type RayNodeEntry = Mapping[str, Any]  # an element of `ray.nodes()`


class NodeLost(WorkerLost):
    """The node, or hotseat's agent on it, is gone."""


class NodeAgent:
    """The base class of agents. An agent is the one actor on a node that holds hotseat's claim on its GPUs."""

    async def wait_forever(self) -> None:
        """Never return, so that Ray fails the call when the agent dies."""
        await asyncio.Event().wait()

    async def initialize_process(self, working_directory: str) -> str:
        """Change to the caller's directory, if this node has it too, and return hotseat's version."""
        with suppress(OSError):
            os.chdir(working_directory)
        return version("hotseat")


def get_claimed_gpu_environment() -> dict[str, str]:
    """Return the variable with which Ray restricts this agent to its GPUs, for processes that are not its children."""
    return {name: value for name, value in os.environ.items() if name == VISIBLE_DEVICES_VARIABLE}


def compute_node_rank(entry: RayNodeEntry) -> int:
    """Rank nodes with a GPU above those with only CPUs, and those above nodes with neither."""
    return 2 if entry["Resources"].get("GPU") else 1 if entry["Resources"].get("CPU") else 0


class AgentClient[A: NodeAgent]:
    """Thread-safe. The agent holds `gpu_count` of the node's GPUs for as long as it lives."""

    def __init__(self, agent_type: type[A], entry: RayNodeEntry, gpu_count: int) -> None:
        self.node_id: str = entry["NodeID"]
        self.address: str = entry["NodeManagerAddress"]
        self.node_name: str = entry["NodeManagerHostname"] if entry["NodeName"] == self.address else entry["NodeName"]
        self.rank = compute_node_rank(entry)
        self.gpu_count = gpu_count
        self.lost = threading.Event()
        self.loss_reason = ""
        self.closed: Future[None] = Future()
        self._agent_type = agent_type
        self._actor: TypedActor[A] | None = None
        self._pending_calls: set[Future[Any]] | None = set()  # None once it is closed
        self._lock = threading.Lock()

    def start_agent(self) -> None:
        runtime_env = {"env_vars": _AGENT_ENVIRONMENT}
        self._actor = TypedActor(self._agent_type, self.node_id, num_gpus=self.gpu_count, runtime_env=runtime_env)
        self.call(NodeAgent.wait_forever)
        remote_version = self.call_during_startup(NodeAgent.initialize_process, str(Path.cwd()))
        if remote_version != (local_version := version("hotseat")):
            raise Error(
                f"it has hotseat {remote_version}, and this machine has {local_version}. Install the same on both."
            )

    def call[*Args, R](self, method: Callable[[A, *Args], Awaitable[R]], *args: *Args) -> Future[R]:
        """Start the call. It fails with `NodeLost` only after `close`, when the scheduler knows the node is gone."""
        result: Future[R] = Future()
        result.set_running_or_notify_cancel()
        with self._lock:
            if self._pending_calls is None:
                result.set_exception(self._build_loss_error())
                return result
            self._pending_calls.add(result)
        assert self._actor
        self._actor.call_coroutine(method, *args).add_done_callback(partial(self._complete_call, result))
        return result

    def call_during_startup[*Args, R](self, method: Callable[[A, *Args], Awaitable[R]], *args: *Args) -> R:
        """Block until the call returns. This is for the node's own thread, which cannot wait for its own `close`."""
        result, deadline_s = self.call(method, *args), time.monotonic() + STARTUP_TIMEOUT_S
        while not wait([result], 0.1).done:
            if time.monotonic() > deadline_s:
                self.mark_lost(f"its agent did not respond in {STARTUP_TIMEOUT_S} s")
            if self.lost.is_set():
                raise Error(f"{self.loss_reason}. Is hotseat installed there, in the environment that ran `ray start`?")
        return result.result()

    def mark_lost(self, reason: str) -> None:
        """Have the node removed from the cluster. The first reason is kept."""
        self.loss_reason = self.loss_reason or reason
        self.lost.set()

    def close(self) -> None:
        """Fail the pending calls and kill the agent, which returns its GPUs to Ray. Idempotent."""
        with self._lock:
            pending_calls, self._pending_calls = self._pending_calls, None
        if pending_calls is not None:
            self.closed.set_result(None)
            for result in pending_calls:
                result.set_exception(self._build_loss_error())
        if self._actor:
            self._actor.kill()

    def _complete_call[R](self, result: Future[R], reply: Future[R]) -> None:
        error = reply.exception()
        if error and not isinstance(error, RayTaskError):
            self.mark_lost(f"Ray reports: {summarize_error(error)}")
            return
        with self._lock:
            if self._pending_calls is None:
                return
            self._pending_calls.remove(result)
        if isinstance(error, RayTaskError):
            result.set_exception(error.cause)
        else:
            result.set_result(reply.result())

    def _build_loss_error(self) -> NodeLost:
        return NodeLost(f"Node {self.node_name} is gone ({self.loss_reason}).")
