"""Gives the configuration parsers what they need from the adapters: presets, and the commands of discovered models."""

from collections.abc import Iterable, Sequence

from hotseat.backends.server.adapters import ADAPTERS
from hotseat.backends.server.adapters.built_in import build_built_in_model
from hotseat.backends.server.adapters.llama_cpp.command import build_gguf_model, build_llama_server
from hotseat.backends.server.adapters.llama_cpp.model_files import build_default_arguments, build_file_arguments
from hotseat.backends.server.adapters.transformers import build_transformers_model
from hotseat.config import ModelConfig, ServerConfig
from hotseat.config.router.options import LlamaArguments
from hotseat.discovery import DiscoveredModel, ModelFormat, ModelKind


class AdapterCatalog:
    """Implements `config.EngineSupport`."""

    sleep_presets = tuple(adapter.name for adapter in ADAPTERS if adapter.sleep_api)
    busy_presets = tuple(adapter.name for adapter in ADAPTERS if adapter.busy_probe)

    def detect_busy_preset(self, model_id: str, argv: Sequence[str], sleep_preset: str | None) -> str | None:
        for adapter in ADAPTERS:
            if adapter.busy_probe and (adapter.name == sleep_preset or adapter.needs_busy_probe(model_id, argv)):
                return adapter.name
        return None

    def apply_model_defaults(self, model: ModelConfig) -> ModelConfig:
        for adapter in ADAPTERS:
            model = adapter.apply_model_defaults(model)
        return model

    def build_llama_server(self, model_id: str, arguments: Iterable[str]) -> ServerConfig:
        return build_llama_server(model_id, arguments)

    def build_file_arguments(self, model: DiscoveredModel) -> LlamaArguments:
        return build_file_arguments(model)

    def build_default_arguments(self, model: DiscoveredModel) -> LlamaArguments:
        return build_default_arguments(model)

    def build_model(self, model: DiscoveredModel, llama_arguments: LlamaArguments) -> ModelConfig:
        if model.format is ModelFormat.GGUF:
            return build_gguf_model(model, llama_arguments)
        return build_transformers_model(model) if model.kind is ModelKind.CHAT else build_built_in_model(model)
