"""A random machine with injected faults. It keeps its own accounts, and checks the invariants after every event."""

import math
from collections import Counter
from random import Random

from msgspec.structs import replace

from hotseat.core import (
    DEVICE,
    RAM,
    WHOLE_DEVICE,
    WORKERS,
    DeviceSpec,
    LeaseYielded,
    MachineSpec,
    ModelSpec,
    ReplicaBusy,
    ReplicaLost,
    Request,
    RequestReleased,
    RequestSpec,
    RequestState,
    ShutdownRequested,
    SpecsChanged,
    TierSpec,
    Transition,
    TransitionCause,
    UnloadRequested,
    is_empty,
    validate_state,
)
from hotseat.core.policy import MAX_STARVATION_TIMEOUT_S
from hotseat.errors import Error, OutOfMemory, WorkerLost
from hotseat.simulator import SimulatedTask, Simulation, TransitionTimes
from tests.core.factories import LOAD, OFFLOAD, RESTORE, UNLOAD

FAULTS = ("cancel_request", "crash_replica", "request_unload", "redefine_model", "resize_model", "change_machine")
RESIDENT = "resident"
HISTORY_LINES = 60
MAX_HISTORY_LENGTH = 3000  # ten times that of a typical run
MAX_STALL_S = MAX_STARVATION_TIMEOUT_S + 20


def build_random_model(rng, name, worker_count, has_elastic_models):
    size = rng.choice([2, 5, 8, 11, 16, 16, 20, 30, WHOLE_DEVICE])
    worker = {WORKERS: 1} if worker_count else {}
    kind = rng.choice(["plain", "plain", "sleeping_server", "torch", "preloaded"])
    fields = {
        "plain": {"resources": {**worker, DEVICE: size}},
        "sleeping_server": {
            "resources": {**worker, DEVICE: size, RAM: 2},
            "offload_tiers": (TierSpec({**worker, DEVICE: 1, RAM: 12}),),
        },
        "torch": {
            "resources": {**worker, DEVICE: size},
            "offload_tiers": (TierSpec(worker),),
            "loads_offloaded": True,
            "is_divisible": size < WHOLE_DEVICE,
        },
        "preloaded": {
            "resources": {**worker, DEVICE: size, RAM: 14},
            "offload_tiers": (TierSpec({**worker, RAM: 14}),),
            "loads_offloaded": True,
        },
    }[kind]
    if has_elastic_models and kind in ("torch", "preloaded") and size < WHOLE_DEVICE:
        fields |= {"elastic_min_bytes": rng.choice([1, 2, size // 2]), "is_divisible": True}
        fields["resources"][DEVICE] = rng.choice([size, size, 45])
        fields["loads_offloaded"] = rng.random() < 0.7
    return ModelSpec(
        name,
        **fields,
        shared_bytes={"encoder": 3} if kind == "torch" and size < 20 and rng.random() < 0.5 else {},
        slots=rng.choice([1, 1, 2, 4, None]),
        max_replicas=rng.choice([1, 1, 3]),
        device_count=2 if rng.random() < 0.05 else 1,
        ttl_s=rng.choice([None, None, 5.0]),
        is_exclusive=rng.random() < 0.1,
        backend_config=rng.random(),
    )


def run_random_faults(seed, has_dependencies, has_elastic_models=False):
    simulator = FaultSimulator(seed, has_dependencies, has_elastic_models)
    rng = simulator.rng
    mean_interval_s = rng.choice([0.1, 1, 3])
    for _ in range(80):
        getattr(simulator, rng.choice(FAULTS) if rng.random() < 0.15 else "submit_random_request")()
        simulator.run_for(rng.expovariate(1 / mean_interval_s))
    return simulator


class FaultSimulator(Simulation):
    """`has_dependencies` adds what can justify revoking a binding: nested and multi-model requests, and preemption."""

    checks_wait_reasons = True

    def __init__(self, seed, has_dependencies, has_elastic_models=False):
        self.has_elastic_models = has_elastic_models
        self.rng = rng = Random(seed)
        self.has_dependencies, self.injects_faults = has_dependencies, True
        self.worker_count = rng.choice([0, 0, 2, 3])
        self.machine = MachineSpec(
            devices=tuple(DeviceSpec(f"gpu{i}", rng.choice([24, 24, 40])) for i in range(rng.choice([1, 1, 2]))),
            limits={RAM: 40, **({WORKERS: self.worker_count} if self.worker_count else {})},
            max_running=rng.choice([None, None, 1, 2]),
            max_loading=rng.choice([None, 1, 2]),
            starvation_timeout_s=rng.choice([None, None, 0.0, 4.0]),
        )
        self.models = {name: build_random_model(rng, name, self.worker_count, has_elastic_models) for name in "abcde"}
        if not self.worker_count and rng.random() < 0.2:
            self.models["e"] = ModelSpec("e", {DEVICE: 2}, is_service=True, slots=1)
        times = {
            name: TransitionTimes(rng.choice([0.05, 1, 4]), rng.choice([0, 0.3]), 0.2, 0.1) for name in self.models
        }
        self.clients = []
        self.residency = {}  # by replica: RESIDENT, or the bytes that it retains while offloaded
        self.grants = {}  # by replica: the size that its last load or restore was given, if that was partial
        self.smallest_specs = {}  # by replica, since its last load or restore
        self.load_requests = {}  # by replica: the requests that it was loaded for
        self.misplaced_replicas = set()  # on a device where their request turned out not to fit
        self.needless_pause_counts = Counter()
        self.stalled_since_s = None
        super().__init__(self.machine, list(self.models.values()), times)
        self.driver.add_listener(self.check_invariants)

    def run_for(self, duration_s):
        self.run_until(self.clock.get_time() + duration_s)

    def describe_failure(self, message):
        return f"{message}\n{self.driver.get_status()}\n{self.format_history(HISTORY_LINES)}"

    # Requests and faults

    def submit_random_request(self, owner=None, depth=0):
        rng = self.rng
        is_nested, owner = owner is not None, owner or object()
        models = rng.sample(list(self.models), rng.choice([0, 1, 1, 1, 1, 1, 1, 1 + self.has_dependencies]))
        client = self.submit_request(
            *models,
            duration_s=rng.choice([0.1, 0.5, 2, 2, 30]),
            owner=owner,
            caller=owner,
            priority=rng.choice([0, 0, 0, 0, 1, 2]),
            memory_bytes=rng.choice([0, 6, 20] if not models else [0] * 9 + [4]),
            is_exclusive=rng.random() < (0.05 if models else 0.5),
            can_offload_memory=rng.random() < 0.5,
            step_s=0.4 if self.has_dependencies and not is_nested and rng.random() < 0.5 else math.inf,
        )
        self.clients.append(client)
        if self.has_dependencies and depth < 2 and not client.request.spec.is_preemptible and rng.random() < 0.25:
            self.add_nested_request(client, owner, depth)
        return client

    def add_nested_request(self, outer, owner, depth):
        """Make the outer lease end only when an inner request has."""

        def submit_inner_request():
            self.submit_random_request(owner, depth + 1).on_end = lambda: self.end_request(outer)

        outer.duration_s = math.inf
        outer.on_grant = lambda: self.clock.call_later(self.rng.random(), submit_inner_request)

    def cancel_request(self):
        submitted = (client for client in self.clients if client.request.state is not RequestState.NEW)
        if open_clients := [client for client in submitted if client.ended_at_s is None]:
            self.end_request(self.rng.choice(open_clients))

    def crash_replica(self):
        if replicas := [replica for replica in self.residency if not replica.is_in_transition]:
            self.driver.send(ReplicaLost(self.rng.choice(replicas), WorkerLost("crashed")))

    def request_unload(self):
        self.driver.send(UnloadRequested(self.rng.choice([None, *self.models])))

    def redefine_model(self):
        name = self.rng.choice("abcd")
        if self.rng.random() < 0.3:
            self.driver.send(SpecsChanged(removed_models=(name,)))
        self.models[name] = build_random_model(self.rng, name, self.worker_count, self.has_elastic_models)
        self.driver.send(SpecsChanged((self.models[name],)))

    def resize_model(self):
        model = self.models[self.rng.choice("abcd")]
        self.models[model.name] = replace(model, resources={**model.resources, DEVICE: self.rng.choice([4, 10, 18])})
        self.driver.send(SpecsChanged((self.models[model.name],)))

    def change_machine(self):
        """Another program allocates memory, or the second device is lost or returns."""
        first_device = replace(self.machine.devices[0], external_bytes=self.rng.choice([0, 0, 6, 15]))
        second_devices = [DeviceSpec("gpu1", 24)] * (self.rng.random() < 0.5)
        self.machine = replace(self.machine, devices=(first_device, *second_devices))
        self.driver.send(SpecsChanged(machine=self.machine))

    def check_liveness(self):
        """With no further faults or requests, every request ends; after a shutdown, nothing is allocated."""
        self.injects_faults = False
        self.run_for(20_000)
        assert all(client.ended_at_s is not None for client in self.clients), self.describe_failure("never ended")
        for client in self.clients:
            assert client.granted_at_s is not None or isinstance(client.error, Error | None)
        self.driver.send(ShutdownRequested())
        self.run_for(100)
        assert self.driver.query(is_empty) and not self.residency
        resources = self.driver.query(lambda state, _: state.resources)
        assert not any(resources.current_usage.used.values()) and not any(resources.target_usage.used.values())

    # The backend

    def simulate_transition(self, replica, kind):
        rng, duration_s = self.rng, super().simulate_transition(replica, kind).duration_s
        before, error = self.residency.get(replica), None
        after_load = 0 if replica.model.loads_offloaded else RESIDENT
        after = {LOAD: after_load, RESTORE: RESIDENT, OFFLOAD: replica.retained_bytes, UNLOAD: None}[kind]
        if self.injects_faults and rng.random() < 0.12:
            if kind is UNLOAD:
                duration_s += 3  # the memory is freed late
            else:
                error = rng.choice([RuntimeError("failed"), OutOfMemory("full"), WorkerLost("died")])
        may_be_busy = kind in (OFFLOAD, UNLOAD) and before == RESIDENT and not replica.is_lost
        if self.injects_faults and may_be_busy and rng.random() < 0.03:
            error, after = ReplicaBusy(Request(RequestSpec((replica.model.name,)))), before
            self.clock.call_later(duration_s + 2, lambda: self.driver.send(RequestReleased(error.request)))
        if kind in (LOAD, RESTORE):
            previous_usage = self.get_usage(replica, before)
            self.residency[replica], self.smallest_specs[replica] = after, replica.model
            self.grants[replica] = replica.granted_bytes
            self.check_budget(replica, previous_usage)

        def update_residency():
            if after is None:
                del self.residency[replica]
            elif not error:
                self.residency[replica] = after
            elif kind is RESTORE and isinstance(error, OutOfMemory):
                self.residency[replica] = 0

        return SimulatedTask(duration_s, error, update_residency)

    # The invariants, numbered as in docs/architecture.md

    def get_usage(self, replica, residency):
        if residency is None:
            return Counter()
        if residency == RESIDENT:
            usage = Counter(replica.model.resources)
            # Growth after a load is not the scheduler's decision.
            size = min(usage.pop(DEVICE, 0), self.smallest_specs.get(replica, replica.model).resources[DEVICE])
            size = min(size, self.grants.get(replica) or size)
        else:
            usage = Counter(replica.model.get_tier_resources(replica.tier))
            size = usage.pop(DEVICE, 0) + residency
        total_capacity = sum(device.capacity_bytes for device in replica.placement)
        for device in replica.placement:
            usage[device.name] = 1 if size >= WHOLE_DEVICE else size * device.capacity_bytes // total_capacity
        return +usage

    def check_budget(self, growing_replica, previous_usage):
        used, shared = Counter(), set()
        for replica, residency in self.residency.items():
            used += self.get_usage(replica, residency)
            if residency == RESIDENT:
                shared |= {(replica.placement[0].name, size) for size in replica.model.shared_bytes.values()}
        for device, size in shared:
            used[device] += size
        for client in self.clients:
            lease = client.request.lease
            if lease and lease.is_running and lease.spec.memory_bytes and not client.error:
                used += self.get_usage(lease.replicas[-1], RESIDENT)
        capacity = {**self.machine.limits, **{device.name: device.allocatable_bytes for device in self.machine.devices}}
        usage = self.get_usage(growing_replica, self.residency[growing_replica])
        for resource in usage - previous_usage:
            assert used[resource] <= capacity[resource], self.describe_failure(f"4: {resource} is over budget")

    def check_invariants(self, event, actions):
        self.driver.query(lambda state, _: validate_state(state))
        leases = [client.request.lease for client in self.clients if client.request.state is RequestState.GRANTED]
        running = [lease for lease in leases if lease.is_running]
        for replica, spec in self.smallest_specs.items():
            self.smallest_specs[replica] = min(spec, replica.model, key=lambda spec: spec.resources[DEVICE])
        self.misplaced_replicas |= {
            replica
            for replica in self.residency
            if replica.termination and "does not fit on" in replica.termination.reason
        }
        for action in actions:
            if isinstance(action, Transition):
                self.check_transition(action, running if action.kind is OFFLOAD else leases)
        if isinstance(event, LeaseYielded) and event.request.lease.is_running:
            self.needless_pause_counts[event.request] += bool(event.resume_request.replicas)
            is_excused = self.machine.starvation_timeout_s is not None
            assert self.needless_pause_counts[event.request] < 3 or is_excused, self.describe_failure("needless pause")
        assert len(self.history) < MAX_HISTORY_LENGTH, self.describe_failure("5: livelock")
        self.check_progress()
        self.check_concurrency([lease for lease in running if not lease.is_service])
        if self.checks_wait_reasons:
            assert all(request.reason for request in self.driver.get_status().queue), "6: a wait without a reason"

    def check_progress(self):
        """Requests never wait long with nothing to wait for, so no run ends through the deadlock backstop."""
        now_s = self.clock.get_time()
        if self.stalled_since_s is not None:
            assert now_s - self.stalled_since_s < MAX_STALL_S, self.describe_failure("5: stalled")
        if not self.driver.query(self.is_stalled):
            self.stalled_since_s = None
        elif self.stalled_since_s is None:
            self.stalled_since_s = now_s

    def is_stalled(self, state, now_s):
        """Waiting for other programs to free memory is no stall: it has its own timeout."""
        leases = (client.request.lease for client in self.clients if client.duration_s < math.inf)
        is_working = any(lease and lease.is_running for lease in leases)
        is_waiting = state.queues and all(queue.fail_at_s is None for queue in state.queues.values())
        return is_waiting and not is_working and not any(replica.is_in_transition for replica in state.replicas)

    def check_transition(self, transition, protected_leases):
        replica, kind = transition.replica, transition.kind
        assert transition.reason, "6: a transition without a reason"
        if kind in (OFFLOAD, UNLOAD) and not replica.is_lost:
            is_in_use = any(replica in lease.replicas for lease in protected_leases)
            assert not is_in_use, self.describe_failure(f"1: {transition} while in use")
        if kind is LOAD and transition.cause is TransitionCause.DEMAND:
            self.load_requests[replica] = list(replica.bindings)
            assert self.load_requests[replica] or replica.termination, f"2: {transition} for no request"
        if kind is UNLOAD and not (replica.is_lost or replica in self.misplaced_replicas or self.has_dependencies):
            is_wasted = any(request.state is RequestState.WAITING for request in self.load_requests.get(replica, ()))
            assert not is_wasted, self.describe_failure(f"2: {transition} before its request ran")

    def check_concurrency(self, running):
        owners = {lease.spec.owner for lease in running}
        has_exclusive = any(lease.spec.is_exclusive for lease in running)
        assert len(owners) < 2 or not has_exclusive, self.describe_failure("an exclusive lease is not alone")
        job_owners = {lease.spec.owner for lease in running if lease.spec.models}
        if not self.has_dependencies:
            assert len(job_owners) <= (self.machine.max_running or math.inf)
        for replica in self.residency:
            callers = {lease.spec.owner for lease in running if replica in lease.replicas}
            assert replica.is_lost or len(callers) <= (replica.model.slots or math.inf)
