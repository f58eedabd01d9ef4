"""The adapter for commands that no other adapter recognizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hotseat.backends.server.adapters.base import EngineAdapter, PromptCache
from hotseat.formats.command_line import CommandLine

if TYPE_CHECKING:
    from hotseat.system.processes import ProcessReaper


class GenericAdapter(EngineAdapter):
    """Wrappers, forks and container images usually keep an engine's flags and messages, so it asks every adapter."""

    def __init__(self, adapters: Sequence[EngineAdapter]) -> None:
        self._adapters = adapters
        self.health_endpoints = tuple(endpoint for adapter in adapters for endpoint in adapter.health_endpoints)

    def estimate_device_bytes(self, command: CommandLine, is_ram_device: bool, total_device_bytes: int) -> int | None:
        sizes = (
            adapter.estimate_device_bytes(command, is_ram_device, total_device_bytes) for adapter in self._adapters
        )
        return next(filter(None, sizes), None)

    def get_device_count(self, command: CommandLine) -> int:
        return max(adapter.get_device_count(command) for adapter in self._adapters)

    def list_gpu_indices(self, command: CommandLine) -> tuple[int, ...]:
        return next(filter(None, (adapter.list_gpu_indices(command) for adapter in self._adapters)), ())

    def is_out_of_memory(self, line: str) -> bool:
        return any(adapter.is_out_of_memory(line) for adapter in self._adapters)

    def get_api_key(self, command: CommandLine) -> str:
        return next(filter(None, (adapter.get_api_key(command) for adapter in self._adapters)), "")

    def supports_infill(self, command: CommandLine) -> bool:
        return any(adapter.supports_infill(command) for adapter in self._adapters)

    def has_default_token_limit(self, command: CommandLine) -> bool:
        return all(adapter.has_default_token_limit(command) for adapter in self._adapters)

    def supports_tools(self, command: CommandLine) -> bool:
        return any(adapter.supports_tools(command) for adapter in self._adapters)

    def overrides_chat_template(self, command: CommandLine) -> bool:
        return any(adapter.overrides_chat_template(command) for adapter in self._adapters)

    def supports_vision(self, command: CommandLine) -> bool:
        return any(adapter.supports_vision(command) for adapter in self._adapters)

    def is_unsupported_input(self, error_message: str) -> bool:
        return any(adapter.is_unsupported_input(error_message) for adapter in self._adapters)

    def build_format_fields(self, schema: dict[str, Any] | None, is_chat: bool) -> dict[str, Any]:
        """Return the fields of every engine. Where they differ, the first adapter's value applies."""
        field_sets = (adapter.build_format_fields(schema, is_chat) or {} for adapter in reversed(self._adapters))
        return {name: value for fields in field_sets for name, value in fields.items()}

    def serves_embeddings(self, command: CommandLine) -> bool:
        return any(adapter.serves_embeddings(command) for adapter in self._adapters)

    def serves_reranking(self, command: CommandLine) -> bool:
        return any(adapter.serves_reranking(command) for adapter in self._adapters)

    def get_context_length(self, command: CommandLine) -> int | None:
        return next(filter(None, (adapter.get_context_length(command) for adapter in self._adapters)), None)

    def parse_required_length(self, error_body: bytes) -> int | None:
        lengths = (adapter.parse_required_length(error_body) for adapter in self._adapters)
        return next((length for length in lengths if length is not None), None)

    def parse_token_limit(self, error_message: str) -> int | None:
        return next(filter(None, (adapter.parse_token_limit(error_message) for adapter in self._adapters)), None)

    def normalize_stream_line(self, line: bytes) -> bytes:
        for adapter in self._adapters:
            line = adapter.normalize_stream_line(line)
        return line

    def create_prompt_cache(self, reaper: ProcessReaper) -> PromptCache | None:
        return next(filter(None, (adapter.create_prompt_cache(reaper) for adapter in self._adapters)), None)
