"""Parses llama.cpp's INI dialect, which `configparser` misreads or rejects."""

import re
from typing import NamedTuple

from hotseat.config.errors import ConfigError

_HEADER = re.compile(r"\[([^\]]*)\]\s*(?:[;#].*)?")
_SETTING = re.compile(r"([A-Za-z_][\w.-]*)\s*=(.*)")
_QUOTED_VALUE = re.compile(r"""(?:"((?:\\"|[^"])*)"|'([^']*)')\s*(?:[;#].*)?""")
_QUOTATION_MARKS = tuple("\"'\u201c\u201d\u201e\u2018\u2019")


class IniSetting(NamedTuple):
    key: str
    text: str  # everything after `=`: see `parse_value`
    location: str  # file:line


def parse_ini(text: str, file_name: str) -> dict[str, list[IniSetting]]:
    """Return the settings of each section. Those before the first header belong to `default`."""
    sections: dict[str, list[IniSetting]] = {"default": []}
    header_line_numbers: dict[str, int] = {}
    name = "default"
    for line_number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
        location = f"{file_name}:{line_number}"
        if "\0" in line:
            raise ConfigError(f"{location}: contains control characters. Is it the presets file?")
        if header := _HEADER.fullmatch(line):
            name = _normalize_section_name(header[1].strip()) or "default"
            if (first_line_number := header_line_numbers.setdefault(name, line_number)) != line_number:
                raise ConfigError(
                    f"{location}: duplicate [{name}], first defined on line {first_line_number}. Rename or remove one."
                )
            sections.setdefault(name, [])
        elif setting := _SETTING.fullmatch(line):
            if setting[1] != "version":
                sections[name].append(IniSetting(setting[1], setting[2].strip(), location))
        elif line and line[0] not in ";#":
            raise ConfigError(f"{location}: expected `[model]` or `key = value`, with no dashes before the key.")
    if not sections["default"]:
        del sections["default"]
    return sections


def parse_value(text: str) -> str:
    """Return `text` without its comment and its enclosing quotes. Raise `ValueError` if the quoting is ambiguous."""
    if match := _QUOTED_VALUE.fullmatch(text):
        return match[2] if match[1] is None else match[1].replace('\\"', '"')
    if text.startswith(_QUOTATION_MARKS):
        raise ValueError("the value starts with a quote. Put one pair of straight quotes around all of it, or none.")
    return re.split("[;#]", text)[0].strip()


def _normalize_section_name(name: str) -> str:
    """Normalize the quantization tag: `repo:ud-q4_k_xl` becomes `repo:Q4_K_XL`."""
    repository, separator, tag = name.rpartition(":")
    return f"{repository}:{re.sub(r'^.*[-.](?=[A-Z0-9_]+$)', '', tag.upper())}" if separator else name
