"""Replays a recording through the real core, under another budget or starvation timeout."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import mean

from msgspec import Struct
from msgspec.structs import replace

from hotseat.core import (
    DEVICE,
    REPLICAS,
    UNKNOWN_CAPACITY,
    WHOLE_DEVICE,
    DeviceSpec,
    GroupRules,
    MachineSpec,
    ModelSpec,
    TierSpec,
    TransitionKind,
)
from hotseat.errors import Error
from hotseat.simulator.follow_ups import find_predecessors
from hotseat.simulator.recording_format import MachineRow, ModelRow, RequestRow, Row, StartRow, TransitionRow
from hotseat.simulator.simulation import SimulatedRequest, Simulation, TransitionTimes

GAP_BETWEEN_RUNS_S = 3600.0
LOAD_KINDS = (TransitionKind.LOAD, TransitionKind.RESTORE)


class ReplayResult(Struct, frozen=True):
    """The field names are public in `hotseat simulate --json`."""

    requests: int
    refused: int
    loads: int
    mean_wait_s: float
    p95_wait_s: float
    worst_wait_s: float
    mean_latency_s: float


def summarize_requests(
    waits_s: Sequence[float], durations_s: Iterable[float], load_count: int, rejected_count: int = 0
) -> ReplayResult:
    sorted_waits_s = sorted(waits_s) or [0.0]
    return ReplayResult(
        requests=len(waits_s),
        refused=rejected_count,
        loads=load_count,
        mean_wait_s=mean(sorted_waits_s),
        p95_wait_s=sorted_waits_s[math.ceil(0.95 * len(sorted_waits_s)) - 1],
        worst_wait_s=sorted_waits_s[-1],
        mean_latency_s=mean(sorted_waits_s) + mean(list(durations_s) or [0.0]),
    )


class Recording:
    def __init__(self, rows: Iterable[Row]) -> None:
        self.machine = MachineRow({"gpu": None})
        self.requests: list[RequestRow] = []
        self._transitions_s: dict[tuple[str, str], list[float]] = defaultdict(list)  # by model and kind
        models: dict[str, ModelRow] = {}
        offset_s = 0.0
        for row in rows:
            match row:
                case StartRow() if self.requests:
                    offset_s = max(request.ended_at_s for request in self.requests) + GAP_BETWEEN_RUNS_S
                case MachineRow():
                    self.machine = row
                case ModelRow():
                    models[row.name] = row
                case TransitionRow(model, kind, duration_s):
                    self._transitions_s[model, kind].append(duration_s)
                case RequestRow():
                    self.requests.append(replace(row, at_s=row.at_s + offset_s))
        if not self.requests:
            raise Error("The recording contains no finished request. Send some while `hotseat serve --record` runs.")
        self.requests.sort(key=lambda request: request.at_s)
        self._models = {name: models.get(name, ModelRow(name)) for row in self.requests for name in row.models}
        self._follow_up_indices: dict[int | None, list[int]] = defaultdict(list)  # by predecessor; None: independent
        for index, predecessor in enumerate(find_predecessors(self.requests)):
            self._follow_up_indices[predecessor].append(index)

    @property
    def has_transitions(self) -> bool:
        """False for a workload that was written by hand, which has no recorded figures to summarize."""
        return bool(self._transitions_s)

    def summarize(self) -> ReplayResult:
        """Return the figures as they were recorded."""
        load_count = sum(len(times_s) for (_, kind), times_s in self._transitions_s.items() if kind in LOAD_KINDS)
        waits_s = [row.wait_s for row in self.requests]
        return summarize_requests(waits_s, (row.work_s for row in self.requests), load_count)

    def replay(self, budget_bytes: int | None = None, starvation_timeout_s: float | None = None) -> ReplayResult:
        """`budget_bytes` applies to each device. None keeps the recorded value."""
        simulation = Simulation(
            self._build_machine_spec(budget_bytes, starvation_timeout_s),
            [self._build_model_spec(row) for row in self._models.values()],
            {name: self._get_transition_times(row) for name, row in self._models.items()},
        )
        clients: list[SimulatedRequest] = []

        def submit_follow_ups(predecessor: int | None) -> None:
            shift_s = (
                0.0 if predecessor is None else simulation.clock.get_time() - self.requests[predecessor].ended_at_s
            )
            for index in self._follow_up_indices[predecessor]:
                row = self.requests[index]
                client = simulation.submit_request(
                    *row.models,
                    at_s=row.at_s + shift_s,
                    duration_s=row.work_s,
                    priority=row.priority,
                    memory_bytes=row.memory_bytes,
                    is_exclusive=row.is_exclusive,
                    on_end=partial(submit_follow_ups, index),
                )
                clients.append(client)

        submit_follow_ups(None)
        simulation.run_until_idle()
        served = [client for client in clients if client.granted_at_s is not None]
        return summarize_requests(
            [client.wait_s for client in served],
            (client.duration_s for client in served),
            load_count=len(simulation.list_transitions(*LOAD_KINDS)),
            rejected_count=len(clients) - len(served),
        )

    def _build_machine_spec(self, budget_bytes: int | None, starvation_timeout_s: float | None) -> MachineSpec:
        unsized = [name for name, row in self._models.items() if row.size_bytes is None]
        if budget_bytes and unsized:
            raise Error(
                f"The recording has no size for {', '.join(unsized)}, so it cannot be replayed under a budget. "
                "Record with `--budget auto`, or set `memory` for each model."
            )
        row = self.machine
        devices = tuple(
            DeviceSpec(name, budget_bytes or size or UNKNOWN_CAPACITY) for name, size in row.devices.items()
        )
        limits = {REPLICAS: row.max_models} if row.max_models and not budget_bytes else {}
        rules = None if devices[0].has_known_capacity or limits else GroupRules()  # one model at a time
        timeout_s = row.starvation_timeout_s if starvation_timeout_s is None else starvation_timeout_s
        return MachineSpec(devices, limits, rules, starvation_timeout_s=timeout_s)

    def _build_model_spec(self, row: ModelRow) -> ModelSpec:
        default_bytes = WHOLE_DEVICE if any(self.machine.devices.values()) else 0
        was_restored = (row.name, TransitionKind.RESTORE) in self._transitions_s
        return ModelSpec(
            row.name,
            {DEVICE: row.size_bytes or default_bytes, REPLICAS: 1},
            (TierSpec({DEVICE: row.offloaded_bytes}),) if was_restored and row.offloaded_bytes is not None else (),
            slots=row.slots,
            max_replicas=row.max_replicas,
            device_count=row.device_count,
            ttl_s=row.ttl_s,
            starvation_timeout_s=row.starvation_timeout_s,
        )

    def _get_transition_times(self, row: ModelRow) -> TransitionTimes:
        def get_mean_s(kind: TransitionKind, default_s: float = 0.0) -> float:
            return mean(self._transitions_s.get((row.name, kind)) or [default_s])

        return TransitionTimes(
            load_s=get_mean_s(TransitionKind.LOAD, row.load_s or 0.0),
            unload_s=get_mean_s(TransitionKind.UNLOAD),
            restore_s=get_mean_s(TransitionKind.RESTORE),
            offload_s=get_mean_s(TransitionKind.OFFLOAD),
        )
