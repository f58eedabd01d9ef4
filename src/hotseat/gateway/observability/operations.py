"""Loads and unloads that a user requests, as streams of progress events. The event keys are public."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any

from aiohttp import web

from hotseat.errors import Error
from hotseat.gateway.cancellation import ModelLoad
from hotseat.gateway.state import Gateway
from hotseat.status import ReplicaStatus

PROGRESS_INTERVAL_S = 0.25
MAX_PROGRESS_FRACTION = 0.99  # for a load that takes longer than the learned load time

type ProgressEvent = dict[str, object]


def stream_load(gateway: Gateway, request: web.Request, model_id: str) -> AsyncGenerator[ProgressEvent, None]:
    load = ModelLoad(gateway, request, model_id)

    async def load_model() -> ProgressEvent:
        was_ready = gateway.get_model_state(model_id) == "ready"
        await load.run()
        return {"was_ready": was_ready}

    def get_progress() -> ProgressEvent:
        status = gateway.driver.get_status()
        event: ProgressEvent = {"reason": load.lease.get_wait_reason()}
        loading = [replica for replica in status.seats if replica.model == model_id and replica.state == "loading"]
        if loading and (model := status.models.get(model_id)) and model.load_s:
            event["fraction"] = min(loading[0].age_s / model.load_s, MAX_PROGRESS_FRACTION)
        return event

    return _stream_progress(load_model, get_progress)


def stream_unload(
    gateway: Gateway, model_id: str | None, unload: Callable[[], Awaitable[None]]
) -> AsyncGenerator[ProgressEvent, None]:
    """Call `unload`, which unloads `model_id`, or every model if it is None."""

    def list_replicas() -> list[ReplicaStatus]:
        return [replica for replica in gateway.driver.get_status().seats if model_id in (None, replica.model)]

    async def unload_models() -> ProgressEvent:
        model_ids = list(dict.fromkeys(replica.model for replica in list_replicas()))
        await unload()
        return {"unloaded": model_ids}

    def get_progress() -> ProgressEvent:
        return {"reason": "; ".join(map(_format_unload_progress, list_replicas()))}

    return _stream_progress(unload_models, get_progress)


def _format_unload_progress(replica: ReplicaStatus) -> str:
    if replica.leases:
        return f"{replica.model} is finishing {replica.leases} request{'s' * (replica.leases > 1)}"
    return f"{replica.model} is {replica.state}"


async def _stream_progress(
    run_operation: Callable[[], Coroutine[Any, Any, ProgressEvent]], get_progress: Callable[[], ProgressEvent]
) -> AsyncGenerator[ProgressEvent, None]:
    """Run the operation in its own task, so that a stalled reader does not keep a lease."""
    started_at_s = time.monotonic()
    task = asyncio.create_task(run_operation())
    try:
        while not (await asyncio.wait([task], timeout=PROGRESS_INTERVAL_S))[0]:
            yield get_progress()
        yield {"done": True, "took_s": time.monotonic() - started_at_s, **task.result()}
    except Error as error:
        yield {"error": str(error)}
    finally:
        task.cancel()
