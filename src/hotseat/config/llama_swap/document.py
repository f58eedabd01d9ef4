"""Reads YAML files into one tree whose scalars stay strings, so that a model named `3.10` or `no` keeps its name."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hotseat.config.errors import ConfigError
from hotseat.config.text import read_text

# These limits apply with every alias expanded, because a few lines of aliases can denote billions of values.
MAX_VALUES = 250_000
MAX_DEPTH = 100
_CHARACTERS_PER_VALUE = 64  # a long scalar counts as several values

NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"  # common in text that is copied from a web page

_ENV_REFERENCE = re.compile(r"\$\{env\.([A-Za-z_]\w*)\}", re.ASCII)
_NULL_SPELLINGS = frozenset(("", "~", "null", "Null", "NULL"))
# Under these keys, a name that two files define is an error. Elsewhere, the two definitions are merged.
_UNIQUE_NAME_SECTIONS = frozenset(("models", "groups", "peers", "profiles", "selectors", "matrix"))


class PlainScalar(str):
    """An unquoted scalar, which may be interpreted as a number or a boolean."""


class YamlMapping(dict[str, Any]):
    """A mapping that records the `file:line` location of each key."""

    def __init__(self) -> None:
        self.locations: dict[str, str] = {}

    def set_item(self, key: str, value: Any, location: str) -> None:
        self[key], self.locations[key] = value, location


def read_documents(paths: list[Path]) -> YamlMapping:
    merged = YamlMapping()
    for path in paths:
        text = read_text(path)
        # An editor that saves in place truncates the file briefly, and a reload would then drop every model and key.
        if not text and len(paths) == 1:
            raise ConfigError(f"{path} is empty. Add `models:` and a model under it.")
        merged = _merge_mappings(merged, _parse_document(path, text), ())
    return merged


def _parse_document(path: Path, text: str) -> YamlMapping:
    # With an empty variable, `apiKeys: [${env.KEY}]` would become an empty list and disable authentication.
    for name in _ENV_REFERENCE.findall("".join(re.findall("^apiKeys:[^#\n]*", text, re.MULTILINE))):
        if os.environ.get(name) == "":
            raise ConfigError(f"{path}: apiKeys: a key is empty. Set the environment variable {name}.")
    text = _ENV_REFERENCE.sub(_resolve_env_reference, text)
    try:
        document = _DocumentBuilder(path, yaml.parse(text, yaml.CSafeLoader)).build_document()
    except yaml.MarkedYAMLError as error:
        line_index = error.problem_mark.line if error.problem_mark else 0
        location = f"{path}:{line_index + 1}"
        _reject_unresolved_variable("".join(text.split("\n")[line_index : line_index + 1]), location)
        remedy = _suggest_remedy(error, text)
        raise ConfigError(f"{location}: this is not valid YAML: {error.problem}. {remedy}") from None
    except (yaml.YAMLError, UnicodeError):
        raise ConfigError(f"{path} contains control characters. Is it the configuration file?") from None
    if not isinstance(document, YamlMapping | None):
        raise ConfigError(f"{path}: expected keys and values, such as `models:`, at the top of the file.")
    return document or YamlMapping()


def _suggest_remedy(error: yaml.MarkedYAMLError, text: str) -> str:
    if (index := text.find(NO_BREAK_SPACE)) >= 0:
        return f"Line {len(text[: index + 1].splitlines())} contains a no-break space. Replace it with a space."
    if "escape" in str(error.problem) or "hexdecimal" in str(error.problem):  # libyaml's spelling
        return "Put a Windows path in single quotes, or double its backslashes."
    return "Indent with spaces, not tabs, and quote a value that contains `: ` or starts with a symbol."


def _resolve_env_reference(match: re.Match[str]) -> str:
    """Return the variable's value. An unset or multi-line one stays unresolved, which is harmless in a comment."""
    value = os.environ.get(match[1])
    if value is None or "\n" in value or "\r" in value:
        return match[0]
    return value.replace("\\", "\\\\").replace('"', '\\"')


def _reject_unresolved_variable(text: str, location: str) -> None:
    if match := _ENV_REFERENCE.search(text):
        problem = "contains a line break. Remove it" if match[1] in os.environ else "is not set. Set it"
        raise ConfigError(
            f"{location}: the environment variable {match[1]} {problem}, or remove {match[0]} from the file."
        )


class _YamlAnchor(NamedTuple):
    value: Any
    value_count: int
    height: int


class _DocumentBuilder:
    """Builds the tree from libyaml's events, and enforces `MAX_VALUES` and `MAX_DEPTH`."""

    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self._path = str(path)
        self._events = events
        self._anchors: dict[str, _YamlAnchor] = {}
        self._value_count = 0
        self._depth = 0  # the number of open collections
        self._peak_depth = 0  # within the value being built, with its aliases expanded

    def build_document(self) -> Any:
        documents = [
            self._build_value(next(self._events)) for event in self._events if type(event) is yaml.DocumentStartEvent
        ]
        non_empty = [document for document in documents if document is not None]
        if len(non_empty) > 1:
            raise ConfigError(f"{self._path} contains several YAML documents. Remove the `---` lines between them.")
        return non_empty[0] if non_empty else None

    def _build_value(self, event: Any) -> Any:
        event_type, initial_value_count = type(event), self._value_count
        outer_depth, outer_peak_depth = self._depth, self._peak_depth
        self._peak_depth = outer_depth
        if isinstance(event, yaml.CollectionStartEvent):
            self._depth += 1
            self._record_depth(event, self._depth)
        value: Any
        if event_type is yaml.ScalarEvent:
            value = self._build_scalar(event)
        elif event_type is yaml.MappingStartEvent:
            value = self._build_mapping()
        elif event_type is yaml.SequenceStartEvent:
            value = [self._build_value(item) for item in self._iterate_until(yaml.SequenceEndEvent)]
        elif anchor := self._anchors.get(event.anchor):
            value = anchor.value
            self._record_depth(event, outer_depth + anchor.height)
            self._value_count += anchor.value_count
        else:
            raise ConfigError(
                f"{self._get_location(event)}: *{event.anchor} is undefined. Define &{event.anchor} above it."
            )
        self._value_count += 1
        if self._value_count > MAX_VALUES:
            raise ConfigError(
                f"{self._get_location(event)}: with its aliases expanded, the file has over {MAX_VALUES:,} values. "
                "Use fewer aliases inside aliases."
            )
        if event.anchor and event_type is not yaml.AliasEvent:
            value_count = self._value_count - initial_value_count
            self._anchors[event.anchor] = _YamlAnchor(value, value_count, self._peak_depth - outer_depth)
        self._depth, self._peak_depth = outer_depth, max(outer_peak_depth, self._peak_depth)
        return value

    def _build_scalar(self, event: Any) -> str | None:
        text: str = event.value
        if "${env." in text:
            _reject_unresolved_variable(text, self._get_location(event))
        if "\0" in text:
            raise ConfigError(
                f"{self._get_location(event)}: `\\0` is a null character. Put the value in single quotes."
            )
        self._value_count += len(text) // _CHARACTERS_PER_VALUE
        if event.style or str(event.tag).endswith(":str"):
            return text
        return None if text in _NULL_SPELLINGS else PlainScalar(text)

    def _build_mapping(self) -> YamlMapping:
        mapping, bases = YamlMapping(), []
        for event in self._iterate_until(yaml.MappingEndEvent):
            key, location = self._build_value(event), self._get_location(event)
            value = self._build_value(next(self._events))
            key = getattr(event, "value", key)  # the key `null` is a string
            if not isinstance(key, str):
                raise ConfigError(f"{location}: a key must be a string. Put quotes around it.")
            if key == "<<":
                bases += value if isinstance(value, list) else [value]
                if not all(isinstance(base, YamlMapping) for base in bases):
                    raise ConfigError(f"{location}: `<<` takes an alias of a mapping, as in `<<: *defaults`.")
            elif key in mapping:
                raise _build_duplicate_error(key, location, mapping.locations[key])
            else:
                mapping.set_item(str(key), value, location)
        for base in bases:
            for key in base:
                if key not in mapping:
                    mapping.set_item(key, base[key], base.locations[key])
        return mapping

    def _iterate_until(self, end_event_type: type) -> Iterator[Any]:
        while type(event := next(self._events)) is not end_event_type:
            yield event

    def _record_depth(self, event: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ConfigError(
                f"{self._get_location(event)}: values are nested too deeply. The limit is {MAX_DEPTH} levels."
            )
        self._peak_depth = max(self._peak_depth, depth)

    def _get_location(self, event: Any) -> str:
        return f"{self._path}:{event.start_mark.line + 1}"


def _build_duplicate_error(key: str, location: str, first_location: str) -> ConfigError:
    return ConfigError(
        f"{location}: duplicate {key!r}, first defined at {first_location}. Rename or remove one of them."
    )


def _merge_mappings(first: YamlMapping, second: YamlMapping, key_path: tuple[str, ...]) -> YamlMapping:
    merged = YamlMapping()
    for key in first:
        merged.set_item(key, first[key], first.locations[key])
    for key, new_value in second.items():
        old_value, location = first.get(key), second.locations[key]
        dotted_key = ".".join((*key_path, key))
        if key in first and key_path and key_path[-1] in _UNIQUE_NAME_SECTIONS:
            raise _build_duplicate_error(dotted_key, location, first.locations[key])
        if old_value is None:
            merged.set_item(key, new_value, location)
        elif isinstance(old_value, YamlMapping) and isinstance(new_value, YamlMapping):
            merged[key] = _merge_mappings(old_value, new_value, (*key_path, key))
        elif isinstance(old_value, list) and isinstance(new_value, list):
            merged[key] = old_value + new_value
        elif new_value is not None and new_value != old_value:
            raise ConfigError(f"{location}: {dotted_key} differs from {first.locations[key]}. Set it only once.")
    return merged
