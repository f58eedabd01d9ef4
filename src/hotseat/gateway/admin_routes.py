"""The routes for health, loading, unloading, profiles and logs, compatible with llama-swap and llama.cpp's router."""

from functools import partial

from aiohttp import web
from msgspec import Struct

from hotseat.core import UnloadRequested
from hotseat.gateway.auth import get_key_policy
from hotseat.gateway.cancellation import ModelLoad
from hotseat.gateway.errors import HttpError
from hotseat.gateway.log_store import LogGroup
from hotseat.gateway.model_resolver import is_known_name, resolve_local_model_id
from hotseat.gateway.request_body import read_json
from hotseat.gateway.responses import NO_BUFFERING_HEADERS, build_json_response
from hotseat.gateway.state import Gateway

HEALTH_PATHS = ("/health", "/v1/health", "/wol-health")  # these require no API key
_LOG_GROUPS = {"": LogGroup.ALL, "proxy": LogGroup.PROXY, "upstream": LogGroup.UPSTREAM}
_PLAIN_TEXT_HEADERS = {"Content-Type": "text/plain; charset=utf-8", "X-Content-Type-Options": "nosniff"}


class _ModelBody(Struct):
    model: str


class _ProfileBody(Struct):
    name: str | None


def add_routes(app: web.Application, gateway: Gateway) -> None:
    for path in HEALTH_PATHS:
        app.router.add_get(path, partial(_get_health, gateway))
    for method, path, handler in (
        ("GET", "/unload", _unload_model),
        ("POST", "/api/models/unload", _unload_all_models),
        ("POST", "/api/models/unload/{name:.+}", _unload_model),
        ("POST", "/models/load", _start_load),
        ("POST", "/models/unload", _start_unload),
        ("GET", "/api/profiles", _list_profiles),
        ("PUT", "/api/profiles/active", _set_active_profile),
        ("GET", "/logs", _get_logs),
        ("GET", "/logs/stream", _stream_logs),
        ("GET", "/logs/stream/{name:.*}", _stream_logs),
    ):
        app.router.add_route(method, path, partial(handler, gateway))


async def _get_health(gateway: Gateway, _: web.Request) -> web.Response:
    gateway.check_not_shutting_down()
    # llama.cpp's router responds with JSON and llama-swap with text. Only the former has `max_models`.
    return build_json_response({"status": "ok"}) if gateway.config.max_models is not None else web.Response(text="OK")


async def _unload_model(gateway: Gateway, request: web.Request) -> web.Response:
    name = request.match_info.get("name")
    await gateway.unload_model(resolve_local_model_id(gateway, name, get_key_policy(request)) if name else None)
    return web.Response(text="OK")


async def _unload_all_models(gateway: Gateway, _: web.Request) -> web.Response:
    await gateway.unload_model(None)
    return build_json_response({"msg": "ok"})


async def _start_load(gateway: Gateway, request: web.Request) -> web.Response:
    name = (await read_json(gateway, request, _ModelBody)).model
    model_id = resolve_local_model_id(gateway, name, get_key_policy(request))
    if gateway.get_model_state(model_id) in ("loading", "waking", "ready"):
        raise HttpError(400, f"Model {model_id!r} is already running.", "model_loaded")
    await ModelLoad(gateway, request, model_id).start_in_background()
    return build_json_response({"success": True})


async def _start_unload(gateway: Gateway, request: web.Request) -> web.Response:
    name = (await read_json(gateway, request, _ModelBody)).model
    model_id = resolve_local_model_id(gateway, name, get_key_policy(request)) if is_known_name(gateway, name) else None
    if model_id is None or gateway.get_model_state(model_id) == "unloaded":
        raise HttpError(400, f"No model named {name[:200]!r} is running.", "model_not_loaded")
    gateway.driver.send(UnloadRequested(model_id))
    return build_json_response({"success": True})


async def _list_profiles(gateway: Gateway, _: web.Request) -> web.Response:
    profiles = [
        {"id": name, "description": profile.description, "pins": profile.pins}
        for name, profile in sorted(gateway.config.profiles.items())
    ]
    return build_json_response({"active": gateway.active_profile, "profiles": profiles})


async def _set_active_profile(gateway: Gateway, request: web.Request) -> web.Response:
    name = (await read_json(gateway, request, _ProfileBody)).name or None
    if name and name not in gateway.config.profiles:
        raise HttpError(404, f"No profile is named {name[:200]!r}. GET /api/profiles lists them.", "profile_not_found")
    gateway.active_profile = name
    return build_json_response({"active": name})


async def _get_logs(gateway: Gateway, _: web.Request) -> web.Response:
    return web.Response(body=gateway.logs.get_history(LogGroup.ALL), headers=_PLAIN_TEXT_HEADERS)


async def _stream_logs(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    name = request.match_info.get("name", "")
    source = _LOG_GROUPS.get(name) or resolve_local_model_id(gateway, name, get_key_policy(request))
    response = web.StreamResponse(headers=_PLAIN_TEXT_HEADERS | NO_BUFFERING_HEADERS)
    await response.prepare(request)
    async for data in gateway.logs.stream_output(source, include_history="no-history" not in request.query):
        await response.write(data)
    return response
