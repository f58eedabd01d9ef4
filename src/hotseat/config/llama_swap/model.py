"""The entries under `models`."""

import math
import re
import sys
from typing import Any, Literal, get_args
from urllib.parse import urlsplit

from hotseat.config.llama_swap.command import drop_comments, split_command
from hotseat.config.llama_swap.document import MAX_DEPTH, NO_BREAK_SPACE, Plain, Table
from hotseat.config.llama_swap.section import Section
from hotseat.config.schema import (
    COMFYUI_ID,
    PORT,
    Call,
    Capabilities,
    Filters,
    Listing,
    ModelConfig,
    Preset,
    Probe,
    Server,
    Timeouts,
)
from hotseat.config.text import split_commas

_CALL = re.compile(r"(?:([A-Z]+) +)?(/\S*)")
# Its folder, image or launcher; but other servers often read weights from its `models` folder.
_COMFYUI = re.compile(r"comfyui(?!.*[/\\]models[/\\])|(?:^|[/\\])comfy$", re.IGNORECASE)
_BARE_WINDOWS_PATH = re.compile(r"(?<!\S)[A-Za-z]:\\[^\\\s]")


def read_models(top: Section) -> dict[str, ModelConfig]:
    entries = top.section("models")
    next_port = top.integer("startPort", least=1) or 5800
    health_timeout_s = top.seconds("healthCheckTimeout", -math.inf)
    defaults = ModelConfig(
        "",
        Server(
            (),
            health_timeout_s=120 if health_timeout_s is None else max(15, health_timeout_s),
            unload_timeout_s=top.seconds("unloadTimeout") or 10,
        ),
        ttl_s=top.seconds("globalTTL"),
        send_loading_state=top.switch("sendLoadingState"),
    )
    models = {}
    for model_id in sorted(entries):
        if not model_id.strip():
            raise entries.error(model_id, "a model needs a name.")
        entry = entries.section(model_id)
        entry.define_macros(MODEL_ID=model_id)
        server = _read_server(entry, model_id, defaults.server)
        port = None
        if server.takes_port:
            port, next_port = next_port, next_port + 1
            if port > 65535:
                raise top.error("startPort", "the models' ports would pass 65535. Choose a lower one.")
            entry.macros = {"PORT": Plain(port), **entry.macros}
        models[model_id] = _read_model(entry, model_id, server, port, defaults)
    return models


def _read_model(entry: Section, model_id: str, server: Server, port: int | None, defaults: ModelConfig) -> ModelConfig:
    entry.ignore("healthCheckTimeout")
    filters = read_filters(entry)
    ttl_s = entry.seconds("ttl", least=-1)
    limit = entry.integer("concurrencyLimit", -math.inf) or 0
    devices = tuple(f"cuda:{name}" if name.isdigit() else name for name in entry.texts("devices"))
    span = entry.integer("span", least=1) or 1
    if devices and span > len(devices):
        raise entry.error("span", f"is more than the {len(devices)} under `devices`. List more, or span fewer.")
    is_comfyui = model_id == COMFYUI_ID
    return ModelConfig(
        model_id,
        server,
        port,
        memory_bytes=entry.size("memory"),
        ram_bytes=entry.size("ram"),
        devices=devices,
        span=span,
        max_seats=entry.integer("maxSeats", least=1),
        slots=entry.integer("slots") or None,
        priority=entry.integer("priority", -math.inf) or 0,
        patience_s=entry.seconds("patience"),
        ttl_s=(defaults.ttl_s if ttl_s is None or ttl_s < 0 else ttl_s) or None,
        aliases=tuple(
            name for name in dict.fromkeys((*entry.texts("aliases"), *filters.set_by_id)) if name != model_id
        ),
        use_model_name=entry.text("useModelName") or None,
        filters=filters,
        timeouts=read_timeouts(entry, Timeouts()),
        concurrency_limit=max(limit, 50 if is_comfyui else 1) if limit > 0 else None,
        send_loading_state=entry.switch("sendLoadingState", defaults.send_loading_state),
        ignore_websockets=entry.section("compat").switch("ignoreWebsockets") or is_comfyui,
        listing=read_listing(entry),
    )


def _read_server(entry: Section, model_id: str, defaults: Server) -> Server:
    argv = _read_command(entry, "cmd", ("PORT",))
    if not argv:
        raise entry.error("cmd", "is missing. Give the command that starts the server, or list it under `peers`.")
    left_open = ("PORT",) if any(PORT in argument for argument in argv) else ()
    if not left_open and (not entry.raw("proxy") or PORT in entry.text("proxy", left_open=("PORT",))):
        raise entry.error("proxy", f"cmd does not use {PORT}. Add `--port {PORT}` to cmd, or set proxy to its address.")
    env = {}
    for line in entry.texts("env", left_open):
        name, equals, value = line.partition("=")
        if name and equals:
            env[name] = value
        else:
            entry.warn("env", "an entry is not NAME=value, and is ignored.")
    check_endpoint = entry.text("checkEndpoint", "/health", left_open).strip()
    sleep, wake = _read_parking(entry)
    return Server(
        argv,
        env,
        _read_command(entry, "cmdStop", (*left_open, "PID")),
        read_url(entry, f"http://localhost:{PORT}", left_open),
        None if check_endpoint == "none" else "/" + check_endpoint.removeprefix("/"),
        defaults.health_timeout_s,
        entry.seconds("unloadTimeout") or defaults.unload_timeout_s,
        sleep,
        wake,
        _read_busy(entry, model_id == COMFYUI_ID or sleep == "comfyui" or any(map(_COMFYUI.search, argv))),
        entry.switch("suspend") if entry.text("suspend") else None,
        entry.switch("saveSlots"),
    )


def _read_command(entry: Section, key: str, left_open: tuple[str, ...]) -> tuple[str, ...]:
    raw = entry.raw(key) or ""
    # A macro in a comment may stand for several lines, of which only the first would stay a comment.
    command = entry.expand(key, drop_comments(raw) if isinstance(raw, str) else raw, left_open)
    if sys.platform != "win32" and _BARE_WINDOWS_PATH.search(command):
        entry.warn(key, "outside Windows, a path loses its backslashes. Put it in single quotes.", topic="\\")
    if NO_BREAK_SPACE in command:
        entry.warn(key, "holds a no-break space, which does not part arguments. Type a plain one.", topic=" ")
    return split_command(command)


def _read_parking(entry: Section) -> tuple[Preset | tuple[Call, ...], tuple[Call, ...]]:
    if isinstance(entry.raw("sleep"), str) and "/" not in entry.text("sleep"):
        entry.ignore("wake")
        return entry.choice("sleep", get_args(Preset)), ()
    sleep, wake = _read_calls(entry, "sleep"), _read_calls(entry, "wake")
    if wake and not sleep:
        raise entry.error("wake", "needs `sleep` beside it.")
    return sleep, wake


def _read_calls(entry: Section, key: str) -> tuple[Call, ...]:
    def call(item: Any) -> Call:
        request, body = (item.get("request"), item.get("body")) if isinstance(item, dict) else (item, None)
        if not (match := _CALL.fullmatch(str(request))) or (isinstance(item, dict) and set(item) - {"request", "body"}):
            raise entry.error(key, "write each request as `POST /path`, or as `{request: POST /path, body: {...}}`.")
        return Call(match[2], match[1] or "POST", body)

    value = entry.json(key) or []
    return tuple(map(call, value if isinstance(value, list) else [value]))


def _read_busy(entry: Section, is_comfyui: bool) -> Probe | Literal["comfyui"] | None:
    if isinstance(entry.raw("busy"), Table):
        probe = entry.section("busy")
        if not probe.text("path").startswith("/"):
            raise probe.error("path", "give the path that tells whether the server is working, such as /queue.")
        return Probe(probe.text("path"), probe.texts("fields"))
    if entry.text("busy").startswith("/"):
        return Probe(entry.text("busy"))
    chosen = entry.choice("busy", ("comfyui", "false"), "comfyui" if is_comfyui else "false")
    return "comfyui" if chosen == "comfyui" else None


def read_url(entry: Section, default: str = "", left_open: tuple[str, ...] = ()) -> str:
    url = entry.text("proxy", default, left_open).strip()
    try:
        parts = urlsplit(url.replace(PORT, "1"))
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    raise entry.error("proxy", "expected the server's address, such as http://127.0.0.1:8000.")


def read_filters(entry: Section) -> Filters:
    def unprotected(params: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in params.items() if key != "model"}

    filters = entry.section("filters")
    strip = split_commas(",".join(filters.texts("stripParams") + filters.texts("strip_params")))
    by_id = filters.section("setParamsByID")
    params = unprotected(filters.json_object("setParams"))
    params_by_id = {str(by_id.expand(name, name)): unprotected(by_id.json_object(name)) for name in by_id}
    if any(key.count(".") >= MAX_DEPTH for keys in (strip, params, *params_by_id.values()) for key in keys):
        raise entry.error("filters", f"a dotted key is nested too deeply. The limit is {MAX_DEPTH} levels.")
    return Filters(tuple(key for key in strip if key != "model"), params, params_by_id)


def read_timeouts(entry: Section, defaults: Timeouts) -> Timeouts:
    timeouts = entry.section("timeouts")
    timeouts.ignore("keepalive", "tlsHandshake", "expectContinue", "idleConn")
    return Timeouts(
        (timeouts.seconds("connect") or None) if "connect" in timeouts else defaults.connect_s,
        (timeouts.seconds("responseHeader") or None) if "responseHeader" in timeouts else defaults.response_header_s,
    )


def read_listing(entry: Section) -> Listing:
    able = entry.section("capabilities")
    return Listing(
        entry.text("name"),
        entry.text("description"),
        entry.switch("unlisted"),
        entry.json_object("metadata"),
        capabilities=Capabilities(
            able.texts("in"),
            able.texts("out"),
            able.switch("tools"),
            able.switch("reranker"),
            able.integer("context") or None,
        ),
    )
