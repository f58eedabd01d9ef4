"""Selects the files of a model from its repository's file list, and checks the model before any weights are fetched."""

import re
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from msgspec.structs import replace

from hotseat.discovery import DiscoveredModel, HubReference
from hotseat.discovery.gguf_groups import rank_projector
from hotseat.discovery.gguf_header import GgufFile
from hotseat.discovery.gguf_names import get_family_name, list_shard_paths
from hotseat.discovery.hub_cache import get_repository_directory
from hotseat.discovery.hub_names import assign_tags, select_tag
from hotseat.discovery.transformers_files import CONFIG_FILE_NAME, parse_transformers_model
from hotseat.download.hub_client import (
    DownloadError,
    HubRevision,
    convert_hub_errors,
    fetch_file_prefix,
    fetch_revision,
)
from hotseat.formats.gguf import parse_hyperparameters

_HEADER_SIZES = (256 << 10, 32 << 20)  # the second is needed only if hyperparameters follow the vocabulary
_MAX_CONFIG_BYTES = 8 << 20
_AUXILIARY_NAME_PATTERN = re.compile(r"mmproj|^imatrix|[-._]imatrix\.gguf$|^(?:mtp|dspark|dflash|eagle3|\.)[-_]", re.I)
_WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")  # in order of preference
_METADATA_SUFFIXES = (".json", ".txt", ".model", ".tiktoken", ".jinja")
# Repositories often hold the same weights again, for other runtimes.
_OTHER_RUNTIME_PREFIXES = ("onnx/", "openvino/", "original/", "metal/", "runs/", "consolidated")


class DownloadPlan(NamedTuple):
    revision: HubRevision
    file_names: list[str]  # in download order; a scan finds the model only once the last one is complete
    model: DiscoveredModel  # with the paths that it will have

    @property
    def total_bytes(self) -> int:
        return sum(self.revision.file_sizes[name] for name in self.file_names)


def get_snapshot_directory(revision: HubRevision) -> Path:
    return get_repository_directory(revision.repository) / "snapshots" / revision.commit


def parse_pull_name(name: str) -> HubReference:
    if reference := HubReference.parse(name):
        return reference
    raise DownloadError(
        f"hotseat pulls only from Hugging Face, and {name[:200]!r} is not an id such as owner/name-GGUF:Q4_K_M. "
        "A model from Ollama's registry is served after `ollama pull` and a restart of `hotseat serve`.",
        HTTPStatus.NOT_IMPLEMENTED,
    )


def plan_download(reference: HubReference) -> DownloadPlan:
    """Raise `DownloadError` if the repository has no such model, or its header shows that no engine can serve it."""
    with convert_hub_errors(reference.repository):
        revision = fetch_revision(reference.repository)
        try:
            if not reference.tag and (file_names := _select_transformers_files(revision)):
                return _plan_transformers_download(revision, file_names)
            return _plan_gguf_download(revision, reference.tag)
        except ValueError as error:
            raise DownloadError(f"{reference} cannot be served: {error}.") from None


def _select_transformers_files(revision: HubRevision) -> list[str]:
    """Return the metadata and the weights in one format, or nothing if the repository has no transformers model."""
    names = [name for name in revision.file_sizes if not name.startswith(_OTHER_RUNTIME_PREFIXES)]
    metadata_names = [name for name in names if name.endswith(_METADATA_SUFFIXES) and name != CONFIG_FILE_NAME]
    for pattern in _WEIGHT_PATTERNS if CONFIG_FILE_NAME in names else ():
        weight_names = [name for name in names if fnmatchcase(PurePosixPath(name).name, pattern)]
        if any("/" not in name for name in weight_names):
            return [*metadata_names, *weight_names, CONFIG_FILE_NAME]
    return []


def _plan_transformers_download(revision: HubRevision, file_names: list[str]) -> DownloadPlan:
    def fetch_file(name: str) -> bytes:
        if name not in file_names:
            raise FileNotFoundError(name)
        return fetch_file_prefix(revision.get_file_url(name), _MAX_CONFIG_BYTES)

    model = parse_transformers_model(revision.repository, get_snapshot_directory(revision), fetch_file, file_names)
    return DownloadPlan(revision, file_names, replace(model, repository=revision.repository))


def _plan_gguf_download(revision: HubRevision, requested_tag: str | None) -> DownloadPlan:
    paths = [PurePosixPath(name) for name in sorted(revision.file_sizes) if name.lower().endswith(".gguf")]
    paths_by_tag = assign_tags(
        [path for path in paths if not _AUXILIARY_NAME_PATTERN.search(path.name) and path == list_shard_paths(path)[0]]
    )
    if not paths_by_tag:
        raise ValueError("it has no GGUF model" + ("" if requested_tag else ", and no weights for transformers"))
    if not (tag := select_tag(paths_by_tag, requested_tag)):
        message = f"{revision.repository} has no GGUF with the tag {requested_tag}. Use {', '.join(paths_by_tag)}."
        raise DownloadError(message, HTTPStatus.NOT_FOUND)
    model_path, snapshot = paths_by_tag[tag], get_snapshot_directory(revision)
    shard_paths = list_shard_paths(model_path)
    if missing_paths := set(shard_paths).difference(paths):
        raise ValueError(f"the repository lacks its shard {min(missing_paths)}")
    projector_path = min(
        (path for path in paths if "mmproj" in path.name.lower()),
        key=lambda path: (get_family_name(path) != get_family_name(model_path), rank_projector(path.name)),
        default=None,
    )
    model = replace(
        GgufFile(snapshot / model_path, _fetch_header(revision.get_file_url(str(model_path)))).build_model(),
        name=f"{revision.repository}:{tag}",
        projector_path=snapshot / projector_path if projector_path else None,
    )
    return DownloadPlan(revision, [str(path) for path in (projector_path, *reversed(shard_paths)) if path], model)


def _fetch_header(url: str) -> dict[str, object]:
    short_bytes, long_bytes = _HEADER_SIZES
    try:
        return parse_hyperparameters(fetch_file_prefix(url, short_bytes))
    except ValueError:
        return parse_hyperparameters(fetch_file_prefix(url, long_bytes))
