"""Rejects a YAML configuration whose security settings are misspelt or misplaced. Other unknown keys only warn."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from hotseat.config.llama_swap.document import YamlMapping
from hotseat.config.llama_swap.section import ConfigSection
from hotseat.config.security_keys import describe_ignored_security_key
from hotseat.config.text import format_suggestion


def reject_ignored_security_keys(sections: Sequence[ConfigSection]) -> None:
    """Call it once every known key has been read."""
    describe_key = cache(describe_ignored_security_key)
    # An unknown key may only define an anchor. If its alias is the value of a known key, it does take effect.
    used_value_ids = {
        id(item)
        for section in sections
        for key, value in section.mapping.items()
        if key in section.known_keys and key not in section.ignored_keys and value is not None
        for item in (value, *(value if isinstance(value, list) else ()))
    }

    def find_problem(key: str, value: Any) -> str | None:
        return None if id(value) in used_value_ids else describe_key(key)

    for section in sections:
        for key, value in section.mapping.items():
            if key in section.known_keys and key not in section.ignored_keys:
                continue
            if section.key_prefix.startswith("security."):
                hint = describe_key(key) or f"unknown security setting.{format_suggestion(key, section.known_keys, 0)}"
                raise section.build_error(key, hint)
            if problem := find_problem(key, value):
                raise section.build_error(key, problem)
            if id(value) not in used_value_ids:
                for problem in _find_nested_problems(value, find_problem):
                    raise section.build_error(key, problem)


def _find_nested_problems(value: Any, find_problem: Callable[[str, Any], str | None]) -> Iterator[str]:
    if isinstance(value, YamlMapping):
        for key, item in value.items():
            if problem := find_problem(key, item):
                yield f"{key}: {problem}"
            yield from _find_nested_problems(item, find_problem)
    elif isinstance(value, list):
        for item in value:
            yield from _find_nested_problems(item, find_problem)
