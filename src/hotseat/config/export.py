"""Exports a configuration as the document that `hotseat check --json` prints."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from hotseat.config.schema import (
    Config,
    CorsConfig,
    GatewayLimits,
    ModelCapabilities,
    ModelConfig,
    ModelListing,
    PeerConfig,
    RequestFilters,
    SelectorConfig,
    ServerConfig,
)

# An allowlist, so that `api_keys`, `secrets` and any field added later are not exported by accident.
_EXPORTED_CONFIG_FIELDS = (
    "models",
    "peers",
    "selectors",
    "profiles",
    "budget",
    "ram_budget_bytes",
    "max_models",
    "starvation_timeout_s",
    "preload",
    "autoload",
    "allowed_hosts",
    "cors",
    "limits",
    "ignored_path_patterns",
    "lists_aliases",
    "log_level",
    "log_to_stdout",
    "warnings",
)

# The released JSON name of each field whose name in the schema differs.
_RELEASED_NAMES: dict[type[Struct], dict[str, str]] = {
    Config: {
        "starvation_timeout_s": "patience_s",
        "ignored_path_patterns": "ignore_paths",
        "lists_aliases": "list_aliases",
    },
    ModelConfig: {
        "device_count": "span",
        "max_replicas": "max_seats",
        "starvation_timeout_s": "patience_s",
        "eviction_cost_factor": "evict_cost",
        "upstream_model_name": "use_model_name",
        "sends_loading_state": "send_loading_state",
        "ignores_websockets": "ignore_websockets",
    },
    ServerConfig: {
        "proxy_url": "proxy",
        "health_endpoint": "check_endpoint",
        "wake_calls": "wake",
        "busy_probe": "busy",
        "uses_cuda_checkpoint": "suspend",
        "saves_slots": "save_slots",
        "starts_warm": "warm_start",
    },
    RequestFilters: {"strip_keys": "strip", "overrides": "set", "overrides_by_name": "set_by_id"},
    ModelListing: {"is_unlisted": "unlisted"},
    ModelCapabilities: {"supports_tools": "tools", "is_reranker": "reranker", "context_length": "context"},
    PeerConfig: {"proxy_url": "proxy", "forwarded_headers": "forward_headers"},
    SelectorConfig: {"spillover_threshold": "spillover"},
    CorsConfig: {"allows_credentials": "allow_credentials", "allows_private_network": "allow_private_network"},
    GatewayLimits: {
        "max_body_bytes": "body_bytes",
        "max_buffered_bytes": "waiting_bytes",
        "max_queue_length": "queue",
        "stall_timeout_s": "stall_s",
        "silence_timeout_s": "silence_s",
    },
}


def export_config(config: Config, colocatable_sets: Iterable[Sequence[str]]) -> dict[str, Any]:
    """Return every resolved setting under its released name, with the secrets redacted."""

    def export_fields(struct: Struct, fields: Iterable[str]) -> dict[str, Any]:
        released_names = _RELEASED_NAMES.get(type(struct), {})
        return {released_names.get(field, field): export_value(getattr(struct, field)) for field in fields}

    def export_value(value: Any) -> Any:
        if isinstance(value, ModelConfig):  # its server's fields are inlined
            fields = (field for field in value.__struct_fields__ if field != "server")
            return export_value(value.bound_server) | export_fields(value, fields)
        if isinstance(value, Struct):
            return export_fields(value, value.__struct_fields__)
        if isinstance(value, Mapping):
            return {config.redact_secrets(key): export_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [export_value(item) for item in value]
        return config.redact_secrets(value) if isinstance(value, str) else value

    return {**export_fields(config, _EXPORTED_CONFIG_FIELDS), "together": export_value(list(colocatable_sets))}
