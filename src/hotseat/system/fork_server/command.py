"""Recognizes the command lines that run a Python interpreter directly, or through a script's `#!` line."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hotseat.system.fork_server.runtime.program import Program as Program

_INTERPRETER_PATTERN = re.compile(r"python(3(\.\d+t?)?)?")
_OPTION_PATTERN = re.compile(r"-[bBEIOPqsSu]+|-[WX].+")
_SHEBANG_PATTERN = re.compile(rb"#![ \t]*(\S+)[ \t]*(.*?)\s*")
_MAX_SHEBANG_BYTES = 256


def parse_python_command(argv: Sequence[str], env: Mapping[str, str]) -> Program | None:
    """Return None if a fork server cannot run `argv`, as for a shell, `uv run` or a container."""
    path = shutil.which(argv[0], path=os.pathsep.join(os.get_exec_path(env)))
    if sys.platform != "linux" or not path:
        return None
    process_name = Path(path).name
    if not _INTERPRETER_PATTERN.fullmatch(process_name):
        argv = [*_read_shebang(path), path, *argv[1:]]
        if not _INTERPRETER_PATTERN.fullmatch(Path(argv[0]).name):
            return None
    index = 1
    while index < len(argv) and (_OPTION_PATTERN.fullmatch(argv[index]) or argv[index] in ("-W", "-X")):
        index += 2 if argv[index] in ("-W", "-X") else 1
    interpreter_argv, remainder = tuple(argv[:index]), tuple(argv[index:])
    if len(remainder) > 1 and remainder[0] in ("-m", "-c"):
        return Program(interpreter_argv, remainder[:2], remainder[2:], process_name)
    if remainder and _is_source_file(Path(remainder[0])):
        return Program(interpreter_argv, remainder[:1], remainder[1:], process_name)
    return None


def _read_shebang(path: str) -> list[str]:
    with suppress(OSError), Path(path).open("rb") as file:
        if match := _SHEBANG_PATTERN.fullmatch(file.readline(_MAX_SHEBANG_BYTES)):
            words = [os.fsdecode(word) for word in match.groups() if word]
            return words[1:] if Path(words[0]).name == "env" else words
    return []


def _is_source_file(path: Path) -> bool:
    """The interpreter also runs bytecode, zip archives and directories."""
    with suppress(OSError), path.open("rb") as file:
        return b"\0" not in file.read(4096)
    return False
