"""Infers from timing alone which requests were sent in response to an earlier request's completion.

Independent requests arrive just before a completion as often as just after one, and follow-ups only after. So the
follow-ups lie in the window where arrivals after completions most outnumber arrivals before them.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from hotseat.simulator.recording_format import RequestRow

WINDOWS_S = [0.002 * 2**exponent for exponent in range(18)]
ROUNDING_ERROR_S = 0.001
SIGNIFICANCE_SIGMAS = 2.5

type GroupKey = Callable[[RequestRow], Hashable]


class _Timestamp(NamedTuple):
    at_s: float
    request_index: int


class _RequestGroup(NamedTuple):
    completions: list[_Timestamp]
    arrivals: list[_Timestamp]


def find_predecessors(requests: Sequence[RequestRow]) -> list[int | None]:
    """Return, for each request in order of arrival, the index of the request that it follows up."""
    predecessors: dict[int, int] = {}
    # A conversation stays with one model, and a pipeline visits several. The stronger pattern is matched first.
    group_keys: list[GroupKey] = [lambda request: request.models, lambda _: None]
    for group_key in sorted(group_keys, key=lambda key: -_find_window(_group_unmatched(requests, key, {}))[0]):
        groups = _group_unmatched(requests, group_key, predecessors)
        excess_count, window_s = _find_window(groups)
        for completions, arrivals in groups if excess_count else ():
            predecessors.update(_match_timestamps(completions, arrivals, 2 * window_s))  # wider, for late follow-ups
    return [predecessors[index] if predecessors.get(index, index) < index else None for index in range(len(requests))]


def _group_unmatched(
    requests: Sequence[RequestRow], group_key: GroupKey, predecessors: dict[int, int]
) -> list[_RequestGroup]:
    groups: dict[Hashable, _RequestGroup] = defaultdict(lambda: _RequestGroup([], []))
    matched_completions = set(predecessors.values())
    for index, request in enumerate(requests):
        group = groups[group_key(request)]
        if index not in matched_completions:
            group.completions.append(_Timestamp(request.ended_at_s - ROUNDING_ERROR_S, index))
        if index not in predecessors:
            group.arrivals.append(_Timestamp(request.at_s, index))
    return [_RequestGroup(sorted(completions), arrivals) for completions, arrivals in groups.values()]


def _find_window(groups: list[_RequestGroup]) -> tuple[int, float]:
    """Return the largest significant excess of arrivals after completions, and the window in which it occurs."""
    best = 0, 0.0
    for window_s in WINDOWS_S:
        after_count = sum(len(_match_timestamps(group.completions, group.arrivals, window_s)) for group in groups)
        before_count = sum(len(_match_timestamps(group.arrivals, group.completions, window_s)) for group in groups)
        if after_count - before_count > max(best[0], SIGNIFICANCE_SIGMAS * math.sqrt(after_count + before_count)):
            best = after_count - before_count, window_s
    return best


def _match_timestamps(earlier: list[_Timestamp], later: list[_Timestamp], window_s: float) -> list[tuple[int, int]]:
    """Pair each later timestamp with the oldest unpaired earlier one in the window. Return their request indices."""
    pairs = []
    upcoming, unpaired = deque(earlier), deque[_Timestamp]()
    for at_s, index in later:
        while upcoming and upcoming[0].at_s <= at_s:
            unpaired.append(upcoming.popleft())
        while unpaired and unpaired[0].at_s < at_s - window_s:
            unpaired.popleft()
        # That a request arrives before its own completion is no evidence.
        if match := next((timestamp for timestamp in unpaired if timestamp.request_index != index), None):
            unpaired.remove(match)
            pairs.append((index, match.request_index))
    return pairs
