"""The unfinished requests, a bounded history of the finished ones, and the totals of each key."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable

from aiohttp import web
from msgspec import Struct

from hotseat.config import ApiKeyPolicy
from hotseat.gateway.activity.record import RequestRecord
from hotseat.gateway.auth import KEY_POLICY

MAX_FINISHED_RECORDS = 1000
# Processing records in batches keeps that code in the CPU's caches, and out of the response's latency.
BATCH_INTERVAL_S = 0.05
MAX_TEXT_LENGTH = 200  # of each value that the client chooses


class UsageTotals(Struct, gc=False):
    """Of one key and one model. The field names are public."""

    key: str | None
    model: str
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    queue_s: float = 0
    running_s: float = 0


class RequestTracker:
    """Its methods that take a `key` return only what that key may see."""

    def __init__(self) -> None:
        self._unfinished_records: dict[RequestRecord, None] = {}  # an ordered set, oldest first
        self._pending_records: list[RequestRecord] = []  # finished, but not processed yet
        self._finished_records: deque[RequestRecord] = deque(maxlen=MAX_FINISHED_RECORDS)
        self._totals: dict[tuple[str, str, str], UsageTotals] = {}  # by the key's owner and name, and the model id
        self._finish_listeners: list[Callable[[RequestRecord], None]] = []

    def add_finish_listener(self, listener: Callable[[RequestRecord], None]) -> None:
        self._finish_listeners.append(listener)

    def start_record(self, request: web.Request, model_id: str) -> RequestRecord:
        """Call it, and later `finish_record`, from the task that a cancellation must interrupt."""
        headers = request.headers
        record = RequestRecord(
            random.getrandbits(48),
            model_id,
            request.path[:MAX_TEXT_LENGTH],
            headers.get("X-Hotseat-Label", "")[:MAX_TEXT_LENGTH],
            request[KEY_POLICY],
            headers.get("User-Agent", "")[:MAX_TEXT_LENGTH],
            request.remote or "",
            time.monotonic(),
            asyncio.current_task(),
        )
        self._unfinished_records[record] = None
        return record

    def finish_record(self, record: RequestRecord, error: BaseException | None) -> None:
        del self._unfinished_records[record]
        record.finished_at_s = time.monotonic()
        if error:  # its traceback references the request's body, so it must not be kept
            self._process_pending_records()
            self._process_record(record, error)
            return
        if not self._pending_records:
            asyncio.get_running_loop().call_later(BATCH_INTERVAL_S, self._process_pending_records)
        self._pending_records.append(record)

    def list_unfinished_records(self, key: ApiKeyPolicy) -> list[RequestRecord]:
        """Oldest first."""
        return [record for record in self._unfinished_records if _is_visible(record.key.owner, key)]

    def list_finished_records(self, key: ApiKeyPolicy) -> list[RequestRecord]:
        """Newest first."""
        self._process_pending_records()
        return [record for record in reversed(self._finished_records) if _is_visible(record.key.owner, key)]

    def list_totals(self, key: ApiKeyPolicy) -> list[UsageTotals]:
        self._process_pending_records()
        return [totals for (owner, _, _), totals in self._totals.items() if _is_visible(owner, key)]

    def _process_pending_records(self) -> None:
        records, self._pending_records = self._pending_records, []
        for record in records:
            self._process_record(record, None)

    def _process_record(self, record: RequestRecord, error: BaseException | None) -> None:
        record.set_outcome(error)
        self._finished_records.append(record)
        self._add_to_totals(record)
        for listener in self._finish_listeners:
            listener(record)

    def _add_to_totals(self, record: RequestRecord) -> None:
        index, tokens = (record.key.owner, record.key.name, record.model_id), record.tokens
        if not (totals := self._totals.get(index)):
            totals = self._totals[index] = UsageTotals(record.key.name or None, record.model_id)
        dequeued_at_s = record.granted_at_s or record.finished_at_s
        totals.requests += 1
        totals.prompt_tokens += tokens.prompt or 0
        totals.cached_tokens += tokens.cached or 0
        totals.generated_tokens += tokens.generated or 0
        totals.queue_s += dequeued_at_s - record.arrived_at_s
        totals.running_s += record.finished_at_s - dequeued_at_s


def _is_visible(owner: str, key: ApiKeyPolicy) -> bool:
    return not key.is_restricted or owner == key.owner
