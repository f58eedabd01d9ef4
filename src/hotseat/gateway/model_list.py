"""Model lists, in one format that OpenAI, llama-swap and llama.cpp clients all accept. No route loads a model."""

import asyncio
import shlex
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from aiohttp import web
from msgspec.structs import replace

from hotseat.config import ApiKeyPolicy, ModelCapabilities, ModelConfig, ModelListing
from hotseat.gateway.auth import get_key_policy
from hotseat.gateway.model_capabilities import detect_capabilities
from hotseat.gateway.model_resolver import is_model_allowed, is_name_allowed, normalize_name
from hotseat.gateway.responses import EVENT_STREAM, NO_BUFFERING_HEADERS, build_json_response, encode_sse_event
from hotseat.gateway.state import Gateway
from hotseat.status import ModelStatus

_START_TIMESTAMP = int(time.time())
_LLAMA_CPP_STATES = {
    "ready": "loaded",
    "draining": "loaded",
    "loading": "loading",
    "waking": "loading",
    "parked": "sleeping",
    "parking": "sleeping",
}
LLAMA_SWAP_STATES = {
    "ready": "ready",
    "draining": "ready",
    "loading": "starting",
    "waking": "starting",
    "parking": "stopping",
    "freeing": "stopping",
}
_CAPABILITY_MODALITIES = {  # the input and the output that each capability requires
    "audio_transcriptions": ("audio", "text"),
    "audio_speech": ("text", "audio"),
    "image_generation": ("text", "image"),
    "image_to_image": ("image", "image"),
}


class ModelListEntry(NamedTuple):
    record: dict[str, Any]
    is_listed: bool  # False: returned only when it is requested by name


def add_routes(app: web.Application, gateway: Gateway) -> None:
    app.router.add_get("/v1/models", partial(_list_models, gateway))
    app.router.add_get("/models", partial(_list_models, gateway))
    app.router.add_get("/models/sse", partial(_stream_state_changes, gateway), allow_head=False)
    app.router.add_get("/v1/models/{name:.+}", partial(_get_model, gateway))
    app.router.add_get("/running", partial(_list_running_models, gateway))


async def _list_models(gateway: Gateway, request: web.Request) -> web.Response:
    key = get_key_policy(request)
    if request.query.get("reload") in ("1", "true") and not key.is_restricted:
        await asyncio.shield(gateway.start_background_task(gateway.reload_config()))
    records = [record for record, is_listed in await _list_detailed_entries(gateway, key) if is_listed]
    return build_json_response({"object": "list", "data": sorted(records, key=lambda record: record["id"])})


async def _get_model(gateway: Gateway, request: web.Request) -> web.Response:
    name, key = normalize_name(gateway, request.match_info["name"]), get_key_policy(request)
    for record, _ in await _list_detailed_entries(gateway, key):
        if record["id"] == name:
            return build_json_response(record)
    raise gateway.build_unknown_model_error(name, key)


async def _stream_state_changes(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    """Send the events with which llama.cpp's web interface tracks a load."""

    def get_states() -> dict[str, str]:
        names = [name for name in gateway.config.models if is_model_allowed(gateway, name, get_key_policy(request))]
        return {name: _LLAMA_CPP_STATES.get(gateway.get_model_state(name), "unloaded") for name in names}

    sent_states = get_states()
    response = web.StreamResponse(headers={"Content-Type": EVENT_STREAM, **NO_BUFFERING_HEADERS})
    await response.prepare(request)
    while not gateway.is_shutting_down:
        if (states := get_states()) == sent_states:
            gateway.model_state_changed.clear()
            await gateway.model_state_changed.wait()
            continue
        events: list[dict[str, Any]] = [
            {"model": name, "event": "model_status", "data": {"status": state}}
            for name, state in states.items()
            if state != sent_states.get(name, "unloaded")
        ]
        if states.keys() != sent_states.keys():
            events.append({"model": "*", "event": "models_reload"})
        sent_states = states
        await response.write(b"".join(map(encode_sse_event, events)))
    return response


async def _list_running_models(gateway: Gateway, request: web.Request) -> web.Response:
    statuses, config, key = gateway.driver.get_status().models, gateway.config, get_key_policy(request)
    records = [
        {
            "model": model.id,
            "state": LLAMA_SWAP_STATES[statuses[model.id].state],
            "cmd": "" if key.is_restricted else shlex.join(map(config.redact_secrets, model.bound_server.argv)),
            "proxy": ""
            if key.is_restricted
            else config.redact_secrets(gateway.model_urls.get(model.id, model.bound_server.proxy_url)),
            "ttl": int(model.ttl_s or 0),
            "name": model.listing.name,
            "description": model.listing.description,
        }
        for model in config.models.values()
        if statuses[model.id].state in LLAMA_SWAP_STATES and is_model_allowed(gateway, model.id, key)
    ]
    return build_json_response({"running": records})


async def _list_detailed_entries(gateway: Gateway, key: ApiKeyPolicy) -> list[ModelListEntry]:
    models = gateway.config.models.values()
    capabilities = await asyncio.to_thread(lambda: {model.id: detect_capabilities(gateway, model) for model in models})
    return list(list_model_entries(gateway, key, capabilities))


def list_model_entries(
    gateway: Gateway, key: ApiKeyPolicy, capabilities: Mapping[str, ModelCapabilities] = {}
) -> Iterator[ModelListEntry]:
    """Return an entry for each model, alias, peer model, selector and pinned name that `key` may use.

    `capabilities`, by model id, replaces the declared ones.
    """
    entries = _list_all_entries(gateway, capabilities)
    return (entry for entry in entries if is_name_allowed(gateway, entry.record["id"], key))


def _list_all_entries(gateway: Gateway, capabilities: Mapping[str, ModelCapabilities]) -> Iterator[ModelListEntry]:
    config, statuses = gateway.config, gateway.driver.get_status().models
    for model in config.models.values():
        listing, state = model.listing, _get_listed_state(statuses, model)
        limit_fields = {}
        if model.id in capabilities:
            listing = replace(listing, capabilities=capabilities[model.id])
            limit_fields = _drop_empty_fields({"max_context_length": gateway.backend.find_max_context_length(model.id)})
        aliases = {"aliases": model.aliases} if model.aliases else {}
        record = _build_record(model.id, listing, state, type="model", **aliases) | limit_fields
        if state == "unloaded" and model.id in gateway.model_failures:
            record["status"]["failed"] = True  # a client of /models/load has no other way to detect the failure
        yield ModelListEntry(record, not listing.is_unlisted)
        for alias in model.aliases:
            record = _build_record(alias, listing, state, type="alias", modelID=model.id) | limit_fields
            yield ModelListEntry(record, config.lists_aliases and not listing.is_unlisted)
    for peer in config.peers.values():
        for name in peer.models:
            record = _build_record(f"{peer.id}/{name}", ModelListing(f"{peer.id}: {name}"), type="peer", peerID=peer.id)
            yield ModelListEntry(record, is_listed=True)
    for selector in config.selectors.values():
        targets = selector.targets[:1] if selector.strategy == "pin" else selector.targets
        is_loaded = any(_get_listed_state(statuses, config.name_index[name]) == "loaded" for name in targets)
        metadata = {"type": "selector", "strategy": selector.strategy, "targets": selector.targets}
        record = _build_record(selector.id, selector.listing, "loaded" if is_loaded else "unloaded", **metadata)
        yield ModelListEntry(record, not selector.listing.is_unlisted)
    for name, target in gateway.profile_pins.items():
        if target and name not in config.name_index:
            yield ModelListEntry(_build_record(name, ModelListing(), type="profile"), is_listed=True)


def _get_listed_state(statuses: Mapping[str, ModelStatus], model: object) -> str:
    return _LLAMA_CPP_STATES.get(statuses[model.id].state, "unloaded") if isinstance(model, ModelConfig) else "unloaded"


def _build_record(name: str, listing: ModelListing, state: str = "unloaded", **metadata: Any) -> dict[str, Any]:
    """The keys of `metadata` are JSON keys of llama-swap's API."""
    context_length = listing.capabilities.context_length
    capability_fields = _build_capability_fields(listing.capabilities)
    return {
        "id": name,
        "object": "model",
        "created": _START_TIMESTAMP,
        "owned_by": "hotseat",
        "aliases": metadata.get("aliases", ()),
        "tags": listing.tags,
        "status": {"value": state},
        "meta": {"llamaswap": {**listing.metadata, **metadata}} | _drop_empty_fields({"n_ctx": context_length}),
    } | _drop_empty_fields({"name": listing.name, "description": listing.description, **capability_fields})


def _build_capability_fields(capabilities: ModelCapabilities) -> dict[str, Any]:
    inputs, outputs = capabilities.inputs, capabilities.outputs
    modality = inputs and outputs and f"{'+'.join(inputs)}->{'+'.join(outputs)}"
    flags = {
        "vision": "image" in inputs,
        "function_calling": capabilities.supports_tools,
        "reranker": capabilities.is_reranker,
    }
    for flag, (input_modality, output_modality) in _CAPABILITY_MODALITIES.items():
        flags[flag] = input_modality in inputs and output_modality in outputs
    architecture = {"input_modalities": inputs, "output_modalities": outputs, "modality": modality}
    return {
        "architecture": _drop_empty_fields(architecture),
        "capabilities": _drop_empty_fields(flags),
        "supported_parameters": capabilities.supports_tools and ["tools", "tool_choice"],
        "context_length": capabilities.context_length,
    }


def _drop_empty_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
