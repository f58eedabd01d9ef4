"""Learns the order in which a model's units are called, and chooses which blocks stay resident and which come next."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Protocol

# One unit computes while the next is uploaded and the previous one is checked for modifications.
WINDOW_UNIT_COUNT = 3


class ScheduledUnit(Protocol):
    @property
    def component(self) -> str: ...


class ScheduledBlock(Protocol):
    @property
    def size_bytes(self) -> int: ...


class StreamSchedule[Unit: ScheduledUnit, Block: ScheduledBlock]:
    """A wrong prediction only costs time. Until a unit is called, it is assumed to follow the tree order."""

    def __init__(self, blocks_by_unit: Mapping[Unit, Sequence[Block]], capacity_bytes: int) -> None:
        self.resident_blocks: set[Block] = set()  # while the current component runs
        self._blocks_by_unit = blocks_by_unit
        self._capacity_bytes = capacity_bytes
        self._tree_indices = {unit: index for index, unit in enumerate(blocks_by_unit)}
        units_by_component: dict[str, list[Unit]] = {}
        for unit in blocks_by_unit:
            units_by_component.setdefault(unit.component, []).append(unit)
        self._first_units = [units[0] for units in units_by_component.values()]
        self._successors = {a: b for units in units_by_component.values() for a, b in _pair_cyclically(units)}
        self._next_component_units = {a.component: b for a, b in _pair_cyclically(self._first_units)}
        self._last_units: dict[str, Unit] = {}  # by component
        self._current_unit: Unit | None = None
        self._called_units: set[Unit] = set()  # since the last plan
        self._has_new_order = False
        self._missing_blocks: deque[Block] | None = None  # None: the current component streams
        self._plan_component(self._first_units[0])

    def count_streamed_bytes(self) -> int:
        """Return the most that one forward pass of a component transfers."""
        groups_by_component = (self._group_blocks(unit) for unit in self._first_units)
        return max(
            sum(map(_count_bytes, groups)) - _count_bytes(select_resident_blocks(groups, self._capacity_bytes))
            for groups in groups_by_component
        )

    def record_call(self, unit: Unit) -> None:
        previous, self._current_unit = self._current_unit, unit
        if previous is unit:
            return
        last, self._last_units[unit.component] = self._last_units.get(unit.component), unit
        if last and last is not unit and self._successors[last] is not unit:
            self._successors[last], self._has_new_order = unit, True
        if previous and previous.component != unit.component:
            self._next_component_units[previous.component] = unit
        has_completed_pass = unit in self._called_units
        if not previous or previous.component != unit.component or (self._has_new_order and has_completed_pass):
            self._plan_component(unit)
        self._called_units.add(unit)

    def iterate_upcoming_blocks(self) -> Iterator[Block]:
        """Yield the blocks to prefetch, the most urgent first. Stop iterating at one that does not fit."""
        if self._missing_blocks is not None:
            while self._missing_blocks:
                yield self._missing_blocks[0]
                self._missing_blocks.popleft()
        else:
            unit = self._successors[self._current_unit] if self._current_unit else self._first_units[0]
            for upcoming in self._follow_successors(unit):
                yield from self._blocks_by_unit[upcoming]

    def _plan_component(self, unit: Unit) -> None:
        self._called_units.clear()
        self._has_new_order = False
        groups = self._group_blocks(unit)
        planned = select_resident_blocks(groups, self._capacity_bytes)
        self._missing_blocks = None
        if len(planned) == sum(map(len, groups)):
            free_bytes = self._capacity_bytes - _count_bytes(planned)
            next_unit = self._next_component_units[unit.component]
            next_groups = self._group_blocks(next_unit) if next_unit.component != unit.component else []
            for block in select_resident_blocks(next_groups, self._capacity_bytes):
                if (free_bytes := free_bytes - block.size_bytes) >= 0:
                    planned.append(block)
            self._missing_blocks = deque(planned)
        self.resident_blocks = set(planned)

    def _group_blocks(self, unit: Unit) -> list[list[Block]]:
        """Return the blocks of each unit in the pass that contains `unit`. A tied block counts for its first unit."""
        units = list(self._follow_successors(unit))
        start = units.index(min(units, key=self._tree_indices.__getitem__))  # the same for any unit of the pass
        groups, seen = [], set[Block]()
        for each in units[start:] + units[:start]:
            groups.append([block for block in self._blocks_by_unit[each] if block not in seen])
            seen.update(groups[-1])
        return groups

    def _follow_successors(self, unit: Unit) -> Iterator[Unit]:
        visited = set()
        while unit not in visited:
            visited.add(unit)
            yield unit
            unit = self._successors[unit]


def select_resident_blocks[Block: ScheduledBlock](
    groups: Sequence[Sequence[Block]], capacity_bytes: int
) -> list[Block]:
    """Return evenly spaced groups that fit beside the window through which the others stream.

    Unusually large groups, such as an embedding, stay resident if that takes less memory than a window of their size.
    """
    sizes = [_count_bytes(group) for group in groups]
    if sum(sizes) <= capacity_bytes:
        return [block for group in groups for block in group]
    for window_count in range(WINDOW_UNIT_COUNT, 0, -1):
        reserved_bytes, max_streamed_bytes = min(
            (sum(size for size in sizes if size > limit) + window_count * limit, limit) for limit in set(sizes) - {0}
        )
        if reserved_bytes <= capacity_bytes:
            break
    else:
        return []
    resident_share = (capacity_bytes - reserved_bytes) / sum(size for size in sizes if size <= max_streamed_bytes)
    resident: list[Block] = []
    credit_bytes = 0.0
    for group, size in zip(groups, sizes, strict=True):
        credit_bytes += size if size > max_streamed_bytes else size * resident_share
        if credit_bytes >= size:
            credit_bytes -= size
            resident += group
    return resident


def _count_bytes(blocks: Iterable[ScheduledBlock]) -> int:
    return sum(block.size_bytes for block in blocks)


def _pair_cyclically[T](items: list[T]) -> Iterable[tuple[T, T]]:
    return pairwise([*items, items[0]])
