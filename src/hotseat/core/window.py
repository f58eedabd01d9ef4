"""The scheduling window: the queues that a cycle examines, so that its cost does not grow with the number of queues.

Up to `MAX_UNWINDOWED_QUEUES`, every queue is active. Beyond that, the first few in scheduling order stay active for
each kind of block reason, and the others are deferred. A deferred queue is activated when the queues before it leave,
when something happens to its model, and by a periodic sweep, which re-examines every deferred queue in turn.
"""

import heapq
import itertools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from hotseat.core.request_queue import BlockKind, QueueGroup, RequestQueue

MAX_UNWINDOWED_QUEUES = 24
ACTIVE_PER_BLOCK_KIND = 6
ACTIVE_PER_GROUP = 2
SWEEP_BATCH_SIZE = 32
SWEEP_INTERVAL_S = 0.05


class _HeapEntry[T](NamedTuple):
    sort_key: tuple[float, ...]  # as of the deferral
    sequence_number: int
    item: T


class SchedulingWindow:
    """Every group with deferred queues has an active queue, or an entry in `_groups_by_block_kind`."""

    def __init__(self) -> None:
        self.active: dict[RequestQueue, None] = {}
        self.deferred: OrderedDict[RequestQueue, int] = OrderedDict()  # in sweep order, with its live entry's number
        self.is_sweep_needed = False  # the state has changed since the current sweep began
        self.next_batch_at_s = 0.0
        self._unswept_count = 0
        self._queues_by_group: dict[QueueGroup, list[_HeapEntry[RequestQueue]]] = defaultdict(list)
        self._groups_by_block_kind: dict[BlockKind, list[_HeapEntry[QueueGroup]]] = defaultdict(list)
        self._sequence_numbers = itertools.count()

    @property
    def is_sweeping(self) -> bool:
        return bool(self.deferred) and (self._unswept_count > 0 or self.is_sweep_needed)

    def activate(self, queue: RequestQueue) -> None:
        self.active[queue] = None
        self._remove_deferred_queue(queue)

    def remove(self, queue: RequestQueue) -> None:
        """Remove an empty queue, and activate its successor."""
        if queue in self.active:
            del self.active[queue]
            self._activate_first_queue(queue.group)
        else:
            self._remove_deferred_queue(queue)

    def activate_model(self, name: str) -> None:
        """Activate the first deferred queue of each group that requests only this model."""
        for is_nested, is_exclusive in itertools.product((False, True), repeat=2) if self.deferred else ():
            self._activate_first_queue(QueueGroup((name,), is_nested, is_exclusive))

    def activate_first_deferred_groups(self) -> None:
        """Activate the first deferred group of each block kind, which may by now precede the active ones."""
        if len(self.active) + len(self.deferred) <= MAX_UNWINDOWED_QUEUES:
            self.activate_all()
        for kind in list(self._groups_by_block_kind):
            self._activate_first_group(kind)

    def activate_deferred_groups(self, device_count: int) -> bool:
        """Activate deferred groups for each block kind with too few active queues. Return whether there were any."""
        if not self.deferred:
            return False
        active_count = len(self.active)
        counts = Counter(queue.block_reason.kind for queue in self.active)
        for kind in list(self._groups_by_block_kind):
            for _ in range(_get_limit(device_count) - counts[kind]):
                self._activate_first_group(kind)
        return len(self.active) > active_count

    def trim(self, device_count: int, pinned: Iterable[RequestQueue]) -> None:
        """Defer the active queues that are beyond the limits, except `pinned`."""
        if len(self.active) <= MAX_UNWINDOWED_QUEUES and not self.deferred:
            return
        pinned = set(pinned)
        group_counts = Counter(queue.group for queue in pinned)
        kind_counts: Counter[BlockKind] = Counter()
        deferred_groups = set()
        for queue in sorted((queue for queue in self.active if queue not in pinned), key=lambda queue: queue.sort_key):
            group, kind = queue.group, queue.block_reason.kind
            if group_counts[group] < ACTIVE_PER_GROUP and kind_counts[kind] < _get_limit(device_count):
                group_counts[group] += 1
                kind_counts[kind] += 1
                continue
            del self.active[queue]
            number = self.deferred[queue] = next(self._sequence_numbers)
            heapq.heappush(self._queues_by_group[group], _HeapEntry(queue.sort_key, number, queue))
            if not group_counts[group] and group not in deferred_groups:
                deferred_groups.add(group)
                heapq.heappush(self._groups_by_block_kind[kind], _HeapEntry(queue.sort_key, number, group))

    def advance_sweep(self, now_s: float) -> bool:
        """Activate the sweep's next batch, if that is due. Return whether it was the last."""
        if not self.is_sweeping or now_s < self.next_batch_at_s:
            return False
        self.next_batch_at_s = now_s + SWEEP_INTERVAL_S
        if self._unswept_count <= 0:
            self._unswept_count, self.is_sweep_needed = len(self.deferred), False
        self._unswept_count -= SWEEP_BATCH_SIZE
        for queue in list(itertools.islice(self.deferred, SWEEP_BATCH_SIZE)):
            self.activate(queue)
        return self._unswept_count <= 0

    def activate_all(self) -> None:
        for queue in list(self.deferred):
            self.activate(queue)

    def _remove_deferred_queue(self, queue: RequestQueue) -> None:
        """Heap entries are deleted lazily, and all at once when no queue is deferred, as after each sweep."""
        if self.deferred.pop(queue, None) is not None and not self.deferred:
            self._queues_by_group.clear()
            self._groups_by_block_kind.clear()

    def _activate_first_queue(self, group: QueueGroup) -> bool:
        heap = self._queues_by_group.get(group)
        while heap:
            _, number, queue = heapq.heappop(heap)
            if self.deferred.get(queue) == number:
                self.activate(queue)
                return True
        return False

    def _activate_first_group(self, kind: BlockKind) -> None:
        heap = self._groups_by_block_kind.get(kind)
        while heap and not self._activate_first_queue(heapq.heappop(heap).item):
            pass


def _get_limit(device_count: int) -> int:
    return ACTIVE_PER_BLOCK_KIND + device_count
