"""`ProcessPool`: models that share a device, each in a worker process."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from hotseat.backends.inprocess.model_source import ModelSource
from hotseat.backends.node import NodeRegistry
from hotseat.backends.worker.backend import WorkerBackend
from hotseat.backends.worker.job_runner import JobTimeouts
from hotseat.backends.worker.model_runner import initialize_worker
from hotseat.backends.worker.node import LocalWorkerNode, WorkerNode, WorkerNodeConfig
from hotseat.backends.worker.recycling import RecyclingPolicy
from hotseat.backends.worker.rpc_client import SerializedCall
from hotseat.backends.worker.serialization import serialize
from hotseat.backends.worker.shared_objects import SharedObjectSet
from hotseat.backends.worker.topology import PoolTopology
from hotseat.client.reserved_budget import limit_budget_to_reservation
from hotseat.core import WORKERS, MachineSpec, ModelSpec
from hotseat.engine import Driver, ThreadRuntime, connect_backend
from hotseat.lease.controller import LeaseController
from hotseat.lease.options import validate_counts, validate_durations
from hotseat.pool.backend import JobSpec
from hotseat.pool.base_pool import BasePool, validate_pool_limits
from hotseat.status import StatusReport
from hotseat.units import Size, parse_size

# The exit handler references a pool weakly, but must finish the jobs and stop the workers of one that was dropped.
_open_pools: set["ProcessPool"] = set()


class ProcessPool(BasePool):
    """Runs jobs in `workers` processes, each holding one model at a time, and preloads models for queued jobs.

    `budget` is as for `Pool`. A worker is killed and replaced when a load exceeds `load_timeout` seconds, a job exceeds
    `run_timeout`, a job has not called `hotseat.progress` for `progress_timeout`, or a cancelled job still runs after
    `cancel_timeout`. A job can override the last three. A worker is recycled after `max_tasks_per_child` jobs, and when
    its jobs have left more than `max_memory_growth` behind: by default, the size of its model.
    With `ray`, the address of a Ray cluster, the workers are actors on its nodes, and `budget` applies to each node.
    """

    def __init__(
        self,
        workers: int = 2,
        *,
        budget: Size | Mapping[str, Size] = "auto",
        device: Any = None,
        patience: float | None = None,
        max_running: int | None = None,
        max_loading: int | None = 2,
        max_queued: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        load_timeout: float | None = None,
        run_timeout: float | None = None,
        progress_timeout: float | None = None,
        cancel_timeout: float | None = 10.0,
        max_tasks_per_child: int | None = None,
        max_memory_growth: Size | None = "auto",
        ray: str | None = None,
    ) -> None:
        if not (isinstance(workers, int) and workers >= 1):
            raise ValueError(f"workers must be an integer of at least 1, not {workers!r}.")
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a function, not {initializer!r}.")
        job_timeouts = JobTimeouts(run_timeout, progress_timeout, cancel_timeout)
        validate_durations(load_timeout=load_timeout, **job_timeouts._asdict())
        validate_counts(max_tasks_per_child=max_tasks_per_child)
        max_growth_bytes = _parse_memory_growth(max_memory_growth)
        validate_pool_limits(patience=patience, max_running=max_running, max_loading=max_loading, max_queued=max_queued)
        shared_objects = SharedObjectSet(can_inherit=ray is None and sys.platform != "win32")
        call = initialize_worker, (initializer, tuple(initargs))
        initializer_frames = serialize(call, "the initializer or its arguments", shared_objects=shared_objects)
        base_machine = MachineSpec(
            limits={WORKERS: workers}, max_running=max_running, max_loading=max_loading, starvation_timeout_s=patience
        )
        node_budget = budget if ray else limit_budget_to_reservation(budget)
        config = WorkerNodeConfig(node_budget, device, base_machine, tuple(shared_objects.descriptors))
        nodes = NodeRegistry[WorkerNode]()
        close_nodes = _open_nodes(nodes, config, ray)
        topology = PoolTopology(nodes, config)
        driver = Driver(topology.compute_layout().machine, ThreadRuntime())
        recycling_policy = RecyclingPolicy(max_tasks_per_child, max_growth_bytes, topology.is_ram_device)
        self._worker_backend = WorkerBackend(
            driver, topology, SerializedCall(initializer_frames), load_timeout, recycling_policy
        )
        connect_backend(driver, self._worker_backend)

        def release_resources() -> None:
            close_nodes()
            shared_objects.close()
            _open_pools.discard(self)

        pool_backend = _ProcessPoolBackend(self._worker_backend, job_timeouts, release_resources)
        super().__init__(driver, pool_backend, device_names=topology.device_names, max_queued=max_queued)
        _open_pools.add(self)
        self._worker_backend.start()

    def add(
        self, name: str, model: Any = None, *, slots: int | None = None, loads_to_ram: bool = False, **options: Any
    ) -> None:
        """Register a model, as `Pool.add` does. With `slots`, up to that many workers each load their own replica.

        `loads_to_ram` declares that `load` returns a torch model on the CPU, so its first load needs no GPU memory.
        """
        super().add(name, model, slots=slots, **options)
        if loads_to_ram:
            self._worker_backend.declare_loads_to_ram(name)

    def status(self) -> StatusReport:
        """Return a snapshot of the scheduler and the workers."""
        self._scheduler.check_process()
        status = self._driver.get_status()
        return StatusReport.from_status(status, self._worker_backend.list_worker_statuses(status))


class _ProcessPoolBackend:
    """Adapts a `WorkerBackend` to the `PoolBackend` protocol."""

    def __init__(self, backend: WorkerBackend, default_timeouts: JobTimeouts, on_closed: Callable[[], None]) -> None:
        self.job_timeout_options = frozenset(JobTimeouts._fields)
        self._backend = backend
        self._default_timeouts = default_timeouts
        self._on_closed = on_closed

    def register_model(self, spec: ModelSpec) -> None:
        self._backend.register_model(spec)

    def unregister_model(self, name: str) -> None:
        self._backend.unregister_model(name)

    def release_model(self, source: ModelSource) -> None:
        """Do nothing: only the workers hold a model's memory."""

    def run_job(self, job: JobSpec, lease: LeaseController) -> Any:
        timeouts = self._default_timeouts
        if job.options:
            timeouts = JobTimeouts(*(job.options.get(*item) for item in timeouts._asdict().items()))
        runner = self._backend.create_job_runner(lease, timeouts)
        run = runner.run_generator if job.is_stream else runner.run_function
        return run(job.function, job.args)

    def abort_jobs(self) -> bool:
        self._backend.kill_workers()
        return True

    def close(self) -> None:
        self._backend.close()
        self._on_closed()


def _parse_memory_growth(size: Size | None) -> int | Literal["auto"] | None:
    if size is None:
        return None
    return "auto" if size == "auto" else parse_size(size)


def _open_nodes(
    nodes: NodeRegistry[WorkerNode], config: WorkerNodeConfig, ray_address: str | None
) -> Callable[[], None]:
    """Add the local machine or the Ray cluster's nodes to `nodes`, and return the function that closes them."""
    if ray_address is None:
        local_node = LocalWorkerNode(config)
        nodes.add_node(local_node)
        return local_node.close
    from hotseat.cluster.connection import connect_to_ray

    connect_to_ray(ray_address, should_forward_output=True)
    from hotseat.cluster.worker_node import start_worker_nodes

    return start_worker_nodes(config, nodes).close
