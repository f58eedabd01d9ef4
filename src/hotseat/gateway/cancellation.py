"""Loads that can be cancelled, and unloads that cancel a model's requests."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from aiohttp import web

from hotseat.core import Replica, ReplicaLost, SchedulerState, UnloadRequested, is_unload_complete
from hotseat.errors import Error, WorkerLost
from hotseat.gateway.activity import RequestRecord
from hotseat.gateway.auth import get_key_policy
from hotseat.gateway.http_lease import HttpLease
from hotseat.gateway.state import Gateway

log = logging.getLogger("hotseat")
RELEASE_TIMEOUT_S = 1  # for the cancelled requests to release their leases


class ModelLoad:
    """An explicit load. It is listed as a request, and cancelling it stops the backend unless others wait for it."""

    record: RequestRecord  # set by `run`

    def __init__(self, gateway: Gateway, request: web.Request, model_id: str) -> None:
        self._gateway, self._request, self._model_id = gateway, request, model_id
        self.lease = HttpLease(gateway, request, model_id)

    async def run(self) -> None:
        record = self.record = self._gateway.requests.start_record(self._request, self._model_id)
        record.get_wait_reason = self.lease.get_wait_reason
        error: BaseException | None = None
        try:
            async with self.lease:
                record.granted_at_s = time.monotonic()
        except BaseException as raised_error:
            error = record.convert_cancellation(raised_error) or raised_error
            if error is raised_error:
                raise
            self._abort_unneeded_load()
            raise error from None
        finally:
            self._gateway.requests.finish_record(record, error)

    async def start_in_background(self) -> None:
        """Return once the load is queued. Raise its error if it is rejected at once."""
        errors: list[Error] = []

        async def run_and_log() -> None:
            try:
                await self.run()
            except Error as error:
                errors.append(error)
                log.warning("could not load %s: %s", self._model_id, error)

        self._gateway.start_background_task(run_and_log())
        await asyncio.sleep(0)
        if errors:
            raise errors[0]

    def _abort_unneeded_load(self) -> None:
        model = self._gateway.driver.get_status().models.get(self._model_id)
        if model and model.state == "loading" and not model.waiting:
            self._gateway.driver.send(UnloadRequested(self._model_id))


def describe_client(request: web.Request) -> str:
    name = get_key_policy(request).name
    return f"{name} ({request.remote})" if name else f"a client at {request.remote}"


def cancel_request(record: RequestRecord, cancelled_by: str) -> None:
    if not record.cancelled_by:
        log.info("%s cancelled request %s to %s", cancelled_by, record.id, record.model_id)
        record.cancel(cancelled_by)


async def force_unload(gateway: Gateway, request: web.Request, model_id: str | None) -> None:
    """Cancel the requests and the loads of the model (for None, of every local model), and unload it."""
    cancelled_by = describe_client(request)
    for record in gateway.requests.list_unfinished_records(get_key_policy(request)):
        if model_id in (None, record.model_id) and not _is_peer_model(gateway, record.model_id):
            cancel_request(record, cancelled_by)
    gateway.cancel_preloads(model_id, Error(f"The load was cancelled by {cancelled_by}."))
    await asyncio.sleep(0)  # the cancelled tasks leave the queue, so that they do not cause another load
    gateway.driver.send(UnloadRequested(model_id))
    is_complete = partial(is_unload_complete, model=model_id)
    with suppress(TimeoutError):
        async with asyncio.timeout(RELEASE_TIMEOUT_S):
            await gateway.wait_until(is_complete)
    # Only background work, such as an image queue, still holds a lease. It has no request to cancel.
    for replica in gateway.driver.query(partial(_list_leased_replicas, model_id)):
        gateway.driver.send(ReplicaLost(replica, WorkerLost(f"The model was unloaded by {cancelled_by}.")))
        gateway.model_failures.pop(replica.model.name, None)
    await gateway.wait_until(is_complete)


def _is_peer_model(gateway: Gateway, model_id: str) -> bool:
    return model_id not in gateway.config.models and model_id.partition("/")[0] in gateway.config.peers


def _list_leased_replicas(model_id: str | None, state: SchedulerState, _: float) -> list[Replica]:
    replicas = (replica for replica in state.replicas if model_id in (None, replica.model.name))
    return [replica for replica in replicas if replica.leases and replica.termination and not replica.is_reservation]
