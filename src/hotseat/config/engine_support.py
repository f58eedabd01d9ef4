"""The knowledge of inference engines that the parsers require. The server backend's adapters provide it."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from hotseat.config.router.options import LlamaArguments
from hotseat.config.schema import ModelConfig, ServerConfig
from hotseat.discovery import DiscoveredModel


class EngineSupport(Protocol):
    @property
    def sleep_presets(self) -> tuple[str, ...]:
        """The preset names that the key `sleep` accepts."""

    @property
    def busy_presets(self) -> tuple[str, ...]:
        """The preset names that the key `busy` accepts."""

    def detect_busy_preset(self, model_id: str, argv: Sequence[str], sleep_preset: str | None) -> str | None:
        """Return the default of the key `busy` for this model."""

    def apply_model_defaults(self, model: ModelConfig) -> ModelConfig:
        """Return a model from a YAML file with the settings that its engine implies."""

    def build_llama_server(self, model_id: str, arguments: Iterable[str]) -> ServerConfig:
        """Return the llama-server command that serves `model_id` with `arguments`."""

    def build_file_arguments(self, model: DiscoveredModel) -> LlamaArguments:
        """Return the llama-server arguments that name the files of a GGUF model."""

    def build_default_arguments(self, model: DiscoveredModel) -> LlamaArguments:
        """Return the llama-server arguments that its kind and parameters imply. The user's override them."""

    def build_model(self, model: DiscoveredModel, llama_arguments: LlamaArguments) -> ModelConfig:
        """Return the model with its server's command. Raise `ConfigError` with the reason if it cannot be served."""
