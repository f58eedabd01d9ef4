"""The base class of engine adapters. Its defaults describe an OpenAI-compatible server with no special features."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from hotseat.config import PORT_PLACEHOLDER, BusyProbeConfig, HttpCall, ModelConfig, ServerConfig
from hotseat.formats.command_line import CommandLine

if TYPE_CHECKING:
    from hotseat.backends.server.control_client import ControlClient
    from hotseat.backends.server.conversation_log import Conversation
    from hotseat.system.processes import ProcessReaper

# For the commands that hotseat writes. The user did not choose the timeout, so it allows a large model on a slow disk.
GENERATED_HEALTH_TIMEOUT_S = 600
LISTEN_ARGUMENTS = ("--host", "127.0.0.1", "--port", PORT_PLACEHOLDER)

CUDA_CONTEXT_BYTES = 512 << 20  # of a GPU, for a process with no model

# From CUDA, Vulkan, torch, and the C++ and Python runtimes.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|OutOf(Device)?Memory|cudaMalloc failed|(failed|unable) to allocate|bad_alloc|MemoryError"
    r"|not enough memory",
    re.IGNORECASE,
)
# Precedes such a message in a line that only gives advice, or that reports a failure from which the server recovers.
_ADVICE_PATTERN = re.compile(r"\b(if|may|might|avoid|warning|warn)\b", re.IGNORECASE)


class SleepApi(Struct, frozen=True):
    """The HTTP calls with which a server frees its device memory and takes it back."""

    sleep_calls: tuple[HttpCall, ...]
    wake_calls: tuple[HttpCall, ...]
    is_sleeping_probe: BusyProbeConfig | None = None  # for calls that may return before they have taken effect
    # If false, it would wake with no weights and produce invalid output.
    retains_weights_probe: BusyProbeConfig | None = None
    frees_asynchronously: bool = False  # it responds before it starts to free memory
    program: str = ""  # needs `required_flags` and `required_env` in order to sleep
    required_flags: tuple[str, ...] = ()
    required_env: Mapping[str, str] = {}


class ContextSizes(Protocol):
    """How a server's size depends on the context length of one request. It can be pickled."""

    @property
    def max_length(self) -> int: ...

    @property
    def sharing_slot_count(self) -> int:
        """The number of concurrent requests that share one context."""

    @property
    def includes_weights(self) -> bool:
        """False if an unknown part of the weights is on the device. The estimates then omit all weights."""

    @property
    def default_length(self) -> int | None:
        """The length to start with, if the command implies one."""

    def estimate_bytes(self, context_length: int) -> int: ...

    def build_arguments(self, context_length: int) -> tuple[str, ...]:
        """Return the words that set the context length when they are appended to the command."""


class PromptCache(Protocol):
    """Carries an engine's prompt cache across a restart. A failure only loses the cache, and is never raised."""

    def prepare_server(self, server: ServerConfig) -> ServerConfig:
        """Return `server` with the flags and variables that saving requires."""

    async def restore(self, model_id: str, fingerprint: str, server: ServerConfig, client: ControlClient) -> None:
        """Called after every start, with the `client` that `save` will receive."""

    async def save(
        self, model_id: str, server: ServerConfig, client: ControlClient, conversations: Sequence[Conversation]
    ) -> None:
        """`conversations` is empty unless the server is about to stop: saving them may clear its cache."""


class EngineAdapter:
    """Stateless. A method that takes a command is also asked about unrecognized commands: see `GenericAdapter`."""

    name = ""  # the value of the `sleep` and `busy` settings that selects its presets
    programs: tuple[str, ...] = ()  # the executables, modules, images and subcommands that identify a command
    sleep_api: SleepApi | None = None
    busy_probe: BusyProbeConfig | None = None
    allocates_per_job = False  # its memory usage says nothing about its size until `busy_probe` has seen a job
    starts_warm = False  # the default of `warmStart`; True only for an engine that has been tested with a fork server
    needs_stable_memory = False  # its start fails if other processes allocate or free device memory meanwhile
    health_endpoints: tuple[str, ...] = ()  # tried if the default, /health, returns 404
    out_of_memory_pattern: re.Pattern[str] | None = None  # its own messages, besides those of the runtimes

    # Configuration.

    def needs_busy_probe(self, model_id: str, argv: Sequence[str]) -> bool:
        """Return whether `busy_probe` applies to a model that has no `busy` setting."""
        return False

    def apply_model_defaults(self, model: ModelConfig) -> ModelConfig:
        """Adjust a model of a configuration file. It is called for every model."""
        return model

    # Resources.

    def estimate_device_bytes(self, command: CommandLine, is_ram_device: bool, total_device_bytes: int) -> int | None:
        """Return the expected size, or None if unknown. `total_device_bytes` is the memory that the server will see."""
        return None

    def get_device_count(self, command: CommandLine) -> int:
        """Return the number of GPUs that the command asks to be split over."""
        return 1

    def list_gpu_indices(self, command: CommandLine) -> tuple[int, ...]:
        """Return the GPUs that the command names, as indices into the visible ones."""
        return ()

    def adapts_to_free_memory(self, command: CommandLine) -> bool:
        """Return whether it starts with a smaller cache, or with layers on the CPU, if a GPU lacks free memory."""
        return False

    def is_elastic(self, command: CommandLine) -> bool:
        """Return whether its size follows from the GPU's free memory, so that it also works with less."""
        return False

    def build_margin_environment(self, command: CommandLine, margin_bytes: int) -> dict[str, str]:
        """Return the variables with which it does not shrink as long as `margin_bytes` of each GPU stay free."""
        return {}

    def estimate_context_sizes(self, command: CommandLine, is_ram_device: bool) -> ContextSizes | None:
        """Return None unless the command leaves the context length open for hotseat to choose."""
        return None

    def get_slot_count(self, command: CommandLine) -> int | None:
        """Return the number of requests that the server processes concurrently, if known."""
        return None

    # The running process.

    def list_missing_files(self, command: CommandLine) -> list[str]:
        """Return the files that it needs and that do not exist. The error of a failed start names them."""
        return []

    def bind_to_loopback(self, server: ServerConfig, host: str) -> ServerConfig:
        """Return `server` listening only on `host`, if it would otherwise default to every interface."""
        return server

    def require_api_key(self, server: ServerConfig, api_key: str) -> ServerConfig:
        """Return a command that hotseat wrote so that it requires `api_key`, which must not appear in `argv`."""
        raise NotImplementedError(f"hotseat writes no command for the adapter {self.name!r}")

    def is_out_of_memory(self, line: str) -> bool:
        """Return whether a line of a starting server's output reports an allocation failure."""
        patterns = filter(None, (self.out_of_memory_pattern, _OUT_OF_MEMORY_PATTERN))
        match = next(filter(None, (pattern.search(line) for pattern in patterns)), None)
        return match is not None and not _ADVICE_PATTERN.search(line, 0, match.start())

    def get_api_key(self, command: CommandLine) -> str:
        """Return one of the API keys that the server itself requires, or an empty string."""
        return (command.get_value("--api-key") or "").split(",")[0]

    def create_prompt_cache(self, reaper: ProcessReaper) -> PromptCache | None:
        return None

    # The HTTP API.

    def supports_infill(self, command: CommandLine) -> bool:
        """Return whether it has `POST /infill`, instead of the `suffix` field of `/v1/completions`."""
        return False

    def has_default_token_limit(self, command: CommandLine) -> bool:
        """Return whether `/v1/completions` stops after 16 tokens unless `max_tokens` is null, as OpenAI's does."""
        return True

    def supports_tools(self, command: CommandLine) -> bool:
        return False

    def overrides_chat_template(self, command: CommandLine) -> bool:
        """Return whether the server ignores the chat template in the model's files."""
        return command.has_flag("--chat-template")

    def supports_vision(self, command: CommandLine) -> bool:
        return False

    def ignores_images(self, command: CommandLine) -> bool:
        """Return whether it would respond to a message with an image as if the message had none."""
        return False

    def is_unsupported_input(self, error_message: str) -> bool:
        """Return whether the message rejects a kind of input, although its status may report a server error."""
        return False

    def build_format_fields(self, schema: dict[str, Any] | None, is_chat: bool) -> dict[str, Any] | None:
        """Return the request fields that constrain the output to `schema`, or to any JSON object if that is None.

        Return None if the server cannot constrain its output.
        """
        if schema is None:
            return {"response_format": {"type": "json_object"}}
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}

    def serves_embeddings(self, command: CommandLine) -> bool:
        return False

    def serves_reranking(self, command: CommandLine) -> bool:
        return False

    def get_context_length(self, command: CommandLine) -> int | None:
        """Return the number of tokens that one request may have. It may read the model's header."""
        return None

    async def fetch_context_length(self, client: ControlClient) -> int | None:
        """Return the context length that a running, elastic server has chosen."""
        return None

    def parse_required_length(self, error_body: bytes) -> int | None:
        """Return the prompt's token count if it exceeds the context, or 0 if concurrent requests filled the context."""
        return None

    def parse_token_limit(self, error_message: str) -> int | None:
        """Return the maximum number of input tokens, if the message rejects an input as too long."""
        return None

    def normalize_stream_line(self, line: bytes) -> bytes:
        """Return a line of a streamed response in OpenAI's format."""
        return line


def iterate_programs(command: CommandLine) -> Iterator[str]:
    """Yield each word as a program's name, alone and then with the next word as its subcommand."""
    for name, next_word in zip(command.list_program_names(), [*command.words[1:], ""], strict=False):
        yield from (name, f"{name} {next_word}")


def extend_server(
    server: ServerConfig, programs: str | tuple[str, ...], flags: Sequence[str], env: Mapping[str, str]
) -> ServerConfig:
    """Add `env`, and add `flags` if a program is an argument itself: they would not reach it inside a shell script."""
    command = CommandLine([argument for argument in server.argv if " -" not in argument], {})
    is_direct = not set(iterate_programs(command)).isdisjoint([programs] if isinstance(programs, str) else programs)
    return replace(server, argv=(*server.argv, *flags) if is_direct else server.argv, env={**env, **server.env})


def get_parallel_device_count(command: CommandLine, *flags_by_dimension: Sequence[str]) -> int:
    """Return the product of the parallel sizes, such as the tensor-parallel and the pipeline-parallel one."""
    return math.prod(max(1, command.get_integer(*flags) or 1) for flags in flags_by_dimension)


def find_main_weights(command: CommandLine) -> list[Path]:
    """Return the command's weight files, or none unless its main model is on this machine."""
    return command.list_weight_files() if command.find_model_path() else []
