"""Placement: the devices for the replicas that a request needs, and the victims to evict for them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from hotseat.core.model_state import ModelState
from hotseat.core.replica import Replica, ReplicaState, TransitionCause, TransitionKind
from hotseat.core.resources import Allocation, Resident, ResourceTracker, ResourceUsage
from hotseat.core.specs import REPLICAS, WORKERS, ModelSpec, Placement
from hotseat.core.state import SchedulerState
from hotseat.core.victims import CandidateIndex, EvictionCandidate, get_victims_cost, select_victims

MAX_SEARCH_STEPS = 2000  # bounds the backtracking, which is exponential in the number of models in one plan


class ReplicaDemand(Struct, frozen=True):
    """A replica that must reach `target_state`."""

    model: ModelState
    replica: Replica | None  # None: a new one
    target_state: ReplicaState = ReplicaState.READY
    placements: Sequence[Placement] | None = None  # None: any that the model allows
    granted_bytes: int | None = None  # None: the model's full size

    @property
    def spec(self) -> ModelSpec:
        return self.replica.model if self.replica else self.model.spec

    @property
    def is_satisfied(self) -> bool:
        return self.replica is not None and self.replica.target_state in (self.target_state, ReplicaState.READY)

    @property
    def requires_load(self) -> bool:
        return not (self.replica or self.model.is_reservation)


class Assignment(NamedTuple):
    demand: ReplicaDemand
    placement: Placement
    allocation: Allocation  # in addition to what the replica has


class PlacementPlan(Struct, frozen=True):
    assignments: list[Assignment]
    victims: list[EvictionCandidate]
    final_usage: ResourceUsage

    def get_device_names(self) -> set[str]:
        return {device.name for assignment in self.assignments for device in assignment.placement}


def build_demand(model: ModelState, replica: Replica | None) -> ReplicaDemand:
    """Return the next step towards a ready replica of `model`."""
    loads_offloaded = replica is None and model.spec.loads_offloaded
    return ReplicaDemand(model, replica, ReplicaState.OFFLOADED if loads_offloaded else ReplicaState.READY)


def plan_placement(
    resources: ResourceTracker, usage: ResourceUsage, demands: Sequence[ReplicaDemand], candidates: CandidateIndex
) -> PlacementPlan | None:
    """Return the cheapest plan found that fits every demand into `usage`, by depth-first search."""
    pending = [demand for demand in demands if not demand.is_satisfied]
    stack = [iter([PlacementPlan([], [], usage)])]
    for _ in range(MAX_SEARCH_STEPS + len(pending)):
        if not stack:
            break
        if (plan := next(stack[-1], None)) is None:
            stack.pop()
        elif len(plan.assignments) == len(pending):
            return plan
        else:
            stack.append(_extend_plan(resources, plan, pending[len(plan.assignments)], demands, candidates))
    return None


def describe_eviction(resources: ResourceTracker, plan: PlacementPlan, name: str) -> str:
    """Return why the victims of `plan` are evicted for the request or model `name`."""
    usage = resources.target_usage
    for assignment in plan.assignments:
        conflict_sets = resources.get_conflict_sets(usage, assignment.allocation)
        conflicts = frozenset[Resident]().union(*conflict_sets)
        if all(conflict_sets) and all(victim.before.resident in conflicts for victim in plan.victims):
            return f"the colocation rules do not allow it beside {name}"
        shortfall = list(resources.get_shortfall(usage, assignment.allocation))
        if [resource.rpartition("/")[2] for resource in shortfall] == [REPLICAS]:
            return f"{name} would exceed the limit of {resources.capacity[shortfall[0]]} on loaded models"
    return f"to free capacity for {name}"


def start_plan(state: SchedulerState, plan: PlacementPlan, cause: TransitionCause, reason: str) -> list[Replica] | None:
    """Start all of the plan's loads and restores, or return None while their memory is not yet confirmed free."""
    usage = state.resources.current_usage.copy()
    for demand, _, allocation in plan.assignments:
        if (demand.replica and demand.replica.is_in_transition) or not state.resources.can_allocate(usage, allocation):
            return None
        usage.add(allocation)
    replicas = []
    for demand, placement, _ in plan.assignments:
        replica = demand.replica or state.create_replica(demand.model, placement)
        kind = TransitionKind.RESTORE if demand.replica else TransitionKind.LOAD
        state.set_grant(replica, demand.granted_bytes)
        state.start_transition(replica, kind, cause, reason)
        replicas.append(replica)
    return replicas


def _extend_plan(
    resources: ResourceTracker,
    plan: PlacementPlan,
    demand: ReplicaDemand,
    demands: Sequence[ReplicaDemand],
    candidates: CandidateIndex,
) -> Iterator[PlacementPlan]:
    """Yield `plan` extended by each feasible placement of `demand`, the best first."""
    protected_replicas, usage = {demand.replica for demand in demands}, plan.final_usage
    options = []
    for placement in _get_placements(resources, demand, demands[0], plan):
        allocation = get_additional_allocation(resources, demand, placement)
        victims = select_victims(resources, usage, allocation, candidates, protected_replicas, plan.victims)
        if victims is not None:
            device = placement[0].name
            free_bytes = resources.get_free_capacity(usage, device)
            score = get_victims_cost(victims), device != demand.model.last_device, -free_bytes
            options.append((score, Assignment(demand, placement, allocation), victims))
    for _, assignment, victims in sorted(options, key=lambda option: option[0]):
        final_usage = usage.copy()
        for victim in victims:
            final_usage.replace(victim.before, victim.after)
        final_usage.add(assignment.allocation)
        yield PlacementPlan([*plan.assignments, assignment], plan.victims + victims, final_usage)


def get_additional_allocation(resources: ResourceTracker, demand: ReplicaDemand, placement: Placement) -> Allocation:
    replica, spec = demand.replica, demand.spec
    if demand.target_state is ReplicaState.OFFLOADED:
        return resources.get_offloaded_allocation(spec, placement, spec.first_tier)
    device_bytes = demand.model.get_device_bytes(spec) if demand.granted_bytes is None else demand.granted_bytes
    allocation = resources.get_resident_allocation(spec, placement, device_bytes)
    return allocation - replica.target_allocation if replica else allocation


def _get_placements(
    resources: ResourceTracker, demand: ReplicaDemand, first_demand: ReplicaDemand, plan: PlacementPlan
) -> Sequence[Placement]:
    model = demand.model
    if demand.replica:
        return [demand.replica.placement]
    if model.is_reservation and demand is not first_demand:  # a job's additional memory is on its model's devices
        return [first_demand.replica.placement if first_demand.replica else plan.assignments[0].placement]
    if demand.placements is not None:
        return demand.placements
    placements = resources.get_placements(model.spec)
    if model.replicas and not model.is_reservation and WORKERS not in model.spec.resources:
        # A second replica on the same device would only compete with the first.
        occupied = {device.name for device in itertools.chain(*(replica.placement for replica in model.replicas))}
        return [placement for placement in placements if occupied.isdisjoint(device.name for device in placement)]
    return placements
