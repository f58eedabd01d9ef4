"""What one request to a model can use: the declared capabilities, completed from its command and its GGUF header."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hotseat.backends.server.adapters import find_adapter
from hotseat.config import ModelCapabilities, ModelConfig
from hotseat.formats.command_line import CommandLine
from hotseat.formats.gguf import TrailingMetadata, read_hyperparameters, read_trailing_metadata
from hotseat.gateway.state import Gateway

_THINKING_MARKERS = ("<think>", "enable_thinking", "reasoning_effort")


def detect_capabilities(gateway: Gateway, model: ModelConfig) -> ModelCapabilities:
    """It reads files, so call it on a thread."""
    command, declared = CommandLine(model.server.argv, model.server.env), model.listing.capabilities
    adapter, template = find_adapter(command), _get_chat_template(command)
    is_reranker = declared.is_reranker or adapter.serves_reranking(command)
    is_generative = not (is_reranker or adapter.serves_embeddings(command))
    # A template that does not render the tools hides them from the model.
    supports_tools = is_generative and adapter.supports_tools(command) and (not template or "tool" in template)
    return replace(
        declared,
        inputs=declared.inputs or (("text", "image") if adapter.supports_vision(command) else ()),
        supports_tools=declared.supports_tools or supports_tools,
        is_reranker=is_reranker,
        context_length=declared.context_length or gateway.backend.get_context_length(model.id),
    )


def supports_thinking(command: CommandLine) -> bool:
    template = _get_chat_template(command)
    return any(marker in template for marker in _THINKING_MARKERS)


def get_hyperparameters(command: CommandLine) -> dict[str, Any]:
    return _read_model_file(command, read_hyperparameters) or {}


def get_trailing_metadata(command: CommandLine) -> TrailingMetadata:
    return _read_model_file(command, read_trailing_metadata) or TrailingMetadata()


def _get_chat_template(command: CommandLine) -> str:
    """Return an empty string if it is unknown."""
    is_overridden = find_adapter(command).overrides_chat_template(command)
    return "" if is_overridden else get_trailing_metadata(command).chat_templates


def _read_model_file[T](command: CommandLine, read_file: Callable[[Path], T]) -> T | None:
    with suppress(OSError, ValueError):
        if (path := command.find_model_path()) and path.is_file():  # Ollama's blobs have no suffix
            result: T = _read_cached_file(read_file, path, path.stat().st_mtime_ns)
            return result
    return None


@lru_cache(2048)
def _read_cached_file(read_file: Callable[[Path], Any], path: Path, _modified_ns: int) -> Any:
    return read_file(path)
