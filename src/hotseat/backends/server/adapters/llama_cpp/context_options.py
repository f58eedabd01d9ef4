"""Reads the options that determine llama-server's context length, and whether it may adapt to the free memory."""

import re
from collections.abc import Mapping
from typing import Any

from hotseat.formats.command_line import CommandLine

FIT_TARGET_VARIABLE = "LLAMA_ARG_FIT_TARGET"
_CONTEXT_ALIGNMENT = 256
_LAST_POOLING_TYPE = 3

# llama-server's defaults.
_DEFAULT_SLOT_COUNT = 4
_DEFAULT_BATCH_SIZE = 512
_DEFAULT_FIT_CONTEXT_LENGTH = 4096
_DEFAULT_FIT_MARGIN_MIB = 1024
_FALSE_VALUES = ("off", "false", "disabled", "0")
_UNIFIED_FLAGS = {"-kvu": True, "--kv-unified": True, "-no-kvu": False, "--no-kv-unified": False}


def get_context_option(command: CommandLine) -> int | None:
    """Return the value of `-c`, which covers all slots. 0: the length that the model was trained with."""
    return command.get_integer("-c", "--ctx-size", variable="LLAMA_ARG_CTX_SIZE")


def get_parallel_count(command: CommandLine) -> int:
    return _get_parallel_option(command) or _DEFAULT_SLOT_COUNT


def get_stream_count(command: CommandLine) -> int:
    """Return the number of equal parts into which the context is divided. It is 1 if all slots share one cache."""
    flag = next((word for word in reversed(command.words) if word in _UNIFIED_FLAGS), None)
    variable_value = command.get_value(variable="LLAMA_ARG_KV_UNIFIED") or "0"
    is_unified = _UNIFIED_FLAGS[flag] if flag else variable_value not in _FALSE_VALUES
    return 1 if is_unified else _get_parallel_option(command) or 1


def get_batch_size(command: CommandLine) -> int:
    return command.get_integer("-ub", "--ubatch-size", variable="LLAMA_ARG_UBATCH") or _DEFAULT_BATCH_SIZE


def is_batch_limited(command: CommandLine, header: Mapping[str, Any]) -> bool:
    """Return whether the model must process a whole input in one batch."""
    is_pooled = command.has_flag("--embedding", "--embeddings", "--rerank", "--reranking")
    pools_last_token = header.get("pooling_type") == _LAST_POOLING_TYPE or command.get_value("--pooling") == "last"
    return header.get("attention.causal") is False or (is_pooled and not pools_last_token)


def is_fit_enabled(command: CommandLine) -> bool:
    return command.get_value("-fit", "--fit", variable="LLAMA_ARG_FIT") not in _FALSE_VALUES


def can_shrink_context(command: CommandLine) -> bool:
    return get_context_option(command) is None and is_fit_enabled(command)


def get_min_fit_length(command: CommandLine) -> int:
    """Return the context length of each stream below which `--fit` moves layers to the CPU instead."""
    return command.get_integer("-fitc", "--fit-ctx", variable="LLAMA_ARG_FIT_CTX") or _DEFAULT_FIT_CONTEXT_LENGTH


def get_fit_target(command: CommandLine) -> str | None:
    return command.get_value("-fitt", "--fit-target", variable=FIT_TARGET_VARIABLE)


def get_fit_margin_bytes(command: CommandLine) -> int:
    """Return the memory that `--fit` leaves free on the first device."""
    match = re.match(r"\d{1,9}", get_fit_target(command) or "")
    return (int(match[0]) if match else _DEFAULT_FIT_MARGIN_MIB) << 20


def get_total_context_length(command: CommandLine, trained_length: int) -> int:
    """Return the context length of all slots together, before `--fit` shrinks it."""
    return get_context_option(command) or trained_length * (get_stream_count(command) if is_fit_enabled(command) else 1)


def get_request_context_length(command: CommandLine, trained_length: int) -> int:
    """Return the context length of one request, before `--fit` shrinks it. `trained_length` is 0 if unknown."""
    stream_length = align_length(get_total_context_length(command, trained_length)) // get_stream_count(command)
    return min(align_length(stream_length), trained_length) if trained_length else align_length(stream_length)


def _get_parallel_option(command: CommandLine) -> int:
    return max(0, command.get_integer("-np", "--parallel", variable="LLAMA_ARG_N_PARALLEL") or 0)


def align_length(length: int) -> int:
    return -(-length // _CONTEXT_ALIGNMENT) * _CONTEXT_ALIGNMENT
