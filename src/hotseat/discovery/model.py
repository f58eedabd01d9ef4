"""What a scan reports about a model, whichever engine will serve it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct


class ModelFormat(StrEnum):
    GGUF = "GGUF"
    TRANSFORMERS = "transformers"


class ModelKind(StrEnum):
    CHAT = "chat"
    EMBEDDING = "embedding"
    RERANKING = "reranking"
    TRANSCRIPTION = "speech-to-text"


class DiscoveredModel(Struct, frozen=True, kw_only=True):
    name: str
    path: Path  # a GGUF file or its first shard, or a transformers directory
    format: ModelFormat
    kind: ModelKind
    aliases: tuple[str, ...] = ()  # optional: one that another model has is dropped
    metadata: Mapping[str, Any] = {}  # the GGUF's hyperparameters, or config.json
    repository: str | None = None  # the Hugging Face id under which transformers finds `path` offline
    projector_path: Path | None = None
    draft_path: Path | None = None
    lora_paths: tuple[Path, ...] = ()
    parameters: Mapping[str, Any] = {}  # defaults, by the names of Ollama's PARAMETER instruction
    system_prompt: str = ""
    initial_messages: tuple[Mapping[str, str], ...] = ()  # they precede every conversation

    def __post_init__(self) -> None:
        if re.search(r"[\x00-\x1f\ud800-\udfff]", f"{self.name}{self.path}"):
            raise ValueError("its path has a control character or is not valid UTF-8. Rename it")


class SkippedModel(NamedTuple):
    name: str  # or its path, if it has no name yet
    reason: str


class ScanResult(Struct):
    models: list[DiscoveredModel] = []
    skipped: list[SkippedModel] = []

    def extend(self, other: "ScanResult") -> None:
        self.models += other.models
        self.skipped += other.skipped

    @contextmanager
    def skip_on_error(self, name: object) -> Iterator[None]:
        """Record an unreadable, damaged or unsupported model in `skipped`, so that the scan continues."""
        try:
            yield
        except OSError as error:
            self.skipped.append(SkippedModel(str(name), f"cannot read {error.filename or name}: {error.strerror}"))
        except (ValueError, RecursionError) as error:
            self.skipped.append(SkippedModel(str(name), str(error)))
