"""The activity timeline of each replica and the scheduler's decisions, in bounded memory."""

from collections import deque
from collections.abc import Callable
from itertools import islice

from msgspec import Struct

from hotseat.core import NoticeKind, TransitionKind

MAX_CHANGES = 10_000
MAX_DECISIONS = 500
# A shorter gap between two requests is not recorded: it is invisible, and a fast model would overflow the history.
DEBOUNCE_S = 0.05

RESERVATIONS_LANE = ""  # in place of a model name: the lane that all reservations share
QUEUE_TRACK = -1  # the track for a lane's waiting requests
END_OF_TRACK = "unloaded"  # the activity that ends a track

type TrackKey = tuple[str, int]  # lane and track


class ActivityChange(Struct, frozen=True, array_like=True, gc=False):
    """From `at_s` on, one track of a model's lane shows `activity`. The field order is public in the feed."""

    at_s: float
    model: str
    track: int  # identifies a replica, a reservation or the queue
    activity: str
    reason: str


class SchedulerDecision(Struct, frozen=True):
    """The field names are public in the feed."""

    at_s: float
    kind: TransitionKind | NoticeKind
    model: str
    text: str


class RingLog[T]:
    """The latest entries of an append-only log. Each reader keeps its own offset, so a slow reader costs no memory."""

    def __init__(self, capacity: int) -> None:
        self.end_offset = 0  # the number of entries ever appended
        self._entries: deque[T] = deque(maxlen=capacity)

    def append(self, entry: T) -> None:
        self.end_offset += 1
        self._entries.append(entry)

    def read_from(self, offset: int) -> list[T]:
        """Return the retained entries from `offset` on, oldest first."""
        return list(islice(reversed(self._entries), self.end_offset - offset))[::-1]


class SchedulerHistory:
    def __init__(self, get_time: Callable[[], float]) -> None:
        self.decisions: RingLog[SchedulerDecision] = RingLog(MAX_DECISIONS)
        self.changes: RingLog[ActivityChange] = RingLog(MAX_CHANGES)
        self.latest_advice = ""
        self._get_time = get_time
        self._latest_changes: dict[TrackKey, ActivityChange] = {}  # of the tracks that have not ended
        self._pending_changes: dict[TrackKey, ActivityChange] = {}  # dropped if reverted within `DEBOUNCE_S`

    @property
    def has_pending_changes(self) -> bool:
        return bool(self._pending_changes)

    def record_decision(self, kind: TransitionKind | NoticeKind, model: str, text: str) -> None:
        self.decisions.append(SchedulerDecision(self._get_time(), kind, model, text))
        if kind is NoticeKind.ADVICE:
            self.latest_advice = text

    def record_activity(self, model: str, track: int, activity: str, reason: str = "") -> None:
        key = model, track
        pending, latest = self._pending_changes.get(key), self._latest_changes.get(key)
        recorded_activity = latest.activity if latest else END_OF_TRACK
        if activity == (pending.activity if pending else recorded_activity):
            return
        now_s = self._get_time()
        if pending:
            del self._pending_changes[key]
            if activity == recorded_activity and now_s - pending.at_s < DEBOUNCE_S:
                return
            self._commit_change(pending)
        change = ActivityChange(now_s, model, track, activity, reason)
        is_gap = recorded_activity == "waiting" or (recorded_activity == "busy" and activity in ("idle", "held"))
        if is_gap and not pending:
            self._pending_changes[key] = change
        else:
            self._commit_change(change)

    def read_changes(self, offset: int) -> list[ActivityChange]:
        """Commit the pending changes that are older than `DEBOUNCE_S`, and return the changes from `offset` on."""
        cutoff_s = self._get_time() - DEBOUNCE_S
        for key in [key for key, pending in self._pending_changes.items() if pending.at_s <= cutoff_s]:
            self._commit_change(self._pending_changes.pop(key))
        changes = self.changes.read_from(offset)
        if offset + len(changes) < self.changes.end_offset:
            # Some entries were overwritten. A replica that has been idle since before the oldest must still be drawn.
            included_keys = {(change.model, change.track) for change in changes}
            return [change for key, change in self._latest_changes.items() if key not in included_keys] + changes
        return changes

    def _commit_change(self, change: ActivityChange) -> None:
        self.changes.append(change)
        self._latest_changes[change.model, change.track] = change
        if change.activity == END_OF_TRACK:
            del self._latest_changes[change.model, change.track]
