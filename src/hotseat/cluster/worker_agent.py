"""A `ProcessPool`'s agent on a Ray node."""

import asyncio
import os
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

import psutil

from hotseat.backends.server.threads import run_in_thread
from hotseat.backends.worker.node import LocalWorkerNode, WorkerNodeConfig, WorkerNodeInfo
from hotseat.backends.worker.process import open_worker_account
from hotseat.cluster.agent import NodeAgent, get_claimed_gpu_environment
from hotseat.core import MachineSpec
from hotseat.memory.process_meter import MemoryAccount
from hotseat.status import Status
from hotseat.system.process_tree import ProcessTree

NODE_SHUTDOWN_DELAY_S = 0.3  # the processes of a failing node do not all exit at once


class WorkerAgentReport(NamedTuple):
    info: WorkerNodeInfo
    machine: MachineSpec
    gpu_environment: dict[str, str]  # restricts a worker to the GPUs that the agent has claimed


class _AdoptedWorker(NamedTuple):
    pid: int
    tree: ProcessTree
    registration: ExitStack  # with the watchdog


class WorkerAgent(NodeAgent):
    """Measures the node and its workers, with the `LocalWorkerNode` that a pool on that machine would use."""

    def __init__(self) -> None:
        self._raylet_pid = os.getppid()
        self._workers: dict[str, _AdoptedWorker] = {}  # by tree tag

    async def configure(self, config: WorkerNodeConfig) -> WorkerAgentReport:
        self._node = LocalWorkerNode(config)
        return WorkerAgentReport(self._node.info, self._node.machine, get_claimed_gpu_environment())

    async def refresh_machine(self, status: Status) -> MachineSpec:
        await run_in_thread(self._node.refresh_machine, status)
        return self._node.machine

    async def adopt_worker(self, pid: int, tree_tag: str) -> None:
        """Once this returns, the worker and its children are killed if this agent dies."""
        registration = ExitStack()
        tree = await run_in_thread(registration.enter_context, self._node.reaper.adopt_process(tree_tag, pid))
        self._workers[tree_tag] = _AdoptedWorker(pid, tree, registration)

    async def wait_for_worker_exit(self, tree_tag: str) -> None:
        """Return once the worker and its children have exited, and their memory is free."""
        await run_in_thread(self._supervise_worker, self._workers.pop(tree_tag))
        await self.confirm_node_alive()

    async def confirm_node_alive(self) -> None:
        """Never return if the node is going down, so that the call fails with `NodeLost`."""
        await asyncio.sleep(NODE_SHUTDOWN_DELAY_S)
        if os.getppid() != self._raylet_pid:
            await self.wait_forever()

    def _supervise_worker(self, worker: _AdoptedWorker) -> None:
        pid, tree, registration = worker
        with registration:
            account = MemoryAccount(tree.list_processes, activity=1)
            open_worker_account(self._node.meter, account)
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.05)
            self._node.meter.close_account(account, tree.kill)
