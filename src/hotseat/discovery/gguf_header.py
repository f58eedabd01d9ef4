"""Determines from a GGUF's header what the file is for."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from hotseat.discovery.gguf_names import DRAFT_PREFIXES, get_file_stem, list_shard_paths
from hotseat.discovery.model import DiscoveredModel, ModelFormat, ModelKind

_RANK_POOLING_TYPE = 4
_DRAFT_ARCHITECTURES = ("dflash", "dspark", "eagle3", "-assistant", "_assistant", "_mtp", "-draft")  # suffixes
_IMAGE_ARCHITECTURES = {"aura", "cosmos", "flux", "hidream", "hyvid", "ltxv", "lumina2", "qwen_image", "wan"}
_IMAGE_ARCHITECTURES |= {"sd1", "sd3", "sdxl", "t5encoder"}
_AUDIO_ARCHITECTURES = {"parakeet", "wavtokenizer-dec", "whisper"}
_OLLAMA_ARCHITECTURES = {"deepseekocr", "glm4moelite", "glmocr", "gptoss", "mllama", "olmo3", "qwen25vl"}


class GgufRole(StrEnum):
    MODEL = "a model"
    PROJECTOR = "a multimodal projector"
    DRAFT = "a draft model"
    LATER_SHARD = "a later shard of a model"
    AUXILIARY = "an importance matrix, a LoRA adapter or a control vector"


class GgufFile(NamedTuple):
    path: Path
    header: Mapping[str, Any]

    @property
    def architecture(self) -> str:
        return str(self.header.get("architecture", ""))

    def get_integer(self, key: str) -> int:
        """Return the header's value, or 0 if it is absent or has another type."""
        value = self.header.get(key)
        return value if isinstance(value, int) else 0

    @property
    def role(self) -> GgufRole:
        file_type, shard_paths = self.header.get("type"), list_shard_paths(self.path)
        if self.get_integer("split.no") or self.path != shard_paths[0]:
            return GgufRole.LATER_SHARD
        if self.architecture == "clip" or file_type in ("mmproj", "projector"):
            return GgufRole.PROJECTOR
        if file_type in ("imatrix", "adapter") or self.architecture == "controlvector":
            return GgufRole.AUXILIARY
        # A multi-token prediction head has its model's header, but the tensors of only one layer.
        has_few_tensors = len(shard_paths) == 1 and self.get_integer("tensor_count") < self.get_integer("block_count")
        is_prediction_head = has_few_tensors and self.get_integer("nextn_predict_layers")
        is_named_as_draft = self.path.name.startswith(DRAFT_PREFIXES)
        if is_prediction_head or is_named_as_draft or self.architecture.endswith(_DRAFT_ARCHITECTURES):
            return GgufRole.DRAFT
        return GgufRole.MODEL

    def build_model(self) -> DiscoveredModel:
        """Return the model, named by the file's stem. Raise ValueError if llama.cpp cannot serve it."""
        if self.role is not GgufRole.MODEL:
            raise ValueError(f"it is {self.role}, which cannot be served alone")
        if not self.architecture or self.architecture in _IMAGE_ARCHITECTURES | _AUDIO_ARCHITECTURES:
            raise ValueError(f"llama-server cannot serve its architecture, {self.architecture or 'which is unnamed'}")
        if self.architecture in _OLLAMA_ARCHITECTURES or "vision.block_count" in self.header:
            raise ValueError(
                "the file has a GGUF layout that only Ollama loads. Get a standard GGUF with `hotseat pull OWNER/REPO`"
            )
        name, kind = get_file_stem(self.path), self._detect_kind()
        return DiscoveredModel(name=name, path=self.path, format=ModelFormat.GGUF, kind=kind, metadata=self.header)

    def _detect_kind(self) -> ModelKind:
        pooling_type, is_encoder = self.get_integer("pooling_type"), self.header.get("attention.causal") is False
        # Converted BERT rerankers have no pooling type. Before a download, the list of tensors may not have been read.
        is_named_as_reranker = "rerank" in f"{self.path.name} {self.header.get('name')}".lower()
        has_classifier = self.header.get("has_classifier") or is_named_as_reranker
        if pooling_type == _RANK_POOLING_TYPE or (is_encoder and not pooling_type and has_classifier):
            return ModelKind.RERANKING
        return ModelKind.EMBEDDING if "pooling_type" in self.header or "bert" in self.architecture else ModelKind.CHAT
