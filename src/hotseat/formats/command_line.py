"""Parses a server's command line: its flags, its program and its weight files."""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")

_WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".llamafile")
_SCRIPT_SUFFIXES = (".py", ".sh")
_FLAG_PATTERN = re.compile(r"--|-[a-z]+=")
_BLOB_PATTERN = re.compile(r"sha256-[0-9a-f]{64}$")
_SHARD_PATTERN = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


class CommandLine:
    """`env` holds the variables that are added to the inherited environment."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self.argv = argv
        self.env = env
        self.words = [word for index, argument in enumerate(argv) for word in _split_words(argument, argv[index - 1])]

    def get_value(self, *flags: str, variable: str = "") -> str | None:
        """Return the word after the last occurrence of any of `flags`, or else the environment variable's value."""
        for index in reversed(range(len(self.words) - 1)):
            if self.words[index] in flags:
                return self.words[index + 1]
        return self.env.get(variable, os.environ.get(variable)) if variable else None

    def get_integer(self, *flags: str, variable: str = "") -> int | None:
        with suppress(ValueError):
            return int(self.get_value(*flags, variable=variable) or "")
        return None

    def has_flag(self, *flags: str) -> bool:
        return any(word in flags for word in self.words)

    def list_program_names(self) -> list[str]:
        """Return each word as the name of a file, module or image: without its directory, extension and tag."""
        # Creating a `Path` for each word would slow a start-up with hundreds of models.
        return [os.path.basename(word).partition(".")[0].partition(":")[0] for word in self.words]  # noqa: PTH119

    def runs_program(self, *programs: str) -> bool:
        return any(name in programs for name in self.list_program_names())

    def find_model_path(self) -> Path | None:
        """Return the file or directory of the main model, if it is on this machine.

        The spellings are the same for every engine, since the stored fingerprints depend on the result.
        """
        name = self.get_value("--model", "--model-path") or self.get_value("-m", variable="LLAMA_ARG_MODEL")
        return _resolve_path(name or "") or _resolve_path(self.get_value("serve") or "")

    def list_weight_files(self) -> list[Path]:
        """Return every weight file that the command names, those of the main model first."""
        other_paths = [_resolve_path(word) for word in self.words if word.endswith(_WEIGHT_SUFFIXES)]
        # The files in Ollama's store have no suffix.
        other_paths += (_resolve_path(word) for word in self.words if _BLOB_PATTERN.search(word))
        paths = filter(None, (self.find_model_path(), *other_paths))
        return list(dict.fromkeys(file for path in paths for file in _list_shards(path)))

    def compute_fingerprint(self) -> str:
        """Return a hash of the command, its program and its weight files. It is a key in `learned-v1.json`."""
        program = shutil.which(self.argv[0], path=self.env.get("PATH"))
        scripts = (word for word in self.words if word.endswith(_SCRIPT_SUFFIXES))
        identities: list[object] = [list(self.argv), sorted(self.env.items())]
        for path in filter(None, (program, *scripts, *self.list_weight_files())):
            with suppress(OSError, ValueError):
                stat = Path(path).stat()
                identities.append((stat.st_size, stat.st_mtime_ns, stat.st_ino))
        return hashlib.sha256(repr(identities).encode()).hexdigest()[:32]


def _list_shards(path: Path) -> list[Path]:
    """Return the files that make up the model at `path`."""
    if path.is_dir():
        return sorted(path.glob("*.safetensors")) or sorted(path.glob("*/*.safetensors"))
    if match := _SHARD_PATTERN.search(path.name):
        stem, count = path.name[: match.start()], int(match[1])
        shards = (path.with_name(f"{stem}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1))
        return [shard for shard in shards if shard.exists()]
    return [path]


def _split_words(argument: str, previous_argument: str) -> Iterator[str]:
    """Split a shell script into its words, and `--flag=value` into two. In a flag, `_` is read as `-`."""
    words = [argument]
    if previous_argument in ("-c", "-lc", "-ec"):
        with suppress(ValueError):
            words = shlex.split(os.path.expandvars(argument))
    for word in words:
        if _FLAG_PATTERN.match(word):
            flag, *value = word.split("=", 1)
            yield from (flag.replace("_", "-"), *value)
        else:
            yield word


def _resolve_path(name: str) -> Path | None:
    """Return the existing path that `name` is, or the cached snapshot of the Hugging Face id that it is."""
    with suppress(OSError, ValueError, RuntimeError):
        if name and (path := Path(name).expanduser()).exists():
            return path
        if HUB_ID_PATTERN.fullmatch(name) and not name.endswith(_WEIGHT_SUFFIXES):
            from huggingface_hub import try_to_load_from_cache

            if isinstance(config_path := try_to_load_from_cache(name, "config.json"), str):
                return Path(config_path).parent
    return None
