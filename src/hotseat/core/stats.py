"""Online statistics: transition times, lease durations, popularity and idle gaps. Old observations decay."""

from __future__ import annotations

import math
from collections import defaultdict, deque

from hotseat.core.predictor import ModelPredictor
from hotseat.core.specs import LearnedStats, TierTimings


class MovingAverage:
    """The arithmetic mean of the first `window` values, and an exponential moving average from then on."""

    __slots__ = ("count", "prior", "value", "window")

    def __init__(self, window: int, value: float | None = None, prior: MovingAverage | None = None) -> None:
        self.window = window
        self.prior = prior  # the average over all models, which also receives every value
        self.count = int(value is not None)
        self.value = value or 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.value += (value - self.value) / min(self.count, self.window)
        if self.prior:
            self.prior.add(value)

    @property
    def measured(self) -> float | None:
        return self.value if self.count else None

    @property
    def estimate(self) -> float:
        """The value, or the prior's until there is one."""
        return self.value if self.count or not self.prior else self.prior.value


class WorkloadStats:
    """Statistics over all models."""

    def __init__(self) -> None:
        self.load_s = MovingAverage(8)
        self.load_s.value = 1.0  # until the first load finishes; it only has to be equal for all models
        self.unload_s = MovingAverage(8)
        self.restore_s_by_tier: dict[str, MovingAverage] = defaultdict(lambda: MovingAverage(8))
        self.lease_s = MovingAverage(32)
        self.idle_gaps_s: deque[float] = deque(maxlen=32)
        self.contention = MovingAverage(64)  # the share of requests that find another model in demand
        self.last_swap_grant_s = -math.inf  # when the latest finished lease that caused a load was granted
        self.predictor = ModelPredictor()
        self.switch_count = 0  # popularity decays by this count and not by time, so it is independent of the rate
        self.last_requested: ModelStats | None = None
        self.model_count = 1


class TierStats:
    """The transition times of one model for one offload tier."""

    def __init__(self, timings: TierTimings, restore_prior: MovingAverage) -> None:
        self.offload_s = MovingAverage(3, timings.offload_s)
        self.restore_s = MovingAverage(3, timings.restore_s, restore_prior)

    @property
    def round_trip_s(self) -> float:
        return self.offload_s.value + self.restore_s.value


class ModelStats:
    def __init__(self, workload: WorkloadStats, learned: LearnedStats) -> None:
        self.workload = workload
        self.load_s = MovingAverage(3, learned.load_s, workload.load_s)
        self.unload_s = MovingAverage(3, prior=workload.unload_s)
        self.lease_s = MovingAverage(12, learned.lease_s, workload.lease_s)
        self.tiers = {
            tier: TierStats(timings, workload.restore_s_by_tier[tier]) for tier, timings in learned.tiers.items()
        }
        self.oom_floor_bytes = learned.oom_floor_bytes
        self.idle_gaps_s: deque[float] = deque(maxlen=24)  # from becoming idle to the next request
        self.idle_since_s: float | None = None
        self._switch_score = 0.0
        self._last_switch_count = 0

    def export(self) -> LearnedStats:
        tiers = {
            tier: TierTimings(stats.offload_s.measured, stats.restore_s.measured) for tier, stats in self.tiers.items()
        }
        return LearnedStats(self.load_s.measured, self.lease_s.measured, tiers, self.oom_floor_bytes)

    def ensure_tier(self, tier: str) -> TierStats:
        if tier not in self.tiers:
            self.tiers[tier] = TierStats(TierTimings(), self.workload.restore_s_by_tier[tier])
        return self.tiers[tier]

    def estimate_restore_s(self, tier: str) -> float:
        if stats := self.tiers.get(tier):
            return stats.restore_s.estimate
        prior = self.workload.restore_s_by_tier.get(tier)
        return prior.value if prior else 0.0

    def record_request(self, now_s: float) -> None:
        workload = self.workload
        if self.idle_since_s is not None:
            # A request that arrives after another model was swapped in and answered may have depended on that answer,
            # so a grace period would not have served it sooner.
            gap_s = math.inf if workload.last_swap_grant_s >= self.idle_since_s else now_s - self.idle_since_s
            self.idle_gaps_s.append(gap_s)
            workload.idle_gaps_s.append(gap_s)
            self.idle_since_s = None
        if workload.last_requested is not self:
            workload.last_requested = self
            workload.switch_count += 1
            self._switch_score = self._get_decayed_switch_score() + 1
            self._last_switch_count = workload.switch_count

    def get_popularity(self) -> float:
        """Return the approximate probability that the next switch of model is to this one."""
        return self._get_decayed_switch_score() / self._get_decay_window()

    def _get_decayed_switch_score(self) -> float:
        elapsed_switches = self.workload.switch_count - self._last_switch_count
        return self._switch_score * math.exp(-elapsed_switches / self._get_decay_window())

    def _get_decay_window(self) -> float:
        return 16 + 4 * self.workload.model_count
