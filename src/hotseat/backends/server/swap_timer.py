"""Measures the phases of each model's latest swap, from the arrival of a request to its first token."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from typing import NamedTuple

_MIN_QUEUE_S = 0.005  # a shorter gap before a load is only the latency of the event loop


class SwapPhase(StrEnum):
    """In chronological order. The values appear in `hotseat why`."""

    DRAIN = "drain"  # from the request's arrival until the victim's eviction begins
    SAVE = "save"  # the victim's last measurement, and its prompt cache
    OFFLOAD = "offload"
    STOP = "stop"
    MEMORY_FREED = "memory freed"
    QUEUE = "queue"  # any other wait before the load begins
    START = "start"  # until the process exists
    READY = "ready"
    RESTORE = "restore"  # the prompt cache or the offloaded memory, and the first measurement
    FIRST_TOKEN = "first token"  # until the first bytes of the response body


type PhaseDurations = Mapping[SwapPhase, float]


class PhaseStopwatch:
    def __init__(self) -> None:
        self.durations_s: dict[SwapPhase, float] = {}
        self._phase_started_at_s = time.monotonic()

    def end_phase(self, phase: SwapPhase) -> None:
        """Add the time since the previous call, or since construction, to `phase`."""
        started_at_s, self._phase_started_at_s = self._phase_started_at_s, time.monotonic()
        self.durations_s[phase] = self.durations_s.get(phase, 0) + self._phase_started_at_s - started_at_s


class SwapReport(NamedTuple):
    victim: str  # the last model that was evicted while the request waited, or ""
    durations_s: PhaseDurations


class _TimedTransition(NamedTuple):
    model_id: str
    started_at_s: float
    ended_at_s: float
    durations_s: PhaseDurations


class SwapTimer:
    def __init__(self) -> None:
        self.latest_swaps: dict[str, SwapReport] = {}
        self._latest_eviction: _TimedTransition | None = None
        # Each load that has served no request yet, with the eviction that preceded it.
        self._pending_loads: dict[str, tuple[_TimedTransition, _TimedTransition | None]] = {}

    @contextmanager
    def measure_eviction(self, model_id: str, remainder_phase: SwapPhase) -> Iterator[dict[SwapPhase, float]]:
        """Yield a dictionary for the phases that the caller measures. The remaining time is `remainder_phase`."""
        started_at_s, durations_s = time.monotonic(), dict[SwapPhase, float]()
        yield durations_s
        self._latest_eviction = _end_transition(model_id, started_at_s, durations_s, remainder_phase)

    @contextmanager
    def measure_load(self, model_id: str, remainder_phase: SwapPhase) -> Iterator[dict[SwapPhase, float]]:
        """As `measure_eviction`, for a start or a restore."""
        started_at_s, durations_s, eviction = time.monotonic(), dict[SwapPhase, float](), self._latest_eviction
        yield durations_s
        self._pending_loads[model_id] = _end_transition(model_id, started_at_s, durations_s, remainder_phase), eviction

    def record_response(self, model_id: str, arrived_at_s: float, first_token_at_s: float) -> None:
        """Complete the model's report with a request that caused its load."""
        if model_id not in self._pending_loads:
            return
        load, eviction = self._pending_loads.pop(model_id)
        durations_s = {**load.durations_s, SwapPhase.FIRST_TOKEN: first_token_at_s - load.ended_at_s}
        victim, queued_at_s = "", arrived_at_s
        if eviction and eviction.ended_at_s > arrived_at_s:
            victim, queued_at_s = eviction.model_id, eviction.ended_at_s
            durations_s |= {SwapPhase.DRAIN: max(0, eviction.started_at_s - arrived_at_s), **eviction.durations_s}
        if (queued_s := load.started_at_s - queued_at_s) >= _MIN_QUEUE_S:
            durations_s[SwapPhase.QUEUE] = queued_s
        ordered_durations_s = {phase: durations_s[phase] for phase in SwapPhase if phase in durations_s}
        self.latest_swaps[model_id] = SwapReport(victim, ordered_durations_s)


def _end_transition(
    model_id: str, started_at_s: float, durations_s: PhaseDurations, remainder_phase: SwapPhase
) -> _TimedTransition:
    ended_at_s = time.monotonic()
    other_phases_s = sum(duration_s for phase, duration_s in durations_s.items() if phase is not remainder_phase)
    remainder_s = max(0, ended_at_s - started_at_s - other_phases_s)
    return _TimedTransition(model_id, started_at_s, ended_at_s, {**durations_s, remainder_phase: remainder_s})
