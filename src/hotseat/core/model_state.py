"""The scheduler's record of one model: its replicas, its demand and its failures."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hotseat.core.replica import Replica, ReplicaState
from hotseat.core.specs import ModelSpec
from hotseat.core.stats import ModelStats
from hotseat.errors import Error

if TYPE_CHECKING:
    from hotseat.core.request_queue import RequestQueue


@dataclass(eq=False, slots=True, repr=False)
class ModelState:
    spec: ModelSpec
    stats: ModelStats
    replicas: list[Replica] = field(default_factory=list)
    queues: dict[RequestQueue, None] = field(default_factory=dict)
    lease_count: int = 0
    waiting_count: int = 0
    single_model_waiting_count: int = 0  # requests that need no other replica, so a ready one can serve them
    load_count: int = 0
    transition_reason: str = ""
    last_device: str = ""
    is_removed: bool = False  # it is deleted with its last replica
    uses_min_size: bool = False  # until it next leaves the device with no demand
    failure_count: int = 0
    last_failure: Error | None = None
    retry_at_s: float = 0.0

    @property
    def is_reservation(self) -> bool:
        """Reserved memory is an unnamed model with instant transitions, so one mechanism schedules both."""
        return not self.spec.name

    @property
    def has_ready_target(self) -> bool:
        """Whether a replica is ready, or is becoming ready."""
        return any(replica.target_state is ReplicaState.READY for replica in self.replicas)

    def get_preferred_bytes(self, spec: ModelSpec) -> int:
        return max(spec.preferred_device_bytes, self.stats.oom_floor_bytes)

    def get_min_grant_bytes(self, spec: ModelSpec) -> int:
        """Return the size of a resident replica that streams as much as it can."""
        full_bytes = self.get_device_bytes(spec)
        return (
            min(full_bytes, max(spec.elastic_min_bytes or 1, self.stats.oom_floor_bytes))
            if spec.is_elastic
            else full_bytes
        )

    def get_device_bytes(self, spec: ModelSpec | None = None) -> int:
        """Return the size of a resident replica without shared allocations. `spec` is that of an older replica."""
        spec = spec or self.spec
        size_bytes = spec.preferred_device_bytes
        if self.uses_min_size and spec.min_device_bytes is not None:
            size_bytes = min(size_bytes, spec.min_device_bytes)
        return max(size_bytes, self.stats.oom_floor_bytes)
