"""The conventions of GGUF file names: shards, quantization tags and auxiliary files."""

import re
from functools import lru_cache
from pathlib import PurePath

DRAFT_PREFIXES = ("mtp-", "dspark-", "dflash-")  # llama.cpp's router attaches these files to their model

_SHARD_PATTERN = re.compile(r"-(\d{5})-of-(\d{5})$")
_QUANTIZATION_PATTERN = re.compile(
    r"(?<![a-z0-9])(?:UD-)?([IT]?Q\d(?:_[a-z0-9]{1,3})*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![a-z0-9])", re.I
)


def is_quantization(text: str) -> bool:
    return bool(_QUANTIZATION_PATTERN.fullmatch(text))


def get_file_stem(path: PurePath) -> str:
    """Return the name without `.gguf` or `.bin`. Any other suffix may be part of a version number."""
    return path.stem if path.suffix.lower() in (".gguf", ".bin") else path.name


def get_model_stem(path: PurePath) -> str:
    """Return the stem that all shards of a model share."""
    return _SHARD_PATTERN.sub("", get_file_stem(path))


def list_shard_paths[PathType: PurePath](path: PathType) -> list[PathType]:
    """Return the path of every shard of the model that `path` belongs to."""
    if not (match := _SHARD_PATTERN.search(path.stem)) or not int(match[2]):
        return [path]
    stem, count = get_model_stem(path), int(match[2])
    return [path.with_stem(f"{stem}-{number:05}-of-{count:05}") for number in range(1, count + 1)]


def find_quantization(text: str) -> str | None:
    """Return the last quantization tag in `text`, as llama.cpp spells it: `Q4_K_XL` for `model-ud-q4_k_xl`."""
    tags = _QUANTIZATION_PATTERN.findall(text)
    return str(tags[-1]).upper() if tags else None


@lru_cache(4096)  # each projector in a directory is compared with each model
def get_family_name(path: PurePath) -> str:
    """Return the part of the name that a model's quantizations, projector and draft model have in common."""
    stem = _QUANTIZATION_PATTERN.sub("", get_model_stem(path)).lower()
    return re.sub(rf"^(?:{'|'.join(DRAFT_PREFIXES)})|mmproj|model|[\W_]", "", stem)
