"""Writes GGUF headers, and the stores that hold them, with no weights."""

import hashlib
import json
import struct


def encode_gguf(architecture="llama", tensor_count=300, **keys):
    """Return a GGUF header. In `keys`, `__` stands for a dot, and `general.` or the architecture is prefixed."""
    metadata = {"general.architecture": architecture} if architecture else {}
    for key, value in keys.items():
        key = key.replace("__", ".")
        prefix = "general." if key in ("name", "type") else f"{architecture}."
        metadata[key if key.startswith(("split.", "tokenizer.")) else prefix + key] = value
    # Ollama sorts the keys too.
    entries = (encode_string(key) + encode_value(value) for key, value in sorted(metadata.items()))
    return struct.pack("<4sIQQ", b"GGUF", 3, tensor_count, len(metadata)) + b"".join(entries)


def encode_string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def encode_value(value):
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(encode_string, value))
    if isinstance(value, str):
        return struct.pack("<I", 8) + encode_string(value)
    return struct.pack("<I?", 7, value) if isinstance(value, bool) else struct.pack("<II", 4, value)


MODEL = encode_gguf()
PROJECTOR = encode_gguf("clip")
CHAT_CONFIG = json.dumps({"architectures": ["LlamaForCausalLM"]}).encode()


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def write_ollama_model(store, manifest_name, **layers):
    """Write `registry.ollama.ai/MANIFEST_NAME`, and return the path of each layer's blob."""
    paths, entries = {}, []
    for layer_type, content in layers.items():
        digest = hashlib.sha256(content).hexdigest()
        paths[layer_type] = store / f"blobs/sha256-{digest}"
        if not paths[layer_type].exists():
            write_files(store, {f"blobs/sha256-{digest}": content})
        media_type = f"application/vnd.ollama.image.{layer_type}"
        entries.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)})
    write_files(store, {f"manifests/registry.ollama.ai/{manifest_name}": json.dumps({"layers": entries}).encode()})
    return paths


def write_hub_snapshot(cache, repository, contents, commit="a" * 40):
    directory = cache / f"models--{repository.replace('/', '--')}"
    write_files(directory, {"refs/main": commit.encode()})
    return write_files(directory / "snapshots" / commit, contents)


def build_store_environment(home):
    """Return the variables with which every store is searched, but only under `home`."""
    return {
        "HOME": str(home),
        "HOTSEAT_STORES": "",
        "OLLAMA_MODELS": f"{home}/ollama",
        "HF_HUB_CACHE": f"{home}/hub",
        "LLAMA_CACHE": f"{home}/llama",
    }
