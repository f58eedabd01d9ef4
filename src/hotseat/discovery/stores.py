"""Locates the directories in which other programs keep their models."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import platformdirs
from msgspec.structs import replace

from hotseat.discovery.directory import scan_directory
from hotseat.discovery.hub_cache import get_hub_cache_directory, scan_hub_cache
from hotseat.discovery.hub_names import HubReference, name_by_repository
from hotseat.discovery.model import ModelFormat, ScanResult
from hotseat.discovery.ollama_store import scan_ollama_store
from hotseat.errors import Error

SELECTION_VARIABLE = "HOTSEAT_STORES"
# Where Ollama's install script and the distributions' packages make its system service store models.
OLLAMA_SERVICE_DIRECTORIES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")


class _LlamaManifestFile(msgspec.Struct, frozen=True):
    rfilename: str = ""


class _LlamaManifest(msgspec.Struct, rename="camel"):
    gguf_file: _LlamaManifestFile
    mmproj_file: _LlamaManifestFile = _LlamaManifestFile()


class ModelStore(NamedTuple):
    program: str
    directory: Path
    scan: Callable[[Path], ScanResult]

    def may_exist(self) -> bool:
        """Unlike `Path.exists`, return True for an inaccessible directory, so that its scan reports the cause."""
        try:
            self.directory.stat()
        except OSError as error:
            return isinstance(error, PermissionError)
        return True


def list_stores() -> list[ModelStore]:
    """Return the stores that HOTSEAT_STORES selects, in order of precedence. They need not exist."""
    finders = {
        "ollama": _list_ollama_stores,
        "huggingface": _list_hub_stores,
        "lmstudio": _list_lm_studio_stores,
        "llama.cpp": _list_llama_stores,
    }
    selection = os.environ.get(SELECTION_VARIABLE) or ",".join(finders)
    stores: dict[Path, ModelStore] = {}
    for key in [] if selection == "none" else map(str.strip, selection.split(",")):
        if key not in finders:
            raise Error(f"{SELECTION_VARIABLE} names the unknown store {key!r}. Use {', '.join(finders)}, or none.")
        for store in finders[key]():
            stores.setdefault(store.directory.resolve(), store)
    return list(stores.values())


def _get_directory_variable(name: str) -> Path | None:
    value = os.environ.get(name, "").strip().strip("\"'")  # Ollama also ignores quotes
    return Path(value).expanduser().absolute() if value else None


def _list_ollama_stores() -> Iterator[ModelStore]:
    directory = _get_directory_variable("OLLAMA_MODELS")
    yield ModelStore("Ollama", directory or Path.home() / ".ollama/models", scan_ollama_store)
    for path in () if directory else map(Path, OLLAMA_SERVICE_DIRECTORIES):
        if (store := ModelStore("Ollama", path, scan_ollama_store)).may_exist():
            yield store


def _list_hub_stores() -> Iterator[ModelStore]:
    yield ModelStore("Hugging Face", get_hub_cache_directory(), scan_hub_cache)


def _list_lm_studio_stores() -> Iterator[ModelStore]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.insert(0, Path((Path.home() / ".lmstudio-home-pointer").read_text(encoding="utf-8").strip()))
    for home in filter(Path.is_absolute, homes):
        directories = [home / "models"]
        with suppress(OSError, ValueError, LookupError, TypeError):
            settings = msgspec.json.decode((home / "settings.json").read_bytes())
            directories.insert(0, Path(settings["downloadsFolder"]).expanduser())
        for directory in filter(Path.is_absolute, directories):
            if directory == homes[0] / "models" or directory.exists():
                yield ModelStore("LM Studio", directory, _scan_lm_studio_store)


def _scan_lm_studio_store(directory: Path) -> ScanResult:
    """Its layout is OWNER/REPOSITORY/FILE, so a GGUF gets the name that it has on Hugging Face."""
    result = scan_directory(directory)
    models_by_repository, other_models = defaultdict(list), []
    for model in result.models:
        parts = model.path.relative_to(directory).parts
        if model.format is ModelFormat.GGUF and len(parts) > 2:
            models_by_repository["/".join(parts[:2])].append(model)
        else:
            other_models.append(model)
    named_models = [
        model for name, models in models_by_repository.items() for model in name_by_repository(models, name)
    ]
    return ScanResult(named_models + other_models, result.skipped)


def _list_llama_stores() -> Iterator[ModelStore]:
    """Older builds keep flat files there. Newer ones use Hugging Face's layout, and by default its directory."""
    default_directory = platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)
    yield ModelStore("llama.cpp", _get_directory_variable("LLAMA_CACHE") or default_directory, _scan_llama_store)


def _scan_llama_store(directory: Path) -> ScanResult:
    """A flat file `OWNER_REPOSITORY_FILE` has the name that `manifest=OWNER=REPOSITORY=TAG.json` gives it."""
    result = scan_directory(directory)
    models_by_path = {model.path: model for model in result.models}
    for manifest_path in sorted(directory.glob("manifest=*=*=*.json")):
        with result.skip_on_error(manifest_path):
            _, owner, repository, tag = manifest_path.stem.split("=")
            manifest = msgspec.json.decode(manifest_path.read_bytes(), type=_LlamaManifest)
            model_path, projector_path = (
                directory / f"{owner}_{repository}_{file.rfilename}".replace("/", "_")
                for file in (manifest.gguf_file, manifest.mmproj_file)
            )
            if model := models_by_path.get(model_path):
                models_by_path[model_path] = replace(
                    model,
                    name=str(HubReference(f"{owner}/{repository}", None if tag == "latest" else tag)),
                    aliases=(model.name, *model.aliases),
                    projector_path=projector_path if projector_path.is_file() else None,
                )
    return ScanResult(list(models_by_path.values()), result.skipped)
