"""Builds the aiohttp application: every route, behind one middleware for authorization and errors."""

from typing import Any

from aiohttp import web
from aiohttp.http import RawRequestMessage
from aiohttp.typedefs import Handler
from yarl import URL

from hotseat.errors import Error
from hotseat.gateway import (
    admin_routes,
    event_routes,
    inference_routes,
    model_list,
    observability,
    ollama,
    passthrough_routes,
    pull_routes,
    reservation_routes,
)
from hotseat.gateway.auth import KEY_POLICY, add_cors_headers, authorize_request
from hotseat.gateway.errors import HttpError, convert_to_http_error
from hotseat.gateway.key_restrictions import check_route_access
from hotseat.gateway.revocation import OpenStreams
from hotseat.gateway.state import Gateway

ROUTE_MODULES = (
    admin_routes,
    observability,
    model_list,
    event_routes,
    pull_routes,
    ollama,
    inference_routes,
    passthrough_routes,
    reservation_routes,
)
_PUBLIC_PATHS = (*admin_routes.HEALTH_PATHS, "/ui")


def build_app(gateway: Gateway) -> web.Application:
    open_streams = OpenStreams()
    gateway.add_config_listener(open_streams.close_unauthorized)

    @web.middleware
    async def handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            requires_key = bool(gateway.config.api_keys) and _requires_key(request)
            key = request[KEY_POLICY] = authorize_request(request, gateway.config, requires_key)
            if request.method == "OPTIONS":
                return web.Response(status=204)
            if request.match_info.http_exception is not None:
                raise _build_no_route_error(request, request.match_info.http_exception.status)
            check_route_access(request, key)
            if request.method == "GET":
                return await open_streams.run_handler(request, handler)
            return await handler(request)
        except Error as error:
            return _build_error_response(gateway, request, convert_to_http_error(error))

    async def on_response_prepare(request: web.Request, response: web.StreamResponse) -> None:
        add_cors_headers(request, response, gateway.config)
        open_streams.record_response_start(request, gateway.config)

    app = web.Application(middlewares=[handle_request])
    app.on_response_prepare.append(on_response_prepare)
    for module in ROUTE_MODULES:
        module.add_routes(app, gateway)
    return app


def strip_path_prefix(server: web.Server, prefix: str) -> None:
    """Remove `prefix` from paths before routing, so that no route or authorization check depends on it."""
    create_request = server.request_factory

    def create_unprefixed_request(message: RawRequestMessage, *args: Any) -> web.BaseRequest:
        if message.path.startswith(f"/{prefix}/"):
            path = message.path[len(prefix) + 1 :]
            message = message._replace(path=path, url=URL(f"http://host{path}", encoded=True).relative())
        return create_request(message, *args)

    server.request_factory = create_unprefixed_request


def _requires_key(request: web.Request) -> bool:
    """The dashboard's files contain no data, and must load so that it can ask for a key."""
    path = request.path
    is_browser_at_root = path == "/" and "text/html" in request.headers.get("Accept", "")
    return not (path in _PUBLIC_PATHS or path.startswith("/ui/") or is_browser_at_root)


def _build_error_response(gateway: Gateway, request: web.Request, error: HttpError) -> web.Response:
    if not error.is_reported:
        gateway.report_response("", error.status)
    response = error.build_response()
    if "X-Requested-With" in request.headers:  # a page with its own sign-in; the browser would show a second one
        response.headers.pop("WWW-Authenticate", None)
    if request.path.startswith(ollama.PATH_PREFIXES):
        response.body = ollama.encode_error_line(error)
    if request.content.exception() or not request.content.is_eof():
        response.force_close()  # otherwise the client would reuse a connection that is about to close
    return response


def _build_no_route_error(request: web.Request, status: int) -> HttpError:
    remedy = "OpenAI clients need a base URL that ends in /v1; /upstream/MODEL/PATH reaches any path of a backend."
    return HttpError(status, f"There is no route for {request.method} {request.path[:200]}. {remedy}", "no_route")
