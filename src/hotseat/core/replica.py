"""One loaded copy of a model, and its state machine."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import TYPE_CHECKING, NamedTuple

from hotseat.core.request import LeaseRecord, RequestSpec
from hotseat.core.resources import EMPTY_ALLOCATION, Allocation
from hotseat.core.specs import ModelSpec, Placement
from hotseat.status import StateName

if TYPE_CHECKING:
    from hotseat.core.model_state import ModelState
    from hotseat.core.request import BaseRequest


class ReplicaState(Enum):
    """The values are the public state names."""

    UNLOADED = "unloaded"
    LOADING = "loading"
    READY = "ready"
    OFFLOADING = "parking"
    OFFLOADED = "parked"
    RESTORING = "waking"
    UNLOADING = "freeing"


class TransitionKind(StrEnum):
    """The values are public in recordings, metrics and the decision history."""

    LOAD = "load"
    RESTORE = "wake"
    OFFLOAD = "park"
    UNLOAD = "unload"


class TransitionCause(StrEnum):
    """The values are public as the `reason` label of the eviction metric."""

    DEMAND = "demand"
    PREFETCH = "forecast"
    BACKLOG = "backlog"
    CAPACITY = "room"
    OVERCOMMIT = "overdrawn"
    TTL = "ttl"
    USER_REQUEST = "asked"
    RECONFIGURATION = "changed"
    FAILURE = "failed"
    SHUTDOWN = "shutdown"


LEGAL_TRANSITIONS: dict[tuple[ReplicaState, TransitionKind], ReplicaState] = {
    (ReplicaState.UNLOADED, TransitionKind.LOAD): ReplicaState.LOADING,
    (ReplicaState.READY, TransitionKind.OFFLOAD): ReplicaState.OFFLOADING,
    # To a later tier, or to retain less on the device.
    (ReplicaState.OFFLOADED, TransitionKind.OFFLOAD): ReplicaState.OFFLOADING,
    (ReplicaState.OFFLOADED, TransitionKind.RESTORE): ReplicaState.RESTORING,
    (ReplicaState.READY, TransitionKind.RESTORE): ReplicaState.RESTORING,  # with a larger grant
    (ReplicaState.READY, TransitionKind.UNLOAD): ReplicaState.UNLOADING,
    (ReplicaState.OFFLOADED, TransitionKind.UNLOAD): ReplicaState.UNLOADING,
    # A failed transition may leave memory allocated, and only an unload confirms that it is free.
    (ReplicaState.LOADING, TransitionKind.UNLOAD): ReplicaState.UNLOADING,
    (ReplicaState.RESTORING, TransitionKind.UNLOAD): ReplicaState.UNLOADING,
    (ReplicaState.OFFLOADING, TransitionKind.UNLOAD): ReplicaState.UNLOADING,
}


class Termination(NamedTuple):
    cause: TransitionCause
    reason: str


@dataclass(eq=False, slots=True, repr=False)
class Replica:
    """Backends may use it as a key, and read the first group of fields. Only the core writes to it."""

    id: int
    model: ModelSpec
    placement: Placement
    tier: str  # the offload tier that it is in, entering or being restored from
    retained_bytes: int = 0  # of a divisible replica's weights, kept on the device while offloaded
    retained_allocations: frozenset[str] = frozenset()  # the shared allocations that it keeps there too
    granted_bytes: int | None = None  # an elastic replica's device bytes, without shared ones; None: its full size
    state: ReplicaState = ReplicaState.UNLOADED
    target_state: ReplicaState = ReplicaState.UNLOADED  # its state once the current transition has finished

    model_state: ModelState = field(kw_only=True)
    allocation: Allocation = EMPTY_ALLOCATION
    target_allocation: Allocation = EMPTY_ALLOCATION
    leases: dict[LeaseRecord, None] = field(default_factory=dict)
    lease_counts_by_caller: dict[Hashable, int] = field(default_factory=dict)  # each caller uses one slot
    bindings: dict[BaseRequest, None] = field(default_factory=dict)
    termination: Termination | None = None  # set: it unloads once it has no leases and no bindings
    is_lost: bool = False
    is_prefetched: bool = False  # loaded on a prediction, and not requested since
    is_draining: bool = False
    grace_period_end_s: float = 0.0
    grace_period_inputs: tuple[float, int] | None = None  # the idle time and waiter count that it was computed for
    state_since_s: float = 0.0
    idle_since_s: float = 0.0
    priority: int = 0  # of its latest lease
    ttl_s: float | None = None
    affinities: dict[Hashable, None] = field(default_factory=dict)

    @property
    def is_in_transition(self) -> bool:
        return self.state is not self.target_state

    @property
    def is_unused(self) -> bool:
        return not (self.is_in_transition or self.leases or self.bindings)

    @property
    def is_in_exclusive_load(self) -> bool:
        return self.state is ReplicaState.LOADING and self.model.needs_stable_memory

    @property
    def is_load_cancelled(self) -> bool:
        return self.state is ReplicaState.LOADING and self.termination is not None and not self.bindings

    @property
    def is_reservation(self) -> bool:
        return self.model_state.is_reservation

    @property
    def nearest_tier(self) -> str:
        """The offload tier that is closest to the device, of those that it can be in without a restore."""
        return self.tier if self.target_state is ReplicaState.OFFLOADED else self.model.first_tier

    @property
    def state_name(self) -> StateName:
        if self.state is ReplicaState.READY and (self.is_draining or self.termination):
            return "draining"
        return self.state.value

    def is_in_grace_period(self, now_s: float) -> bool:
        return self.state is ReplicaState.READY and not self.leases and now_s < self.grace_period_end_s

    def get_running_leases(self) -> list[LeaseRecord]:
        return [lease for lease in self.leases if lease.is_running]

    def has_slot(self, spec: RequestSpec) -> bool:
        slots, callers = self.model.slots, self.lease_counts_by_caller
        return slots is None or len(callers) < slots or spec.caller_key in callers

    def __repr__(self) -> str:
        return f"<replica {self.id} of {self.model.name}, {self.state.name.lower()}>"
