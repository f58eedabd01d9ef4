"""Model names and descriptions in Ollama's format. No function here loads a model."""

import asyncio
import hashlib
import json
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from hotseat.backends.server.adapters import find_adapter
from hotseat.config import ApiKeyPolicy, ModelCapabilities, ModelConfig, PeerConfig
from hotseat.formats.command_line import CommandLine
from hotseat.gateway.errors import HttpError
from hotseat.gateway.model_capabilities import (
    detect_capabilities,
    get_hyperparameters,
    get_trailing_metadata,
    supports_thinking,
)
from hotseat.gateway.model_list import list_model_entries
from hotseat.gateway.model_resolver import RouteTarget, is_model_allowed, is_name_allowed, resolve_model
from hotseat.gateway.ollama.requests import CompletionFeatures, JsonObject
from hotseat.gateway.route_kinds import may_serve_chat
from hotseat.gateway.state import Gateway

_START_TIMESTAMP = time.time()
_MAX_EXPIRY_S = 200 * 365 * 86400  # Ollama also reports a distant date for a model that never expires


def resolve_ollama_name(gateway: Gateway, name: str, key: ApiKeyPolicy) -> RouteTarget:
    """Resolve `name` as Ollama does: `:latest` is optional, and case is ignored."""
    if not name:
        raise HttpError(400, "The request names no model. Set `model`; GET /api/tags lists the names.")
    with suppress(HttpError):
        return resolve_model(gateway, name, key)
    normalized_name = _add_default_tag(name).lower()
    known_names = [
        known for known in (*gateway.profile_pins, *gateway.config.name_index) if is_name_allowed(gateway, known, key)
    ]
    matches = [known for known in known_names if _add_default_tag(known).lower() == normalized_name]
    untagged_name = name.removesuffix(":latest")
    return resolve_model(gateway, untagged_name if untagged_name in matches or not matches else matches[0], key)


def get_completion_features(model: ModelConfig | PeerConfig) -> CompletionFeatures:
    command = _get_command(model)
    adapter = find_adapter(command)
    return CompletionFeatures(
        adapter.supports_infill(command), adapter.has_default_token_limit(command), adapter.build_format_fields
    )


def check_image_support(target: RouteTarget) -> None:
    """Raise `HttpError` if the model is known not to read images. It reads files, so call it on a thread."""
    command, declared_inputs = _get_command(target.config), _get_declared_capabilities(target.config).inputs
    if "image" not in declared_inputs and (declared_inputs or find_adapter(command).ignores_images(command)):
        remedy = "Remove `images`, or use a vision model. If this is one, add `image` to its `capabilities.in`."
        raise HttpError(400, f"Model {target.name!r} does not accept images. {remedy}", "unsupported_input")


async def list_models(gateway: Gateway, key: ApiKeyPolicy) -> list[JsonObject]:
    models = dict(_iterate_listed_models(gateway, key))
    # Reading hundreds of GGUF headers from a cold disk must not block the event loop.
    return await asyncio.to_thread(lambda: [_build_summary(name, models[name]) for name in sorted(models)])


async def list_running_models(gateway: Gateway, key: ApiKeyPolicy) -> list[JsonObject]:
    status = gateway.driver.get_status()
    cpu_models = {replica.model for replica in status.seats if set(replica.device_bytes) == {"cpu"}}

    def describe_running_model(model: ModelConfig) -> JsonObject:
        model_status, summary = status.models[model.id], _build_summary(model.id, model)
        size_bytes = model_status.resident_bytes if model_status.size_bytes else summary["size"]
        expires_in_s = math.inf if model_status.expires_in_s is None else model_status.expires_in_s
        return summary | {
            "size": size_bytes,
            "size_vram": 0 if model.id in cpu_models else size_bytes,
            "expires_at": datetime.fromtimestamp(time.time() + min(expires_in_s, _MAX_EXPIRY_S), UTC),
            "context_length": detect_capabilities(gateway, model).context_length or 0,
        }

    models = [model for model in gateway.config.models.values() if is_model_allowed(gateway, model.id, key)]
    loaded_models = [model for model in models if status.models[model.id].state in ("ready", "draining")]
    return await asyncio.to_thread(lambda: list(map(describe_running_model, loaded_models)))


def describe_model(gateway: Gateway, target: RouteTarget) -> JsonObject:
    """Return the response of /api/show. It reads files, so call it on a thread."""
    model = target.config
    summary, command = _build_summary(target.name, model), _get_command(model)
    capabilities = _detect_capabilities(gateway, model)
    family = summary["details"]["family"] or "unknown"
    model_info = {
        f"{family}.{key}": value
        for key, value in get_hyperparameters(command).items()
        if type(value) in (int, float) and "tokenizer" not in key
    }
    # Clients size their prompts by this value, so report the server's context length, not the file's.
    if context_length := capabilities.context_length or 0:
        model_info[f"{family}.context_length"] = context_length
    return {
        "modelfile": "",
        "parameters": _format_parameters(model, context_length),
        "template": "",
        "system": model.filters.system_prompt,
        "details": summary["details"],
        "modified_at": summary["modified_at"],
        "model_info": {"general.architecture": family, "general.basename": target.name, **model_info},
        "capabilities": _list_capabilities(command, capabilities, may_serve_chat(model)),
    }


def _format_parameters(model: ModelConfig | PeerConfig, context_length: int) -> str:
    parameters = dict(model.listing.parameters) if isinstance(model, ModelConfig) else {}
    parameters |= {"num_ctx": context_length} if context_length else {}
    return "\n".join(
        f"{name} {json.dumps(item, ensure_ascii=False)}"
        for name, value in parameters.items()
        for item in (value if isinstance(value, list) else [value])
    )


def _iterate_listed_models(gateway: Gateway, key: ApiKeyPolicy) -> Iterator[tuple[str, ModelConfig | PeerConfig]]:
    for record, is_listed in list_model_entries(gateway, key):
        if is_listed:
            with suppress(HttpError):  # the active profile hides it
                yield record["id"], resolve_model(gateway, record["id"], key).config


def _add_default_tag(name: str) -> str:
    return name if ":" in name else f"{name}:latest"


def _build_summary(name: str, model: ModelConfig | PeerConfig) -> JsonObject:
    command = _get_command(model)
    hyperparameters, size_bytes, modified_timestamp = get_hyperparameters(command), 0, _START_TIMESTAMP
    with suppress(OSError):
        if stats := [path.stat() for path in command.list_weight_files()]:
            size_bytes, modified_timestamp = sum(stat.st_size for stat in stats), stats[0].st_mtime
    family = str(hyperparameters.get("architecture", ""))
    return {
        "name": _add_default_tag(name),
        "model": _add_default_tag(name),
        "modified_at": datetime.fromtimestamp(modified_timestamp, UTC),
        "size": size_bytes,
        "digest": hashlib.sha256(repr((name, size_bytes)).encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "gguf" if hyperparameters else "",
            "family": family,
            "families": [family] if family else [],
            "parameter_size": str(hyperparameters.get("size_label", "")),
            "quantization_level": _get_quantization_name(
                hyperparameters["file_type"]
                if "file_type" in hyperparameters
                else get_trailing_metadata(command).file_type
            ),
        },
    }


def _list_capabilities(command: CommandLine, capabilities: ModelCapabilities, is_chat_model: bool) -> list[str]:
    is_pooled = find_adapter(command).serves_embeddings(command) or "pooling_type" in get_hyperparameters(command)
    if is_pooled or capabilities.is_reranker:
        return ["embedding"]
    flags = {
        "completion": is_chat_model,
        "tools": capabilities.supports_tools,
        "vision": "image" in capabilities.inputs,
        "thinking": supports_thinking(command),
    }
    return [name for name, is_supported in flags.items() if is_supported]


def _detect_capabilities(gateway: Gateway, model: ModelConfig | PeerConfig) -> ModelCapabilities:
    return detect_capabilities(gateway, model) if isinstance(model, ModelConfig) else ModelCapabilities()


def _get_declared_capabilities(model: ModelConfig | PeerConfig) -> ModelCapabilities:
    return model.listing.capabilities if isinstance(model, ModelConfig) else ModelCapabilities()


def _get_command(model: ModelConfig | PeerConfig) -> CommandLine:
    return CommandLine(model.server.argv, model.server.env) if isinstance(model, ModelConfig) else CommandLine((), {})


def _get_quantization_name(file_type: int | None) -> str:
    if file_type is None:
        return ""
    from gguf import LlamaFileType  # slow to import

    return next((member.name.partition("_")[2] for member in LlamaFileType if member == file_type), "")
