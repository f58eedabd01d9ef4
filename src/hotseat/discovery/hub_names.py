"""The names of Hugging Face models: `owner/repository`, with a tag such as `:Q4_K_M` that selects a GGUF."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import NamedTuple, Self

from msgspec.structs import replace

from hotseat.discovery.gguf_names import find_quantization, get_model_stem
from hotseat.discovery.model import DiscoveredModel

_REFERENCE_PATTERN = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w.-]{1,200}))?", re.ASCII
)
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0", "Q4_0")  # in order of preference
_OLLAMA_PREFIX = "hf.co/"


class HubReference(NamedTuple):
    repository: str
    tag: str | None = None

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """Return None unless `name` is `[hf.co/]owner/repository[:tag]`."""
        if not (match := _REFERENCE_PATTERN.fullmatch(name)):
            return None
        return cls(match[1], None if match[2] == "latest" else match[2])

    def __str__(self) -> str:
        return f"{self.repository}:{self.tag}" if self.tag else self.repository


def assign_tags[PathType: PurePath](paths: Collection[PathType]) -> dict[str, PathType]:
    """Tag each model file of one repository by its quantization or, if that is absent or ambiguous, by its stem."""
    quantizations = {path: find_quantization(get_model_stem(path)) for path in paths}
    counts = Counter(quantizations.values())
    paths_by_tag: dict[str, PathType] = {}
    for path, quantization in quantizations.items():
        tag = quantization if quantization and counts[quantization] == 1 else get_model_stem(path)
        paths_by_tag[f"{path.parent.name}-{tag}" if tag in paths_by_tag else tag] = path
    return paths_by_tag


def select_tag(paths_by_tag: Mapping[str, PurePath], requested_tag: str | None) -> str | None:
    """Return the key that `requested_tag` denotes, in any case: a tag, a quantization or a file name."""
    for candidate in [requested_tag] if requested_tag else _DEFAULT_TAGS:
        spelling = candidate.upper()
        for tag, path in paths_by_tag.items():
            if spelling in (tag.upper(), path.name.upper(), get_model_stem(path).upper()):
                return tag
        for tag, path in paths_by_tag.items():
            if spelling.removeprefix("UD-") == find_quantization(get_model_stem(path)):
                return tag
    return None if requested_tag else next(iter(paths_by_tag), None)


def name_by_repository(models: Collection[DiscoveredModel], repository: str) -> list[DiscoveredModel]:
    """Name each GGUF model `repository:tag`. The default one also answers to `repository`."""
    models_by_path = {model.path: model for model in models}
    paths_by_tag = assign_tags(models_by_path)
    default_tag = select_tag(paths_by_tag, None)
    named_models = []
    for tag, path in paths_by_tag.items():
        names = [f"{repository}:{tag}", *([repository] if tag == default_tag else [])]
        aliases = (*names[1:], *(_OLLAMA_PREFIX + name for name in names))
        named_models.append(replace(models_by_path[path], name=names[0], aliases=aliases))
    return named_models
