"""Typed access to one YAML mapping. Each error names its location and key, and unread keys are reported as unknown."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hotseat.config.errors import ConfigError
from hotseat.config.llama_swap.document import PlainScalar, YamlMapping
from hotseat.config.llama_swap.macros import MACRO_NAME, MAX_VALUE_LENGTH, RESERVED_MACROS, expand_macros
from hotseat.config.text import format_suggestion, parse_size_with_unit

MAX_WARNINGS = 200
MAX_EXPANDED_LENGTH = 32 * MAX_VALUE_LENGTH  # of all values together

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "y"), True) | dict.fromkeys(("false", "no", "off", "n"), False)
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}(?<!_)", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)


class ParseContext:
    """The state that all sections of one configuration share."""

    def __init__(self) -> None:
        self.sections: list[ConfigSection] = []
        self.warnings: dict[str, str] = {}  # by topic, so that a key repeated in every model is reported once
        self.expanded_length = 0

    def collect_warnings(self) -> tuple[str, ...]:
        """Return the warnings so far, plus one for each key that was never read."""
        for section in self.sections:
            for key in section.mapping:
                if key not in section.known_keys and key not in self.warnings and len(self.warnings) < MAX_WARNINGS:
                    suggestion = format_suggestion(key, section.known_keys, cutoff=0)
                    section.add_warning(key, f"unknown key, ignored.{suggestion}")
        return tuple(self.warnings.values())


class ConfigSection:
    """One mapping, with the macros in its scope. Reading a key marks it as known.

    `deferred_macros`, where a method takes it, are macros that stay unexpanded until the server starts.
    """

    def __init__(
        self, context: ParseContext, mapping: YamlMapping, location: str, key_prefix: str, macros: Mapping[str, str]
    ) -> None:
        self.mapping = mapping
        self.known_keys: set[str] = set()
        self.ignored_keys: set[str] = set()  # known, but without effect
        self._context = context
        self._location = location
        self.key_prefix = key_prefix
        self._macros = macros
        if mapping:
            context.sections.append(self)

    def __contains__(self, key: str) -> bool:
        return self.get_raw(key) is not None

    def __iter__(self) -> Iterator[str]:
        """Iterate over user-defined keys, such as model ids. All of them are marked as known."""
        self.known_keys.update(self.mapping)
        return iter(self.mapping)

    def build_error(self, key: str, message: str) -> ConfigError:
        return ConfigError(f"{self._get_location(key)}: {self.key_prefix}{key}: {message}")

    def add_warning(self, key: str, message: str, topic: str = "") -> None:
        """Add the warning unless there is already one on `topic`, which defaults to `key`."""
        self._context.warnings.setdefault(topic or key, str(self.build_error(key, message)))

    def ignore_keys(self, *keys: str) -> None:
        for key in keys:
            if key in self:
                self.ignored_keys.add(key)
                self.add_warning(key, "has no effect in hotseat, and can be removed.")

    def define_macros(self, **builtin_macros: str) -> None:
        """Bring this section's `macros` into scope. An overriding macro keeps the position of the overridden one."""
        definitions = self.get_section("macros")
        for name in definitions:
            if not MACRO_NAME.fullmatch(name) or name in RESERVED_MACROS:
                raise definitions.build_error(
                    name, f"name it with up to 63 letters, digits, - or _, and not {', '.join(RESERVED_MACROS)}."
                )
            if not isinstance(definitions.mapping[name], str):
                raise definitions.build_error(
                    name, 'a macro is one string, number or boolean. Write "" for an empty one.'
                )
        self._macros = {**self._macros, **definitions.mapping}
        self.add_builtin_macros(**builtin_macros)

    def add_builtin_macros(self, **macros: str) -> None:
        """Define `macros` before all others, so that any macro may reference them."""
        self._macros = {**macros, **self._macros}

    def expand_value(self, key: str, value: Any, deferred_macros: Collection[str] = ()) -> str:
        """Return the scalar `value` with its macros expanded. `key` is used only in errors."""
        if not isinstance(value, str):
            raise self.build_error(key, "expected one value here, not a list or a mapping.")
        if "${" not in value:
            return value
        try:
            expanded = expand_macros(value, self._macros, deferred_macros)
        except ValueError as error:
            raise self.build_error(key, str(error)) from None
        self._context.expanded_length += len(expanded)
        if self._context.expanded_length > MAX_EXPANDED_LENGTH:
            raise self.build_error(
                key, f"the file's macros expand to over {MAX_EXPANDED_LENGTH:,} characters. Nest fewer of them."
            )
        return expanded

    def get_raw(self, key: str) -> Any:
        self.known_keys.add(key)
        return self.mapping.get(key)

    def get_section(self, key: str) -> "ConfigSection":
        mapping = self.get_raw(key) or YamlMapping()
        if not isinstance(mapping, YamlMapping):
            raise self.build_error(key, "expected indented `key: value` lines under it.")
        return ConfigSection(self._context, mapping, self._get_location(key), f"{self.key_prefix}{key}.", self._macros)

    def get_string(self, key: str, default: str = "", deferred_macros: Collection[str] = ()) -> str:
        value = self.get_raw(key)
        return str(self.expand_value(key, default if value is None else value, deferred_macros))

    def get_strings(self, key: str, deferred_macros: Collection[str] = ()) -> tuple[str, ...]:
        values = self.get_raw(key) or []
        values = [values] if isinstance(values, str) else values
        if not isinstance(values, list) or not all(isinstance(value, str | None) for value in values):
            raise self.build_error(key, "expected a list of strings, each on a line that starts with `- `.")
        return tuple(str(self.expand_value(key, value, deferred_macros)) for value in values if value is not None)

    def get_items(self, key: str) -> "Iterator[str | ConfigSection]":
        """Yield the items of a list of strings and mappings. A null item is an empty string."""
        values = self.get_raw(key)
        for value in values if isinstance(values, list) else [] if values is None else [values]:
            if isinstance(value, YamlMapping):
                prefix = f"{self.key_prefix}{key}."
                yield ConfigSection(self._context, value, self._get_location(key), prefix, self._macros)
            else:
                yield str(self.expand_value(key, value or ""))

    def get_choice[Choice: str](self, key: str, choices: tuple[Choice, ...], default: str = "") -> Choice:
        text = self.get_string(key) or default
        for choice in choices:
            if choice == text.lower():
                return choice
        raise self.build_error(key, f"expected one of {', '.join(choices)}, not {text!r}.")

    def get_boolean(self, key: str, default: bool = False) -> bool:
        text = self.get_string(key)
        if text and text.lower() not in _BOOLEANS:
            raise self.build_error(key, f"expected true or false, not {text!r}.")
        return _BOOLEANS.get(text.lower(), default)

    def get_seconds(self, key: str, minimum: float = 0) -> float | None:
        return self._get_number(key, minimum, "a number of seconds")

    def get_integer(self, key: str, minimum: float = 0) -> int | None:
        number = self._get_number(key, minimum, "a whole number")
        if number is not None and number % 1:
            raise self.build_error(key, f"expected a whole number, not {number}.")
        return None if number is None else int(number)

    def get_size(self, key: str) -> int | None:
        if not (text := self.get_string(key)):
            return None
        try:
            return parse_size_with_unit(text)
        except ValueError as error:
            raise self.build_error(key, str(error)) from None

    def get_json(self, key: str) -> Any:
        """Return the value with JSON types: unquoted scalars may become numbers and booleans."""

        def convert_value(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: convert_value(item) for name, item in value.items()}
            if isinstance(value, list):
                return [convert_value(item) for item in value]
            if value is None:
                return None
            value = self.expand_value(key, value)
            return _parse_plain_scalar(value) if isinstance(value, PlainScalar) else value

        return convert_value(self.get_raw(key))

    def get_json_object(self, key: str) -> dict[str, Any]:
        section = self.get_section(key)
        return {name: section.get_json(name) for name in section}

    def _get_number(self, key: str, minimum: float, description: str) -> float | None:
        if not (text := self.get_string(key)):
            return None
        number = _parse_plain_scalar(text.strip())
        if isinstance(number, str | bool):
            raise self.build_error(key, f"expected {description}, in digits only, not {text!r}.")
        if number < minimum:
            raise self.build_error(key, f"must be at least {minimum}, not {text}.")
        return number

    def _get_location(self, key: str) -> str:
        return self.mapping.locations.get(key, self._location)


def _parse_plain_scalar(text: str) -> str | bool | float:
    """Resolve the type by YAML 1.2, as llama-swap does: `no` and `12:30` are strings."""
    if text in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return text.lower() == "true"
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if len(text) < 64 and _FLOAT.fullmatch(text):
        return float(text)
    return str(text)
