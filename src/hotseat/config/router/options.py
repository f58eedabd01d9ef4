"""The table of llama-server's options, which maps the keys of a presets file to command-line arguments."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import NamedTuple

LLAMA_SERVER = "llama-server"

_HELP_FLAGS = re.compile(r"((?:--?[A-Za-z][\w.-]*, +)*--?[A-Za-z][\w.-]*)( \S)?.*")
_TRUE_VALUES = ("true", "on", "enabled", "1")
_FALSE_VALUES = ("false", "off", "disabled", "0")

LlamaArguments = dict[str, tuple[str, ...]]  # command-line words, by `LlamaOption.name`


class LlamaOption(NamedTuple):
    flags: tuple[str, ...]
    negated_flags: tuple[str, ...]
    takes_value: bool

    @property
    def name(self) -> str:
        return self.flags[-1]

    def build_arguments(self, key: str, value: str) -> tuple[str, ...]:
        """Return the command-line words for `key = value`, where `key` is one of this option's spellings."""
        if self.takes_value:
            # Keep the user's long spelling, which their build of llama-server is certain to accept.
            return (f"--{key}" if f"--{key}" in self.flags else self.name, value)
        if value.lower() not in (*_TRUE_VALUES, *_FALSE_VALUES):
            raise ValueError(f"expected true or false, not {value!r}.")
        is_negated = any(key == flag.lstrip("-") for flag in self.negated_flags)
        return self.flags[-1:] if (value.lower() in _TRUE_VALUES) != is_negated else self.negated_flags[-1:]


def find_option(key: str) -> LlamaOption | None:
    return load_known_options().get(key) or query_installed_options(shutil.which(LLAMA_SERVER)).get(key)


@cache
def load_known_options() -> dict[str, LlamaOption]:
    """Return the options in options.txt, by each flag without its dashes and by environment variable."""
    lines = files(__package__).joinpath("options.txt").read_text(encoding="utf-8").splitlines()
    return _index_options(line.split() for line in lines if not line.startswith("#"))


@cache
def query_installed_options(program: str | None) -> dict[str, LlamaOption]:
    """Return the options in the help text of `program`, which may be newer than options.txt."""
    if not program:
        return {}
    try:
        result = subprocess.run([program, "--help"], stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return _index_options(parse_help(result.stdout.decode(errors="replace")))


def parse_help(text: str) -> list[list[str]]:
    """Return the words of each option, in the format of options.txt."""
    options: list[list[str]] = []
    for line in text.splitlines():
        if match := _HELP_FLAGS.fullmatch(line):
            options.append(match[1].replace(",", " ").split() + ["="] * bool(match[2]))
        elif options and (match := re.search(r"\(env: (\w+)\)", line)):
            options[-1].append(match[1])
    return options


def _index_options(options: Iterable[list[str]]) -> dict[str, LlamaOption]:
    options_by_key = {}
    for words in options:
        flags = [word for word in words if word.startswith("-")]
        # A boolean option lists its positive flags, ending in a long one, and then its negated flags.
        negation_index = next((index for index, flag in enumerate(flags) if flag.startswith("--no-")), 0)
        long_flag_ends = (index + 1 for index in range(negation_index) if flags[index].startswith("--"))
        positive_count = max(long_flag_ends, default=len(flags))
        option = LlamaOption(tuple(flags[:positive_count]), tuple(flags[positive_count:]), "=" in words)
        options_by_key.update({word.lstrip("-"): option for word in words if word != "="})
    return options_by_key
