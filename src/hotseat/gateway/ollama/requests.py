"""Ollama's request schemas, and their translation to OpenAI-style requests. Field names are Ollama's JSON keys."""

import math
import re
from array import array
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from hotseat.gateway.errors import HttpError
from hotseat.gateway.ollama.output_format import build_format_error
from hotseat.json_depth import decode_bounded_json

JsonObject = dict[str, Any]

# Ollama's sampling options, mapped to their upstream names. The model's command determines all other options.
_OPENAI_OPTIONS = {
    name: name for name in ("temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty")
}
_OPENAI_OPTIONS |= {"num_predict": "max_tokens"}
_EXTENDED_OPTIONS = {name: name for name in ("top_k", "min_p", "typical_p", "repeat_penalty", "repeat_last_n")}
_EXTENDED_OPTIONS |= {name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")} | {"num_keep": "n_keep"}
# Fields that a strict server rejects, and that can be dropped from the request.
OPTIONAL_FIELDS = frozenset(
    (
        *_EXTENDED_OPTIONS.values(),
        "repetition_penalty",
        "chat_template_kwargs",
        "stream_options",
        "json_schema",
        "response_format.schema",
        "truncate",
    )
)
_NULLABLE_SCHEMA_KEYWORDS = ("const", "default", "enum", "examples")  # null is a value under these

_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}  # by base64 prefix
_UNITS_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PATTERN = re.compile(rf"(\d{{1,20}}(?:\.\d{{0,20}})?|\.\d{{1,20}})({'|'.join(_UNITS_S)}|$)")


class CompletionFeatures(NamedTuple):
    """How a model server handles completions."""

    supports_infill: bool
    has_default_token_limit: bool  # it stops after 16 tokens unless `max_tokens` is null
    build_format_fields: Callable[[JsonObject | None, bool], JsonObject | None]  # see `EngineAdapter`


class OllamaRequest(Struct, kw_only=True):
    model: str = ""
    name: str = ""  # older clients send this instead of `model`
    keep_alive: float | str | None = None
    options: dict[str, Any] | None = None

    @property
    def num_ctx(self) -> int:
        """The context length that the request asks for, or 0."""
        length = (self.options or {}).get("num_ctx")
        return max(0, int(length)) if isinstance(length, int | float) else 0

    @property
    def ttl_s(self) -> float | None:
        """`keep_alive` is seconds or a duration such as `1h30m`. A negative value means no expiry."""
        if self.keep_alive is None or self.keep_alive == "":
            return None
        if isinstance(self.keep_alive, str):
            unsigned = self.keep_alive[:100].lstrip("+-")
            if not unsigned or _DURATION_PATTERN.sub("", unsigned):
                raise HttpError(400, f"keep_alive must be seconds or a duration such as 10m, not {unsigned!r}.")
            seconds = sum(float(number) * _UNITS_S.get(unit, 1) for number, unit in _DURATION_PATTERN.findall(unsigned))
            return math.inf if seconds and self.keep_alive.startswith("-") else seconds
        return math.inf if self.keep_alive < 0 else self.keep_alive


class OllamaFunction(Struct):
    name: str | None = None
    arguments: dict[str, Any] | str | None = None


class OllamaToolCall(Struct):
    function: OllamaFunction
    id: str | None = None


class OllamaMessage(Struct, omit_defaults=True):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[OllamaToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class CompletionRequest(OllamaRequest, kw_only=True):
    stream: bool | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    @property
    def is_streaming(self) -> bool:
        return self.stream is not False

    @property
    def is_empty(self) -> bool:
        raise NotImplementedError

    @property
    def has_images(self) -> bool:
        raise NotImplementedError

    @property
    def has_format(self) -> bool:
        return self.format not in (None, "")

    @property
    def output_schema(self) -> JsonObject | None:
        return self.format if isinstance(self.format, dict) and self.format else None

    def translate_body(self, get_features: Callable[[], CompletionFeatures]) -> tuple[str, JsonObject]:
        """Return the upstream path and body. `get_features` is called only for a text completion or a `format`."""
        raise NotImplementedError

    def _build_sampling_fields(self) -> JsonObject:
        options, names = self.options or {}, _OPENAI_OPTIONS | _EXTENDED_OPTIONS
        fields = {names[name]: value for name, value in options.items() if name in names and value is not None}
        for name, minimum in (("max_tokens", 1), ("seed", 0)):  # a lower value means "not set"
            if isinstance(fields.get(name), int | float) and fields[name] < minimum:
                del fields[name]
        if "repeat_penalty" in fields:  # send both spellings: each server silently ignores the other
            fields["repetition_penalty"] = fields["repeat_penalty"]
        fields["stream"] = self.is_streaming
        if self.is_streaming:
            fields["stream_options"] = {"include_usage": True}
        return fields

    def _build_format_fields(self, get_features: Callable[[], CompletionFeatures], is_chat: bool) -> JsonObject:
        if not self.has_format:
            return {}
        if (fields := get_features().build_format_fields(self.output_schema, is_chat)) is None:
            raise build_format_error(f"the backend of {self.model!r} cannot constrain its output")
        return fields

    def _build_chat_fields(
        self, messages: list[OllamaMessage], get_features: Callable[[], CompletionFeatures]
    ) -> JsonObject:
        fields = self._build_sampling_fields() | {"messages": list(_translate_messages(messages))}
        fields |= self._build_format_fields(get_features, is_chat=True)
        if self.think is not None:
            level = {"reasoning_effort": self.think} if isinstance(self.think, str) else {}
            fields |= level | {"chat_template_kwargs": {"enable_thinking": bool(self.think), **level}}
        if self.logprobs:
            fields |= {"logprobs": True, "top_logprobs": self.top_logprobs or 1}
        return fields


class ChatRequest(CompletionRequest, kw_only=True):
    messages: list[OllamaMessage] | None = None
    tools: list[JsonObject] | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    @property
    def has_images(self) -> bool:
        return any(message.images for message in self.messages or ())

    def translate_body(self, get_features: Callable[[], CompletionFeatures]) -> tuple[str, JsonObject]:
        tools = {"tools": list(map(_translate_tool, self.tools))} if self.tools else {}
        return "/v1/chat/completions", self._build_chat_fields(self.messages or [], get_features) | tools


class GenerateRequest(CompletionRequest, kw_only=True):
    prompt: str | None = None
    system: str | None = None
    suffix: str | None = None
    images: list[str] | None = None
    raw: bool | None = None
    template: str | None = None
    context: list[int] | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def has_images(self) -> bool:
        return bool(self.images)

    def translate_body(self, get_features: Callable[[], CompletionFeatures]) -> tuple[str, JsonObject]:
        if not (self.raw or self.suffix or self.template):
            system = [OllamaMessage("system", self.system)] if self.system else []
            messages = [*system, *self._decode_context(), OllamaMessage("user", self.prompt, images=self.images)]
            return "/v1/chat/completions", self._build_chat_fields(messages, get_features)
        if self.template and "".join(self.template.split()) != "{{.Prompt}}":
            raise HttpError(400, "hotseat cannot apply a `template`. Render it first, and send it with `raw: true`.")
        if self.images or self.context:
            cause = "`images` and `context` cannot be combined with `raw`, `suffix` or `template`."
            raise HttpError(400, f"{cause} Use /api/chat.")
        fields = self._build_sampling_fields() | self._build_format_fields(get_features, is_chat=False)
        features = get_features()
        if self.suffix and features.supports_infill:
            return "/infill", fields | {"input_prefix": self.prompt or "", "input_suffix": self.suffix}
        if self.suffix:
            fields["suffix"] = self.suffix
        if features.has_default_token_limit:
            fields.setdefault("max_tokens", None)
        return "/v1/completions", fields | {"prompt": self.prompt}

    def build_context(self, response_text: str) -> JsonObject:
        """Return `context`, which clients send back to continue a conversation: its JSON, packed as 32-bit integers."""
        if self.raw or self.suffix or self.template:
            return {}
        data = msgspec.json.encode(
            [*self._decode_context(), OllamaMessage("user", self.prompt), OllamaMessage("assistant", response_text)]
        )
        return {"context": array("i", data + b" " * (-len(data) % 4)).tolist()}

    def _decode_context(self) -> list[OllamaMessage]:
        try:
            return decode_bounded_json(array("i", self.context).tobytes(), list[OllamaMessage]) if self.context else []
        except (msgspec.DecodeError, ValueError, OverflowError):
            raise HttpError(400, "This `context` did not come from hotseat. Retry without it.") from None


class EmbedRequest(OllamaRequest, kw_only=True):
    input: str | list[str] | None = None
    prompt: str | None = None  # used by the legacy /api/embeddings
    dimensions: int | None = None
    truncate: bool | None = None


def _translate_messages(messages: list[OllamaMessage]) -> Iterator[JsonObject]:
    """Yield OpenAI messages. Ollama matches a tool result to its call by name or order, but OpenAI requires an id."""
    pending_calls: dict[str, str] = {}  # tool names by call id
    for message_index, message in enumerate(messages):
        fields: JsonObject = {"role": message.role.lower(), "content": _translate_content(message)}
        if message.thinking:
            fields["reasoning_content"] = message.thinking
        if message.tool_calls:
            # Mistral's templates require nine alphanumeric characters.
            ids = [
                call.id or f"c{message_index:05}{call_index:03}" for call_index, call in enumerate(message.tool_calls)
            ]
            calls = list(zip(ids, (call.function for call in message.tool_calls), strict=True))
            fields["tool_calls"] = [_translate_tool_call(call_id, function) for call_id, function in calls]
            pending_calls = {call_id: function.name or "" for call_id, function in calls}
        if fields["role"] == "tool":
            matching_ids = (call_id for call_id, name in pending_calls.items() if name == message.tool_name)
            oldest_id = next(iter(pending_calls), "unmatched")
            fields["tool_call_id"] = message.tool_call_id or next(matching_ids, None) or oldest_id
            if name := pending_calls.pop(fields["tool_call_id"], message.tool_name):
                fields["name"] = name
        yield fields


def _translate_tool(tool: JsonObject) -> JsonObject:
    """Ollama reads a null field as an absent one, whereas other servers and their chat templates reject it."""
    _remove_null_fields(tool)
    function = tool.get("function")
    if not isinstance(function, dict) or not function.get("name"):
        raise HttpError(400, "Each entry of `tools` requires `function.name`.")
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {
        **tool,
        "type": tool.get("type") or "function",
        "function": function | {key: value for key, value in defaults.items() if key not in function},
    }


def _remove_null_fields(root: JsonObject) -> None:
    """Edit `root` in place. It is iterative, because JSON may be nested as deeply as Python's recursion limit."""
    stack: list[tuple[Any, bool]] = [(root, False)]  # each node, and whether its keys are property names
    while stack:
        node, has_property_names = stack.pop()
        if isinstance(node, list):
            stack += ((item, False) for item in node)
        elif isinstance(node, dict):
            for key, value in list(node.items()):
                if has_property_names:
                    node[key] = {} if value is None else value
                    stack.append((value, False))
                elif value is None and key not in ("const", "default"):
                    del node[key]
                elif key not in _NULLABLE_SCHEMA_KEYWORDS:
                    stack.append((value, key in ("properties", "$defs")))


def _translate_tool_call(call_id: str, function: OllamaFunction) -> JsonObject:
    arguments = function.arguments or {}
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return {"id": call_id, "type": "function", "function": {"name": function.name or "", "arguments": text}}


def _translate_content(message: OllamaMessage) -> str | list[JsonObject]:
    if not message.images:
        return message.content or ""
    # Always use a data URL, so that no input can make the server fetch a URL or open a file.
    urls = (
        image if image.startswith("data:") else f"data:image/{_IMAGE_TYPES.get(image[:4], 'png')};base64,{image}"
        for image in message.images
    )
    image_parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [*image_parts, {"type": "text", "text": message.content}] if message.content else image_parts
