"""Token counts are read from each dialect, however the backend chunks its response."""

import asyncio
import json

import pytest
from aiohttp.test_utils import make_mocked_request

from hotseat.backends.http import EXCERPT_BYTES, HttpResponse
from hotseat.config import ApiKeyPolicy
from hotseat.gateway.activity.token_counts import has_error_event, parse_token_counts
from hotseat.gateway.activity.tracker import MAX_FINISHED_RECORDS, RequestTracker
from hotseat.gateway.auth import KEY_POLICY

LONG_TEXT = '"usage": {"prompt_tokens": 999} ' * 2000
OPENAI_USAGE = {"prompt_tokens": 30, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 20}}
ANTHROPIC_USAGE = {"input_tokens": 6, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 4}
RESPONSES_USAGE = {"input_tokens": 30, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 20}}
MESSAGE_START = {"type": "message_start", "message": {"usage": ANTHROPIC_USAGE | {"output_tokens": 1}}}
TOOL_CALL = {"type": "tool_use", "input": {"usage": {"input_tokens": 999}}}
UNKNOWN = (None, None, None)


def encode_events(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (json.dumps({"choices": [LONG_TEXT], "usage": OPENAI_USAGE}, indent=2), (30, 20, 5)),
        (encode_events({"text": LONG_TEXT, "usage": None}, {"usage": OPENAI_USAGE}, {"usage": None}), (30, 20, 5)),
        (encode_events({"timings": {"cache_n": 20, "prompt_n": 10, "predicted_n": 5}}), (30, 20, 5)),
        (json.dumps({"content": [TOOL_CALL], "usage": ANTHROPIC_USAGE | {"output_tokens": 5}}), (30, 20, 5)),
        (
            encode_events(MESSAGE_START, LONG_TEXT, {"type": "message_delta", "usage": {"output_tokens": 5}}),
            (30, 20, 5),
        ),
        (encode_events(MESSAGE_START, {"text": "interrupted"}), (30, 20, None)),
        (encode_events({"response": {"output": LONG_TEXT, "usage": RESPONSES_USAGE}}), (30, 20, 5)),
        (json.dumps({"usage": {"prompt_tokens": 30, "total_tokens": 30}, "data": [0.5] * 20000}), (30, None, None)),
        (json.dumps({"usage": {"total_tokens": 30}}), (30, None, None)),
        (json.dumps({"done": True, "prompt_eval_count": 30, "eval_count": 5}), (30, None, 5)),
        (json.dumps({"choices": [LONG_TEXT]}), UNKNOWN),
        (json.dumps({"usage": {"prompt_tokens": "30"}, "timings": {"prompt_n": -1, "predicted_n": -1}}), UNKNOWN),
        (json.dumps({"usage": {"prompt_tokens": 10**30}, "timings": {"prompt_n": 10**400}}), UNKNOWN),
        ('{"usage": {"prompt_tokens": 3', UNKNOWN),
    ],
    ids=lambda value: "body" if isinstance(value, str) else "",
)
@pytest.mark.parametrize("chunk_bytes", [7, 1 << 20])
def test_counts_equal_those_in_the_response(body, expected, chunk_bytes):
    response = HttpResponse(None, is_head_request=False)
    for offset in range(0, len(body), chunk_bytes):
        response.on_body(body[offset : offset + chunk_bytes].encode())
    counts = parse_token_counts(response.body_excerpt)
    assert (counts.prompt, counts.cached, counts.generated) == expected
    assert len(response.body_excerpt) <= 3 * EXCERPT_BYTES


def test_error_event_is_distinguished_from_generated_text():
    assert has_error_event(bytearray(encode_events({"text": "a"}, {"error": {"message": "no"}}).encode()))
    assert not has_error_event(bytearray(encode_events({"text": '\ndata: {"error"\nerror: no'}).encode()))


def test_history_is_bounded_and_totals_are_complete():
    async def finish_requests(tracker, request_count):
        request = make_mocked_request("POST", "/v1/completions")
        request[KEY_POLICY] = ApiKeyPolicy()
        for _ in range(request_count):
            record = tracker.start_record(request, "chat")
            record.response = HttpResponse(None, is_head_request=False)
            record.response.on_body(json.dumps({"usage": OPENAI_USAGE}).encode())
            tracker.finish_record(record, None)

    tracker, request_count = RequestTracker(), MAX_FINISHED_RECORDS + 5
    asyncio.run(finish_requests(tracker, request_count))
    records = tracker.list_finished_records(ApiKeyPolicy())
    assert len(records) == MAX_FINISHED_RECORDS and not any(record.response for record in records)
    [totals] = tracker.list_totals(ApiKeyPolicy())
    assert (totals.requests, totals.generated_tokens) == (request_count, 5 * request_count)
