"""llama-server's flags, messages and API extensions."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from hotseat.backends.server.adapters.base import ContextSizes, EngineAdapter, PromptCache, iterate_programs
from hotseat.backends.server.adapters.llama_cpp import context_options, device_options
from hotseat.backends.server.adapters.llama_cpp.command import LLAMA_PROGRAMS
from hotseat.backends.server.adapters.llama_cpp.memory_estimate import estimate_gguf_bytes, read_gguf_sizes
from hotseat.config import HttpCall, ServerConfig
from hotseat.config.router.options import LLAMA_SERVER
from hotseat.formats.command_line import CommandLine
from hotseat.formats.gguf import read_hyperparameters

if TYPE_CHECKING:
    from hotseat.backends.server.control_client import ControlClient
    from hotseat.system.processes import ProcessReaper

_API_KEY_VARIABLE = "LLAMA_API_KEY"
_API_KEY_FILE_VARIABLE = "LLAMA_ARG_API_KEY_FILE"
_UNSUPPORTED_INPUT_PATTERN = re.compile(
    r"input is not supported|failed to load image|JSON schema (conversion failed|error)|failed to parse tools"
    r"|requires --jinja",
    re.IGNORECASE,
)
_TOKEN_LIMIT_PATTERN = re.compile(r"(?:batch size: |context size \()(\d+)")
_PROMPT_LENGTH_PATTERN = re.compile(
    rb"\((\d{1,9}) tokens\) (?:exceeds the available context|is larger than the max context|is too large to process)"
)
_FILE_FLAGS = (("-m", "--model"), ("-mm", "--mmproj"), ("-md", "--model-draft"))
_CONTEXT_FULL_MESSAGE = b"Context size has been exceeded"


class LlamaCppAdapter(EngineAdapter):
    name = "llama_cpp"
    programs = LLAMA_PROGRAMS

    def estimate_device_bytes(self, command: CommandLine, is_ram_device: bool, total_device_bytes: int) -> int | None:
        return estimate_gguf_bytes(command, is_ram_device, total_device_bytes)

    def get_device_count(self, command: CommandLine) -> int:
        return device_options.count_gpus(command)

    def list_gpu_indices(self, command: CommandLine) -> tuple[int, ...]:
        return device_options.list_gpu_indices(command)

    def adapts_to_free_memory(self, command: CommandLine) -> bool:
        return context_options.is_fit_enabled(command)

    def is_elastic(self, command: CommandLine) -> bool:
        return context_options.can_shrink_context(command)

    def build_margin_environment(self, command: CommandLine, margin_bytes: int) -> dict[str, str]:
        # A variable, unlike a flag, also reaches a script, and is ignored by builds that have no `--fit`.
        has_own_margin = context_options.get_fit_target(command) is not None
        return {} if has_own_margin else {context_options.FIT_TARGET_VARIABLE: str(margin_bytes >> 20)}

    def estimate_context_sizes(self, command: CommandLine, is_ram_device: bool) -> ContextSizes | None:
        sizes = read_gguf_sizes(command, is_ram_device) if context_options.get_context_option(command) is None else None
        return sizes if sizes and sizes.max_length > 0 else None

    def get_slot_count(self, command: CommandLine) -> int | None:
        return context_options.get_parallel_count(command)

    def list_missing_files(self, command: CommandLine) -> list[str]:
        # llama-server often exits before its log thread has printed the cause.
        if Path(command.argv[0]).name != LLAMA_SERVER:  # a container or a script may see other files
            return []
        paths = (command.get_value(*flags) for flags in _FILE_FLAGS)
        return [path for path in paths if path and not os.path.exists(path)]  # noqa: PTH110 (it never raises)

    def require_api_key(self, server: ServerConfig, api_key: str) -> ServerConfig:
        return replace(server, env={**server.env, _API_KEY_VARIABLE: api_key})

    def get_api_key(self, command: CommandLine) -> str:
        # An inherited variable is a key only for llama-server itself.
        is_llama_server = not set(iterate_programs(command)).isdisjoint(LLAMA_PROGRAMS)
        env = {**os.environ, **command.env} if is_llama_server else command.env
        if keys := command.get_value("--api-key") or env.get(_API_KEY_VARIABLE):
            return keys.split(",")[0]
        if path := command.get_value("--api-key-file") or env.get(_API_KEY_FILE_VARIABLE):
            with suppress(OSError, ValueError):
                lines = Path(path).read_text().splitlines()
                return next((line for line in lines if line and not line.startswith("#")), "")
        return ""

    def create_prompt_cache(self, reaper: ProcessReaper) -> PromptCache:
        # Imported here, because parsing a configuration uses the adapters and must not import asyncio.
        from hotseat.backends.server.adapters.llama_cpp.prompt_cache import SlotPromptCache

        return SlotPromptCache(reaper)

    def supports_infill(self, command: CommandLine) -> bool:
        return _has_llama_api(command)

    def has_default_token_limit(self, command: CommandLine) -> bool:
        return not _has_llama_api(command)

    def supports_tools(self, command: CommandLine) -> bool:
        return _has_llama_api(command) and not command.has_flag("--no-jinja")

    def overrides_chat_template(self, command: CommandLine) -> bool:
        return command.has_flag("--chat-template", "--chat-template-file")

    def supports_vision(self, command: CommandLine) -> bool:
        return command.has_flag("--mmproj", "-mm")

    def is_unsupported_input(self, error_message: str) -> bool:
        return bool(_UNSUPPORTED_INPUT_PATTERN.search(error_message))

    def build_format_fields(self, schema: dict[str, Any] | None, is_chat: bool) -> dict[str, Any] | None:
        # Only a non-empty schema constrains the output, and `response_format` applies only to chat.
        effective_schema = schema or {"type": "object"}
        if not is_chat:
            return {"json_schema": effective_schema}
        if schema is None:
            return {"response_format": {"type": "json_object", "schema": effective_schema}}
        return super().build_format_fields(schema, is_chat)

    def serves_embeddings(self, command: CommandLine) -> bool:
        return command.has_flag("--embedding", "--embeddings")

    def serves_reranking(self, command: CommandLine) -> bool:
        return command.has_flag("--rerank", "--reranking")

    def get_context_length(self, command: CommandLine) -> int | None:
        header: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            if (path := command.find_model_path()) and path.is_file():
                header = read_hyperparameters(path)
        trained_length = header.get("context_length")
        length = context_options.get_request_context_length(
            command, trained_length if type(trained_length) is int else 0
        )
        if context_options.is_batch_limited(command, header):
            length = min(length, context_options.get_batch_size(command))
        return length if length > 0 else None

    async def fetch_context_length(self, client: ControlClient) -> int | None:
        with suppress(OSError):
            match await client.fetch_json(HttpCall("/props", "GET")):
                case {"default_generation_settings": {"n_ctx": int(context_length)}}:
                    return context_length
        return None

    def parse_required_length(self, error_body: bytes) -> int | None:
        if match := _PROMPT_LENGTH_PATTERN.search(error_body):
            return int(match[1])
        return 0 if _CONTEXT_FULL_MESSAGE in error_body else None

    def parse_token_limit(self, error_message: str) -> int | None:
        match = _TOKEN_LIMIT_PATTERN.search(error_message)
        return int(match[1]) if match else None

    def normalize_stream_line(self, line: bytes) -> bytes:
        # Older builds report a failure in an `error` field of the event, instead of in its data.
        return b'data:{"error":%s}' % line.removeprefix(b"error:") if line.startswith(b"error:") else line


def _has_llama_api(command: CommandLine) -> bool:
    """Also true for the `llama.cpp` container image, whose name is too common a word to recognize the engine by."""
    return command.runs_program(LLAMA_SERVER, "llama")
