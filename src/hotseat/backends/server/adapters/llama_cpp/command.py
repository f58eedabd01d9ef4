"""The llama-server commands that hotseat writes."""

import shutil
from collections.abc import Iterable

from hotseat.backends.server.adapters.base import GENERATED_HEALTH_TIMEOUT_S, LISTEN_ARGUMENTS
from hotseat.backends.server.adapters.llama_cpp.model_files import build_default_arguments, build_file_arguments
from hotseat.config import ConfigError, ModelConfig, ServerConfig
from hotseat.config.router.models import build_llama_model
from hotseat.config.router.options import LLAMA_SERVER, LlamaArguments
from hotseat.discovery import DiscoveredModel

LLAMA_PROGRAMS = (LLAMA_SERVER, "llama serve", "llama server")


def build_llama_server(model_id: str, arguments: Iterable[str]) -> ServerConfig:
    argv = (LLAMA_SERVER, *arguments, "--alias", model_id, *LISTEN_ARGUMENTS)
    return ServerConfig(argv, health_timeout_s=GENERATED_HEALTH_TIMEOUT_S, saves_slots=True, is_private=True)


def build_gguf_model(model: DiscoveredModel, llama_arguments: LlamaArguments) -> ModelConfig:
    if not shutil.which(LLAMA_SERVER):
        raise ConfigError(
            f"a GGUF model needs {LLAMA_SERVER}, which is not on PATH. Install llama.cpp, "
            "for example with `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`."
        )
    arguments = build_file_arguments(model) | build_default_arguments(model) | llama_arguments
    return build_llama_model(model.name, arguments, build_llama_server)
