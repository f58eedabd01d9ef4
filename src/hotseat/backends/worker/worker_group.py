"""A pool's workers: starts them, assigns them to replicas, and replaces those that die."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from hotseat.backends.worker import model_runner
from hotseat.backends.worker.protocol import WorkerHandle
from hotseat.backends.worker.rpc_client import RpcClient, SerializedCall, serialize_call
from hotseat.core import Replica
from hotseat.errors import Closed, JobNotStarted, LoadFailed, WorkerLost
from hotseat.status import ReplicaStatus, WorkerStatus, get_activity

# After this many consecutive failures, the next start would probably fail too. Workers then start only for a load.
MAX_FAILED_STARTS = 3


@dataclass(eq=False)
class WorkerRecord:
    client: RpcClient
    node_name: str
    # It does not count towards its node's workers: it exists for one service, or is about to stop.
    is_temporary: bool
    replica: Replica | None = None
    is_model_loaded: bool = False  # until then, its exit is a failed load and not a lost replica
    is_exiting: bool = False  # it has been replaced, and nothing waits for its exit
    job_count: int = 0
    job_count_at_load: int = 0
    expected_growth_bytes: int = 0  # what the first job on its model allocated, if a new worker's would too
    initialization: Future[None] = field(default_factory=Future)
    state_since_s: float = field(default_factory=time.monotonic)

    @property
    def is_initialized(self) -> bool:
        return self.initialization.done() and not self.initialization.exception()

    def record_state_change(self) -> None:
        self.state_since_s = time.monotonic()

    def build_status(self, replicas_by_id: Mapping[int, ReplicaStatus]) -> WorkerStatus:
        replica = self.replica
        status = replicas_by_id.get(replica.id) if replica else None
        age_s = time.monotonic() - self.state_since_s
        if not self.is_initialized:
            state = "starting"
        elif not status:
            state = "empty"
        else:
            state = get_activity(status.state, status.leases, is_in_grace_period=False)
            age_s = min(age_s, status.age_s)
        return WorkerStatus(self.client.worker.pid, status.model if status else None, state, age_s, self.node_name)


class WorkerGroup:
    """Thread-safe. `on_worker_exit` is called once for each worker, when its whole process tree is gone."""

    def __init__(
        self,
        start_worker: Callable[[str], WorkerHandle],
        initializer_call: SerializedCall[None],
        on_worker_exit: Callable[[WorkerRecord], None],
    ) -> None:
        self.workers: list[WorkerRecord] = []  # copy-on-write, so that readers need no lock
        self._start_worker = start_worker
        self._initializer_call = initializer_call
        self._on_worker_exit = on_worker_exit
        self._target_counts: Mapping[str, int] = {}
        self._lock = threading.RLock()
        self._is_shut_down = False
        self._failed_start_count = 0

    def set_target_counts(self, counts_by_node: Mapping[str, int]) -> None:
        """Set the number of workers on each node. Surplus workers stop once they have no replica."""
        with self._lock:
            if counts_by_node != self._target_counts:
                self._target_counts, self._failed_start_count = counts_by_node, 0
                self._reconcile_workers()

    def acquire_worker(self, replica: Replica) -> WorkerRecord:
        """Assign an empty worker to `replica`, and wait for its initializer. The scheduler has reserved one."""
        node_name, is_service = replica.placement[0].node, replica.model.is_service
        with self._lock:
            empty_workers = [
                worker
                for worker in self.workers
                if worker.node_name == node_name and not (worker.is_temporary or worker.replica)
            ]
            if empty_workers and not is_service:
                worker = max(empty_workers, key=lambda worker: worker.is_initialized)
            else:
                worker = self._add_worker(node_name, is_temporary=is_service)
            worker.replica = replica
        worker.initialization.result()
        return worker

    def recycle_worker(self, worker: WorkerRecord) -> None:
        """Start its replacement now. It stops in `release_worker`."""
        with self._lock:
            worker.is_temporary = True
            self._reconcile_workers()

    def release_worker(self, worker: WorkerRecord, holds_memory: bool) -> None:
        """A temporary worker exits. That can take longer than a warm start, so wait only if it `holds_memory`."""
        if worker.is_temporary:
            worker.client.stop()
            if holds_memory:
                worker.client.wait_for_exit()
            else:
                worker.is_exiting = True
                threading.Thread(target=worker.client.wait_for_exit, name="hotseat-worker", daemon=True).start()
        else:
            worker.replica = None
            worker.record_state_change()
            self._reconcile_workers()

    def shut_down(self, *, force: bool) -> None:
        """Stop every worker, or with `force` kill it, and wait until all have exited."""
        with self._lock:
            self._is_shut_down = True
            clients = [worker.client for worker in self.workers]
        for client in clients:
            if force:
                client.kill("was killed because the pool was interrupted")
            else:
                client.stop()
        for client in clients:
            client.wait_for_exit()

    def _reconcile_workers(self) -> None:
        with self._lock:
            if self._is_shut_down or self._failed_start_count >= MAX_FAILED_STARTS:
                return
            counts = Counter(worker.node_name for worker in self.workers if not worker.is_temporary)
            for node_name in (Counter(self._target_counts) - counts).elements():
                self._add_worker(node_name, is_temporary=False)
            for worker in self.workers:
                is_empty = worker.is_initialized and not (worker.is_temporary or worker.replica)
                if is_empty and counts[worker.node_name] > self._target_counts.get(worker.node_name, 0):
                    counts[worker.node_name] -= 1
                    worker.is_temporary = True
                    worker.client.stop()

    def _add_worker(self, node_name: str, is_temporary: bool) -> WorkerRecord:
        if self._is_shut_down:
            raise Closed("The pool is closed, so it cannot start a worker.")
        worker = WorkerRecord(RpcClient(self._start_worker(node_name)), node_name, is_temporary)
        self.workers = [*self.workers, worker]
        for target in (self._monitor_worker, self._initialize_worker):
            threading.Thread(target=target, args=(worker,), name="hotseat-worker", daemon=True).start()
        return worker

    def _initialize_worker(self, worker: WorkerRecord) -> None:
        try:
            worker.client.call(serialize_call("the worker's setup", model_runner.prepare_worker), "starting")
            worker.client.call(self._initializer_call, "starting")
            if not worker.client.worker.confirm_start():
                worker.client.kill("was replaced because its initializer set other environment variables than before")
                raise JobNotStarted(worker.client.describe_exit("starting"))
        except WorkerLost as error:
            self._failed_start_count += 1
            worker.initialization.set_exception(error)
        except BaseException as error:
            self._failed_start_count = MAX_FAILED_STARTS
            worker.client.kill("failed to start")
            failure = LoadFailed(f"The workers' initializer failed, so no model can be loaded: {error!r}")
            failure.__cause__ = error
            worker.initialization.set_exception(failure)
        else:
            self._failed_start_count = 0
            worker.record_state_change()
            worker.initialization.set_result(None)
        self._reconcile_workers()

    def _monitor_worker(self, worker: WorkerRecord) -> None:
        def replace_worker() -> None:
            with self._lock:
                self.workers = [other for other in self.workers if other is not worker]
            self._on_worker_exit(worker)
            self._reconcile_workers()

        worker.client.monitor_exit(replace_worker)
