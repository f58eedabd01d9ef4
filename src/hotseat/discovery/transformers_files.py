"""Recognizes a model in the layout of the transformers library, and determines its kind."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from hotseat.discovery.model import DiscoveredModel, ModelFormat, ModelKind
from hotseat.discovery.sentence_transformers_files import FileReader, read_declared_kind

CONFIG_FILE_NAME = "config.json"

_SPEECH_SUFFIXES = ("ForCTC", "ForRNNT", "ForTDT", "ForSpeechSeq2Seq", "SpeechEncoderDecoderModel")
_SPEECH_MODEL_TYPES = ("whisper", "moonshine", "speech_to_text")
_AUDIO_KEYS = ("sampling_rate", "conv_stride", "num_mel_bins")  # such a model has a vocabulary, but embeds no text
_INDEX_FILE_NAMES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")


class _WeightIndex(msgspec.Struct):
    weight_map: dict[str, str]


def is_transformers_model(file_names: Collection[str]) -> bool:
    return CONFIG_FILE_NAME in file_names and any(name.endswith((".safetensors", ".bin")) for name in file_names)


def read_transformers_model(name: str, directory: Path, file_names: Collection[str]) -> DiscoveredModel:
    """Raise OSError or ValueError if the model is unreadable, incomplete or of an unsupported kind."""
    model = parse_transformers_model(
        name, directory, lambda file_name: (directory / file_name).read_bytes(), file_names
    )
    indexes = [
        msgspec.json.decode((directory / index_name).read_bytes(), type=_WeightIndex)
        for index_name in _INDEX_FILE_NAMES
        if index_name in file_names
    ]
    missing_names = [set(index.weight_map.values()).difference(file_names) for index in indexes]
    if indexes and all(missing_names) and "model.safetensors" not in file_names:
        raise ValueError(f"its shard {min(missing_names[0])} is missing. Download it again")
    return model


def parse_transformers_model(
    name: str, directory: Path, read_file: FileReader, file_names: Collection[str]
) -> DiscoveredModel:
    config_json = read_file(CONFIG_FILE_NAME)
    try:
        config = dict(json.loads(config_json))  # unlike msgspec, it accepts the Infinity in some configurations
    except (ValueError, TypeError):
        raise ValueError(f"its {CONFIG_FILE_NAME} is damaged. Download it again") from None
    kind = _detect_kind(config, file_names, read_declared_kind(read_file, file_names))
    return DiscoveredModel(name=name, path=directory, format=ModelFormat.TRANSFORMERS, kind=kind, metadata=config)


def _detect_kind(config: dict[str, Any], file_names: Collection[str], declared_kind: ModelKind | None) -> ModelKind:
    architectures, labels = config.get("architectures"), config.get("id2label")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    if isinstance(config.get("quantization"), dict) and "bits" in config["quantization"]:
        raise ValueError("it is quantized for MLX, which hotseat does not run. Use a GGUF of the model")
    if declared_kind:
        return declared_kind
    is_speech_type = config.get("model_type") in _SPEECH_MODEL_TYPES and not architecture.endswith("Classification")
    if is_speech_type or architecture.endswith(_SPEECH_SUFFIXES):
        return ModelKind.TRANSCRIPTION
    if architecture.endswith("ForSequenceClassification") and isinstance(labels, dict) and len(labels) == 1:
        return ModelKind.RERANKING
    if "modules.json" in file_names or "sentence_bert_config.json" in file_names:
        return ModelKind.EMBEDDING
    if architecture.endswith(("ForCausalLM", "LMHeadModel")) or (not architecture and "model_type" in config):
        return ModelKind.CHAT
    if architecture.endswith("ForConditionalGeneration") and not config.get("is_encoder_decoder"):
        return ModelKind.CHAT
    is_text_model = "vocab_size" in config and config.keys().isdisjoint(_AUDIO_KEYS)
    if architecture.endswith("Model") and is_text_model and not config.get("is_encoder_decoder"):
        return ModelKind.EMBEDDING
    raise ValueError(
        f"its architecture, {architecture[:100] or 'which is unnamed'}, "
        "is not one for chat, embedding, reranking or speech-to-text"
    )
