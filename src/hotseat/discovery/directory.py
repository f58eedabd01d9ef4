"""Finds and names the models in a file or a directory that the user gives."""

from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from hotseat.discovery.gguf_groups import group_gguf_files, read_gguf_file
from hotseat.discovery.gguf_names import get_model_stem, is_quantization, list_shard_paths
from hotseat.discovery.hub_cache import is_cached_repository, scan_cached_repository
from hotseat.discovery.model import DiscoveredModel, ScanResult
from hotseat.discovery.ollama_store import is_ollama_store, scan_ollama_store
from hotseat.discovery.transformers_files import is_transformers_model, read_transformers_model
from hotseat.discovery.traversal import DirectoryListing, walk_directories


class GgufFileScanner:
    """Scans files that are named one by one. It reads each directory once, as a shell pattern may name hundreds."""

    def __init__(self) -> None:
        self._sibling_results: dict[Path, ScanResult] = {}

    def scan_file(self, path: Path) -> ScanResult:
        """Return the model at `path`, with the projector that is beside it."""
        if path.parent not in self._sibling_results:
            self._sibling_results[path.parent] = group_gguf_files(sorted(path.parent.glob("*.gguf")))
        siblings = self._sibling_results[path.parent]
        result = ScanResult(
            [replace(model, draft_path=None) for model in siblings.models if model.path == path],
            [skipped for skipped in siblings.skipped if skipped.name == str(path)],
        )
        if not (result.models or result.skipped):
            with result.skip_on_error(path):
                result.models.append(read_gguf_file(path).build_model())
        return result


def scan_directory(root: Path) -> ScanResult:
    """Return every model under `root`, named by its relative path. Stores within it keep their own names."""
    result = ScanResult()
    for listing in walk_directories(root, result):
        if is_ollama_store(listing.path):
            result.extend(scan_ollama_store(listing.path))
            listing.subdirectories.clear()
        elif is_cached_repository(listing.path):
            result.extend(scan_cached_repository(listing.path))
            listing.subdirectories.clear()
        else:
            result.extend(_scan_listing(listing, root))
    result.models = _remove_ambiguous_aliases(_rename_duplicates(result.models, root))
    return result


def _scan_listing(listing: DirectoryListing, root: Path) -> ScanResult:
    is_root = listing.path == root
    directory_name = root.name if is_root else listing.path.relative_to(root).as_posix()
    # Repositories keep a large model's shards in a directory for each quantization, and its projector beside those.
    is_quantization_directory = not is_root and is_quantization(listing.path.name)
    projector_paths = sorted(listing.path.parent.glob("*mmproj*.gguf")) if is_quantization_directory else []
    result = group_gguf_files([*listing.file_paths, *projector_paths])
    gguf_models, file_names = result.models, {path.name for path in listing.file_paths}
    if is_root:
        result.models = [replace(model, aliases=(get_model_stem(model.path),)) for model in gguf_models]
    else:
        result.models = _name_by_directory(gguf_models, directory_name)
    if is_transformers_model(file_names):
        # In a subdirectory, the GGUF has the directory's name, as it has for llama.cpp's router.
        name = f"{directory_name}/transformers" if gguf_models and not is_root else directory_name
        with result.skip_on_error(listing.path):
            result.models.insert(0, read_transformers_model(name, listing.path, file_names))
    return result


def _name_by_directory(models: list[DiscoveredModel], directory_name: str) -> list[DiscoveredModel]:
    """A lone model has its directory's name. Of several, the one that llama.cpp's router serves has it as an alias."""
    default_model = min(models, key=lambda model: len(list_shard_paths(model.path)) == 1, default=None)
    named_models = []
    for model in models:
        stem = get_model_stem(model.path)
        names = [f"{directory_name}/{stem}", stem]
        if model is default_model:
            names.insert(len(models) > 1, directory_name)
        named_models.append(replace(model, name=names[0], aliases=tuple(names[1:])))
    return named_models


def _rename_duplicates(models: list[DiscoveredModel], root: Path) -> list[DiscoveredModel]:
    """The first model with a name keeps it. Any other is named by its relative path."""
    models_by_name: dict[str, DiscoveredModel] = {}
    for model in models:
        name = model.path.relative_to(root).as_posix() if model.name in models_by_name else model.name
        models_by_name.setdefault(name, replace(model, name=name))
    return list(models_by_name.values())


def _remove_ambiguous_aliases(models: list[DiscoveredModel]) -> list[DiscoveredModel]:
    """Remove each alias that is a model's name, or that several models have, unless it names the model's directory."""
    names = {model.name for model in models}
    alias_counts = Counter(alias for model in models for alias in set(model.aliases))

    def is_kept(alias: str, model: DiscoveredModel) -> bool:
        return alias not in names and (alias_counts[alias] == 1 or model.name.startswith(f"{alias}/"))

    return [
        replace(model, aliases=tuple(alias for alias in dict.fromkeys(model.aliases) if is_kept(alias, model)))
        for model in models
    ]
