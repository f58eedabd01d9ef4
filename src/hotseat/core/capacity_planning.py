"""Static questions about an empty machine, answered by the scheduler's own placement: what fits, alone or together."""

import math
from collections.abc import Hashable, Iterator, Sequence

from msgspec.structs import replace

from hotseat.core.colocation import GroupRules, ModelGroup
from hotseat.core.feasibility import build_too_large_error
from hotseat.core.model_state import ModelState
from hotseat.core.placement import ReplicaDemand, plan_placement
from hotseat.core.resources import ResourceTracker, ResourceUsage
from hotseat.core.specs import DEVICE, MachineSpec, ModelSpec
from hotseat.core.stats import ModelStats, WorkloadStats
from hotseat.core.victims import CandidateIndex
from hotseat.errors import ModelTooLarge


def find_unschedulable_models(machine: MachineSpec, specs: Sequence[ModelSpec]) -> dict[str, ModelTooLarge]:
    """Return, for each model that can never be loaded, the error that a request for it would get."""
    resources = ResourceTracker(machine)
    return {
        demand.model.spec.name: build_too_large_error(resources, demand.model.spec.name, [demand.model])
        for demand in _build_demands(specs)
        if not plan_placement(resources, ResourceUsage(), [demand], CandidateIndex())
    }


def find_colocatable_sets(machine: MachineSpec, specs: Sequence[ModelSpec]) -> Iterator[list[str]]:
    """Yield maximal sets of several models that can be resident together, until every such pair is in one.

    There can be exponentially many maximal sets, so they are not all listed.
    """
    planner = _ColocationPlanner(machine, specs)
    partners: dict[str, set[str]] = {name: {name} for name in planner.solo_usages}
    for first, first_usage in planner.solo_usages.items():
        candidates = planner.list_candidates(first)
        if not (candidates and planner.has_capacity_for_any(first_usage, [first])):
            continue
        rejected_bytes: dict[int, int] = {}
        for second in candidates:
            if second not in partners[first] and (
                usage := planner.add_member(first_usage, [first], second, rejected_bytes)
            ):
                members = planner.extend_to_maximal_set(usage, [first, second])
                for member in members:
                    partners[member].update(members)
                yield sorted(members)


class _ColocationPlanner:
    """Plans few of the possible pairs: if a model does not fit, neither does a larger one of its resource class."""

    def __init__(self, machine: MachineSpec, specs: Sequence[ModelSpec]) -> None:
        self._rules = machine.colocation_rules
        self._resources = ResourceTracker(replace(machine, colocation_rules=None))
        self._demands = {demand.model.spec.name: demand for demand in _build_demands(specs)}
        self._sizes = {name: demand.model.get_device_bytes() for name, demand in self._demands.items()}
        self.solo_usages = {
            name: usage for name in self._demands if (usage := self._plan_usage(ResourceUsage(), [name]))
        }
        self._candidates_by_group: dict[ModelGroup, list[str]] = {}
        class_ids: dict[Hashable, int] = {}
        self._class_ids = {spec.name: class_ids.setdefault(_get_resource_class(spec), len(class_ids)) for spec in specs}
        largest_first = sorted(self.solo_usages, key=self._sizes.__getitem__, reverse=True)
        self._smallest_by_class = {self._class_ids[name]: name for name in largest_first}

    def list_candidates(self, resident: str) -> list[str]:
        """Return a superset of the models that the rules admit beside `resident`. One group's members share it."""
        if not isinstance(rules := self._rules, GroupRules):
            return list(self.solo_usages)
        group, residents = rules.groups_by_model.get(resident, rules.default_group), frozenset([resident])
        if group not in self._candidates_by_group:
            admitted = (name for name in self.solo_usages if residents in rules.get_compatible_sets(name, residents))
            self._candidates_by_group[group] = [name for name in admitted if name != resident or not group.swap]
        return self._candidates_by_group[group]

    def has_capacity_for_any(self, usage: ResourceUsage, members: list[str]) -> bool:
        return any(self._plan_usage_with_model(usage, members, name) for name in self._smallest_by_class.values())

    def extend_to_maximal_set(self, usage: ResourceUsage, pair: list[str]) -> list[str]:
        members = pair.copy()
        rejected_bytes: dict[int, int] = {}
        for name in self.solo_usages:
            if name not in pair and (extended := self.add_member(usage, members, name, rejected_bytes)):
                usage = extended
                members.append(name)
        return members

    def add_member(
        self, usage: ResourceUsage, members: list[str], name: str, rejected_bytes: dict[int, int]
    ) -> ResourceUsage | None:
        """Return the usage with `name` added. `rejected_bytes` records each class's smallest size that did not fit."""
        class_id, size_bytes = self._class_ids[name], self._sizes[name]
        if size_bytes >= rejected_bytes.get(class_id, math.inf):
            return None
        if self._rules and (residents := frozenset(members)) not in self._rules.get_compatible_sets(name, residents):
            return None
        if not (extended := self._plan_usage_with_model(usage, members, name)):
            rejected_bytes[class_id] = size_bytes
        return extended

    def _plan_usage_with_model(self, usage: ResourceUsage, members: list[str], name: str) -> ResourceUsage | None:
        if (extended := self._plan_usage(usage, [name])) or len(self._resources.devices) == 1:
            return extended
        # The members may fit with it if they are on other devices.
        return self._plan_usage(ResourceUsage(), sorted([*members, name], key=self._sizes.__getitem__, reverse=True))

    def _plan_usage(self, base_usage: ResourceUsage, names: Sequence[str]) -> ResourceUsage | None:
        plan = plan_placement(self._resources, base_usage, [self._demands[name] for name in names], CandidateIndex())
        return plan.final_usage if plan else None


def _get_resource_class(spec: ModelSpec) -> Hashable:
    """Return a value that is equal for models whose requirements differ only in their device size."""
    other_resources = frozenset(item for item in spec.resources.items() if item[0] != DEVICE)
    return other_resources, frozenset(spec.shared_bytes.items()), spec.devices, spec.device_count


def _build_demands(specs: Sequence[ModelSpec]) -> list[ReplicaDemand]:
    workload = WorkloadStats()
    models = (ModelState(spec, ModelStats(workload, spec.learned_stats), uses_min_size=True) for spec in specs)
    return [ReplicaDemand(model, None) for model in models]
