"""The protocol of a node that runs workers, and its implementation for the local machine."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

from msgspec import Struct

from hotseat.backends.node import LOCAL_NODE_NAME, Node
from hotseat.backends.worker.launcher import WorkerLauncher
from hotseat.backends.worker.measured_model import DeviceAssignment
from hotseat.backends.worker.process import LocalWorker
from hotseat.backends.worker.protocol import WorkerHandle
from hotseat.core import WORKERS, DeviceSpec, MachineSpec
from hotseat.memory.machine_budget import MachineBudget
from hotseat.memory.process_meter import ProcessMeter
from hotseat.memory.usage import measure_worker_usage
from hotseat.status import Status
from hotseat.system.processes import ProcessReaper
from hotseat.system.ram import get_host_ram
from hotseat.units import Size


class WorkerNodeConfig(Struct, frozen=True):
    """The settings that apply to each node of a pool."""

    budget: Size | Mapping[str, Size]
    device: Any
    base_machine: MachineSpec  # the pool's limits other than memory
    inherited_descriptors: tuple[int, ...] = ()  # of the shared objects in `initargs`

    @property
    def worker_count(self) -> int:
        """The number of workers on all nodes together."""
        return self.base_machine.limits[WORKERS]


class WorkerNodeInfo(Struct, frozen=True):
    """The properties of a node that never change."""

    is_ram_device: bool  # its device is host RAM
    needs_polling: bool  # its allocatable capacity can change
    device_assignments: dict[str, DeviceAssignment]  # by node-local device name


class WorkerNode(Node, Protocol):
    @property
    def info(self) -> WorkerNodeInfo: ...

    @property
    def machine(self) -> MachineSpec:
        """Its devices and limits as of the latest refresh, with node-local names."""

    def start_worker(self) -> WorkerHandle: ...

    def refresh_machine(self, status: Status) -> bool:
        """Measure external memory usage, and return whether `machine` changed. `status` has node-local names."""


class LocalWorkerNode:
    """The `WorkerNode` of this machine. On a cluster, each node's agent has one too."""

    name = LOCAL_NODE_NAME
    rank = 0

    def __init__(self, config: WorkerNodeConfig) -> None:
        self._budget = MachineBudget(config.budget, config.device, config.base_machine)
        capacity = self._budget.capacity
        self.meter = ProcessMeter(capacity.gpus)
        self.reaper = ProcessReaper()
        self._launcher = WorkerLauncher(self.reaper)
        self._inherited_descriptors = config.inherited_descriptors
        max_pinned_bytes = get_host_ram().total_bytes // 2 // config.worker_count
        assignments = {
            device.name: DeviceAssignment(device.name, self._budget.get_torch_device(device.name), max_pinned_bytes)
            for device in self.devices
        }
        self.info = WorkerNodeInfo(capacity.is_ram_device, capacity.needs_polling, assignments)

    @property
    def machine(self) -> MachineSpec:
        return self._budget.machine

    @property
    def devices(self) -> tuple[DeviceSpec, ...]:
        return self.machine.devices

    def start_worker(self) -> WorkerHandle:
        return LocalWorker(self._launcher, self.meter, self._inherited_descriptors)

    def refresh_machine(self, status: Status) -> bool:
        measure_usage = partial(measure_worker_usage, self._budget.capacity, self.meter)
        return self._budget.poll_machine(status, measure_usage) is not None

    def close(self) -> None:
        """Call it once the workers have exited."""
        self._launcher.close()
        self.reaper.close()
