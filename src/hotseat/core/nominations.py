"""Nominations: the capacity that earlier queues in a cycle count on, and that later queues must not allocate."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from hotseat.core.placement import PlacementPlan, ReplicaDemand
from hotseat.core.replica import Replica
from hotseat.core.request_queue import RequestQueue
from hotseat.core.resources import Allocation, ResourceUsage
from hotseat.core.state import SchedulerState

MAX_DRAINS_PER_CYCLE = 8  # for the oldest starving queues; bounds the cost of a cycle on a large cluster


class Nominations:
    """Lives for one scheduling cycle."""

    def __init__(self, state: SchedulerState) -> None:
        self.replicas: set[Replica] = set()  # not eviction candidates for later queues
        self._state = state
        self._committed: list[Allocation] = []  # whose victims are being evicted
        self._tentative: list[Allocation] = []  # whose victims are still in use
        self._awaited_victims: set[Replica] = set()
        self._draining_devices: set[str] = set()  # one queue at a time drains each
        self._load_count = 0
        self._drain_count = 0

    def commit_plan(self, plan: PlacementPlan) -> None:
        """Reserve the capacity that the evictions for `plan` are freeing."""
        self._committed += [assignment.allocation for assignment in plan.assignments]
        self._load_count += any(assignment.demand.requires_load for assignment in plan.assignments)

    def nominate_plan(self, plan: PlacementPlan, own_replicas: Iterable[Replica]) -> None:
        """Nominate `plan.victims` and the free capacity that `plan` requires, so later queues cannot allocate them."""
        freed = Allocation(
            ResourceUsage(Allocation((victim.before - victim.after).amounts) for victim in plan.victims).used
        )
        for assignment in plan.assignments:
            self._tentative.append(assignment.allocation - freed)
            freed -= assignment.allocation
        self._awaited_victims.update(victim.replica for victim in plan.victims)
        self.replicas.update(self._awaited_victims, own_replicas)
        self._draining_devices |= plan.get_device_names()
        self._drain_count += 1

    def get_usage(self, includes_tentative: bool = True) -> ResourceUsage:
        usage = self._state.resources.target_usage.copy()
        for allocation in self._committed + self._tentative if includes_tentative else self._committed:
            usage.add(allocation)
        return usage

    def may_start_load(self) -> bool:
        return self._state.loading_count + self._load_count < (self._state.machine.max_loading or math.inf)

    def may_start_drain(self) -> bool:
        has_free_device = len(self._draining_devices) < len(self._state.resources.devices)
        return self._drain_count < MAX_DRAINS_PER_CYCLE and has_free_device

    def overlaps_drain(self, plan: PlacementPlan) -> bool:
        return not self._draining_devices.isdisjoint(plan.get_device_names())

    def exclude_draining_devices(self, demand: ReplicaDemand) -> ReplicaDemand:
        if demand.replica or demand.model.replicas or not self._draining_devices:
            return demand
        placements = demand.placements or self._state.resources.get_placements(demand.model.spec)
        return replace(
            demand,
            placements=[placement for placement in placements if placement[0].name not in self._draining_devices],
        )

    def is_exempt(self, queue: RequestQueue) -> bool:
        """An earlier queue may be waiting for this queue's leases or bindings, and then must not delay it."""
        if queue.is_urgent:
            return True
        held = queue.head.bindings or queue.paused_replicas
        return bool(held) and any(victim.bindings or victim in held for victim in self._awaited_victims)
