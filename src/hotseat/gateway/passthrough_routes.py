"""`/upstream/NAME/PATH` and `/comfyui`: proxies any request or WebSocket, unmodified, to one model's server."""

from functools import partial
from urllib.parse import unquote

from aiohttp import web

from hotseat.backends.server.adapters.comfyui import COMFYUI_MODEL_ID
from hotseat.config import ModelConfig
from hotseat.gateway.auth import get_key_policy
from hotseat.gateway.key_restrictions import check_passthrough_access
from hotseat.gateway.model_resolver import RouteTarget, is_known_name, is_name_allowed, normalize_name, resolve_model
from hotseat.gateway.monitoring_requests import is_ignored_request, is_monitoring_request, matches_ignored_path
from hotseat.gateway.payload import Payload
from hotseat.gateway.request_body import read_body
from hotseat.gateway.response_stream import ResponseStream
from hotseat.gateway.state import Gateway
from hotseat.gateway.upstream_request import build_not_loaded_error
from hotseat.gateway.websocket_proxy import is_websocket_request, proxy_websocket

MAX_NAME_SEGMENTS = 16


def add_routes(app: web.Application, gateway: Gateway) -> None:
    app.router.add_route("*", "/upstream/{rest:.+}", partial(_forward_by_path, gateway))
    app.router.add_route("*", "/comfyui{rest:(/.*)?}", partial(_forward_to_comfyui, gateway))


async def _forward_by_path(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    segments, key = request.rel_url.raw_path.split("/")[2:], get_key_policy(request)
    # A name may contain slashes, so use the longest match.
    for segment_count in range(min(len(segments), MAX_NAME_SEGMENTS), 0, -1):
        name = unquote("/".join(segments[:segment_count]))
        if is_known_name(gateway, name) and is_name_allowed(gateway, normalize_name(gateway, name), key):
            path = "".join(f"/{segment}" for segment in segments[segment_count:])
            can_load = not matches_ignored_path(gateway.config, path)
            return await _forward_request(gateway, request, resolve_model(gateway, name, key), path, can_load)
    raise gateway.build_unknown_model_error(unquote(segments[0]), key)


async def _forward_to_comfyui(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    path = request.rel_url.raw_path.removeprefix("/comfyui")
    target = resolve_model(gateway, COMFYUI_MODEL_ID, get_key_policy(request))
    return await _forward_request(gateway, request, target, path, can_load=path == "/")


async def _forward_request(
    gateway: Gateway, request: web.Request, target: RouteTarget, path: str, can_load: bool
) -> web.StreamResponse:
    check_passthrough_access(get_key_policy(request), target.config, request.method, path)
    query = f"?{request.rel_url.raw_query_string}" if request.query_string else ""
    if not path:
        # A relative URL also works behind a reverse proxy's path prefix.
        location = f"./{request.rel_url.raw_name}/{query}"
        return web.Response(status=301 if request.method in ("GET", "HEAD") else 308, headers={"Location": location})
    model = target.config if isinstance(target.config, ModelConfig) else None
    is_websocket = is_websocket_request(request)
    is_ignored = is_ignored_request(request, gateway.config, path)
    if is_websocket:
        is_passive = is_ignored or bool(model and model.ignores_websockets)
    else:
        is_passive = is_ignored or is_monitoring_request(request, target, path)
    if model and not (can_load or is_passive) and gateway.get_model_state(model.id) != "ready":
        raise build_not_loaded_error(model.id)
    # Web interfaces build their links from Host, and compare it with Origin.
    extra_headers = [("Host", request.host)] if model else []
    if is_websocket:
        return await proxy_websocket(gateway, request, target, lambda _: path + query, extra_headers, is_passive)
    payload = Payload(await read_body(gateway, request))
    stream = ResponseStream(gateway, request, target, payload, is_passive)
    return await stream.proxy_request(lambda _: path + query, extra_headers)
