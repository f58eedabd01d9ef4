"""The routes that tell the dashboard which key it uses, and which models it can offer."""

import asyncio
import uuid
from functools import partial

from aiohttp import web

from hotseat.backends.server.adapters import find_adapter
from hotseat.config import ModelConfig
from hotseat.discovery import ModelKind
from hotseat.formats.command_line import CommandLine
from hotseat.gateway.auth import get_key_policy
from hotseat.gateway.model_resolver import is_model_allowed
from hotseat.gateway.observability.key_filter import filter_failures
from hotseat.gateway.responses import build_json_response
from hotseat.gateway.state import Gateway


def add_session_routes(app: web.Application, gateway: Gateway) -> None:
    app.router.add_get("/hotseat/session", partial(_get_session, gateway, uuid.uuid4().hex))
    app.router.add_get("/hotseat/models", partial(_list_models, gateway))


async def _get_session(gateway: Gateway, instance_id: str, request: web.Request) -> web.Response:
    key = get_key_policy(request)
    return build_json_response(
        {
            "requires_key": bool(gateway.config.api_keys),
            "key": key.name or None,
            "is_restricted": key.is_restricted,
            "instance": instance_id,
            "physical_bytes": gateway.backend.get_physical_bytes(),
        }
    )


async def _list_models(gateway: Gateway, request: web.Request) -> web.Response:
    config, key = gateway.config, get_key_policy(request)
    kinds = await asyncio.to_thread(lambda: {model.id: _detect_kinds(model) for model in config.models.values()})
    failures = filter_failures(gateway, key)
    rows: dict[str, dict[str, object]] = {
        model.id: {
            "name": model.listing.name,
            "description": model.listing.description,
            "aliases": model.aliases,
            "kinds": kinds[model.id],
            "is_unlisted": model.listing.is_unlisted,
            "failure": failures.get(model.id),
        }
        for model in config.models.values()
    }
    rows |= {f"{peer.id}/{name}": {"peer": peer.id} for peer in config.peers.values() for name in peer.models}
    defaults = {"name": "", "description": "", "aliases": (), "kinds": (), "peer": None, "is_unlisted": False}
    models = [
        {"id": model_id, **defaults, "failure": None, **row}
        for model_id, row in rows.items()
        if is_model_allowed(gateway, model_id, key)
    ]
    return build_json_response({"models": models})


def _detect_kinds(model: ModelConfig) -> tuple[str, ...]:
    """Return what the model is known to serve. An adapter may read files, so call it on a thread."""
    if model.served_kinds:
        return model.served_kinds
    command, capabilities = CommandLine(model.server.argv, model.server.env), model.listing.capabilities
    adapter = find_adapter(command)
    if capabilities.is_reranker or adapter.serves_reranking(command):
        return (ModelKind.RERANKING,)
    if adapter.serves_embeddings(command):
        return (ModelKind.EMBEDDING,)
    return (
        (ModelKind.TRANSCRIPTION,) if set(capabilities.inputs) == {"audio"} and "text" in capabilities.outputs else ()
    )
