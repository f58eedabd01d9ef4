"""The routes that list and cancel requests, and report the usage of each key."""

import asyncio
import time
from functools import partial

from aiohttp import web

from hotseat.gateway.activity import RequestRecord
from hotseat.gateway.auth import get_key_policy
from hotseat.gateway.cancellation import cancel_request, describe_client
from hotseat.gateway.errors import HttpError
from hotseat.gateway.responses import build_json_response
from hotseat.gateway.state import Gateway

MAX_WAIT_REASONS = 100  # in one response: each is a query of the scheduler


def add_request_routes(app: web.Application, gateway: Gateway) -> None:
    app.router.add_get("/hotseat/requests", partial(_list_requests, gateway))
    app.router.add_delete("/hotseat/requests/{id}", partial(_cancel_request, gateway))
    app.router.add_get("/hotseat/usage", partial(_list_usage, gateway))


async def _list_requests(gateway: Gateway, request: web.Request) -> web.Response:
    limit, label = _parse_limit(request), request.query.get("label")
    records_by_state: dict[str, list[RequestRecord]] = {"running": [], "waiting": [], "finished": []}
    for record in _list_records(gateway, request):
        if label in (None, record.label):
            records_by_state[record.state].append(record)
    rows = [
        _build_row(gateway, request, record, has_wait_reason=index < MAX_WAIT_REASONS)
        for records in records_by_state.values()
        for index, record in enumerate(records[:limit])
    ]
    return build_json_response({"requests": rows})


async def _cancel_request(gateway: Gateway, request: web.Request) -> web.Response:
    request_id = request.match_info["id"]
    record = next((record for record in _list_records(gateway, request) if record.id == request_id), None)
    if not record:
        message = f"No request has the id {request_id[:40]!r}. `hotseat requests` lists them."
        raise HttpError(404, message, "request_not_found")
    if record.outcome:
        raise HttpError(409, f"Request {record.id} has already finished: {record.outcome}.", "request_finished")
    cancel_request(record, describe_client(request))
    await asyncio.sleep(0)  # its task finishes the record
    return build_json_response(_build_row(gateway, request, record, has_wait_reason=False))


async def _list_usage(gateway: Gateway, request: web.Request) -> web.Response:
    totals = gateway.requests.list_totals(get_key_policy(request))
    return build_json_response({"usage": sorted(totals, key=lambda entry: (entry.key or "", entry.model))})


def _list_records(gateway: Gateway, request: web.Request) -> list[RequestRecord]:
    key = get_key_policy(request)
    return gateway.requests.list_unfinished_records(key) + gateway.requests.list_finished_records(key)


def _parse_limit(request: web.Request) -> int | None:
    if (text := request.query.get("limit")) is None:
        return None
    if not (text.isdecimal() and len(text) < 10):
        raise HttpError(400, f"`limit` must be a non-negative integer, not {text[:40]!r}.", "bad_request")
    return int(text)


def _build_row(
    gateway: Gateway, request: web.Request, record: RequestRecord, has_wait_reason: bool
) -> dict[str, object]:
    def sanitize_text(text: str) -> str | None:
        return gateway.config.redact_secrets(text).encode(errors="replace").decode() or None

    now_s, tokens = time.monotonic(), record.tokens
    ended_at_s = record.finished_at_s or now_s
    get_wait_reason = record.get_wait_reason if has_wait_reason and record.state == "waiting" else None
    return {
        "id": record.id,
        "model": record.model_id,
        "route": sanitize_text(record.route),
        "label": sanitize_text(record.label),
        "client": {
            "key": record.key.name or None,
            "user_agent": sanitize_text(record.user_agent),
            "address": record.address,
        },
        "state": record.state,
        "wait_reason": get_wait_reason(get_key_policy(request)) if get_wait_reason else None,
        "started_at": round(time.time() - (now_s - record.arrived_at_s), 3),
        "duration_s": ended_at_s - record.arrived_at_s,
        "queue_s": (record.granted_at_s or ended_at_s) - record.arrived_at_s,
        "time_to_first_token_s": record.get_time_to_first_token_s(),
        "prompt_tokens": tokens.prompt,
        "cached_tokens": tokens.cached,
        "generated_tokens": tokens.generated,
        "tokens_per_second": record.get_tokens_per_second(),
        "response_bytes": record.response.received_bytes if record.response else record.response_bytes,
        "outcome": record.outcome,
        "status": record.status,
        "error_code": record.error_code,
        "cancelled_by": record.cancelled_by,
    }
