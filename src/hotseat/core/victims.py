"""Victim selection: the cheapest set of eviction candidates that makes an allocation fit."""

from collections.abc import Container, Iterable, Sequence
from enum import IntEnum

from msgspec import Struct

from hotseat.core.replica import Replica
from hotseat.core.resources import EMPTY_ALLOCATION, Allocation, Resident, ResourceTracker, ResourceUsage


class EvictionClass(IntEnum):
    """How soon, and with how much disruption, a replica can be evicted. A lower class wins at any cost."""

    IDLE = 0
    CACHE = 1  # it makes the reload of every idle victim cheaper, so those go first
    DEMANDED = 2  # idle, but a request is waiting for it
    DRAINING = 3
    BUSY = 4
    DEFERRED = 5  # in transition, bound to a request, or in its time slice
    STALLED = 6  # bound to a request that cannot run before the one that needs the capacity
    INDEFINITE = 7  # under a reservation or a long-running lease

    @property
    def is_immediate(self) -> bool:
        return self <= EvictionClass.DEMANDED or self is EvictionClass.STALLED


class EvictionCandidate(Struct, frozen=True, eq=False):
    """A replica whose allocation could shrink from `before` to `after`."""

    replica: Replica
    eviction_class: EvictionClass
    cost: float
    before: Allocation
    after: Allocation = EMPTY_ALLOCATION

    def get_sort_key(self) -> tuple[int, float]:
        return self.eviction_class, self.cost


class CandidateIndex:
    """Eviction candidates, indexed by what they would free."""

    def __init__(self, candidates: Iterable[EvictionCandidate] = ()) -> None:
        self.by_resource: dict[str, list[EvictionCandidate]] = {}
        self.by_resident: dict[Resident, list[EvictionCandidate]] = {}
        self.max_freed: dict[str, int] = {}  # an upper bound for each resource
        for candidate in candidates:
            before = candidate.before
            for resource in {*before.amounts, *(shared.resource for shared in before.shared)}:
                if (freed := before.get_amount(resource) - candidate.after.get_amount(resource)) > 0:
                    self.by_resource.setdefault(resource, []).append(candidate)
                    self.max_freed[resource] = self.max_freed.get(resource, 0) + freed
            if before.resident:
                self.by_resident.setdefault(before.resident, []).append(candidate)


def get_victims_cost(victims: Sequence[EvictionCandidate]) -> tuple[int, float]:
    """Return the highest eviction class and the total cost, to be compared in that order."""
    return max((victim.eviction_class for victim in victims), default=-1), sum(victim.cost for victim in victims)


def select_victims(
    resources: ResourceTracker,
    usage: ResourceUsage,
    allocation: Allocation,
    candidates: CandidateIndex,
    protected_replicas: Container[Replica | None],
    earlier_victims: Sequence[EvictionCandidate],
) -> list[EvictionCandidate] | None:
    """Return victims whose eviction lets `allocation` fit into `usage`, or None if there are none.

    Two greedy passes, by cost and by cost per unit freed, approximate a search over all subsets.
    """
    shortfall = resources.get_shortfall(usage, allocation)
    if any(candidates.max_freed.get(resource, 0) < missing for resource, missing in shortfall.items()):
        return None

    def filter_eligible(found: Iterable[EvictionCandidate]) -> list[EvictionCandidate]:
        return [
            candidate
            for candidate in found
            if candidate.replica not in protected_replicas and candidate not in earlier_victims
        ]

    def get_cost_per_coverage(candidate: EvictionCandidate) -> tuple[int, float]:
        coverage = sum(min(candidate.before.get_amount(name) / missing, 1) for name, missing in shortfall.items())
        return candidate.eviction_class, candidate.cost / coverage

    useful = filter_eligible(
        dict.fromkeys(candidate for resource in shortfall for candidate in candidates.by_resource[resource])
    )
    orders = [sorted(useful, key=EvictionCandidate.get_sort_key)]
    if len(useful) > 1:
        orders.append(sorted(useful, key=get_cost_per_coverage))
    solutions = []
    for conflicts in resources.get_conflict_sets(usage, allocation):
        required = filter_eligible(
            candidate for resident in conflicts for candidate in candidates.by_resident.get(resident, ())
        )
        if len(required) >= sum(usage.resident_counts[resident] for resident in conflicts):
            for order in orders:
                if (victims := _select_greedily(resources, usage, allocation, required, order)) is not None:
                    solutions.append(victims)
    return min(solutions, key=get_victims_cost, default=None)


def _select_greedily(
    resources: ResourceTracker,
    usage: ResourceUsage,
    allocation: Allocation,
    required: list[EvictionCandidate],
    order: list[EvictionCandidate],
) -> list[EvictionCandidate] | None:
    """Take candidates in `order` until `allocation` fits, then reprieve the costliest ones that are not needed.

    `usage` is modified and then restored, because a copy for each placement would dominate on a large cluster.
    """
    selected: list[EvictionCandidate] = []
    for candidate in required:
        usage.replace(candidate.before, candidate.after)
    for candidate in order:
        if not resources.get_shortfall(usage, allocation):
            break
        if candidate not in required:
            usage.replace(candidate.before, candidate.after)
            selected.append(candidate)
    fits = not resources.get_shortfall(usage, allocation)
    victims = list(required)
    for candidate in sorted(selected, key=EvictionCandidate.get_sort_key, reverse=True):
        usage.replace(candidate.after, candidate.before)
        if fits and resources.get_shortfall(usage, allocation):
            usage.replace(candidate.before, candidate.after)
            victims.append(candidate)
    for victim in victims:
        usage.replace(victim.after, victim.before)
    return victims if fits else None
