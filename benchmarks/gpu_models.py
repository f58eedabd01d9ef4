"""Writes Llama-architecture models with random weights, and builds the commands that serve them."""

import json
import math
import sys
from functools import cache
from typing import NamedTuple

import gguf
import numpy
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.gguf import GGUF_TENSOR_NAMES

CONTEXT_LENGTH = 32768
RANDOM_BLOCK_COUNT = 65521  # a prime, so that the repeated sequence aligns with no matrix row
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


class Architecture(NamedTuple):
    """The fields have the names of transformers' LlamaConfig."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool


# The dimensions of Llama 3.2 1B, Llama 3.2 3B and Llama 3.1 8B.
ARCHITECTURES = {
    "1B": Architecture(2048, 8192, 16, 32, 8, 128256, True),
    "3B": Architecture(3072, 8192, 28, 24, 8, 128256, True),
    "8B": Architecture(4096, 14336, 32, 32, 8, 128256, False),
}


def list_tensor_shapes(architecture):
    width, feed_forward_width = architecture.hidden_size, architecture.intermediate_size
    key_width = width // architecture.num_attention_heads * architecture.num_key_value_heads
    layer_shapes = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (key_width, width),
        "self_attn.v_proj": (key_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (feed_forward_width, width),
        "mlp.up_proj": (feed_forward_width, width),
        "mlp.down_proj": (width, feed_forward_width),
    }
    shapes = {"model.embed_tokens": (architecture.vocab_size, width), "model.norm": (width,)}
    for index in range(architecture.num_hidden_layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer_shapes.items()}
    if not architecture.tie_word_embeddings:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    return {f"{name}.weight": shape for name, shape in shapes.items()}


@cache
def generate_matrix(shape, tensor_type):
    """Repeat one quantized random sequence, since quantizing billions of values takes minutes."""
    values = numpy.random.default_rng(0).normal(0, 0.02, (RANDOM_BLOCK_COUNT, 32)).astype(numpy.float32)
    blocks = gguf.quantize(values, tensor_type)
    return numpy.resize(blocks, (math.prod(shape) // 32, blocks.shape[1])).reshape(shape[0], -1)


def write_gguf(directory, size, quantization):
    """Return the path of a model with `ARCHITECTURES[size]`. `quantization` is F16, Q8_0 or Q4_0."""
    architecture, path = ARCHITECTURES[size], directory / f"{size}-{quantization}.gguf"
    if path.exists():
        return path
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(architecture.num_hidden_layers)
    writer.add_context_length(CONTEXT_LENGTH)
    writer.add_embedding_length(architecture.hidden_size)
    writer.add_feed_forward_length(architecture.intermediate_size)
    writer.add_head_count(architecture.num_attention_heads)
    writer.add_head_count_kv(architecture.num_key_value_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    token_types = dict.fromkeys(SPECIAL_TOKENS, gguf.TokenType.CONTROL)
    token_types |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    token_types |= {f"t{index}": gguf.TokenType.NORMAL for index in range(len(token_types), architecture.vocab_size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(token_types))
    writer.add_token_types(list(token_types.values()))
    writer.add_chat_template(CHAT_TEMPLATE)
    tensor_type = gguf.GGMLQuantizationType[quantization]
    for name, shape in list_tensor_shapes(architecture).items():
        for transformers_name, gguf_name in (GGUF_TENSOR_NAMES | {"lm_head": "output"}).items():
            name = name.replace(transformers_name, gguf_name)
        if len(shape) == 1:
            writer.add_tensor(name, numpy.ones(shape, numpy.float32))
        else:
            writer.add_tensor(name, generate_matrix(shape, tensor_type), raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_transformers_model(directory, size):
    """Return the directory of a float16 model with `ARCHITECTURES[size]`."""
    architecture, path = ARCHITECTURES[size], directory / size
    if path.exists():
        return path
    path.mkdir()
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "float16"}
    config |= {"max_position_embeddings": CONTEXT_LENGTH, **architecture._asdict()}
    (path / "config.json").write_text(json.dumps(config))
    tokens = [*SPECIAL_TOKENS, *(f"t{index}" for index in range(len(SPECIAL_TOKENS), architecture.vocab_size))]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "TokenizersBackend", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    (path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    tensors = {
        name: generate_matrix(shape, gguf.GGMLQuantizationType.F16) if shape[1:] else numpy.ones(shape, numpy.float16)
        for name, shape in list_tensor_shapes(architecture).items()
    }
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return path


def build_command(model_path, port, flags=""):
    """Return the command line of llama-server for a GGUF, and of `transformers serve` for a directory."""
    if model_path.suffix == ".gguf":
        program = ["llama-server", "-m"]
    else:
        program = [sys.executable, "-m", "transformers.cli.transformers", "serve"]
    return [*program, str(model_path), *flags.split(), "--host", "127.0.0.1", "--port", str(port)]


def request_completion(client, model_name, word_count=1):
    """Return 8 greedily decoded tokens. A word is 1 token for transformers, and 5 for llama-server."""
    messages = [{"role": "user", "content": " ".join(["t7"] * word_count)}]
    body = {"model": model_name, "messages": messages, "max_tokens": 8, "temperature": 0}
    response = client.post("/v1/chat/completions", json=body)
    assert response.is_success, f"{model_name} returned {response.status_code}: {response.text}"
    return response.json()["choices"][0]["message"]["content"]
