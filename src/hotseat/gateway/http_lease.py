"""The lease of one HTTP request, from queueing to release, and the timeouts that can abort it."""

import asyncio
import logging
import time
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

from aiohttp import web

from hotseat.backends.http import HttpResponse
from hotseat.config import ApiKeyPolicy
from hotseat.core import (
    BackgroundWorkStarted,
    Replica,
    ReplicaLost,
    Request,
    RequestReleased,
    RequestSpec,
    RequestState,
    RequestSubmitted,
    get_request_status,
)
from hotseat.errors import Error, WorkerLost
from hotseat.gateway.auth import get_key_policy
from hotseat.gateway.errors import HttpError, convert_to_http_error
from hotseat.gateway.idle_detector import IdleDetector
from hotseat.gateway.key_restrictions import limit_priority
from hotseat.gateway.state import Gateway
from hotseat.system.tcp import get_acknowledged_bytes

log = logging.getLogger("hotseat")
WATCHDOG_INTERVAL_S = 0.5
EXIT_DETECTION_TIMEOUT_S = 1.0  # a process's connections close shortly before its exit is detected


class _TransferProgress(NamedTuple):
    received_bytes: int  # from the model server
    unsent_bytes: int  # that the client has not read yet
    # By the client, while bytes are unsent. The kernel buffers megabytes, so `unsent_bytes` changes only rarely.
    acknowledged_bytes: int
    message_count: int  # from the model server, on a long-lived connection


class HttpLease:
    """`async with` waits for a replica and leases it. If a timeout aborts the lease, the block raises `HttpError`."""

    request: Request  # set by `acquire`

    def __init__(
        self,
        gateway: Gateway,
        http_request: web.Request,
        model_id: str,
        ttl_s: float | None = None,
        affinity: Hashable = None,
    ) -> None:
        self._gateway, self._http_request, self._model_id = gateway, http_request, model_id
        self._ttl_s, self._affinity = ttl_s, affinity
        self._upstream_response: HttpResponse | None = None
        self._idle_detector: IdleDetector | None = None
        self._update_future: asyncio.Future[None] | None = None
        self._holder_task: asyncio.Task[Any] | None = None
        self._watchdog_task: asyncio.Task[None] | None = None
        self._abort_error: HttpError | None = None

    @property
    def replica(self) -> Replica:
        return self.request.get_lease().replicas[0]

    @property
    def is_drainable(self) -> bool:
        """Whether the response can be expected to end: it is not a subscription, and its server is not at fault."""
        is_server_at_fault = self.request.error or (self._abort_error and self._abort_error.status >= 500)
        return not (self._idle_detector or is_server_at_fault)

    async def __aenter__(self) -> Self:
        await self.acquire()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.release(error)

    async def acquire(self) -> None:
        model = self._gateway.config.models.get(self._model_id)
        priority = limit_priority(get_key_policy(self._http_request), _parse_priority(self._http_request), model)
        spec = RequestSpec((self._model_id,), priority, affinity=self._affinity, ttl_s=self._ttl_s)
        while True:
            request = self.request = Request(spec, self._on_update)
            self._gateway.driver.send(RequestSubmitted(request))
            if request.state is RequestState.WAITING:
                await self._wait_in_queue()
            if not (request.error and request.lease):
                break
            self._gateway.driver.send(RequestReleased(request))  # its replica died between the grant and now
        if request.error:
            self._gateway.driver.send(RequestReleased(request))
            raise convert_to_http_error(request.error)
        self._holder_task = asyncio.current_task()
        self._on_update(request)

    def release(self, error: BaseException | None = None) -> None:
        """Release the lease. If `error` is the watchdog's cancellation of the holder, raise its reason instead."""
        holder_task, self._holder_task = self._holder_task, None
        if not holder_task:
            return
        if self._watchdog_task:
            self._watchdog_task.cancel()
            self._watchdog_task = None
        self._gateway.backend.release_lease(self.request)
        self.request.on_update = None  # break the reference cycle, so that the memory is freed at once
        if self._abort_error and isinstance(error, asyncio.CancelledError):
            holder_task.uncancel()
            raise self._abort_error from None

    def track_progress(self, upstream_response: HttpResponse) -> None:
        """Count the bytes of `upstream_response` as progress, for the stall and silence timeouts."""
        self._upstream_response = upstream_response

    def convert_to_background(self) -> IdleDetector:
        """Free the slot of a long-lived connection. From now on, the lease is aborted if it is idle and blocking."""
        foreground, background = self.request, Request(RequestSpec((self._model_id,)))
        self._gateway.driver.send(BackgroundWorkStarted(self.replica, background))
        if background.state is RequestState.GRANTED:
            self.request, background.on_update, foreground.on_update = background, self._on_update, None
            self._gateway.backend.release_lease(foreground)
            self._on_update(background)
        self._idle_detector = IdleDetector(self._gateway.config.limits.stall_timeout_s)
        return self._idle_detector

    def get_wait_reason(self, reader_key: ApiKeyPolicy | None = None) -> str:
        """Return what blocks the request, or an empty string if it is not waiting. The default reader is its client."""
        reader_key = reader_key or get_key_policy(self._http_request)
        status = self._gateway.driver.query(partial(get_request_status, request=self.request))
        if status and reader_key.is_restricted:  # the reason can name others' work
            is_loading = self._gateway.get_model_state(self._model_id) in ("loading", "waking")
            return f"{self._model_id} is loading" if is_loading else "other work goes first"
        return status.reason if status else ""

    async def wait_for_replica_error(self, timeout_s: float = EXIT_DETECTION_TIMEOUT_S) -> Error | None:
        """After a connection error, return the replica's error, or None if its process has not exited."""
        if not self.request.error:
            self._update_future = asyncio.get_running_loop().create_future()
            await asyncio.wait([self._update_future], timeout=timeout_s)
        return self.request.error

    async def _wait_in_queue(self) -> None:
        gateway = self._gateway
        gateway.waiting_count += 1
        try:
            if gateway.waiting_count > (limit := gateway.config.limits.max_queue_length):
                remedy = "Retry later, or increase limits.queue."
                raise HttpError(503, f"The queue is full, with {limit} requests waiting. {remedy}", "queue_full")
            while self.request.state is RequestState.WAITING:
                self._update_future = asyncio.get_running_loop().create_future()
                await self._update_future
        except BaseException:
            gateway.driver.send(RequestReleased(self.request))
            self.request.on_update = None
            raise
        finally:
            gateway.waiting_count -= 1

    def _on_update(self, request: Request) -> None:
        if self._update_future and not self._update_future.done() and (request.error or not self._holder_task):
            self._update_future.set_result(None)
        if self._holder_task and not self._watchdog_task and (request.error or request.get_lease().is_blocking):
            self._watchdog_task = asyncio.create_task(self._run_watchdog())

    async def _run_watchdog(self) -> None:
        """Enforce the timeouts. It starts only once the lease blocks or fails, so other requests do not pay for it."""
        progress, progress_at_s = self._get_progress(), time.monotonic()
        while not self._abort_error:
            await asyncio.sleep(WATCHDOG_INTERVAL_S)
            if progress != self._get_progress():
                progress, progress_at_s = self._get_progress(), time.monotonic()
            error = await self._check_timeouts(time.monotonic() - progress_at_s)
            if progress == self._get_progress():  # data may have arrived during a health check
                self._abort_error = error
        log.warning("aborted a request to %s: %s", self._model_id, self._abort_error)
        assert self._holder_task
        self._holder_task.cancel()

    def _get_progress(self) -> _TransferProgress:
        response, transport = self._upstream_response, self._http_request.transport
        unsent_bytes = transport.get_write_buffer_size() if transport else 0
        return _TransferProgress(
            response.received_bytes if response else 0,
            unsent_bytes,
            get_acknowledged_bytes(transport) if transport and unsent_bytes else 0,
            self._idle_detector.server_message_count if self._idle_detector else 0,
        )

    async def _check_timeouts(self, stalled_s: float) -> HttpError | None:
        """Return the error to abort with after `stalled_s` without progress, if any."""
        limits, model = self._gateway.config.limits, repr(self._model_id)
        stall_s, silence_s = limits.stall_timeout_s, limits.silence_timeout_s
        is_client_lagging = self._get_progress().unsent_bytes > 0
        if error := self.request.error:
            timeout_s = stall_s if is_client_lagging else 2 * EXIT_DETECTION_TIMEOUT_S
            return convert_to_http_error(error) if stalled_s > timeout_s else None
        if not self.request.get_lease().is_blocking:
            return None
        if is_client_lagging:
            message = f"The client read nothing for {stall_s:g} s while other requests waited (limits.stall)."
            return HttpError(408, message, "client_stalled") if stalled_s >= stall_s else None
        if self._idle_detector and not self._idle_detector.is_response_pending:
            message = f"The connection was idle, and model {model} had to be evicted."
            return HttpError(503, message, "idle_connection") if self._idle_detector.is_idle else None
        if silence_s is not None and stalled_s >= silence_s:
            message = f"Model {model} sent nothing for {silence_s:g} s while other requests waited (limits.silence)."
            await self._remove_replica_if_hung(message)
            return HttpError(504, message, "backend_silent")
        message = f"Model {model} sent nothing for {stall_s:g} s and fails its health check (limits.stall)."
        if stalled_s >= stall_s and await self._remove_replica_if_hung(message):
            return HttpError(504, message, "backend_hung")
        return None

    async def _remove_replica_if_hung(self, reason: str) -> bool:
        """Report the replica as lost if it fails its health check and streams to no request. Return whether it did."""
        backend, progress = self._gateway.backend, self._get_progress()
        http_client = backend.get_client(self.replica)
        chunk_count = http_client.streamed_chunk_count
        if await backend.is_healthy(self.replica):
            return False
        await asyncio.sleep(WATCHDOG_INTERVAL_S)  # a health check can fail faster than other responses progress
        if chunk_count != http_client.streamed_chunk_count or progress != self._get_progress():
            return False
        self._gateway.driver.send(ReplicaLost(self.replica, WorkerLost(reason)))
        return True


def _parse_priority(request: web.Request) -> int | None:
    header = request.headers.get("X-Hotseat-Priority")
    if header is None:
        return None
    with suppress(ValueError):
        if abs(priority := int(header)) < 1 << 31:
            return priority
    raise HttpError(400, f"X-Hotseat-Priority must be a 32-bit integer, not {header[:40]!r}.", "bad_priority")
