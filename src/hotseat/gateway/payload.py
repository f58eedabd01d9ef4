"""Extracts the model name from a request body, and rewrites the body for its target. Unedited data is not copied."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from email.message import Message
from itertools import takewhile
from mmap import mmap
from typing import Any

import msgspec
from msgspec import Raw, Struct

from hotseat.backends.http import BodyPart
from hotseat.config import RequestFilters
from hotseat.gateway.errors import HttpError
from hotseat.gateway.model_resolver import RouteTarget
from hotseat.gateway.request_body import RequestBody

MAX_FORM_PARTS = 1000
MAX_PART_HEADER_BYTES = 4096
MAX_AFFINITY_BYTES = 4096
REMOVED = object()  # as the value of an edit: remove the field
_FIELD_NAME_PATTERN = re.compile(rb'^content-disposition:[^\r]*?;\s*name="?([^";\r]*)', re.IGNORECASE | re.MULTILINE)
_FORM_MODEL_FIELD_PATTERN = re.compile(rb';\s*name="?model["; \r]', re.IGNORECASE)


class Payload:
    """A body that is forwarded unmodified."""

    is_streaming = False  # whether it requests a streamed response

    def __init__(self, body: RequestBody, model_name: str = "") -> None:
        self.body, self.model_name = body, model_name

    def rewrite_for_target(self, target: RouteTarget) -> None:
        """Apply the target's upstream model name and filters, in place of those of an earlier call."""

    def remove_other_model_names(self) -> None:
        """Remove or reject any field that another parser could read as `model` instead of `model_name`."""

    def correct_content_type(self, headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Return `headers` with the Content-Type of the format in which the body was parsed."""
        return headers

    def get_parts(self) -> Sequence[BodyPart]:
        return [self.body.get_part()]

    def compute_affinity(self) -> Hashable:
        """Return a key that is equal for all requests of one conversation, or None."""
        return None


class _RoutingFields(Struct):
    model: str | None = None
    stream: Any = False


class _RawChatMessage(Struct):
    role: str = ""
    content: Raw = Raw()


class _AffinityFields(Struct):
    messages: list[_RawChatMessage] = []


class _ConversationFields(Struct):
    messages: list[Raw] | None = None
    system: Any = None  # Anthropic's API has the system prompt here


class JsonPayload(Payload):
    def __init__(self, body: RequestBody) -> None:
        fields = body.decode(_RoutingFields)
        super().__init__(body, fields.model or "")
        self.is_streaming = fields.stream is True
        self._applied_target: RouteTarget | None = None
        self._edits: list[tuple[str, object]] = []  # of `apply_edits`; they also apply for a later target

    def rewrite_for_target(self, target: RouteTarget) -> None:
        previous_target, self._applied_target = self._applied_target, target
        if previous_target is None:
            self._apply_target(target)
        elif previous_target is not target:
            self.body.restore_original()
            self._apply_target(target)
            if self._edits:
                self._edit_body(self._edits)

    def _apply_target(self, target: RouteTarget) -> None:
        filters = target.config.filters
        if filters or target.upstream_name != self.model_name:
            removals = [(key, REMOVED) for key in filters.strip_keys]
            overrides = [*filters.overrides.items(), *filters.overrides_by_name.get(target.name, {}).items()]
            self._edit_body([("model", target.upstream_name), *removals, *overrides])
        if filters.adds_messages:
            self._insert_messages(filters)

    def remove_other_model_names(self) -> None:
        # Encoding the fields again drops duplicates, and Go matches field names in any case.
        names = self.body.decode(dict[str, Raw])
        self.apply_edits((name, REMOVED) for name in names if name.lower() == "model" and name != "model")

    def _insert_messages(self, filters: RequestFilters) -> None:
        """Insert the model's system prompt, unless the request has its own, and then the model's initial messages."""
        fields = self.body.decode(_ConversationFields)
        if not fields.messages:
            return
        roles = (message.role for message in self.body.decode(_AffinityFields).messages)
        system_count = len(list(takewhile(("system", "developer").__contains__, roles)))
        system_messages: list[object] = [*fields.messages[:system_count]]
        if filters.system_prompt and not (system_count or fields.system):
            system_messages = [{"role": "system", "content": filters.system_prompt}]
        messages = [*system_messages, *filters.initial_messages, *fields.messages[system_count:]]
        self._edit_body([("messages", messages)])

    def correct_content_type(self, headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
        # `curl -d` labels JSON as a form, which servers that are built on FastAPI reject.
        other_headers = [header for header in headers if header[0].lower() != "content-type"]
        return [*other_headers, ("Content-Type", "application/json")]

    def apply_edits(self, edits: Iterable[tuple[str, object]]) -> None:
        """Set each key to its value. A dotted key is a path into nested objects and arrays."""
        self._edits += (new_edits := list(edits))
        self._edit_body(new_edits)

    def _edit_body(self, edits: Iterable[tuple[str, object]]) -> None:
        fields = self.body.decode(dict[str, Raw])
        for key, value in edits:
            fields = _replace_at_path(fields, key.split("."), value)
        self.body.replace(msgspec.json.encode(fields))

    def compute_affinity(self) -> Hashable:
        # Use the first user message: many conversations share a system prompt, and the first request has no later one.
        with suppress(HttpError):
            for message in self.body.decode(_AffinityFields).messages:
                if message.role == "user":
                    return hash(bytes(memoryview(message.content)[:MAX_AFFINITY_BYTES]))
        return None


class FormPayload(Payload):
    def __init__(self, body: RequestBody, content_type: str) -> None:
        headers, form = Message(), body.get_view()
        headers["Content-Type"] = content_type
        self._model_slice = _find_form_field(form, (headers.get_boundary() or "").encode(errors="replace"), b"model")
        self._model_value = bytes(form[self._model_slice])
        super().__init__(body, self._model_value.decode(errors="replace"))

    def remove_other_model_names(self) -> None:
        if _FORM_MODEL_FIELD_PATTERN.search(self.body.get_view(), self._model_slice.stop):
            raise HttpError(400, "The form has several `model` fields. Send only one.", "bad_form")

    def rewrite_for_target(self, target: RouteTarget) -> None:
        if self.model_name:
            self._model_value = target.upstream_name.encode()

    def get_parts(self) -> Sequence[BodyPart]:
        start, stop = self._model_slice.start, self._model_slice.stop
        return [self.body.get_part(0, start), self._model_value, self.body.get_part(stop)]


def parse_payload(body: RequestBody, content_type: str) -> Payload:
    """Parse `body` as JSON unless it is a multipart form: `curl -d` and many scripts send no or a wrong type."""
    return FormPayload(body, content_type) if content_type[:10].lower() == "multipart/" else JsonPayload(body)


def _find_form_field(form: bytearray | mmap, boundary: bytes, name: bytes) -> slice:
    """Return the range of the field's value, or an empty range if the form has no such field."""
    start = form.find(b"--" + boundary) if boundary else -1
    if start < 0:
        raise HttpError(400, "The multipart body does not have the boundary that its Content-Type names.", "bad_form")
    for _ in range(MAX_FORM_PARTS):
        end = form.find(b"\r\n--" + boundary, start + 2)
        if end < 0:
            return slice(0, 0)
        headers_end = form.find(b"\r\n\r\n", start, min(end, start + MAX_PART_HEADER_BYTES))
        if (match := _FIELD_NAME_PATTERN.search(form, start, headers_end)) and match[1] == name:
            return slice(headers_end + 4, end)
        start = end + 2
    raise HttpError(400, f"The form has over {MAX_FORM_PARTS} parts before `model`. Put that field first.", "bad_form")


def _replace_at_path(node: Any, path: Sequence[str], value: object) -> Any:
    """Return a copy of `node` with `value` at `path`. Only the objects and arrays along `path` are decoded."""
    if not path:
        return value
    decoded, key = node, path[0]
    if isinstance(node, Raw) and memoryview(node)[0] in b"{[":
        decoded = msgspec.json.decode(node, type=dict[str, Raw] | list[Raw])
    if isinstance(decoded, list):
        items = [
            _replace_at_path(item, path[1:], value) if str(index) == key else item for index, item in enumerate(decoded)
        ]
        return [item for item in items if item is not REMOVED]
    fields = dict(decoded) if isinstance(decoded, Mapping) else {}
    if value is REMOVED and key not in fields:
        return node
    fields[key] = _replace_at_path(fields.get(key), path[1:], value)
    return {name: field for name, field in fields.items() if field is not REMOVED}
