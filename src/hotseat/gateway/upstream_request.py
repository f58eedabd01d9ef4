"""One request to a local model or a peer: admission, the lease, and the translation of connection errors."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from aiohttp import web
from msgspec.structs import replace

from hotseat.backends.http import BodyPart, EarlyResetError, HttpClient, HttpResponse
from hotseat.backends.server.adapters import GENERIC_ADAPTER
from hotseat.backends.server.context_sizing import ContextDemand
from hotseat.config import ModelConfig
from hotseat.gateway.activity import CANCELLED_STATUS, RequestRecord
from hotseat.gateway.auth import get_key_policy
from hotseat.gateway.context_requests import estimate_output_token_count, estimate_token_count
from hotseat.gateway.credentials import is_header_withheld
from hotseat.gateway.errors import HttpError, convert_to_http_error
from hotseat.gateway.http_lease import HttpLease
from hotseat.gateway.model_resolver import RouteTarget
from hotseat.gateway.request_body import RequestBody
from hotseat.gateway.state import Gateway

HEALTH_CHECK_TIMEOUT_S = 0.25
MAX_DELIVERY_ATTEMPTS = 3
UNDELIVERED_EXIT_TIMEOUT_S = 2  # a server may stop listening well before it exits
HOP_BY_HOP_HEADERS = frozenset(
    (
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    )
)
# The body is already decoded and complete, and a compressed response could not be appended to a stream that has begun.
_DROPPED_HEADERS = HOP_BY_HOP_HEADERS | {"host", "content-length", "expect", "accept-encoding"}
_DECODED_ENCODINGS = ("gzip", "deflate", "br", "zstd")  # by aiohttp; a body in any other keeps its Content-Encoding

type ContentBuilder = Callable[[RouteTarget], tuple[str, Sequence[BodyPart]]]  # returns the upstream path and body


def get_forwarded_headers(gateway: Gateway, request: web.Request, target: RouteTarget) -> list[tuple[str, str]]:
    return [
        (name, value)
        for name, value in request.headers.items()
        if (lowercase_name := name.lower()) not in _DROPPED_HEADERS
        and not (lowercase_name == "content-encoding" and value.lower() in _DECODED_ENCODINGS)
        # A peer sees only the gateway's own key, so it would not limit the priority.
        and not (lowercase_name == "x-hotseat-priority" and get_key_policy(request).is_restricted)
        and not is_header_withheld(lowercase_name, value, target.config, gateway.config)
    ]


class UpstreamRequest:
    """Inside `async with`, the target is ready and cannot be evicted. Upstream failures are raised as `HttpError`.

    If `is_passive`, the request takes no lease and is not counted: it neither loads its model nor keeps it loaded.
    If hotseat chooses the model's context length, it is at least `num_ctx`, and long enough for `body`.
    """

    http_client: HttpClient  # set inside `async with`

    def __init__(
        self,
        gateway: Gateway,
        request: web.Request,
        target: RouteTarget,
        ttl_s: float | None = None,
        compute_affinity: Callable[[], Hashable] | None = None,
        is_passive: bool = False,
        body: RequestBody | None = None,
        num_ctx: int = 0,
    ) -> None:
        self.target = target  # inside `async with`, it reflects any reload during the wait
        self._gateway, self._request, self._is_passive = gateway, request, is_passive
        self._body, self._num_ctx = body, num_ctx
        self._response: HttpResponse | None = None
        self._record: RequestRecord | None = None
        self._sent_path = ""
        self._sent_body: Sequence[BodyPart] = ()
        self._shielded_send: asyncio.Task[HttpResponse] | None = None
        if ttl_s is not None and get_key_policy(request).is_restricted:
            ttl_s = None  # a short TTL would unload the model
        is_leased = isinstance(target.config, ModelConfig) and not is_passive
        affinity = compute_affinity() if compute_affinity and target.id in gateway.replicated_models else None
        self.lease = HttpLease(gateway, request, target.id, ttl_s, affinity) if is_leased else None

    def build_queue_headers(self) -> list[tuple[str, str]]:
        if not self.lease:
            return []
        request = self.lease.request
        queued_s = (request.lease.granted_at_s if request.lease else time.monotonic()) - request.arrived_at_s
        return [
            ("X-Hotseat-Queued-Ms", str(round(queued_s * 1000))),
            ("X-Hotseat-Loaded", "true" if request.caused_load else "false"),
        ]

    async def __aenter__(self) -> Self:
        self._gateway.in_flight_counts[self.target.id] += not self._is_passive
        record = self._record = (
            None if self._is_passive else self._gateway.requests.start_record(self._request, self.target.id)
        )
        try:
            self._check_admission()
            if self.lease:
                self._submit_context_demand()
                await self._acquire_replica(self.lease)
            else:
                self.http_client = self._get_unleased_client()
                if record:
                    record.granted_at_s = record.arrived_at_s
        except BaseException as error:
            self._finish_request(error)
            raise
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if self._shielded_send:
                await self._drain_response(self._shielded_send, error)
            elif self._response:
                self._response.close()
            if self._response and self.lease and (request := self.lease.request).lease:
                self._gateway.backend.record_response(request, self._sent_path, self._sent_body, self._response)
            if isinstance(error, OSError) and not _is_client_disconnected(self._request):
                raise await self._convert_connection_error(error) from None
            if not error and self._response and not self._response.is_delimited:
                await self._check_for_crash()
        except BaseException as raised_error:
            error = raised_error
            raise
        finally:
            self._finish_request(error)

    async def send(
        self, method: str, headers: Iterable[tuple[str, str]], build_content: ContentBuilder
    ) -> HttpResponse:
        """`build_content` is called for each attempt, since a reload during any wait may change the target."""
        while True:
            response = self._response = await self.deliver(partial(self._start_attempt, method, headers, build_content))
            if self._record:
                self._record.response = response
            if not self.lease:
                return response
            self.lease.track_progress(response)
            if response.status < 400 or not await self._extend_context(self.lease, response):
                return response
            response.close()
            self._response = self._shielded_send = None
            self.lease.release()
            await self._acquire_replica(self.lease)

    async def deliver[T](self, send_once: Callable[[], Awaitable[T]]) -> T:
        """Call `send_once`, and again on a new replica if the server died without reading the request."""
        for _ in range(MAX_DELIVERY_ATTEMPTS - 1):
            try:
                return await send_once()
            except (ConnectionRefusedError, EarlyResetError) as error:
                if not self.lease or not await self.lease.wait_for_replica_error(UNDELIVERED_EXIT_TIMEOUT_S):
                    raise self._build_backend_error(error) from None
            self.lease.release()
            await self._acquire_replica(self.lease)
        return await send_once()

    def _submit_context_demand(self) -> None:
        gateway, model_id = self._gateway, self.target.id
        if sizes := gateway.backend.get_context_sizes(model_id):
            self._num_ctx = min(self._num_ctx, sizes.max_length)  # as in Ollama
            length = gateway.backend.get_context_length(model_id) or 0
            token_count = estimate_token_count(self._request.path, self._body.get_view(), length) if self._body else 0
            gateway.context_demands.set_demand(model_id, self, ContextDemand(self._num_ctx, token_count))

    async def _extend_context(self, lease: HttpLease, response: HttpResponse) -> bool:
        """If `response` reports a lack of context, arrange a longer one. Return whether a new replica will have it."""
        gateway, model_id = self._gateway, self.target.id
        length = gateway.backend.get_replica_context_length(lease.replica)
        if not length or not (sizes := gateway.backend.get_context_sizes(model_id)) or length >= sizes.max_length:
            return False
        if (prompt_length := GENERIC_ADAPTER.parse_required_length(await response.peek())) is None:
            return False
        if prompt_length:
            output_length = estimate_output_token_count(self._body.get_view(), length) if self._body else 0
            demand = ContextDemand(max(prompt_length + 1, self._num_ctx), prompt_length + output_length)
            gateway.context_demands.set_demand(model_id, self, demand)
        elif length < (gateway.backend.find_max_context_length(model_id) or 0):  # concurrent requests filled it
            gateway.context_demands.set_demand(model_id, self, ContextDemand(max(length + 1, self._num_ctx)))
        return (gateway.backend.get_context_length(model_id) or 0) > length

    async def _acquire_replica(self, lease: HttpLease) -> None:
        gateway, record = self._gateway, self._record
        assert record
        record.granted_at_s, record.response, record.get_wait_reason = 0, None, lease.get_wait_reason
        await lease.acquire()
        record.granted_at_s = time.monotonic()
        self.http_client = gateway.backend.get_client(lease.replica)
        server = gateway.backend.get_configured_server(lease.replica)
        model = gateway.config.models.get(self.target.id)
        if model and model.server is not server and model.server != server:
            await gateway.wait_for_reload()
            model = gateway.config.models.get(self.target.id)
        if model and model is not self.target.config:
            # A replica that was started before the reload still has the old model name.
            name = (
                (model.upstream_model_name or self.target.name) if model.server == server else self.target.upstream_name
            )
            self.target = replace(self.target, config=model, upstream_name=name)

    def _get_unleased_client(self) -> HttpClient:
        gateway, target = self._gateway, self.target
        if not isinstance(target.config, ModelConfig):
            return gateway.peer_clients[target.config.id]
        if replica := gateway.find_ready_replica(target.id):
            return gateway.backend.get_client(replica)
        raise build_not_loaded_error(target.id)

    def _start_attempt(
        self, method: str, headers: Iterable[tuple[str, str]], build_content: ContentBuilder
    ) -> Awaitable[HttpResponse]:
        self._sent_path, self._sent_body = path, body = build_content(self.target)
        model = self.target.config
        is_drained = self.lease and isinstance(model, ModelConfig) and model.drain_timeout_s
        self._shielded_send = None
        return (self._send_shielded if is_drained else self._send_once)(method, path, headers, body)

    async def _send_shielded(
        self, method: str, path: str, headers: Iterable[tuple[str, str]], body: Sequence[BodyPart]
    ) -> HttpResponse:
        """Send from a task that the client's disconnect does not cancel."""
        self._shielded_send = asyncio.create_task(self._send_once(method, path, headers, body))
        await asyncio.wait([self._shielded_send])
        return self._shielded_send.result()

    async def _drain_response(self, send_task: asyncio.Task[HttpResponse], error: BaseException | None) -> None:
        """Close the response. If its client is gone, first read it to the end, for at most `drain_timeout_s`."""
        model = self.target.config
        assert self.lease and isinstance(model, ModelConfig)
        is_abandoned = isinstance(error, asyncio.CancelledError) or _is_client_disconnected(self._request)
        try:
            if is_abandoned and self.lease.is_drainable and not (self._record and self._record.cancelled_by):
                with suppress(OSError, HttpError):  # which includes the timeout
                    async with asyncio.timeout(model.drain_timeout_s):
                        response = await send_task
                        response.chunk_handler = None
                        self.lease.track_progress(response)
                        async for _ in response:
                            pass
        finally:
            if not (send_task.cancel() or send_task.cancelled() or send_task.exception()):
                send_task.result().close()

    async def _send_once(
        self, method: str, path: str, headers: Iterable[tuple[str, str]], body: Sequence[BodyPart]
    ) -> HttpResponse:
        timeouts = self.target.config.timeouts
        pending_response = self.http_client.send_request(method, path, headers, body, timeouts.connect_s)
        if timeouts.response_header_s is None:
            return await pending_response
        try:
            async with asyncio.timeout(timeouts.response_header_s):
                return await pending_response
        except TimeoutError:
            cause = f"sent no response headers within {timeouts.response_header_s:g} s (timeouts.responseHeader)"
            raise HttpError(504, f"Model {self.target.id!r} {cause}.", "backend_silent") from None

    def _check_admission(self) -> None:
        gateway, model = self._gateway, self.target.config
        gateway.check_not_shutting_down()
        if not isinstance(model, ModelConfig):
            return
        if self.lease and model.concurrency_limit and gateway.in_flight_counts[model.id] > model.concurrency_limit:
            cause = f"already has {model.concurrency_limit} requests, its concurrencyLimit"
            raise HttpError(429, f"Model {model.id!r} {cause}. Retry later.", "concurrency_limit")
        parameter = self._request.query.get("autoload") if self._request.query_string else None
        can_load = parameter in ("1", "true") if parameter else gateway.config.autoload
        if not can_load and gateway.get_model_state(model.id) == "unloaded":
            remedy = "Load it with POST /models/load."
            raise HttpError(400, f"Model {model.id!r} is not loaded, and autoload is off. {remedy}", "model_not_loaded")

    async def _convert_connection_error(self, error: OSError) -> HttpError:
        if self.lease and (replica_error := await self.lease.wait_for_replica_error()):
            return convert_to_http_error(replica_error)
        return self._build_backend_error(error)

    def _build_backend_error(self, error: OSError) -> HttpError:
        return HttpError(502, f"The backend of {self.target.id!r} failed: {error}.", "backend_failed")

    async def _check_for_crash(self) -> None:
        """Raise if the server died: a response that ends with its connection looks complete even after a crash."""
        if not self.lease:
            return
        with suppress(TimeoutError):  # a server that is too busy to respond is alive
            async with asyncio.timeout(HEALTH_CHECK_TIMEOUT_S):
                is_healthy = await self._gateway.backend.is_healthy(self.lease.replica)
            if not is_healthy and (replica_error := await self.lease.wait_for_replica_error()):
                raise convert_to_http_error(replica_error)

    def _finish_request(self, error: BaseException | None) -> None:
        self._gateway.in_flight_counts[self.target.id] -= not self._is_passive
        self._gateway.context_demands.remove_demand(self.target.id, self)
        try:
            if self.lease:
                self.lease.release(error)
            if error and self._record and (cancellation_error := self._record.convert_cancellation(error)):
                raise cancellation_error from None
        except HttpError as abort_error:
            error = abort_error
            raise
        finally:
            self._report_outcome(error)

    def _report_outcome(self, error: BaseException | None) -> None:
        if isinstance(error, HttpError):
            status, error.is_reported = error.status, True
            error.message = self._gateway.config.redact_secrets(error.message)  # it may quote the model server
        elif self._response:
            status = self._response.status
        else:
            status = CANCELLED_STATUS if error else 200
        if self._record:
            self._gateway.requests.finish_record(self._record, error)
            self._gateway.report_response(self.target.id, status)


def build_not_loaded_error(model_id: str) -> HttpError:
    cause = f"Model {model_id!r} is not loaded, and this path does not load it."
    return HttpError(409, f"{cause} Open its page, or send it a request, first.", "model_not_loaded")


def _is_client_disconnected(request: web.Request) -> bool:
    return request.transport is None or request.transport.is_closing()
