"""The routes that are proxied to the model named in the request's body or query."""

from functools import partial

from aiohttp import web

from hotseat.config import PeerConfig
from hotseat.gateway.auth import get_key_policy
from hotseat.gateway.errors import HttpError
from hotseat.gateway.model_resolver import RouteTarget, resolve_model
from hotseat.gateway.monitoring_requests import is_monitoring_request
from hotseat.gateway.payload import Payload, parse_payload
from hotseat.gateway.request_body import RequestBody, read_body
from hotseat.gateway.response_stream import ResponseStream
from hotseat.gateway.responses import build_json_response
from hotseat.gateway.route_kinds import check_route_kind
from hotseat.gateway.state import Gateway
from hotseat.gateway.websocket_proxy import is_websocket_request, proxy_websocket

_OPENAI_ROUTES = (
    "chat/completions",
    "completions",
    "responses",
    "embeddings",
    "rerank",
    "reranking",
    "audio/transcriptions",
)
_ANTHROPIC_ROUTES = ("messages", "messages/count_tokens")
_LLAMA_CPP_ROUTES = ("completion", "embedding", "infill", "tokenize", "detokenize", "apply-template", "lora-adapters")
_PATHS_ROUTED_BY_BODY = (
    *(f"{prefix}/{route}" for prefix in ("/v1", "/v", "") for route in _OPENAI_ROUTES + _ANTHROPIC_ROUTES),
    "/v1/{other:.+}",  # audio, images, and any other route of a model server
    *(f"/{route}" for route in _LLAMA_CPP_ROUTES),
    "/slots/{slot}",
    "/sdapi/v1/txt2img",
    "/sdapi/v1/img2img",
    "/audioapi/v1/tasks/run",
)
_PATHS_ROUTED_BY_QUERY = ("/v1/audio/voices", "/sdapi/v1/loras", "/slots", "/lora-adapters")
_STRIPPED_PREFIXES = ("/v/", "/audioapi/")


def add_routes(app: web.Application, gateway: Gateway) -> None:
    for path in _PATHS_ROUTED_BY_BODY:
        app.router.add_post(path, partial(_forward_by_body, gateway))
    for path in _PATHS_ROUTED_BY_QUERY:
        app.router.add_get(path, partial(forward_by_query, gateway))
    app.router.add_get("/props", partial(_get_properties, gateway))
    app.router.add_get("/v1/realtime", partial(_forward_realtime, gateway))


async def forward_by_query(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    return await _forward_payload(gateway, request, Payload(RequestBody(gateway)))


async def _forward_by_body(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    body = await read_body(gateway, request)
    # The body of /lora-adapters is an array, so only its query can name the model.
    is_named_in_query = request.query_string and "model" in request.query and body.get_view()[:1] in (b"", b"[")
    payload = Payload(body) if is_named_in_query else parse_payload(body, request.headers.get("Content-Type", ""))
    return await _forward_payload(gateway, request, payload)


async def _forward_payload(gateway: Gateway, request: web.Request, payload: Payload) -> web.StreamResponse:
    target = _resolve_target(gateway, request, payload.model_name)
    check_route_kind(target, request.path)
    if isinstance(target.config, PeerConfig) and get_key_policy(request).models is not None:
        payload.remove_other_model_names()
    stream = ResponseStream(gateway, request, target, payload, is_monitoring_request(request, target, request.path))
    return await stream.proxy_request(partial(_build_upstream_path, request, not payload.model_name))


async def _forward_realtime(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    target = _resolve_target(gateway, request)
    if not is_websocket_request(request):
        raise HttpError(400, "/v1/realtime requires a WebSocket. Connect with a ws:// or wss:// URL.", "bad_request")
    return await proxy_websocket(gateway, request, target, partial(_build_upstream_path, request, True), [])


def _resolve_target(gateway: Gateway, request: web.Request, name_in_body: str = "") -> RouteTarget:
    if not (name := name_in_body or request.query.get("model")):
        raise HttpError(400, "The request names no `model`. GET /v1/models lists the names.", "model_missing")
    key = get_key_policy(request)
    if key.models is not None and request.query_string:  # an upstream router may prefer any of these to the body's name
        for name_in_query in request.query.getall("model", ()):
            resolve_model(gateway, name_in_query, key)
    return resolve_model(gateway, name, key)


def _build_upstream_path(request: web.Request, is_named_in_query: bool, target: RouteTarget) -> str:
    url = request.rel_url
    if is_named_in_query and target.upstream_name != url.query["model"]:
        url = url.update_query(model=target.upstream_name)
    path = url.raw_path_qs
    return path[path.index("/", 1) :] if path.startswith(_STRIPPED_PREFIXES) else path


async def _get_properties(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    if "model" in request.query:
        return await forward_by_query(gateway, request)
    return build_json_response(
        {
            "role": "router",
            "max_instances": gateway.config.max_models or 0,
            "models_autoload": gateway.config.autoload,
            "model_alias": "hotseat",
            "model_path": "none",
            "default_generation_settings": {"params": {}, "n_ctx": 0},
        }
    )
