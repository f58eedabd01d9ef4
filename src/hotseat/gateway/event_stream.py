"""Ends a stream of server-sent events with an error, in the dialect of its route."""

import re
import time
import uuid

from hotseat.gateway.errors import HttpError
from hotseat.gateway.responses import encode_sse_event

MAX_PARTIAL_LINE_BYTES = 16 << 20
_RESPONSE_ID_PATTERN = re.compile(rb'"id": ?"([\w-]{1,200})"')
_SEQUENCE_NUMBER_PATTERN = re.compile(rb'"sequence_number": ?(\d{1,18})')
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class EventStreamFramer:
    """Passes on complete lines only: a client would fail to parse half a line, and never reach the error after it."""

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._response_id = ""
        self._last_lines = b""

    def extract_lines(self, data: bytes) -> bytes:
        """Return the lines that `data` completes."""
        if self._partial_line or not data.endswith(b"\n"):
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            if not end and len(self._partial_line) < MAX_PARTIAL_LINE_BYTES:
                self._partial_line += data
                return b""
            end = end or len(data)
            data, self._partial_line = self.pop_partial_line() + data[:end], bytearray(data[end:])
        if not self._response_id and (match := _RESPONSE_ID_PATTERN.search(data)):
            self._response_id = match[1].decode()
        self._last_lines = data
        return data

    def pop_partial_line(self) -> bytes:
        line, self._partial_line = bytes(self._partial_line), bytearray()
        return line

    def encode_error(self, path: str, model_name: str, error: HttpError) -> bytes:
        """Return the event that reports `error` to a client of the route `path`."""
        # End an event that has its data. One that has only a name must not be dispatched: the error's name replaces it.
        has_only_name = self._last_lines.removesuffix(b"\n").rpartition(b"\n")[2].startswith(b"event:")
        separator = b"" if has_only_name else b"\n\n"
        if path.endswith("/responses"):
            return separator + b"event: response.failed\n" + encode_sse_event(self._build_failure(model_name, error))
        fields = error.build_fields()
        if path.endswith("/messages"):
            default_type = "invalid_request_error" if error.status < 500 else "api_error"
            fields["type"] = _ANTHROPIC_ERROR_TYPES.get(error.status, default_type)
        name_line = b"event: error\n" if has_only_name or path.endswith("/messages") else b""
        return separator + name_line + encode_sse_event({"type": "error", "error": fields})

    def _build_failure(self, model_name: str, error: HttpError) -> dict[str, object]:
        """Codex reads `response.error`, and OpenAI's libraries raise the top-level `error`."""
        fields = error.build_fields()
        # Codex retries every code here but `invalid_prompt`.
        is_permanent = error.status < 500 and error.status != 408
        code = "rate_limit_exceeded" if error.status == 429 else "invalid_prompt" if is_permanent else "server_error"
        sequence_numbers = _SEQUENCE_NUMBER_PATTERN.findall(self._last_lines)
        return {
            "type": "response.failed",
            "sequence_number": int(sequence_numbers[-1]) + 1 if sequence_numbers else 0,
            "response": {
                "id": self._response_id or f"resp_{uuid.uuid4().hex}",
                "object": "response",
                "created_at": int(time.time()),
                "model": model_name,
                "status": "failed",
                "error": {"code": code, "message": fields["message"]},
                "output": [],
                "parallel_tool_calls": False,
                "tool_choice": "auto",
                "tools": [],
            },
            "error": fields,
        }
