"""The activity history: debouncing and bounded memory."""

import tracemalloc

from hotseat.core import TransitionKind
from hotseat.gateway.observability.history import MAX_CHANGES, QUEUE_TRACK, SchedulerHistory


class FakeClock:
    now_s = 0.0

    def get_time(self):
        return self.now_s


def record_timeline(timeline):
    """Record each `(time_s, activity)` of `timeline` on one track, and return the pairs that the history keeps."""
    clock = FakeClock()
    history = SchedulerHistory(clock.get_time)
    for clock.now_s, activity in timeline:
        history.record_activity("chat", 1, activity)
    clock.now_s += 1
    return [(change.at_s, change.activity) for change in history.read_changes(0)]


def test_gap_shorter_than_debounce_is_not_recorded():
    assert record_timeline([(0, "busy"), (1, "idle"), (1.01, "busy"), (2, "idle")]) == [(0, "busy"), (2, "idle")]


def test_longer_gap_is_recorded_with_its_start_time():
    timeline = [(0, "busy"), (1, "held"), (1.5, "busy"), (2, "idle"), (2.01, "freeing"), (3, "unloaded")]
    assert record_timeline(timeline) == timeline


def test_request_shorter_than_debounce_is_recorded():
    timeline = [(0, "idle"), (1, "busy"), (1.001, "idle")]
    assert record_timeline(timeline) == timeline


def test_memory_is_bounded_and_replica_older_than_history_is_reported():
    clock = FakeClock()
    history = SchedulerHistory(clock.get_time)
    history.record_activity("old", 0, "idle")

    def record_swaps(replica_ids):
        for replica_id in replica_ids:
            history.record_decision(TransitionKind.LOAD, "chat", f"reason {replica_id}")
            changes = (
                (QUEUE_TRACK, "waiting"),
                (replica_id, "busy"),
                (QUEUE_TRACK, "unloaded"),
                (replica_id, "unloaded"),
            )
            for track, activity in changes:
                clock.now_s += 1
                history.record_activity("chat", track, activity)

    tracemalloc.start()
    record_swaps(range(1, MAX_CHANGES // 3))
    bytes_at_capacity, _ = tracemalloc.get_traced_memory()
    record_swaps(range(MAX_CHANGES, 2 * MAX_CHANGES))
    final_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert final_bytes < 1.1 * bytes_at_capacity < 3 << 20
    oldest, *others = history.read_changes(0)
    assert (oldest.model, oldest.activity, len(others)) == ("old", "idle", MAX_CHANGES)
    assert history.read_changes(history.changes.end_offset) == []
