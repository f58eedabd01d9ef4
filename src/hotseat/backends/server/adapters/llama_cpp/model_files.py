"""Converts a discovered model's files, kind and parameters to llama-server's arguments."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from hotseat.config.router.options import LlamaArguments, load_known_options
from hotseat.discovery import DiscoveredModel, ModelKind

_MAX_EMBEDDING_BATCH_SIZE = 2048
_KIND_FLAGS = {ModelKind.EMBEDDING: "--embeddings", ModelKind.RERANKING: "--reranking"}
# By the name of Ollama's parameter. Those that describe a machine, such as `num_gpu`, are not applied.
# `num_ctx` is not a flag, so that a request can exceed it: see `ServerModel.get_default_context_length`.
_PARAMETER_FLAGS = {
    "num_predict": "--n-predict",
    "num_keep": "--keep",
    "temperature": "--temp",
    "top_k": "--top-k",
    "top_p": "--top-p",
    "min_p": "--min-p",
    "typical_p": "--typical",
    "repeat_last_n": "--repeat-last-n",
    "repeat_penalty": "--repeat-penalty",
    "presence_penalty": "--presence-penalty",
    "frequency_penalty": "--frequency-penalty",
    "mirostat": "--mirostat",
    "mirostat_tau": "--mirostat-ent",
    "mirostat_eta": "--mirostat-lr",
    "seed": "--seed",
}


def build_file_arguments(model: DiscoveredModel) -> LlamaArguments:
    values = {
        "--model": model.path,
        "--mmproj": model.projector_path,
        "--model-draft": model.draft_path,
        "--lora": ",".join(map(str, model.lora_paths)),
    }
    return _index_arguments({flag: (flag, str(value)) for flag, value in values.items() if value})


def build_default_arguments(model: DiscoveredModel) -> LlamaArguments:
    words_by_flag = _convert_parameters(model.parameters)
    if flag := _KIND_FLAGS.get(model.kind):
        # A model with pooling must process a whole input in one batch.
        context_length = model.metadata.get("context_length")
        is_short = isinstance(context_length, int) and 0 < context_length < _MAX_EMBEDDING_BATCH_SIZE
        batch_size = context_length if is_short else _MAX_EMBEDDING_BATCH_SIZE
        words_by_flag |= {flag: (flag,), "--ubatch-size": ("--ubatch-size", str(batch_size))}
    return _index_arguments(words_by_flag)


def _convert_parameters(parameters: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    words_by_flag: dict[str, tuple[str, ...]] = {
        flag: (flag, str(parameters[name]))
        for name, flag in _PARAMETER_FLAGS.items()
        if type(parameters.get(name)) in (int, float)
    }
    if isinstance(stop_strings := parameters.get("stop"), list) and stop_strings:
        # llama-server interprets escape sequences in these values.
        pairs = (("--reverse-prompt", str(text).replace("\\", "\\\\").replace("\0", "")) for text in stop_strings)
        words_by_flag["--reverse-prompt"] = tuple(chain.from_iterable(pairs))
    return words_by_flag


def _index_arguments(words_by_flag: Mapping[str, tuple[str, ...]]) -> LlamaArguments:
    return {load_known_options()[flag.lstrip("-")].name: words for flag, words in words_by_flag.items()}
