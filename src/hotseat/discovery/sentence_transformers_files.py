"""Reads the files that the sentence-transformers library adds to a transformers model."""

from collections.abc import Callable, Collection
from pathlib import Path

import msgspec

from hotseat.discovery.model import ModelKind
from hotseat.json_depth import decode_bounded_json

MODULES_FILE_NAME = "modules.json"

_CONFIG_FILE_NAME = "config_sentence_transformers.json"
_KINDS_BY_MODEL_TYPE = {"SentenceTransformer": ModelKind.EMBEDDING, "CrossEncoder": ModelKind.RERANKING}
_CONFIGURED_MODULE_SUFFIXES = (".Pooling", ".Dense")


type FileReader = Callable[[str], bytes]  # receives a name relative to the model's directory


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _LibraryConfig(msgspec.Struct):
    model_type: str | None = None


def read_declared_kind(read_file: FileReader, file_names: Collection[str]) -> ModelKind | None:
    """Return the kind that these files declare, if any. Raise ValueError if they are damaged or unsupported."""
    if MODULES_FILE_NAME not in file_names:
        return None
    for module in _read_json_file(read_file, MODULES_FILE_NAME, list[_Module]):
        if not module.type.startswith("sentence_transformers."):
            raise ValueError(f"its module {module.type[:100]} needs third-party code, which hotseat does not run")
        if module.type.endswith(_CONFIGURED_MODULE_SUFFIXES):
            _read_json_file(read_file, str(Path(module.path, "config.json")), dict)
    if _CONFIG_FILE_NAME not in file_names:
        return None
    model_type = _read_json_file(read_file, _CONFIG_FILE_NAME, _LibraryConfig).model_type
    if model_type and model_type not in _KINDS_BY_MODEL_TYPE:
        raise ValueError(f"it is a {model_type[:100]}, which does not produce one dense vector for each input")
    return _KINDS_BY_MODEL_TYPE.get(model_type or "")


def get_absence_marker(snapshot: Path) -> Path:
    """Return the file with which Hugging Face's cache records that the repository has no `modules.json`."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / MODULES_FILE_NAME


def is_pooling_known(snapshot: Path, file_names: Collection[str]) -> bool:
    """`AutoModel` downloads no `modules.json`, and the default pooling would then give wrong vectors with no error."""
    is_full_download = ".gitattributes" in file_names
    return MODULES_FILE_NAME in file_names or is_full_download or get_absence_marker(snapshot).exists()


def _read_json_file[T](read_file: FileReader, name: str, content_type: type[T]) -> T:
    try:
        return decode_bounded_json(read_file(name), content_type)
    except (msgspec.DecodeError, FileNotFoundError):
        raise ValueError(f"its {name[:100]} is missing or damaged. Download it again") from None
