"""The dashboard's live feed: server-sent events, each with the changes since the previous one."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator

from msgspec import structs

from hotseat.config import ApiKeyPolicy
from hotseat.gateway.observability.history import SchedulerHistory
from hotseat.gateway.observability.key_filter import filter_failures, filter_status
from hotseat.gateway.observability.listener import ObservabilityListener
from hotseat.gateway.state import Gateway
from hotseat.status import ModelStatus, Status

POLL_INTERVAL_S = 0.2
HEARTBEAT_INTERVAL_S = 2  # a frame is sent this often even without changes, so the page can detect a dead connection
MAX_CPU_FRACTION = 0.005  # spent on status snapshots, regardless of the number of readers
MAX_ROWS = 50  # of reservations, and of waiting requests


class DashboardFeed:
    def __init__(self, gateway: Gateway, history: SchedulerHistory, listener: ObservabilityListener) -> None:
        self._gateway = gateway
        self._history = history
        self._listener = listener
        self._snapshot: Status | None = None
        self._snapshot_event_count = 0
        self._snapshot_at_s = -math.inf
        self._throttled_until_s = -math.inf

    async def generate_frames(self, key: ApiKeyPolicy) -> AsyncGenerator[object, None]:
        """Yield frames on demand, so that nothing is buffered for a stalled reader."""
        history = self._history
        sent_snapshot: Status | None = None
        sent_models: dict[str, ModelStatus] = {}
        change_offset = decision_offset = 0
        while True:
            snapshot = self._get_snapshot()
            if snapshot is not sent_snapshot:
                status, changes = filter_status(self._gateway, snapshot, key), history.read_changes(change_offset)
                if key.is_restricted:
                    changes = [
                        structs.replace(change, reason="") for change in changes if change.model in status.models
                    ]
                reservations = [lease for lease in status.leases if not lease.models]
                frame = structs.asdict(status) | {
                    "now_s": time.monotonic(),
                    "names": None
                    if sent_snapshot and list(sent_models) == list(status.models)
                    else list(status.models),
                    "models": {name: model for name, model in status.models.items() if model != sent_models.get(name)},
                    "leases": reservations[:MAX_ROWS],
                    "queue": status.queue[:MAX_ROWS],
                    "changes": changes,
                    "decisions": [] if key.is_restricted else history.decisions.read_from(decision_offset),
                    "advice": "" if key.is_restricted else history.latest_advice,
                    "failures": filter_failures(self._gateway, key),
                }
                sent_snapshot, sent_models = snapshot, status.models
                change_offset, decision_offset = history.changes.end_offset, history.decisions.end_offset
                yield frame
            await asyncio.sleep(POLL_INTERVAL_S)

    def _get_snapshot(self) -> Status:
        """Return a recent status, which is cached for all readers."""
        now_s = time.monotonic()
        if self._snapshot is None or (now_s >= self._throttled_until_s and self._is_stale(self._snapshot, now_s)):
            cpu_start_s = time.thread_time()
            self._snapshot = self._gateway.driver.get_status()
            self._snapshot_event_count, self._snapshot_at_s = self._listener.event_count, now_s
            throttle_s = (time.thread_time() - cpu_start_s) / MAX_CPU_FRACTION
            self._throttled_until_s = now_s + min(max(POLL_INTERVAL_S / 2, throttle_s), HEARTBEAT_INTERVAL_S)
        return self._snapshot

    def _is_stale(self, snapshot: Status, now_s: float) -> bool:
        return (
            self._snapshot_event_count != self._listener.event_count
            or self._history.has_pending_changes
            or snapshot.waiting > 0  # wait times and reasons change without an event
            or now_s >= self._snapshot_at_s + HEARTBEAT_INTERVAL_S
        )
