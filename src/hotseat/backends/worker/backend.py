"""The worker backend: runs each replica's transitions in the worker that is assigned to it."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from hotseat.backends.worker import model_runner
from hotseat.backends.worker.deadline import CallDeadline, TimeoutOption
from hotseat.backends.worker.job_runner import JobTimeouts, WorkerJobRunner
from hotseat.backends.worker.measured_model import ModelMeasurement
from hotseat.backends.worker.model_record import WorkerModelRecord
from hotseat.backends.worker.recycling import RecyclingPolicy
from hotseat.backends.worker.rpc_client import SerializedCall, serialize_call
from hotseat.backends.worker.topology import PoolTopology, extract_node_status
from hotseat.backends.worker.worker_group import MAX_FAILED_STARTS, WorkerGroup, WorkerRecord
from hotseat.core import DEVICE, ModelSpec, Replica, ReplicaLost, ReplicaState
from hotseat.engine import Driver, ModelRegistry, preload_model
from hotseat.errors import JobNotStarted, LoadFailed, WorkerLost
from hotseat.lease.controller import LeaseController
from hotseat.memory.process_meter import NOISE_BYTES
from hotseat.memory.resource_monitor import POLL_INTERVAL_S, ResourceMonitor
from hotseat.status import Status, WorkerStatus


class WorkerBackend:
    """A blocking `Backend`. It keeps the scheduler's machine and the number of workers in step with the nodes."""

    def __init__(
        self,
        driver: Driver,
        topology: PoolTopology,
        initializer_call: SerializedCall[None],
        load_timeout_s: float | None,
        recycling_policy: RecyclingPolicy,
    ) -> None:
        self._driver = driver
        self._topology = topology
        self._load_timeout = TimeoutOption("load_timeout", load_timeout_s)
        self._recycling_policy = recycling_policy
        self._service_ram_bytes: dict[str, int] = {}
        self._models = ModelRegistry[WorkerModelRecord](driver)
        self._worker_group = WorkerGroup(
            lambda node_name: topology.nodes.get_node(node_name).start_worker(),
            initializer_call,
            self._handle_worker_exit,
        )
        self._workers: dict[Replica, WorkerRecord] = {}
        self._recycled_replicas: set[Replica] = set()
        self._monitor = ResourceMonitor(self._poll_nodes)
        self._layout_lock = threading.RLock()  # layouts must be applied in the order in which they were computed
        self._is_closed = False

    def start(self) -> None:
        """Start the workers and the resource monitor."""
        self._topology.nodes.add_listener(self._apply_layout)
        self._apply_layout()
        self._monitor.start()

    def close(self) -> None:
        self._is_closed = True
        self._monitor.stop()
        self._worker_group.shut_down(force=False)

    def kill_workers(self) -> None:
        self._worker_group.shut_down(force=True)

    def list_worker_statuses(self, status: Status) -> list[WorkerStatus]:
        replicas_by_id = {replica.id: replica for replica in status.seats}
        return [worker.build_status(replicas_by_id) for worker in self._worker_group.workers if not worker.is_exiting]

    # Models and jobs.

    def register_model(self, spec: ModelSpec) -> None:
        self._models.register(WorkerModelRecord(spec, self._topology, self._service_ram_bytes))

    def unregister_model(self, name: str) -> None:
        self._models.unregister(name)
        if self._service_ram_bytes.pop(name, 0):
            self._models.publish(self._models.list_models())

    def declare_loads_to_ram(self, name: str) -> None:
        if record := self._models.get_model(name):
            with self._models.update(record):
                record.declare_loads_to_ram()

    def create_job_runner(self, lease: LeaseController, timeouts: JobTimeouts) -> WorkerJobRunner:
        replica = lease.request.get_lease().replicas[0]
        if not (worker := self._workers.get(replica)):
            raise JobNotStarted(f"The worker of model {replica.model.name!r} died just before the job started.")
        return WorkerJobRunner(lease, worker, timeouts, self._handle_finished_job)

    def _handle_finished_job(
        self, worker: WorkerRecord, replica: Replica, measurement: ModelMeasurement | None
    ) -> None:
        """The job still has its lease, so no other job can start on a worker that is recycled."""
        record = None
        if measurement:
            self._record_measurement(replica, measurement)
            record = self._find_record(replica)
        if reason := self._recycling_policy.check_finished_job(worker, record, measurement):
            worker.is_model_loaded = False
            self._recycled_replicas.add(replica)
            self._report_loss(replica, WorkerLost(f"Worker {worker.client.worker.pid} is recycled: {reason}."))

    # Transitions.

    def load(self, replica: Replica) -> float:
        """Return the time spent waiting for a worker to start, which is not part of the model's load time."""
        requested_at_s = time.monotonic()
        timeout_s = self._load_timeout.timeout_s or math.inf
        for _ in range(MAX_FAILED_STARTS - 1 if replica.model.is_service else 1):
            try:
                return self._load_in_worker(replica) - requested_at_s
            except JobNotStarted:  # the empty worker had just died
                continue
            except WorkerLost:
                # A service must be reloaded without a request, unless it has already exceeded `load_timeout`.
                if not replica.model.is_service or time.monotonic() - requested_at_s >= timeout_s:
                    raise
        return self._load_in_worker(replica) - requested_at_s

    def restore(self, replica: Replica) -> None:
        measurement = self._call_worker(replica, "restoring", model_runner.restore_model, replica.granted_bytes)
        self._record_measurement(replica, measurement)

    def offload(self, replica: Replica) -> None:
        measurement = self._call_worker(replica, "offloading", model_runner.offload_model, replica.retained_bytes)
        self._record_measurement(replica, measurement)

    def unload(self, replica: Replica) -> None:
        if not (worker := self._workers.get(replica)):
            return
        worker.is_model_loaded, holds_memory = False, True
        try:
            if replica in self._recycled_replicas:
                self._recycled_replicas.remove(replica)
                self._worker_group.recycle_worker(worker)
            with suppress(WorkerLost):  # the worker's exit frees the memory too
                residual = self._call_worker(replica, "unloading", model_runner.unload_model)
                holds_memory = residual.has_gpu_context or residual.leaked_bytes > NOISE_BYTES
                if self._recycling_policy.exceeds_growth_limit(residual.leaked_bytes):
                    self._worker_group.recycle_worker(worker)
        finally:
            self._worker_group.release_worker(self._workers.pop(replica), holds_memory)
            if (record := self._find_record(replica)) and record.record_unload(replica):
                self._models.publish([record])

    def _load_in_worker(self, replica: Replica) -> float:
        """Return the time at which the worker was ready to load."""
        spec, stays_offloaded = replica.model, replica.target_state is ReplicaState.OFFLOADED
        worker = self._workers[replica] = self._worker_group.acquire_worker(replica)
        started_at_s = time.monotonic()
        worker.job_count_at_load, worker.expected_growth_bytes = worker.job_count, 0
        record = self._models.get_model(spec.name)
        has_declared_size = record.has_declared_size if record else DEVICE in spec.resources
        measurement = self._call_worker(
            replica,
            "loading",
            model_runner.load_model,
            spec.name,
            spec.backend_config,
            self._topology.get_device_assignment(replica.placement[0]),
            has_declared_size,
            stays_offloaded,
        )
        if stays_offloaded and not (measurement.footprint or spec.backend_config.offload):
            raise LoadFailed(
                f"Model {spec.name!r} has loads_to_ram=True, but its load= returned no torch module or pipeline, so "
                "hotseat cannot move it to the device. Pass wake= and park=, or remove loads_to_ram."
            )
        self._record_measurement(replica, measurement)
        worker.is_model_loaded = True
        if worker.client.exit_reason:  # it exited before `_handle_worker_exit` would report that
            raise WorkerLost(worker.client.describe_exit(f"loading {spec.name}"))
        if measurement.footprint and not stays_offloaded:
            self.restore(replica)
        return started_at_s

    def _call_worker[*Args, R](self, replica: Replica, verb: str, function: Callable[[*Args], R], *args: *Args) -> R:
        name = replica.model.name
        call = serialize_call(f"model {name!r} or its functions", function, *args)
        return self._workers[replica].client.call(call, f"{verb} {name}", CallDeadline(self._load_timeout))

    def _find_record(self, replica: Replica) -> WorkerModelRecord | None:
        """Return None if the replica's model has since been removed or replaced."""
        record = self._models.get_model(replica.model.name)
        return record if record and record.source is replica.model.backend_config else None

    def _record_measurement(self, replica: Replica, measurement: ModelMeasurement) -> None:
        if record := self._find_record(replica):
            service_bytes = self._service_ram_bytes.get(record.name, 0)
            with self._models.update(record):
                record.record_measurement(replica, measurement)
            if self._service_ram_bytes.get(record.name, 0) != service_bytes:
                self._models.publish(self._models.list_models())

    def _handle_worker_exit(self, worker: WorkerRecord) -> None:
        if worker.is_model_loaded and (replica := worker.replica):
            self._report_loss(replica, WorkerLost(worker.client.describe_exit(f"holding {replica.model.name}")))

    def _report_loss(self, replica: Replica, error: WorkerLost) -> None:
        self._driver.send(ReplicaLost(replica, error))
        if replica.model.is_service:
            preload_model(self._driver, replica.model.name)

    # Nodes.

    def _apply_layout(self) -> None:
        with self._layout_lock:
            if not self._is_closed:
                layout = self._topology.compute_layout()
                self._models.set_machine(layout.machine)
                self._worker_group.set_target_counts(layout.worker_counts)
                self._monitor.wake()

    def _poll_nodes(self) -> float | None:
        nodes = [node for node in self._topology.nodes.list_live_nodes() if node.info.needs_polling]
        for node in nodes:
            if node.refresh_machine(extract_node_status(self._driver.get_status(), node.name)):
                self._apply_layout()
        return POLL_INTERVAL_S if nodes else None
