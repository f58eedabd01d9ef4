"""llama-swap's `/api/events`: model states, logs and the number of requests, as server-sent events."""

import asyncio
import codecs
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from hotseat.gateway.log_store import LogGroup
from hotseat.gateway.model_list import LLAMA_SWAP_STATES
from hotseat.gateway.responses import EVENT_STREAM, NO_BUFFERING_HEADERS, encode_sse_event
from hotseat.gateway.state import Gateway

POLL_INTERVAL_S = 0.5  # for the request count and the profile, which change without a notification
LOG_BATCH_INTERVAL_S = 0.1


def add_routes(app: web.Application, gateway: Gateway) -> None:
    app.router.add_get("/api/events", partial(_stream_events, gateway), allow_head=False)


async def _stream_events(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    gateway.check_not_shutting_down()
    headers = {"Content-Type": EVENT_STREAM, "Cache-Control": "no-cache", **NO_BUFFERING_HEADERS}
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)
    groups = (LogGroup.PROXY, LogGroup.UPSTREAM)
    log_tasks = [asyncio.create_task(_send_logs(gateway, response, group)) for group in groups]
    try:
        with suppress(ConnectionError):
            await _send_state_changes(gateway, response)
    finally:
        for task in log_tasks:
            task.cancel()
    return response


async def _send_state_changes(gateway: Gateway, response: web.StreamResponse) -> None:
    sent_values: dict[str, object] = {"profileChanged": {"active": gateway.active_profile}}
    while not gateway.is_shutting_down:
        values: dict[str, object] = {
            "modelStatus": _list_model_statuses(gateway),
            "inflight": {"total": gateway.in_flight_counts.total()},
            "profileChanged": {"active": gateway.active_profile},
        }
        if events := [_encode_event(name, value) for name, value in values.items() if value != sent_values.get(name)]:
            sent_values = values
            await response.write(b"".join(events))
            continue
        gateway.model_state_changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_INTERVAL_S):
                await gateway.model_state_changed.wait()


async def _send_logs(gateway: Gateway, response: web.StreamResponse, group: LogGroup) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with suppress(ConnectionError):
        async for data in gateway.logs.stream_output(group):
            await response.write(_encode_event("logData", {"source": group.value, "data": decoder.decode(data)}))
            await asyncio.sleep(LOG_BATCH_INTERVAL_S)


def _list_model_statuses(gateway: Gateway) -> list[dict[str, Any]]:
    local_models = [
        {
            "id": model_id,
            "name": model.listing.name,
            "description": model.listing.description,
            "state": LLAMA_SWAP_STATES.get(gateway.get_model_state(model_id), "stopped"),
            "unlisted": model.listing.is_unlisted,
            "peerID": "",
            "aliases": model.aliases,
        }
        for model_id, model in sorted(gateway.config.models.items())
    ]
    peer_models = [
        {"id": f"{peer.id}/{name}", "name": "", "description": "", "state": "", "unlisted": False, "peerID": peer.id}
        for peer in gateway.config.peers.values()
        for name in peer.models
    ]
    return local_models + peer_models


def _encode_event(event_type: str, value: object) -> bytes:
    """The event's `data` field is itself JSON text."""
    return b"event: message\n" + encode_sse_event({"type": event_type, "data": msgspec.json.encode(value).decode()})
