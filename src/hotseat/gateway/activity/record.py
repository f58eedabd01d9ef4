"""The record of one request. It never holds content or a key."""

import asyncio
from collections.abc import Callable
from enum import StrEnum
from typing import Any

from msgspec import Struct

from hotseat.backends.http import HttpResponse
from hotseat.config import ApiKeyPolicy
from hotseat.gateway.activity.token_counts import (
    UNKNOWN_COUNTS,
    TokenCounts,
    has_error_event,
    has_final_event,
    parse_token_counts,
)
from hotseat.gateway.errors import HttpError

# nginx's status for a client that disconnected, and gRPC's for a cancellation. No client library retries it.
CANCELLED_STATUS = 499
_STREAM_CONTENT_TYPES = ("text/event-stream", "application/x-ndjson")


class RequestOutcome(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    DISCONNECTED = "disconnected"


class RequestRecord(Struct, eq=False):
    """Times are those of `time.monotonic`, and 0 until they have occurred."""

    number: int  # random, so that an id from before a restart cancels nothing, and ids do not count others' requests
    model_id: str
    route: str
    label: str
    key: ApiKeyPolicy
    user_agent: str
    address: str
    arrived_at_s: float
    # These three are None once it has finished.
    task: asyncio.Task[Any] | None
    get_wait_reason: Callable[[ApiKeyPolicy], str] | None = None  # takes the reader's key
    response: HttpResponse | None = None

    granted_at_s: float = 0
    first_token_at_s: float = 0
    finished_at_s: float = 0
    response_bytes: int = 0
    tokens: TokenCounts = UNKNOWN_COUNTS
    status: int | None = None
    outcome: RequestOutcome | None = None
    error_code: str | None = None
    cancelled_by: str | None = None

    @property
    def id(self) -> str:
        return f"{self.number:012x}"

    @property
    def state(self) -> str:
        return "finished" if self.outcome else "running" if self.granted_at_s else "waiting"

    def cancel(self, cancelled_by: str) -> None:
        """Interrupt the request's task. `convert_cancellation` gives that task the error to raise."""
        if self.task and not self.cancelled_by:
            self.cancelled_by = cancelled_by
            self.task.cancel()

    def convert_cancellation(self, error: BaseException | None) -> HttpError | None:
        """If `cancel` caused `error`, end the task's cancellation and return the error for the client."""
        if not (self.cancelled_by and self.task and isinstance(error, asyncio.CancelledError)):
            return None
        self.task.uncancel()
        message = f"Request {self.id} was cancelled by {self.cancelled_by}."
        return HttpError(CANCELLED_STATUS, message, "request_cancelled")

    def set_outcome(self, error: BaseException | None) -> None:
        """Read the counts, and drop the response."""
        self.status, self.outcome = 200, RequestOutcome.COMPLETED
        response = self.response
        if response:
            self._read_response(response)
        if error:
            self._read_error(error, response)
        self.task = self.get_wait_reason = self.response = None

    def _read_error(self, error: BaseException, response: HttpResponse | None) -> None:
        if isinstance(error, HttpError):
            self.status, self.error_code = error.status, error.code
            self.outcome = RequestOutcome.CANCELLED if self.cancelled_by else RequestOutcome.FAILED
        elif not isinstance(error, asyncio.CancelledError | ConnectionError):
            self.status, self.outcome = 500, RequestOutcome.FAILED
        # Many clients close the connection as soon as they have read the final event.
        elif not (response and has_final_event(response.body_excerpt)):
            self.status, self.outcome = response.status if response else CANCELLED_STATUS, RequestOutcome.DISCONNECTED

    def get_time_to_first_token_s(self) -> float | None:
        """It is measured from the arrival, so it includes the wait."""
        response = self.response
        first_token_at_s = response.body_started_at_s if response and _is_stream(response) else self.first_token_at_s
        return first_token_at_s - self.arrived_at_s if first_token_at_s else None

    def get_tokens_per_second(self) -> float | None:
        tokens = self.tokens
        if tokens.tokens_per_second or not tokens.generated:
            return tokens.tokens_per_second
        duration_s = tokens.generation_s or self.finished_at_s - (self.first_token_at_s or self.granted_at_s)
        return tokens.generated / duration_s if duration_s > 0 else None

    def _read_response(self, response: HttpResponse) -> None:
        self.status, self.response_bytes = response.status, response.received_bytes
        if response.status >= 400:
            self.outcome = RequestOutcome.FAILED
            return
        tokens = self.tokens = parse_token_counts(response.body_excerpt)
        if not response.body_excerpt.endswith(b"}") and _is_stream(response):  # a stream ends with a line break
            self.first_token_at_s = response.body_started_at_s
            if has_error_event(response.body_excerpt):
                self.outcome = RequestOutcome.FAILED
        elif tokens.generation_s:
            self.first_token_at_s = max(self.granted_at_s, response.body_started_at_s - tokens.generation_s)


def _is_stream(response: HttpResponse) -> bool:
    return response.get_header("content-type").startswith(_STREAM_CONTENT_TYPES)
