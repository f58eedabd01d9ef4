"""Size estimates and device counts, from command lines and model headers."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotseat.backends.server.adapters.transformers import BASE_RAM_BYTES
from hotseat.backends.server.inspection import estimate_device_bytes, inspect_command
from hotseat.formats.command_line import CommandLine

MIB = 1 << 20


def write_gguf(path, architecture="llama", **extra_keys):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, architecture)
    keys = {"block_count": 32, "context_length": 8192, "embedding_length": 4096, "feed_forward_length": 14336}
    keys |= {"attention.head_count": 32, "attention.head_count_kv": 8, **extra_keys}
    writer.add_array("tokenizer.ggml.merges", ["a b"] * 5000)
    for key, value in keys.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_token_list(["a"] * 5000)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def estimate_mib(*argv, is_ram_device=True, **env):
    size_bytes = estimate_device_bytes(CommandLine(list(map(str, argv)), env), is_ram_device)
    return size_bytes and round(size_bytes / MIB)


def test_kv_cache_size_depends_on_command_line(tmp_path):
    """Llama 3 8B's shape, whose cache takes 128 KiB per token."""
    llama = ("llama-server", "-m", write_gguf(tmp_path / "m.gguf"))
    base_mib = estimate_mib(*llama, "-c", 256) - 32
    assert estimate_mib(*llama) - base_mib == 1024
    assert estimate_mib(*llama, "--ctx-size=32768") - base_mib == 4096
    assert estimate_mib(*llama, LLAMA_ARG_CTX_SIZE="2048") - base_mib == 256
    assert estimate_mib(*llama, "-ctk", "q8_0", "-ctv", "q4_0") - base_mib == 272 + 144
    assert estimate_mib("sh", "-c", f"exec llama-server -m '{llama[2]}' -c 2048") - base_mib == 256
    assert estimate_mib(*llama, is_ram_device=False) - estimate_mib(*llama, "-ngl", 0, is_ram_device=False) == 1024


def test_unspecified_context_length_shrinks_to_fit_gpu(tmp_path):
    argv = ["llama-server", "-m", str(write_gguf(tmp_path / "m.gguf", context_length=131072))]
    assert estimate_device_bytes(CommandLine(argv, {}), False, 8192 * MIB) == 7168 * MIB
    assert estimate_device_bytes(CommandLine([*argv, "-c", "131072"], {}), False, 8192 * MIB) > 16384 * MIB


@pytest.mark.parametrize(
    "architecture, keys, cache_mib",
    [
        ("jamba", {"attention.head_count_kv": [0, 8] * 16}, 512),
        ("gemma2", {"attention.sliding_window": 384}, 512 + 128),
        ("qwen3", {"attention.key_length": 256, "attention.value_length": 256}, 2048),
    ],
)
def test_kv_cache_size_is_computed_per_layer(tmp_path, architecture, keys, cache_mib):
    plain_mib = estimate_mib("llama-server", "-m", write_gguf(tmp_path / "default.gguf"))
    assert (
        estimate_mib("llama-server", "-m", write_gguf(tmp_path / "m.gguf", architecture, **keys)) - plain_mib
        == cache_mib - 1024
    )


def test_shards_and_projector_are_counted(tmp_path):
    first_shard = write_gguf(tmp_path / "m-00001-of-00002.gguf")
    first_shard_mib = estimate_mib("llama-server", "-m", first_shard)
    for name in ("m-00002-of-00002.gguf", "mmproj.gguf"):
        (tmp_path / name).write_bytes(bytes(2 * MIB))
    assert estimate_mib("llama-server", "--mmproj", tmp_path / "mmproj.gguf", "-m", first_shard) == first_shard_mib + 4


def test_safetensors_are_sized_by_their_headers(tmp_path):
    tensor = {"dtype": "BF16", "shape": [1024, 1024, 50], "data_offsets": [0, 100 * MIB]}
    header = json.dumps({"__metadata__": {"format": "pt"}, "w": tensor}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert estimate_mib("transformers", "serve", tmp_path) == BASE_RAM_BYTES // MIB + 100
    assert estimate_mib("transformers", "serve", tmp_path, "--dtype", "float32") == BASE_RAM_BYTES // MIB + 200
    assert estimate_mib("vllm", "serve", tmp_path) is None
    assert estimate_mib("docker", "run", "vllm/vllm-openai:latest", "--model", tmp_path) is None


def test_deeply_nested_safetensors_header_is_rejected(tmp_path):
    header = b'{"w": {"x": %s%s}}' % (b"[" * 2000, b"]" * 2000)
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert estimate_mib("transformers", "serve", tmp_path) is None


@settings(deadline=None)
@given(offset=st.integers(0, 400), replacement=st.binary(max_size=8), is_after_tokenizer=st.booleans())
def test_corrupt_header_never_raises(tmp_path_factory, offset, replacement, is_after_tokenizer):
    path = tmp_path_factory.getbasetemp() / "intact.gguf"
    data = (path if path.exists() else write_gguf(path)).read_bytes()
    offset = data.index(b"llama.block_count") + offset if is_after_tokenizer else offset
    path.with_name("corrupt.gguf").write_bytes(
        data[:offset] + (replacement and replacement + data[offset + len(replacement) :])
    )
    size_mib = estimate_mib("llama-server", "-m", path.with_name("corrupt.gguf"))
    assert size_mib is None or size_mib > 0


def test_command_may_request_several_gpus():
    commands = ["vllm serve m -tp 2 --pipeline-parallel-size=2", "llama-server -ts 3,1", "llama-server"]
    assert [inspect_command(CommandLine(command.split(), {}), {}).device_count for command in commands] == [4, 2, 1]
