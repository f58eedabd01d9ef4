"""Reads the options with which llama-server selects GPUs. Their indices count the GPUs that it can see."""

import re

from hotseat.formats.command_line import CommandLine

_CUDA_DEVICE_PATTERN = re.compile(r"CUDA(\d{1,3})", re.IGNORECASE)


def list_gpu_indices(command: CommandLine) -> tuple[int, ...]:
    """Return the GPUs that the command names, or nothing if it uses whichever it sees."""
    indices = _list_cuda_indices(command, "-dev", "--device", variable="LLAMA_ARG_DEVICE")
    main_index = _get_main_index(command)
    if main_index is not None and command.get_value("-sm", "--split-mode", variable="LLAMA_ARG_SPLIT_MODE") == "none":
        indices = indices[main_index : main_index + 1] or [main_index]
    if indices:
        indices += _list_cuda_indices(command, "-devd", "--device-draft", "--spec-draft-device")
    return tuple(sorted(set(indices)))


def count_gpus(command: CommandLine) -> int:
    if indices := list_gpu_indices(command):
        return len(indices)
    split = command.get_value("-ts", "--tensor-split", variable="LLAMA_ARG_TENSOR_SPLIT") or ""
    draft_indices = _list_cuda_indices(command, "-devd", "--device-draft", "--spec-draft-device")
    return max(len(re.split("[,/]+", split)), max([_get_main_index(command) or 0, *draft_indices]) + 1)


def _get_main_index(command: CommandLine) -> int | None:
    index = command.get_integer("-mg", "--main-gpu", variable="LLAMA_ARG_MAIN_GPU")
    return None if index is None or index < 0 else index


def _list_cuda_indices(command: CommandLine, *flags: str, variable: str = "") -> list[int]:
    return list(map(int, _CUDA_DEVICE_PATTERN.findall(command.get_value(*flags, variable=variable) or "")))
