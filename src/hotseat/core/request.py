"""Requests, and the leases that they are granted."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from enum import Enum, auto
from typing import TYPE_CHECKING, Self

from msgspec import Struct

from hotseat.errors import Error

if TYPE_CHECKING:
    from hotseat.core.replica import Replica
    from hotseat.core.request_queue import RequestQueue


class RequestSpec(Struct, frozen=True):
    """What a caller asks for."""

    models: tuple[str, ...] = ()  # empty for a reservation
    priority: int | None = None  # None: the highest priority among its models
    owner: Hashable = None  # one owner's leases do not exclude each other, and can deadlock; None: no owner
    caller: Hashable = None  # one thread or task of the owner; its leases share a slot and pause together
    is_detached: bool = False  # the owner does not wait for it, unless `RequestAwaited` says so
    memory_bytes: int = 0  # reserved in addition to its models
    devices: tuple[str, ...] = ()  # where `memory_bytes` may be reserved; empty: any device
    is_exclusive: bool = False
    is_preemptible: bool = False  # the holder may yield its lease
    can_offload_memory: bool = False  # the holder frees `memory_bytes` before it yields
    is_reclaimable: bool = False  # its lease is preempted by a request of any priority
    label: str = ""
    affinity: Hashable = None  # prefer the replica that last served the same value
    ttl_s: float | None = None  # overrides the model's TTL for the idle period that follows the lease

    @property
    def name(self) -> str:
        """The name used in logs and errors, so it never contains a control character."""
        label = self.label if self.label.isprintable() else repr(self.label)
        return label or " + ".join(self.models) or "a reservation"

    @property
    def caller_key(self) -> Hashable:
        """Equal for the requests of one caller; None for a request with no caller."""
        return None if self.caller is None else (self.owner, self.caller)


class LeaseState(Enum):
    RUNNING = auto()
    PAUSED = auto()
    ENDED = auto()


class LeaseRecord(Struct, eq=False):
    """The permission to use replicas until the request is released. Only the core writes to it."""

    spec: RequestSpec
    replicas: tuple[Replica, ...] = ()  # in the order of `spec.models`, then the one for `spec.memory_bytes`
    priority: int = 0
    granted_at_s: float = 0.0
    uses_slot: bool = True  # False for background work and idle connections
    is_service: bool = False
    id: int = 0  # in order of grant
    state: LeaseState = LeaseState.RUNNING
    has_run_slot: bool = True  # until `RunSlotReleased`
    is_blocking: bool = False  # it delays a starving or higher-priority request, an unload or a shutdown
    preemptor: str | None = None  # while preemption is requested: the name of the request to yield to
    preemption_requested_at_s: float = 0.0
    preemptible_at_s: float = 0.0

    @property
    def is_running(self) -> bool:
        return self.state is LeaseState.RUNNING

    @property
    def uses_run_slot(self) -> bool:
        """Whether `max_running` and exclusivity apply to it now."""
        return self.has_run_slot and self.state is LeaseState.RUNNING

    @property
    def is_paused(self) -> bool:
        return self.state is LeaseState.PAUSED

    @property
    def caller_key(self) -> Hashable:
        """Equal for the leases of one caller. A lease with no caller is its own."""
        return self.spec.caller_key or self

    def __repr__(self) -> str:
        return f"<{self.state.name.lower()} lease on {self.spec.name}>"


class RequestState(Enum):
    NEW = auto()
    WAITING = auto()
    GRANTED = auto()
    ENDED = auto()


class BaseRequest(Struct, eq=False):
    """Anything that waits in a `RequestQueue`. An interface sets the first two fields and only reads the others."""

    spec: RequestSpec = RequestSpec()
    # Called outside the lock, on any thread, when a request that waited is granted, when a request ends by the
    # scheduler's decision or gets an error, and when its lease's `preemptor` or `is_blocking` changes.
    on_update: Callable[[Self], object] | None = None

    state: RequestState = RequestState.NEW
    error: Error | None = None  # on a granted request: a replica was lost, and the request must still be released
    priority: int = 0  # in effect, after defaults and priority inheritance
    arrived_at_s: float = 0.0
    queue: RequestQueue | None = None
    bindings: tuple[Replica, ...] = ()  # the replicas that are kept for it until it is granted
    caused_load: bool = False

    def __repr__(self) -> str:
        return f"<{self.state.name.lower()} {type(self).__name__} for {self.spec.name}>"


class Request(BaseRequest, eq=False):
    """A request for a lease."""

    lease: LeaseRecord | None = None  # set at the grant, and kept after the release

    def get_lease(self) -> LeaseRecord:
        assert self.lease, f"{self} has not been granted"
        return self.lease


class ResumeRequest(BaseRequest, eq=False):
    """The wait of a holder that has yielded. It ends without an error when the holder's leases run again."""

    paused_leases: tuple[LeaseRecord, ...] = ()  # empty if preemption was no longer requested
    replicas: tuple[Replica, ...] = ()  # that must be ready before they resume
