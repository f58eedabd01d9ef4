"""Estimates llama-server's memory usage from its command line and the GGUF header, until it has been measured."""

from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from hotseat.backends.server.adapters.base import CUDA_CONTEXT_BYTES, find_main_weights
from hotseat.backends.server.adapters.llama_cpp import context_options
from hotseat.formats.command_line import CommandLine
from hotseat.formats.gguf import read_hyperparameters

_BASE_RAM_BYTES = 56 << 20  # of the process, with no model
_KV_CACHE_BITS = {"f32": 32, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}
# One layer in each period attends to the whole context, and the others to a sliding window.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "cohere2": 4, "gpt-oss": 2, "exaone4": 4, "olmo2": 4}
_MAX_LAYER_COUNT = 4096

_TENSOR_OVERRIDE_FLAGS = ("-ot", "--override-tensor", "-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe")

type Hyperparameters = dict[str, Any]


class _KvCacheShape(NamedTuple):
    full_bytes_per_token: float = 0  # of the layers that attend to the whole context
    window_bytes_per_token: float = 0
    max_window_cell_count: int = 0

    def estimate_bytes(self, total_length: int) -> float:
        window_cell_count = context_options.align_length(min(total_length, self.max_window_cell_count))
        full_cell_count = context_options.align_length(total_length)
        return self.full_bytes_per_token * full_cell_count + self.window_bytes_per_token * window_cell_count


class GgufSizes(Struct, frozen=True, kw_only=True):
    """Implements `ContextSizes`."""

    max_length: int
    sharing_slot_count: int
    stream_count: int
    batch_size: int
    is_batch_limited: bool  # a whole input must fit in one batch, so the batch grows with the context
    base_bytes: int  # the process and the weights
    cache: _KvCacheShape
    activation_bytes_per_token: int  # of a batch
    includes_weights: bool = True
    cache_fraction: float = 1  # the part of the KV cache that is on the device
    mask_element_bytes: int = 0
    logit_bytes: int = 0

    @property
    def default_length(self) -> int | None:
        return self.batch_size if self.is_batch_limited else None

    def build_arguments(self, context_length: int) -> tuple[str, ...]:
        flags = ("--batch-size", "--ubatch-size") if self._get_batch_size(context_length) > self.batch_size else ()
        batch_arguments = (word for flag in flags for word in (flag, str(context_length)))
        return "--ctx-size", str(context_length * self.stream_count), *batch_arguments

    def estimate_bytes(self, context_length: int) -> int:
        return self.estimate_total_bytes(context_length * self.stream_count, self._get_batch_size(context_length))

    def estimate_total_bytes(self, total_length: int, batch_size: int) -> int:
        batch_bytes = batch_size * (self.activation_bytes_per_token + self.mask_element_bytes * total_length)
        cache_bytes = self.cache_fraction * self.cache.estimate_bytes(total_length)
        return int(self.base_bytes + cache_bytes + max(batch_bytes, self.logit_bytes))

    def _get_batch_size(self, context_length: int) -> int:
        return max(self.batch_size, context_length) if self.is_batch_limited else self.batch_size


def estimate_gguf_bytes(command: CommandLine, is_ram_device: bool, total_device_bytes: int) -> int | None:
    sizes = read_gguf_sizes(command, is_ram_device)
    if not (sizes and sizes.includes_weights):
        return None
    total_length = context_options.get_total_context_length(command, sizes.max_length)
    size_bytes = sizes.estimate_total_bytes(total_length, sizes.batch_size)
    if is_ram_device or not context_options.can_shrink_context(command):
        return size_bytes
    min_length = context_options.get_min_fit_length(command) * sizes.stream_count
    min_bytes = sizes.estimate_total_bytes(min_length, sizes.batch_size)
    return min(size_bytes, max(total_device_bytes - context_options.get_fit_margin_bytes(command), min_bytes))


def read_gguf_sizes(command: CommandLine, is_ram_device: bool) -> GgufSizes | None:
    """Return None unless the command's model is a GGUF on this machine."""
    files = find_main_weights(command)
    if not files or files[0].suffix == ".safetensors":
        return None
    header, batch_size = read_hyperparameters(files[0]), context_options.get_batch_size(command)
    stream_count = context_options.get_stream_count(command)
    activation_width = 3 * max(_get_per_layer(header, "feed_forward_length", 0)) + 8 * header["embedding_length"]
    is_encoder = header.get("attention.causal") is False  # it has no KV cache
    sizes = GgufSizes(
        max_length=int(header["context_length"]),
        sharing_slot_count=context_options.get_parallel_count(command) // stream_count,
        stream_count=stream_count,
        batch_size=batch_size,
        is_batch_limited=context_options.is_batch_limited(command, header),
        base_bytes=_BASE_RAM_BYTES + _sum_file_bytes(files),
        cache=_KvCacheShape() if is_encoder else _compute_cache_shape(command, header, batch_size),
        activation_bytes_per_token=4 * activation_width,
    )
    if is_ram_device:
        return sizes

    includes_weights = not command.has_flag(*_TENSOR_OVERRIDE_FLAGS)
    layer_count = command.get_integer("-ngl", "--gpu-layers", "--n-gpu-layers", variable="LLAMA_ARG_N_GPU_LAYERS")
    gpu_fraction = 1 if layer_count is None or layer_count < 0 else min(1, layer_count / (header["block_count"] + 1))
    # In RAM the untouched part of a buffer costs nothing. On a GPU, a whole batch's logits and mask are allocated.
    return replace(
        sizes,
        includes_weights=includes_weights,
        base_bytes=CUDA_CONTEXT_BYTES + (int(gpu_fraction * _sum_file_bytes(files)) if includes_weights else 0),
        cache_fraction=0 if command.has_flag("-nkvo", "--no-kv-offload") else gpu_fraction,
        mask_element_bytes=6,
        logit_bytes=4 * batch_size * header.get("vocab_size", 0),
    )


def _sum_file_bytes(files: list[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def _compute_cache_shape(command: CommandLine, header: Hyperparameters, batch_size: int) -> _KvCacheShape:
    key_type = command.get_value("-ctk", "--cache-type-k", variable="LLAMA_ARG_CACHE_TYPE_K") or ""
    value_type = command.get_value("-ctv", "--cache-type-v", variable="LLAMA_ARG_CACHE_TYPE_V") or ""
    head_count = max(_get_per_layer(header, "attention.head_count", 0))
    head_width = header["embedding_length"] // head_count if head_count else 0
    head_bits = header.get("attention.key_length", head_width) * _KV_CACHE_BITS.get(key_type, 16)
    if "attention.key_length_mla" not in header:  # latent attention derives values from keys
        head_bits += header.get("attention.value_length", head_width) * _KV_CACHE_BITS.get(value_type, 16)

    window_length = 0 if command.has_flag("--swa-full") else header.get("attention.sliding_window", 0)
    pattern = header.get("attention.sliding_window_pattern", _WINDOW_PERIODS.get(header["architecture"], 1))
    full_head_count = window_head_count = 0
    for layer, kv_head_count in enumerate(_get_per_layer(header, "attention.head_count_kv", head_count)):
        if (layer + 1) % header.get("full_attention_interval", 1):  # a recurrent layer, whose state is small
            continue
        if window_length and (pattern[layer] if isinstance(pattern, list) else (layer + 1) % pattern):
            window_head_count += kv_head_count
        else:
            full_head_count += kv_head_count
    max_window_cell_count = window_length * context_options.get_parallel_count(command) + batch_size
    return _KvCacheShape(full_head_count * head_bits / 8, window_head_count * head_bits / 8, max_window_cell_count)


def _get_per_layer(header: Hyperparameters, key: str, default: int) -> list[int]:
    value = header.get(key, default)
    return value if isinstance(value, list) else [value] * min(header["block_count"], _MAX_LAYER_COUNT)
