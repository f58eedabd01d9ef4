"""A real GGUF for tests and benchmarks: SmolLM2-135M-Instruct, converted once and kept in the user's cache."""

import json
import os
import shutil
from pathlib import Path

import platformdirs
import pytest

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
GGUF_TENSOR_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}

needs_llama_server = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")


def get_smollm_path(weight_type="f16", repository=REPOSITORY):
    """Return the path of the model, with weights of type `weight_type`: f16, q8_0 or q4_0."""
    path = platformdirs.user_cache_path("hotseat-tests") / f"{repository.partition('/')[2]}-{weight_type}.gguf"
    if not path.exists():
        from filelock import FileLock
        from huggingface_hub import snapshot_download

        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                try:
                    directory = Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))
                except OSError as error:
                    pytest.skip(f"{repository} cannot be downloaded: {error}")
                temp_path = path.with_suffix(f".{os.getpid()}")
                convert_to_gguf(directory, temp_path, weight_type)
                temp_path.replace(path)
    return path


def convert_to_gguf(directory, path, weight_type):
    import gguf

    config = json.loads((directory / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((directory / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    special_tokens = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special_tokens else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(
        [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((directory / "tokenizer_config.json").read_text())["chat_template"])

    for name, weights in read_bfloat16_tensors(directory / "model.safetensors"):
        for hub_name, gguf_name in GGUF_TENSOR_NAMES.items():
            name = name.replace(hub_name, gguf_name)
        for marker, key in (("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads")):
            if marker in name:  # llama.cpp expects the two rotary halves of each head interleaved
                weights = weights.reshape(config[key], 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        stored_type = gguf.GGMLQuantizationType[weight_type.upper() if weights.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(weights, stored_type), raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_bfloat16_tensors(path):
    """Yield each tensor's name and its values as float32, without torch."""
    import numpy

    data = numpy.memmap(path, mode="r")
    start = 8 + int.from_bytes(bytes(data[:8]), "little")
    for name, tensor in json.loads(bytes(data[8:start])).items():
        if name != "__metadata__":
            begin, end = tensor["data_offsets"]
            high_bits = numpy.asarray(data[start + begin : start + end]).view("<u2")
            yield name, (high_bits.astype("<u4") << 16).view("<f4").reshape(tensor["shape"])
