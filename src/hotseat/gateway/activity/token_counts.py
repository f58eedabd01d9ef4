"""Reads the backend's own token counts from an excerpt of its response, in any dialect, streamed or not.

Inside a JSON string every quote is escaped, so generated text cannot imitate a field.
"""

import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from hotseat.backends.http import EXCERPT_BYTES
from hotseat.json_depth import decode_bounded_json

_NESTED_OBJECT_PATTERN = re.compile(rb"\s*+:\s*+(\{(?:[^{}]++|\{[^{}]*+\})*+\})")
_OLLAMA_FIELD_PATTERN = re.compile(rb'"(prompt_eval_count|eval_count|eval_duration)":\s*(\d{1,15})')
_FINAL_EVENT_PATTERN = re.compile(rb'^data: ?\[DONE\]|"type": ?"(?:message_stop|response\.completed)"', re.MULTILINE)
_ERROR_EVENT_PATTERN = re.compile(rb'\n(?:data: ?\{"error"|error:|event: ?(?:error|response\.failed))')
_ERROR_EVENT_MAX_BYTES = 2048
_FIRST_EVENT_TYPE_MAX_OFFSET = 256

type _Count = Annotated[int, Meta(ge=0, le=1 << 40)]
type _SignedCount = Annotated[int, Meta(le=1 << 40)]  # negative: not measured


class TokenCounts(Struct, frozen=True, gc=False):
    """None means that the backend did not report the value."""

    prompt: int | None = None  # including the cached ones
    cached: int | None = None
    generated: int | None = None
    generation_s: float | None = None
    tokens_per_second: float | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: _Count | None = None


class _UsageFields(Struct, gc=False):
    # OpenAI's completions, embeddings and reranking.
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    total_tokens: _Count | None = None
    prompt_tokens_details: _PromptDetails | None = None
    # OpenAI's responses and transcriptions, and Anthropic's messages.
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    input_tokens_details: _PromptDetails | None = None
    # Anthropic's `input_tokens` excludes these two.
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None


class _TimingsFields(Struct, gc=False):
    cache_n: _SignedCount | None = None
    prompt_n: _SignedCount | None = None  # excluding `cache_n`
    predicted_n: _SignedCount | None = None
    predicted_ms: float | None = None
    predicted_per_second: float | None = None


class _ResponseFields(Struct, gc=False):
    usage: _UsageFields | None = None
    timings: _TimingsFields | None = None


UNKNOWN_COUNTS = TokenCounts()
_USAGE_DECODER, _TIMINGS_DECODER = msgspec.json.Decoder(_UsageFields), msgspec.json.Decoder(_TimingsFields)


def parse_token_counts(excerpt: bytearray) -> TokenCounts:
    """`excerpt` is the start and the end of a response body. `usage` takes precedence over `timings`."""
    usage, timings = _decode_document(excerpt) or _find_fields(excerpt)
    prompt, cached, generated = _read_usage(usage) if usage else (None, None, None)
    if not timings:
        return TokenCounts(prompt, cached, generated) if usage else _parse_ollama_counts(excerpt)
    if prompt is None and timings.prompt_n is not None and timings.prompt_n >= 0:
        prompt = timings.prompt_n + max(timings.cache_n or 0, 0)
    return TokenCounts(
        prompt,
        _drop_negative(timings.cache_n) if cached is None else cached,
        _drop_negative(timings.predicted_n) if generated is None else generated,
        timings.predicted_ms / 1000 if timings.predicted_ms else None,
        timings.predicted_per_second or None,
    )


def has_final_event(excerpt: bytearray) -> bool:
    return bool(_FINAL_EVENT_PATTERN.search(excerpt))


def has_error_event(excerpt: bytearray) -> bool:
    """Return whether an event stream ends with the backend's report of an error."""
    return bool(_ERROR_EVENT_PATTERN.search(b"\n" + excerpt[-_ERROR_EVENT_MAX_BYTES:]))


def _decode_document(excerpt: bytearray) -> tuple[_UsageFields | None, _TimingsFields | None] | None:
    """Decode a whole JSON document, which is exact and faster than a search. Return None for anything else."""
    if len(excerpt) >= 2 * EXCERPT_BYTES or not excerpt.startswith(b"{"):
        return None
    try:
        document = decode_bounded_json(excerpt, _ResponseFields)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return document.usage, document.timings


def _find_fields(excerpt: bytearray) -> tuple[_UsageFields | None, _TimingsFields | None]:
    """Return the last `usage` and `timings` of a stream or of a truncated document."""
    usage = _decode_field(excerpt, excerpt.rfind(b'"usage"'), b'"usage"', _USAGE_DECODER)
    # Anthropic's first event has the prompt's counts, and a placeholder for the output's.
    if (start := excerpt.find(b'"message_start"', 0, _FIRST_EVENT_TYPE_MAX_OFFSET)) >= 0:
        last_usage = usage if b'"message_delta"' in excerpt else None
        if not (last_usage and last_usage.input_tokens):
            usage = _decode_field(excerpt, excerpt.find(b'"usage"', start), b'"usage"', _USAGE_DECODER) or usage
            output_tokens = last_usage.output_tokens if last_usage else None
            usage = usage and replace(usage, output_tokens=output_tokens)
    return usage, _decode_field(excerpt, excerpt.rfind(b'"timings"'), b'"timings"', _TIMINGS_DECODER)


def _decode_field[T](excerpt: bytearray, offset: int, name: bytes, decoder: msgspec.json.Decoder[T]) -> T | None:
    """Decode the object whose quoted `name` is at `offset`. If that one is null, try the earlier ones."""
    while offset >= 0:
        if match := _NESTED_OBJECT_PATTERN.match(excerpt, offset + len(name)):
            try:
                return decoder.decode(match[1])
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                return None
        offset = excerpt.rfind(name, 0, offset)
    return None


def _read_usage(usage: _UsageFields) -> tuple[int | None, int | None, int | None]:
    """Return the numbers of prompt, cached and generated tokens."""
    details = usage.prompt_tokens_details or usage.input_tokens_details
    cached = details.cached_tokens if details else usage.cache_read_input_tokens
    generated = usage.output_tokens if usage.completion_tokens is None else usage.completion_tokens
    prompt = usage.prompt_tokens
    if prompt is None and usage.input_tokens is not None:
        prompt = usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    elif prompt is None and generated is None:
        prompt = usage.total_tokens
    return prompt, cached, generated


def _parse_ollama_counts(excerpt: bytearray) -> TokenCounts:
    """Ollama's own routes, which /upstream reaches, have the counts at the top level."""
    if b'eval_count"' not in excerpt:
        return UNKNOWN_COUNTS
    values = {bytes(name): int(value) for name, value in _OLLAMA_FIELD_PATTERN.findall(excerpt)}
    generation_s = values.get(b"eval_duration", 0) / 1e9 or None
    return TokenCounts(values.get(b"prompt_eval_count"), None, values.get(b"eval_count"), generation_s)


def _drop_negative(count: int | None) -> int | None:
    return count if count is not None and count >= 0 else None
