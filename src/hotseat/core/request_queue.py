"""Equivalent requests wait in one queue. Decisions examine only its head, so its length costs nothing."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from hotseat.core.model_state import ModelState
from hotseat.core.replica import Replica
from hotseat.core.request import BaseRequest, LeaseRecord, ResumeRequest


class BlockKind(Enum):
    CAPACITY = auto()  # `replicas` are the victims, if any were found
    TRANSITION = auto()  # `replicas` are in transition
    LOAD_LIMIT = auto()
    SLOTS = auto()  # `replicas` have no free slot
    CONCURRENCY_LIMIT = auto()  # `leases` conflict with it; if there are none, `max_running` is reached
    EARLIER_REQUEST = auto()  # `requests` are served first
    PENDING_RESUME = auto()  # `requests` resume first


class BlockReason(Struct, frozen=True):
    """Why the head of a queue is still waiting."""

    kind: BlockKind
    replicas: Sequence[Replica] = ()
    leases: Sequence[LeaseRecord] = ()
    requests: Sequence[BaseRequest] = ()


NO_CAPACITY = BlockReason(BlockKind.CAPACITY)


class QueueGroup(NamedTuple):
    """Queues that compete for the same replicas, so that the first few in order stand for all."""

    models: tuple[str, ...]
    is_nested: bool
    is_exclusive: bool


@dataclass(eq=False, slots=True, repr=False)
class RequestQueue:
    key: Hashable
    head: BaseRequest
    models: tuple[ModelState, ...]  # with one for reserved memory; empty for a `ResumeRequest`
    is_nested: bool  # the owner holds a lease while it waits
    paused_leases: tuple[LeaseRecord, ...] = ()  # those of its `ResumeRequest`, which is then its only request
    requests: OrderedDict[BaseRequest, None] = field(default_factory=OrderedDict)
    block_reason: BlockReason = field(default=NO_CAPACITY)
    sort_key: tuple[float, ...] = ()
    starvation_timeout_s: float = 0.0
    is_awaiting_eviction: bool = False  # its victims are being evicted, so what they free is its own
    is_starving: bool = False
    is_priority_boosted: bool = False  # it has starved long enough to precede higher priorities
    is_urgent: bool = False  # its owner holds something that other requests may be waiting for
    is_blocked_by_holders: bool = False  # a paused holder that cannot resume until another waiting holder has ended
    partial_models: tuple[ModelState, ...] = ()  # elastic models that it cannot have at their full sizes
    fail_at_s: float | None = None  # set while it is unschedulable
    feasibility_version: int = -1  # the `sizes_version` for which `fail_at_s` was computed
    group: QueueGroup = field(init=False)

    def __post_init__(self) -> None:
        self.group = QueueGroup(self.head.spec.models, self.is_nested, self.head.spec.is_exclusive)

    @property
    def paused_replicas(self) -> tuple[Replica, ...]:
        return self.head.replicas if isinstance(self.head, ResumeRequest) else ()

    @property
    def lacks_capacity(self) -> bool:
        return self.block_reason.kind in (BlockKind.CAPACITY, BlockKind.LOAD_LIMIT) and not self.is_awaiting_eviction
