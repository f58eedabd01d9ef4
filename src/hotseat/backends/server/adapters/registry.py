"""The list of adapters, and how a command selects one. To support an engine, add its adapter to `ADAPTERS`."""

from hotseat.backends.server.adapters.base import EngineAdapter, iterate_programs
from hotseat.backends.server.adapters.built_in import BuiltInAdapter
from hotseat.backends.server.adapters.comfyui import ComfyUiAdapter
from hotseat.backends.server.adapters.generic import GenericAdapter
from hotseat.backends.server.adapters.llama_cpp import LlamaCppAdapter
from hotseat.backends.server.adapters.sglang import SglangAdapter
from hotseat.backends.server.adapters.transformers import TransformersAdapter
from hotseat.backends.server.adapters.vllm import VllmAdapter
from hotseat.formats.command_line import CommandLine

ADAPTERS = (
    LlamaCppAdapter(),
    VllmAdapter(),
    SglangAdapter(),
    ComfyUiAdapter(),
    TransformersAdapter(),
    BuiltInAdapter(),
)
GENERIC_ADAPTER = GenericAdapter(ADAPTERS)

_ADAPTERS_BY_NAME = {adapter.name: adapter for adapter in ADAPTERS}
_ADAPTERS_BY_PROGRAM = {program: adapter for adapter in ADAPTERS for program in adapter.programs}


def find_adapter(command: CommandLine) -> EngineAdapter:
    """Return the adapter of the first program that the command names: a later one may be an argument's value."""
    return next(filter(None, map(_ADAPTERS_BY_PROGRAM.get, iterate_programs(command))), GENERIC_ADAPTER)


def get_adapter(name: str) -> EngineAdapter:
    """Return the adapter that a `sleep` or `busy` preset names."""
    return _ADAPTERS_BY_NAME[name]
