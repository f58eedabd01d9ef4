"""The adapter for the servers in `hotseat.model_servers`."""

import sys
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from hotseat.backends.server.adapters.base import LISTEN_ARGUMENTS
from hotseat.backends.server.adapters.transformers import TransformersAdapter, build_offline_server
from hotseat.backends.server.adapters.transformers_library import check_architecture, require_packages
from hotseat.config import ModelCapabilities, ModelConfig, ModelListing, ServerConfig
from hotseat.discovery import DiscoveredModel, ModelKind
from hotseat.formats.command_line import CommandLine
from hotseat.json_depth import decode_bounded_json
from hotseat.model_servers.command import API_KEY_VARIABLE, MODULE_NAME, ServerKind

_CAPABILITIES = {
    ModelKind.EMBEDDING: ModelCapabilities(),
    ModelKind.RERANKING: ModelCapabilities(is_reranker=True),
    ModelKind.TRANSCRIPTION: ModelCapabilities(inputs=("audio",), outputs=("text",)),
}


class _LengthSettings(msgspec.Struct):
    max_seq_length: int | None = None
    model_max_length: float | None = None  # 1e30 if the tokenizer has no limit
    max_position_embeddings: int | None = None


class BuiltInAdapter(TransformersAdapter):
    name = "built_in"
    programs = tuple(f"hotseat {kind}" for kind in ServerKind)

    def get_slot_count(self, command: CommandLine) -> int | None:
        return 1 if command.has_flag(MODULE_NAME) else None

    def require_api_key(self, server: ServerConfig, api_key: str) -> ServerConfig:
        return replace(server, env={**server.env, API_KEY_VARIABLE: api_key})

    def get_api_key(self, command: CommandLine) -> str:
        return command.env.get(API_KEY_VARIABLE, "")

    def serves_embeddings(self, command: CommandLine) -> bool:
        return command.get_value(MODULE_NAME) == ServerKind.EMBEDDING

    def serves_reranking(self, command: CommandLine) -> bool:
        return command.get_value(MODULE_NAME) == ServerKind.RERANKING

    def get_context_length(self, command: CommandLine) -> int | None:
        """Return the number of tokens to which sentence-transformers truncates an input."""
        is_text_model = self.serves_embeddings(command) or self.serves_reranking(command)
        if not is_text_model or not (directory := command.find_model_path()):
            return None
        lengths: list[float | None] = []
        for file_name in ("sentence_bert_config.json", "tokenizer_config.json", "config.json"):
            with suppress(OSError, ValueError):
                settings = decode_bounded_json((directory / file_name).read_bytes(), _LengthSettings)
                if settings.max_seq_length:
                    return settings.max_seq_length
                lengths += (settings.model_max_length, settings.max_position_embeddings)
        return min((int(length) for length in lengths if length and 0 < length < sys.maxsize), default=None)


def build_built_in_model(model: DiscoveredModel) -> ModelConfig:
    """Raise `ConfigError` if the libraries are missing or cannot load `model`, which is not a chat model."""
    require_packages(
        "transformers", "torch", "av" if model.kind is ModelKind.TRANSCRIPTION else "sentence_transformers"
    )
    check_architecture(model.metadata)
    # With -P, no file in the gateway's working directory shadows a library.
    program = (sys.executable, "-P", "-m", MODULE_NAME, ServerKind(model.kind).value)
    server = build_offline_server((*program, "--model", str(model.path), *LISTEN_ARGUMENTS))
    listing = ModelListing(capabilities=_CAPABILITIES[model.kind])
    return ModelConfig(model.name, server, listing=listing, served_kinds=(model.kind.value,))
