"""Translates an OpenAI-style response, complete or streamed, to Ollama's format."""

import math
import time
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Raw, Struct

from hotseat.backends.http import HttpResponse
from hotseat.backends.server.adapters import GENERIC_ADAPTER
from hotseat.gateway.errors import HttpError
from hotseat.gateway.ollama.output_format import JsonOutputValidator
from hotseat.gateway.ollama.requests import JsonObject
from hotseat.gateway.responses import EVENT_STREAM
from hotseat.json_depth import decode_bounded_json


class _FunctionDelta(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ToolCallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _FunctionDelta | None = None


class _MessageDelta(Struct, frozen=True):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCallDelta] | None = None


class _Logprobs(Struct):
    content: list[Raw] | None = None


class _CompletionChoice(Struct, frozen=True):
    delta: _MessageDelta | None = None
    message: _MessageDelta | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _TokenUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _CompletionTimings(Struct):
    """The server's own measurements, an extension of OpenAI's format."""

    prompt_n: int | None = None
    prompt_ms: float | None = None
    predicted_n: int | None = None
    predicted_ms: float | None = None


class _CompletionChunk(Struct):
    choices: list[_CompletionChoice] | None = None
    usage: _TokenUsage | None = None
    timings: _CompletionTimings | None = None
    error: Any = None
    # /infill responds with these two fields instead of `choices`.
    content: str | None = None
    stop_type: str | None = None


class _Embedding(Struct):
    embedding: Raw  # thousands of numbers, which are copied without decoding
    index: int = 0


class _EmbeddingResponse(Struct):
    data: list[_Embedding]
    usage: _TokenUsage | None = None


class _ToolCallFragments(Struct):
    ids: list[str] = []
    names: list[str] = []
    arguments: list[str] = []


class ResponseTranslator:
    """Translates each upstream chunk, and accumulates the totals and tool calls for the final chunk."""

    def __init__(
        self,
        model_name: str,
        build_context: Callable[[str], JsonObject] | None = None,
        validator: JsonOutputValidator | None = None,
    ) -> None:
        """With `build_context`, the output has the format of /api/generate; without it, that of /api/chat."""
        self._model_name, self._build_context, self._validator = model_name, build_context, validator
        self._arrived_at_s = self._granted_at_s = time.monotonic()
        self._first_token_at_s: float | None = None
        self._contents: list[str] = []  # one per token
        self._finish_reason: str | None = None
        self._usage, self._timings = _TokenUsage(), _CompletionTimings()
        self._tool_calls: dict[int, _ToolCallFragments] = {}

    def record_grant(self) -> None:
        """Mark the end of `load_duration`."""
        self._granted_at_s = time.monotonic()

    def build_chunk(
        self,
        content: str = "",
        thinking: str = "",
        logprobs: list[Raw] | None = None,
        tool_calls: list[JsonObject] | None = None,
    ) -> JsonObject:
        chunk: JsonObject = {"model": self._model_name, "created_at": datetime.now(UTC), "done": False}
        if self._build_context:
            message, chunk["response"] = chunk, content
        else:
            message = chunk["message"] = {"role": "assistant", "content": content}
        if thinking:
            message["thinking"] = thinking
        if tool_calls:
            message["tool_calls"] = tool_calls
        if logprobs:
            chunk["logprobs"] = logprobs
        return chunk

    async def translate_response(self, response: HttpResponse) -> JsonObject:
        content, thinking, logprobs = self._consume_chunk(await response.read())
        return self.build_chunk(content, thinking, logprobs, self._build_tool_calls()) | self._build_final_fields()

    async def translate_stream(self, response: HttpResponse) -> AsyncIterator[list[JsonObject]]:
        """Yield one batch of chunks per upstream read."""
        if not response.get_header("content-type").startswith(EVENT_STREAM):
            yield [await self.translate_response(response)]
            return
        async for events in _read_event_batches(response):
            chunks = []
            for data in events:
                if data == b"[DONE]":
                    self._finish_reason = self._finish_reason or "stop"
                    continue
                content, thinking, logprobs = self._consume_chunk(data)
                if content or thinking:
                    self._first_token_at_s = self._first_token_at_s or time.monotonic()
                    chunks.append(self.build_chunk(content, thinking, logprobs))
            if chunks:
                yield chunks
        if not self._finish_reason:
            raise HttpError(502, f"The backend of {self._model_name!r} sent an incomplete response.")
        tool_calls = self._build_tool_calls()
        chunks = [self.build_chunk(tool_calls=tool_calls)] if tool_calls else []
        yield [*chunks, self.build_chunk() | self._build_final_fields()]

    def translate_embeddings(self, data: bytes, dimensions: int | None) -> JsonObject:
        response = self._decode_json(data, _EmbeddingResponse)
        vectors: list[Any] = [item.embedding for item in sorted(response.data, key=lambda item: item.index)]
        if dimensions and dimensions > 0:
            vectors = [_normalize_vector(self._decode_json(vector, list[float])[:dimensions]) for vector in vectors]
        return {
            "model": self._model_name,
            "embeddings": vectors,
            **self._build_duration_fields(),
            "prompt_eval_count": (response.usage or _TokenUsage()).prompt_tokens or 0,
        }

    def _consume_chunk(self, data: bytes) -> tuple[str, str, list[Raw] | None]:
        """Update the totals from one upstream chunk, and return its content, thinking and log probabilities."""
        chunk = self._decode_json(data, _CompletionChunk)
        if chunk.error:
            message = chunk.error.get("message", chunk.error) if isinstance(chunk.error, dict) else chunk.error
            raise HttpError(502, f"The backend of {self._model_name!r} failed: {message}")
        self._usage, self._timings = chunk.usage or self._usage, chunk.timings or self._timings
        if chunk.choices:
            choice = chunk.choices[0]
        else:
            choice = _CompletionChoice(text=chunk.content, finish_reason=chunk.stop_type)
        self._finish_reason = choice.finish_reason or self._finish_reason
        delta = choice.delta or choice.message or _MessageDelta(choice.text)
        for index, call in enumerate(delta.tool_calls or ()):
            fragments = self._tool_calls.setdefault(index if call.index is None else call.index, _ToolCallFragments())
            function = call.function or _FunctionDelta()
            arguments = function.arguments or ""
            fragments.ids.append(call.id or "")
            fragments.names.append(function.name or "")
            fragments.arguments.append(
                arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
            )
        content, thinking = delta.content or "", delta.reasoning_content or delta.reasoning or ""
        if self._validator:
            self._validator.check_fragment(content)
        if content or thinking:
            self._contents.append(content)
        return content, thinking, choice.logprobs.content if choice.logprobs else None

    def _build_tool_calls(self) -> list[JsonObject]:
        calls = []
        for index, fragments in self._tool_calls.items():
            name = "".join(dict.fromkeys(fragments.names))  # some servers repeat the name in every chunk
            try:
                arguments = decode_bounded_json("".join(fragments.arguments) or "{}", dict[str, Any])
            except msgspec.DecodeError:
                if self._finish_reason == "length":  # truncated, which `done_reason` reports
                    continue
                raise HttpError(502, f"The model called {name!r} with arguments that are not a JSON object.") from None
            calls.append({"id": max(fragments.ids), "function": {"index": index, "name": name, "arguments": arguments}})
        return calls

    def _build_final_fields(self) -> JsonObject:
        content, is_truncated = "".join(self._contents), self._finish_reason in ("length", "limit")
        if self._validator and not (is_truncated or self._tool_calls):
            self._validator.check_complete(content)
        context = self._build_context(content) if self._build_context else {}
        usage, timings = self._usage, self._timings
        first_token_at_s = self._first_token_at_s or self._granted_at_s
        prompt_s = first_token_at_s - self._granted_at_s if timings.prompt_ms is None else timings.prompt_ms / 1000
        eval_s = time.monotonic() - first_token_at_s if timings.predicted_ms is None else timings.predicted_ms / 1000
        return {
            **context,
            **self._build_duration_fields(),
            "done": True,
            "done_reason": "length" if is_truncated else "stop",
            "prompt_eval_count": usage.prompt_tokens or timings.prompt_n or 0,
            "prompt_eval_duration": _convert_to_nanoseconds(prompt_s),
            "eval_count": usage.completion_tokens or timings.predicted_n or len(self._contents),
            "eval_duration": _convert_to_nanoseconds(eval_s),
        }

    def _build_duration_fields(self) -> JsonObject:
        total_s, load_s = time.monotonic() - self._arrived_at_s, self._granted_at_s - self._arrived_at_s
        return {"total_duration": _convert_to_nanoseconds(total_s), "load_duration": _convert_to_nanoseconds(load_s)}

    def _decode_json[T](self, data: bytes | Raw, schema: type[T]) -> T:
        try:
            return decode_bounded_json(bytes(data), schema)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            message = f"The backend of {self._model_name!r} did not respond in OpenAI's format: {error}."
            raise HttpError(502, message) from None


def _normalize_vector(vector: list[float]) -> list[float]:
    norm = math.hypot(*vector) or 1
    return [component / norm for component in vector]


def _convert_to_nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # never 0, because clients divide by it


async def _read_event_batches(response: HttpResponse) -> AsyncIterator[list[bytes]]:
    """Yield the data of the server-sent events that each read completes."""
    buffer = bytearray()
    async for received in response:
        buffer += received
        if b"\n" in received:
            *lines, partial_line = bytes(buffer).split(b"\n")
            buffer[:] = partial_line
            yield _extract_event_data(lines)
    yield _extract_event_data([bytes(buffer)])


def _extract_event_data(lines: list[bytes]) -> list[bytes]:
    normalized_lines = map(GENERIC_ADAPTER.normalize_stream_line, filter(None, lines))
    return [data for line in normalized_lines if line.startswith(b"data:") and (data := line[5:].strip())]
