"""Finds the keys and tokens in a configuration, so that they can be redacted."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

from msgspec.json import decode, encode

from hotseat.config.llama_swap.command import split_command, split_quoted_words
from hotseat.config.redaction import MIN_SUBSTRING_LENGTH, list_secret_forms
from hotseat.config.schema import Config

_SECRET_NAME = re.compile(
    r"(?<![a-z])(?:api)?key(?!.?file)|token(?![a-z])|secret|passw|(?<![a-z])(?:pass|auth)\b|credential|authorization"
    r"|^-hft$",
    re.I,
)
# These three also match inside an argument, such as a URL or a JSON value.
_NAMED_VALUE = re.compile(r"""(?<![\w-])(?=(\w+)["']?=["']?([^\s"'&]+))""")
_JSON_FIELD = re.compile(r'(?="([\w-]+)": ?"((?:[^"\\]|\\.)*+)")')
_KNOWN_SECRET_FORMAT = re.compile(r"""Bearer ([^\s"']+)|://([^/@\s]+)@|\b((?:hf_|sk-)[\w-]{20,})""")
_ASSIGNMENT = re.compile(r"(?:--?[\w-]+=(?=\w+=))?([\w-]+)(?:=|: )(.+)", re.DOTALL)  # also `--env=A=B`, and a header
_FLAG = re.compile(r"-[\w-]+")
_SHORT_NUMBER = re.compile(r"[\d.]{1,5}")
_MAX_SCRIPT_DEPTH = 3  # as in `ssh HOST "sh -c '...'"`


def find_secrets(config: Config) -> tuple[str, ...]:
    """Return every form of each secret, longest first."""
    secrets = {*config.api_keys, *(peer.api_key or "" for peer in config.peers.values())}
    for candidate in set(_find_candidates(config)):
        # A value may be a list of keys, or `user:password`.
        parts = (part for part in re.split("[,:]", candidate) if len(part) >= MIN_SUBSTRING_LENGTH)
        secrets.update(secret for secret in (candidate, *parts) if not _SHORT_NUMBER.fullmatch(secret))
    return list_secret_forms(secret for secret in secrets if secret.strip())


def _find_candidates(config: Config) -> Iterator[str]:
    """Yield the values whose name or format suggests a secret."""
    lines = [peer.proxy_url for peer in config.peers.values()]
    named_values: set[tuple[str, str]] = set()
    for model in config.models.values():
        server = model.server
        lines += (*server.argv, *server.stop_argv, server.proxy_url, server.health_endpoint or "", *server.env.values())
        named_values.update(server.env.items())
        for words in (server.argv, server.stop_argv, tuple(server.env.values())):
            named_values.update(_find_named_values(words))
    filters = [model.filters for model in config.models.values()] + [peer.filters for peer in config.peers.values()]
    text = "\n".join((*lines, encode(filters).decode()))
    named_values.update(_NAMED_VALUE.findall(text))
    for name, json_text in _JSON_FIELD.findall(text):
        named_values.add((name, json_text))
        with suppress(ValueError):
            named_values.add((name, decode(f'"{json_text}"')))
    yield from (value for name, value in named_values if _SECRET_NAME.search(name))
    yield from map("".join, _KNOWN_SECRET_FORMAT.findall(text))
    # ${env.X} can substitute a variable into any value, such as a description.
    yield from (
        value for name, value in os.environ.items() if len(value) >= MIN_SUBSTRING_LENGTH and _SECRET_NAME.search(name)
    )


def _find_named_values(words: Sequence[str], depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield each flag or variable with its value, including those in a shell script that is one of `words`."""
    for index, word in enumerate(words):
        if _FLAG.fullmatch(word):
            yield from ((word, value) for value in words[index + 1 : index + 2] if not value.startswith("-"))
            if word == "--api-key":  # some servers take several. A path, a URL or an image ends the list.
                other_keys = takewhile(re.compile(r"\w[\w-]{7,}").fullmatch, words[index + 2 :])
                yield from ((word, key) for key in other_keys)
        elif match := _ASSIGNMENT.fullmatch(word):
            yield match[1], match[2]
        if depth < _MAX_SCRIPT_DEPTH and len(word.split(maxsplit=1)) > 1:
            # The server prints the unquoted value, but the command itself contains the quoted one.
            for script_words in (split_command(word, is_windows=False), split_quoted_words(word)):
                yield from _find_named_values([part.rstrip(";") for part in script_words], depth + 1)
