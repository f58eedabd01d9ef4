"""Reads Hugging Face's cache layout, which llama.cpp also uses: `models--OWNER--NAME/snapshots/COMMIT/FILE`."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from hotseat.discovery.gguf_groups import group_gguf_files
from hotseat.discovery.hub_names import HubReference, assign_tags, name_by_repository, select_tag
from hotseat.discovery.model import DiscoveredModel, ModelFormat, ModelKind, ScanResult
from hotseat.discovery.sentence_transformers_files import is_pooling_known
from hotseat.discovery.transformers_files import is_transformers_model, read_transformers_model
from hotseat.discovery.traversal import walk_directories

_REPOSITORY_PREFIX = "models--"
_PREPROCESSOR_PREFIXES = ("tokenizer", "vocab", "spiece", "sentencepiece", "tekken", "preprocessor")


def get_hub_cache_directory() -> Path:
    """Return what `huggingface_hub.constants.HF_HUB_CACHE` would be in a new process."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    directory = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(directory)).expanduser().absolute()


def get_repository_directory(repository: str) -> Path:
    return get_hub_cache_directory() / (_REPOSITORY_PREFIX + repository.replace("/", "--"))


def is_cached_repository(directory: Path) -> bool:
    return directory.name.startswith(_REPOSITORY_PREFIX)


def scan_hub_cache(cache_directory: Path) -> ScanResult:
    result = ScanResult()
    with result.skip_on_error(cache_directory):
        for directory in filter(is_cached_repository, sorted(cache_directory.iterdir())):
            result.extend(scan_cached_repository(directory))
    return result


def find_cached_model(reference: HubReference) -> DiscoveredModel | None:
    """Return the model if it is completely downloaded."""
    models = scan_cached_repository(get_repository_directory(reference.repository)).models
    if models and models[0].format is ModelFormat.TRANSFORMERS and not reference.tag:
        return models[0]
    models_by_path = {model.path: model for model in models if model.format is ModelFormat.GGUF}
    paths_by_tag = assign_tags(models_by_path)
    tag = select_tag(paths_by_tag, reference.tag)
    return models_by_path[paths_by_tag[tag]] if tag else None


def scan_cached_repository(directory: Path) -> ScanResult:
    """Return the repository's transformers model, if it has one, and then its GGUF models."""
    repository = directory.name.removeprefix(_REPOSITORY_PREFIX).replace("--", "/")
    result = ScanResult()
    # Each file stays in the snapshot of the commit at which it was downloaded. The newest version is used.
    paths: dict[Path, Path] = {}
    with result.skip_on_error(repository):
        snapshots = _list_snapshots(directory)
        for snapshot in snapshots:
            for listing in walk_directories(snapshot, result):
                paths = {path.relative_to(snapshot): path for path in listing.file_paths} | paths
        result.models += _find_transformers_model(repository, snapshots)
    gguf_result = group_gguf_files([paths[relative_path] for relative_path in sorted(paths)], is_one_repository=True)
    result.extend(ScanResult(name_by_repository(gguf_result.models, repository), gguf_result.skipped))
    return result


def _read_main_commit(directory: Path) -> str | None:
    with suppress(OSError, ValueError):
        return (directory / "refs/main").read_text().strip()
    return None


def _list_snapshots(directory: Path) -> list[Path]:
    """Return the snapshot of the main branch first, and then the others, newest first."""
    main_commit = _read_main_commit(directory)
    snapshots = []
    with suppress(FileNotFoundError, NotADirectoryError):
        snapshots = [path for path in (directory / "snapshots").iterdir() if path.is_dir()]
    return sorted(snapshots, key=lambda path: (path.name != main_commit, -path.stat().st_mtime))


def _find_transformers_model(repository: str, snapshots: list[Path]) -> list[DiscoveredModel]:
    for snapshot in snapshots:
        file_names = {path.name for path in snapshot.iterdir() if path.exists()}
        if is_transformers_model([path.name for path in snapshot.iterdir()]):
            if not is_transformers_model(file_names):
                raise ValueError(f"its files in {snapshot} are broken links. Run `hotseat pull {repository}`")
            model = read_transformers_model(repository, snapshot, file_names)
            if not any(name.startswith(_PREPROCESSOR_PREFIXES) for name in file_names):
                raise ValueError(f"its tokenizer is not downloaded. Run `hotseat pull {repository}`")
            if model.kind is ModelKind.EMBEDDING and not is_pooling_known(snapshot, file_names):
                raise ValueError(f"its pooling settings are not downloaded. Run `hotseat pull {repository}`")
            directory = snapshot.parent.parent
            is_default = directory == get_repository_directory(repository)
            has_id = is_default and snapshot.name == _read_main_commit(directory)
            return [replace(model, repository=repository if has_id else None, aliases=(f"hf.co/{repository}",))]
    return []
