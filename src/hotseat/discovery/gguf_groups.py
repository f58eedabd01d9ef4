"""Groups the GGUF files of one directory into models, each with its shards, projector and draft model."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from hotseat.discovery.gguf_header import GgufFile, GgufRole
from hotseat.discovery.gguf_names import DRAFT_PREFIXES, find_quantization, get_family_name, list_shard_paths
from hotseat.discovery.model import ModelKind, ScanResult, SkippedModel
from hotseat.formats.gguf import has_gguf_magic, read_hyperparameters

_PARTIAL_SUFFIXES = (".part", ".partial", ".incomplete", ".downloadinprogress", ".crdownload", ".download", ".tmp")
_OTHER_SUFFIXES = (".json", ".md", ".txt", ".safetensors", ".py", ".etag", ".lock", ".png", ".jpg", ".bak")
_PROJECTOR_PRECISIONS = ("F16", "BF16", "Q8_0", "F32")  # in order of preference


def read_gguf_file(path: Path) -> GgufFile:
    """Raise OSError or ValueError if the file is unreadable or damaged."""
    if not has_gguf_magic(path):
        raise ValueError("the file is damaged: it has no GGUF header. Download it again")
    return GgufFile(path, read_hyperparameters(path, needs_vocabulary_size=False))


def group_gguf_files(paths: Iterable[Path], is_one_repository: bool = False) -> ScanResult:
    """Return the models among `paths`, which may include files of any type. Each is named by its file's stem.

    `is_one_repository`: the files were published together, so a projector that names no model belongs to all.
    """
    result = ScanResult()
    files: dict[GgufRole, list[GgufFile]] = {role: [] for role in GgufRole}
    for path in paths:
        with result.skip_on_error(path):
            if not _is_ignored(path) and is_gguf_file(path):
                file = read_gguf_file(path)
                files[file.role].append(file)
    model_files = files[GgufRole.MODEL]
    drafts = [file for file in files[GgufRole.DRAFT] if file.path.name.startswith(DRAFT_PREFIXES)]
    projector_paths = _assign_companions(files[GgufRole.PROJECTOR], model_files, is_one_repository, result)
    draft_paths = _assign_companions(drafts, model_files, is_one_repository, result)
    for file in model_files:
        with result.skip_on_error(file.path):
            _check_shards(file.path)
            model = file.build_model()
            if model.kind is ModelKind.CHAT:
                model = replace(model, draft_path=draft_paths.get(file.path))
            result.models.append(replace(model, projector_path=projector_paths.get(file.path)))
    first_shard_paths = {list_shard_paths(file.path)[0] for file in files[GgufRole.LATER_SHARD]}
    result.skipped += (
        SkippedModel(str(path), "this first shard is missing")
        for path in sorted(first_shard_paths)
        if not path.exists()
    )
    return result


def rank_projector(file_name: str) -> int:
    precision = find_quantization(file_name)
    return _PROJECTOR_PRECISIONS.index(precision) if precision in _PROJECTOR_PRECISIONS else len(_PROJECTOR_PRECISIONS)


def is_gguf_file(path: Path) -> bool:
    """Return whether the file has a GGUF's name or header. One with only the name is reported as damaged."""
    if path.suffix.lower() == ".gguf":
        return path.is_file() or not path.exists()  # a broken link is reported; reading a pipe would block
    try:
        return path.is_file() and has_gguf_magic(path)
    except OSError:
        return False


def _is_ignored(path: Path) -> bool:
    # macOS writes a `._` metadata file beside each file that it copies to another file system.
    return path.name.startswith("._") or path.name.lower().endswith((*_PARTIAL_SUFFIXES, *_OTHER_SUFFIXES))


def _check_shards(path: Path) -> None:
    for shard_path in list_shard_paths(path)[1:]:
        if not (shard_path.is_file() and has_gguf_magic(shard_path)):
            raise ValueError(f"its shard {shard_path.name} is missing or damaged. Download it again")


def _assign_companions(
    companions: Sequence[GgufFile], models: Sequence[GgufFile], is_one_repository: bool, result: ScanResult
) -> dict[Path, Path]:
    """Map each model's path to that of its projector or draft model. One that matches by name takes precedence."""
    by_name: dict[Path, Path] = {}
    by_elimination: dict[Path, Path] = {}
    for companion in sorted(companions, key=lambda file: rank_projector(file.path.name)):
        candidates = [model for model in models if _has_matching_width(companion, model)]
        if named_models := _select_named_models(companion, candidates):
            by_name = {model.path: companion.path for model in named_models} | by_name
        elif is_one_repository or _is_one_family(candidates):
            by_elimination = {model.path: companion.path for model in candidates} | by_elimination
        elif candidates:
            reason = f"it is {companion.role} that fits several models. Put it in a directory with only its own"
            result.skipped.append(SkippedModel(str(companion.path), reason))
    return by_elimination | by_name


def _is_one_family(models: Sequence[GgufFile]) -> bool:
    """Return whether the files are quantizations of one model."""
    header_names = {str(model.header.get("name", model.path)) for model in models}
    return len(header_names) == 1 or len({(get_family_name(model.path), model.architecture) for model in models}) == 1


def _select_named_models(companion: GgufFile, models: Sequence[GgufFile]) -> list[GgufFile]:
    """Return the models that the companion names: exactly, in its header or file name, or else by a prefix."""
    family_name, header_name = get_family_name(companion.path), companion.header.get("name")
    exact_matches = [
        model
        for model in models
        if (family_name and get_family_name(model.path) == family_name)
        or (header_name and model.header.get("name") == header_name)
    ]
    if exact_matches or not family_name:
        return exact_matches
    prefix_matches = [model for model in models if get_family_name(model.path).startswith(family_name)]
    return prefix_matches if _is_one_family(prefix_matches) else []


def _has_matching_width(companion: GgufFile, model: GgufFile) -> bool:
    # In LLaVA's projectors, this key is the width of CLIP's own projection.
    width = 0 if companion.header.get("has_llava_projector") else companion.get_integer("vision.projection_dim")
    model_width = model.get_integer("embedding_length")
    return not (width and model_width) or width == model_width
