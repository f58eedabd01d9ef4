"""The adapter for `transformers serve`, which runs Hugging Face chat models."""

import math
import os
import re
import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hotseat.backends.server.adapters.base import (
    CUDA_CONTEXT_BYTES,
    GENERATED_HEALTH_TIMEOUT_S,
    LISTEN_ARGUMENTS,
    EngineAdapter,
    find_main_weights,
)
from hotseat.backends.server.adapters.scripts import authenticated_serve
from hotseat.backends.server.adapters.transformers_library import INSTALL_REMEDY, check_architecture
from hotseat.config import ConfigError, ModelConfig, ServerConfig
from hotseat.discovery import DiscoveredModel, ModelKind
from hotseat.formats.command_line import CommandLine
from hotseat.formats.safetensors import read_tensor_infos

BASE_RAM_BYTES = 752 << 20  # of the process, with no model

_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_VISION_KEY_PATTERN = re.compile(rb'"(\w+_)?(vision|visual|image)(_\w+)?"\s*:')  # in a model's config.json


class TransformersAdapter(EngineAdapter):
    name = "transformers"
    programs: tuple[str, ...] = ("transformers",)
    starts_warm = True

    def estimate_device_bytes(self, command: CommandLine, is_ram_device: bool, total_device_bytes: int) -> int | None:
        files = find_main_weights(command)
        if not files or files[0].suffix != ".safetensors":
            return None
        element_bytes = _DTYPE_BYTES.get(command.get_value("--dtype") or "")
        total_bytes = BASE_RAM_BYTES if is_ram_device else CUDA_CONTEXT_BYTES
        for path in files:
            for tensor in read_tensor_infos(path).values():
                if element_bytes and tensor.dtype in ("F32", "F16", "BF16"):
                    total_bytes += math.prod(tensor.shape) * element_bytes
                else:
                    total_bytes += tensor.size_bytes
        return total_bytes

    def require_api_key(self, server: ServerConfig, api_key: str) -> ServerConfig:
        argv = (_find_interpreter(Path(server.argv[0])), authenticated_serve.__file__, *server.argv)
        return replace(server, argv=argv, env={**server.env, authenticated_serve.API_KEY_VARIABLE: api_key})

    def get_api_key(self, command: CommandLine) -> str:
        return command.env.get(authenticated_serve.API_KEY_VARIABLE, "")

    def ignores_images(self, command: CommandLine) -> bool:
        with suppress(OSError):
            if directory := command.find_model_path():
                is_gguf = directory.suffix == ".gguf"
                return is_gguf or not _VISION_KEY_PATTERN.search((directory / "config.json").read_bytes())
        return False

    def build_format_fields(self, schema: dict[str, Any] | None, is_chat: bool) -> None:
        """It accepts `response_format`, and ignores it."""


def find_transformers_program() -> str | None:
    """Search hotseat's own environment first: it has the extra installed, and need not be on PATH."""
    return shutil.which("transformers", path=sysconfig.get_path("scripts")) or shutil.which("transformers")


def build_transformers_model(model: DiscoveredModel) -> ModelConfig:
    if not (program := find_transformers_program()):
        raise ConfigError(f"transformers is not installed. {INSTALL_REMEDY}")
    if _is_in_own_environment(Path(program)):
        check_architecture(model.metadata)
    location = model.repository or str(model.path)
    server = build_offline_server((program, "serve", location, *LISTEN_ARGUMENTS))
    has_audio_input = any("audio" in key for key in model.metadata)
    kinds = (ModelKind.CHAT.value, ModelKind.TRANSCRIPTION.value) if has_audio_input else (ModelKind.CHAT.value,)
    # `transformers serve` accepts only the model name that it was started with.
    return ModelConfig(model.name, server, upstream_model_name=location, served_kinds=kinds)


def build_offline_server(argv: tuple[str, ...]) -> ServerConfig:
    """The files are already downloaded, and querying the hub again would slow every load."""
    return ServerConfig(argv, {"HF_HUB_OFFLINE": "1"}, health_timeout_s=GENERATED_HEALTH_TIMEOUT_S, is_private=True)


def _is_in_own_environment(program: Path) -> bool:
    return program.parent == Path(sysconfig.get_path("scripts"))


def _find_interpreter(program: Path) -> str:
    """Return the Python of the environment in which the console script `program` is installed."""
    if _is_in_own_environment(program):
        return sys.executable
    with suppress(OSError), program.open("rb") as script:
        if match := re.fullmatch(rb"#!(/\S*/python[\d.]*)\s*", script.readline(4096)):
            return os.fsdecode(match[1])
    return shutil.which("python", path=program.resolve().parent) or sys.executable
