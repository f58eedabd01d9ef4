"""Reads Ollama's store: `manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers, which are files in `blobs`."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hotseat.discovery.gguf_groups import read_gguf_file
from hotseat.discovery.model import DiscoveredModel, ScanResult, SkippedModel
from hotseat.discovery.traversal import walk_directories

_MEDIA_TYPE_PREFIX = "application/vnd.ollama.image."
_DIGEST_PATTERN = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MAX_MANIFEST_BYTES = 8 << 20
_USED_LAYER_TYPES = ("model", "projector", "draft", "adapter", "params", "system", "messages")


class _ManifestLayer(Struct, rename="camel"):
    media_type: str
    digest: str
    size: int = 0


class _OllamaManifest(Struct):
    layers: list[_ManifestLayer] | None = None


class _StoredMessage(Struct):
    role: str
    content: str = ""


def is_ollama_store(directory: Path) -> bool:
    return (directory / "manifests").is_dir() and (directory / "blobs").is_dir()


def scan_ollama_store(store: Path) -> ScanResult:
    result, manifests_directory = ScanResult(), store / "manifests"
    if not os.access(store, os.R_OK | os.X_OK):
        result.skipped.append(SkippedModel(str(store), "permission denied. Add your user to the group `ollama`"))
    if result.skipped or not manifests_directory.exists():
        return result
    for listing in walk_directories(manifests_directory, result):
        for path in listing.file_paths:
            parts = path.relative_to(manifests_directory).parts
            if len(parts) == 4 and not path.name.startswith(".") and path.is_file():
                name = _format_name(*parts)
                with result.skip_on_error(name):
                    result.models.append(_read_model(name, _read_layer_paths(path, store)))
    return result


def _format_name(host: str, namespace: str, model: str, tag: str) -> str:
    """Return the name that `ollama list` shows."""
    return f"{host}/{namespace}/{model}:{tag}".removeprefix("registry.ollama.ai/").removeprefix("library/")


def _decode_file[Schema](path: Path, schema: type[Schema]) -> Schema:
    try:
        with path.open("rb") as file:
            return msgspec.json.decode(file.read(_MAX_MANIFEST_BYTES), type=schema)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is damaged ({error}). Pull or create the model again with Ollama") from None


def _read_layer_paths(manifest_path: Path, store: Path) -> dict[str, list[Path]]:
    """Return the blobs by layer type. Raise OSError or ValueError if one is missing or incomplete."""
    layer_paths = defaultdict(list)
    for layer in _decode_file(manifest_path, _OllamaManifest).layers or ():
        if (layer_type := layer.media_type.removeprefix(_MEDIA_TYPE_PREFIX)) not in _USED_LAYER_TYPES:
            continue
        if not (match := _DIGEST_PATTERN.fullmatch(layer.digest)):
            raise ValueError(f"{manifest_path} has the invalid digest {layer.digest[:100]!r}")
        path = store / "blobs" / f"sha256-{match[1]}"
        if (size_bytes := path.stat().st_size) < layer.size:
            raise ValueError(f"{path} has only {size_bytes} of {layer.size} bytes. Pull the model again with Ollama")
        layer_paths[layer_type].append(path)
    return layer_paths


def _read_model(name: str, layer_paths: dict[str, list[Path]]) -> DiscoveredModel:
    if not layer_paths["model"]:
        raise ValueError("it has no GGUF weights, as it is a cloud, MLX or image model")
    parameters: dict[str, Any] = {}
    for path in layer_paths["params"]:
        parameters |= _decode_file(path, dict[str, Any])
    messages = [message for path in layer_paths["messages"] for message in _decode_file(path, list[_StoredMessage])]
    return replace(
        read_gguf_file(layer_paths["model"][0]).build_model(),
        name=name,
        aliases=(name.removesuffix(":latest"),) if name.endswith(":latest") else (),
        projector_path=next(iter(layer_paths["projector"]), None),
        draft_path=next(iter(layer_paths["draft"]), None),
        lora_paths=tuple(layer_paths["adapter"]),
        parameters=parameters,
        system_prompt="".join(path.read_text(encoding="utf-8") for path in layer_paths["system"][-1:]),
        initial_messages=tuple(map(msgspec.structs.asdict, messages)),
    )
