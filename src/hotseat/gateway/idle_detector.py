"""Distinguishes activity from keep-alive traffic on a long-lived connection: a WebSocket or an event stream."""

import re
import time
from collections import deque

IDLE_TIMEOUT_S = 3  # after a message from the model server
RESPONSE_TIMEOUT_S = 10  # after a message from the client
PENDING_TIMEOUT_S = 600  # for the response to a message, since some messages never get one
_MAX_PERIODIC_MESSAGE_LENGTH = 1024
# The word must be a whole message, field or JSON string: a prompt may also contain it.
_KEEP_ALIVE_PATTERN = re.compile(
    r'''(?:^|["'._]|^\w*: ?)(?:ping|pong|heartbeat|keep.?alive)(?:["']|[ :\d.\r]*$)|"type": ?"status"''',
    re.IGNORECASE | re.MULTILINE,
)
# A message that confirms a request, or reports its progress, is not yet its response.
_INTERIM_WORDS = (
    "ack|accepted|received|queued|pending|start|started|starts|progress|processing|running|working|thinking"
)
_INTERIM_PATTERN = re.compile(
    rf"""(?:^|"(?:type|event|status|state|msg)": ?"(?:\w*_)?|{{")(?:{_INTERIM_WORDS})(?:"|\W*$)""", re.IGNORECASE
)
# In OpenAI's Realtime API, a response is open from `response.created` to one of the other events.
_REALTIME_PATTERN = re.compile(r'"type": ?"response\.(created|done|completed|failed|incomplete)"')
_UNANSWERED_PATTERN = re.compile(r'"type": ?"input_audio_buffer\.append"')  # that API sends no response to it
_NUMBER_PATTERN = re.compile(r"[\d.]+")


class IdleDetector:
    """Messages that differ only in their numbers count as activity for at most `repeat_timeout_s`.

    They may be the progress of a job, which ends, or the readings of a monitor, which do not.
    """

    def __init__(self, repeat_timeout_s: float) -> None:
        self._repeat_timeout_s = repeat_timeout_s
        self._recent_templates: deque[str] = deque(maxlen=16)
        self._last_distinct_at_s = time.monotonic()
        self._pending_since_s: float | None = None
        self._has_open_response = False
        self.idle_at_s = self._last_distinct_at_s + IDLE_TIMEOUT_S
        self.server_message_count = 0

    @property
    def is_response_pending(self) -> bool:
        """Whether the client waits for the model server."""
        return self._pending_since_s is not None and time.monotonic() < self._pending_since_s + PENDING_TIMEOUT_S

    @property
    def is_idle(self) -> bool:
        return time.monotonic() >= self.idle_at_s and not self.is_response_pending

    def record_message(self, message: str | bytes, is_from_client: bool = False) -> None:
        now_s, is_distinct = time.monotonic(), True
        self.server_message_count += not is_from_client
        if isinstance(message, str) and len(message) <= _MAX_PERIODIC_MESSAGE_LENGTH:
            if _KEEP_ALIVE_PATTERN.search(message):
                return
            template = _NUMBER_PATTERN.sub("", message)
            if is_distinct := template not in self._recent_templates:
                self._recent_templates.append(template)
        if is_distinct:
            self._last_distinct_at_s = now_s
        if now_s < self._last_distinct_at_s + self._repeat_timeout_s:
            self.idle_at_s = max(self.idle_at_s, now_s + (RESPONSE_TIMEOUT_S if is_from_client else IDLE_TIMEOUT_S))
        if not is_from_client:
            self._update_pending_response(message if isinstance(message, str) else "", now_s)
        elif isinstance(message, str) and _UNANSWERED_PATTERN.search(message):
            return
        elif is_distinct or self._pending_since_s is None:
            self._pending_since_s = now_s

    def _update_pending_response(self, server_text: str, now_s: float) -> None:
        if match := _REALTIME_PATTERN.search(server_text):
            self._has_open_response = match[1] == "created"
        if self._has_open_response:
            self._pending_since_s = now_s
        elif match or len(server_text) > _MAX_PERIODIC_MESSAGE_LENGTH or not _INTERIM_PATTERN.search(server_text):
            self._pending_since_s = None
