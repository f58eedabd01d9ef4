"""The routes for the dashboard, the command line and Prometheus."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from hotseat.config import ApiKeyPolicy
from hotseat.gateway.auth import get_key_policy
from hotseat.gateway.cancellation import ModelLoad, force_unload
from hotseat.gateway.errors import HttpError
from hotseat.gateway.inference_routes import forward_by_query
from hotseat.gateway.log_store import LogGroup
from hotseat.gateway.model_resolver import resolve_local_model_id
from hotseat.gateway.observability.explanation import format_explanation
from hotseat.gateway.observability.feed import DashboardFeed
from hotseat.gateway.observability.history import SchedulerHistory
from hotseat.gateway.observability.key_filter import filter_status
from hotseat.gateway.observability.listener import ObservabilityListener
from hotseat.gateway.observability.metrics import GatewayMetrics
from hotseat.gateway.observability.operations import stream_load, stream_unload
from hotseat.gateway.observability.request_routes import add_request_routes
from hotseat.gateway.observability.session_routes import add_session_routes
from hotseat.gateway.responses import build_json_response, encode_sse_event
from hotseat.gateway.state import Gateway
from hotseat.status import Status, StatusReport, escape_control_characters

UI_DIRECTORY = Path(__file__).with_name("ui")
# Not from `mimetypes`, because the Windows registry may map ".js" to plain text.
UI_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
RESPONSE_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "X-Accel-Buffering": "no",
}
LOG_BATCH_INTERVAL_S = 0.1  # so that a backend that logs every request does not cost one write per line and reader


def add_routes(app: web.Application, gateway: Gateway) -> None:
    driver = gateway.driver
    history = SchedulerHistory(driver.runtime.get_time)
    metrics = GatewayMetrics(driver.get_status, partial(gateway.requests.list_totals, ApiKeyPolicy()))
    listener = ObservabilityListener(history, metrics, driver.runtime.get_time)
    driver.add_listener(listener.handle_event)
    gateway.add_response_listener(metrics.count_request)
    gateway.requests.add_finish_listener(metrics.observe_request)
    add_request_routes(app, gateway)
    add_session_routes(app, gateway)

    handlers = ObservabilityHandlers(gateway, history, metrics, DashboardFeed(gateway, history, listener))
    app.router.add_get("/", handlers.get_root)
    for path in ("/ui", "/upstream"):
        app.router.add_get(path, handlers.redirect_to_dashboard)
    app.router.add_get("/ui/{file:.*}", handlers.get_dashboard_file)
    app.router.add_get("/metrics", handlers.get_metrics)
    app.router.add_get("/hotseat/status", handlers.get_status)
    app.router.add_get("/hotseat/ps", handlers.get_status_tables)
    app.router.add_get("/hotseat/why", handlers.explain_model)
    app.router.add_get("/hotseat/feed", handlers.stream_feed, allow_head=False)
    app.router.add_get("/hotseat/logs", handlers.get_logs, allow_head=False)
    app.router.add_post("/hotseat/load", handlers.load_model)
    app.router.add_post("/hotseat/unload", handlers.unload_model)


class ObservabilityHandlers:
    def __init__(
        self, gateway: Gateway, history: SchedulerHistory, metrics: GatewayMetrics, feed: DashboardFeed
    ) -> None:
        self._gateway = gateway
        self._history = history
        self._metrics = metrics
        self._feed = feed
        self._ui_files = {path.name: path for path in UI_DIRECTORY.iterdir() if path.suffix in UI_CONTENT_TYPES}

    async def get_root(self, request: web.Request) -> web.Response:
        """Send a browser to the dashboard. Ollama's clients probe this path, and some compare the text."""
        is_browser = "text/html" in request.headers.get("Accept", "")
        response = await self.redirect_to_dashboard(request) if is_browser else web.Response(text="Ollama is running")
        response.headers["Vary"] = "Accept"
        return response

    async def redirect_to_dashboard(self, request: web.Request) -> web.Response:
        # The location is relative, so that it works behind a path prefix.
        return web.Response(status=302, headers={"Location": "ui/"})

    async def get_dashboard_file(self, request: web.Request) -> web.StreamResponse:
        file_name = request.match_info["file"] or "index.html"
        if path := self._ui_files.get(file_name):
            content_type = f"{UI_CONTENT_TYPES[path.suffix]}; charset=utf-8"
            return web.FileResponse(path, headers={**RESPONSE_HEADERS, "Content-Type": content_type})
        # Redirect bookmarks of llama-swap's pages, such as /ui/models.
        if "." not in file_name and "/" not in file_name:
            return web.Response(status=302, headers={"Location": "./"})
        raise HttpError(404, "The dashboard has no such file. Open /ui/.")

    async def get_metrics(self, request: web.Request) -> web.StreamResponse:
        if "model" in request.query:
            return await forward_by_query(self._gateway, request)
        return web.Response(body=generate_latest(self._metrics), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def get_status(self, request: web.Request) -> web.Response:
        return build_json_response(self._get_visible_status(request))

    async def get_status_tables(self, request: web.Request) -> web.Response:
        report = StatusReport.from_status(self._get_visible_status(request))
        return web.Response(text=str(report), headers=RESPONSE_HEADERS)

    async def explain_model(self, request: web.Request) -> web.Response:
        model_id, status = self._get_model_id(request), self._get_visible_status(request)
        if model_id not in status.models:  # the key lists only a selector or a pinned name that resolves to it
            raise self._gateway.build_unknown_model_error(request.query["model"], get_key_policy(request))
        decisions, latest_swap = (
            self._history.decisions.read_from(0),
            self._gateway.backend.swap_timer.latest_swaps.get(model_id),
        )
        if get_key_policy(request).is_restricted:
            decisions, latest_swap = [], None
        lines = format_explanation(model_id, status, decisions, self._gateway.driver.runtime.get_time(), latest_swap)
        text = "".join(f"{escape_control_characters(line)}\n" for line in lines)
        return web.Response(text=text, headers=RESPONSE_HEADERS)

    async def stream_feed(self, request: web.Request) -> web.StreamResponse:
        return await _stream_events(request, self._feed.generate_frames(get_key_policy(request)))

    async def get_logs(self, request: web.Request) -> web.StreamResponse:
        logs = self._gateway.logs
        source = self._get_model_id(request) if "model" in request.query else LogGroup.ALL
        if "follow" in request.query:
            return await _stream_chunks(request, "text/plain", logs.stream_output(source), LOG_BATCH_INTERVAL_S)
        body = logs.get_history(source)
        return web.Response(body=body, content_type="text/plain", charset="utf-8", headers=RESPONSE_HEADERS)

    async def load_model(self, request: web.Request) -> web.StreamResponse:
        model_id = self._get_model_id(request)
        if _parse_flag(request, "wait", default=True):
            return await _stream_events(request, stream_load(self._gateway, request, model_id))
        load = ModelLoad(self._gateway, request, model_id)
        await load.start_in_background()
        return build_json_response({"id": load.record.id}, status=202)

    async def unload_model(self, request: web.Request) -> web.StreamResponse:
        gateway, model_id = self._gateway, self._get_model_id(request) if "model" in request.query else None
        is_forced = _parse_flag(request, "force", default=False)
        unload = (
            partial(force_unload, gateway, request, model_id) if is_forced else partial(gateway.unload_model, model_id)
        )
        if _parse_flag(request, "wait", default=True):
            return await _stream_events(request, stream_unload(gateway, model_id, unload))
        gateway.start_background_task(unload())
        return build_json_response({}, status=202)

    def _get_visible_status(self, request: web.Request) -> Status:
        return filter_status(self._gateway, self._gateway.driver.get_status(), get_key_policy(request))

    def _get_model_id(self, request: web.Request) -> str:
        if "model" not in request.query:
            raise HttpError(400, f"The `model` query parameter is required: {request.path}?model=NAME.")
        return resolve_local_model_id(self._gateway, request.query["model"], get_key_policy(request))


def _parse_flag(request: web.Request, name: str, default: bool) -> bool:
    if (text := request.query.get(name)) not in (None, "", "1", "true", "0", "false"):
        raise HttpError(400, f"The `{name}` query parameter must be true or false.", "bad_request")
    return default if text is None else text not in ("0", "false")


async def _stream_events(request: web.Request, events: AsyncGenerator[object, None]) -> web.StreamResponse:
    async with aclosing(events):
        return await _stream_chunks(request, "text/event-stream", (encode_sse_event(event) async for event in events))


async def _stream_chunks(
    request: web.Request, content_type: str, chunks: AsyncIterator[bytes], min_interval_s: float = 0
) -> web.StreamResponse:
    response = web.StreamResponse(headers={**RESPONSE_HEADERS, "Content-Type": f"{content_type}; charset=utf-8"})
    with suppress(ConnectionError):
        await response.prepare(request)
        async for chunk in chunks:
            await response.write(chunk)
            await asyncio.sleep(min_interval_s)
    return response
