"""File and text utilities that the parsers share."""

import json
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from hotseat.config.errors import ConfigError
from hotseat.units import format_size, parse_size

MAX_FILE_BYTES = 8 << 20


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over {format_size(MAX_FILE_BYTES)}. Is it the configuration file?")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line_number}: this is not UTF-8 text. Save the file as UTF-8.") from None


def list_directory(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError as error:
        raise ConfigError(f"The directory {directory} cannot be read: {error.strerror}. Check the path.") from None


def split_commas(text: str) -> tuple[str, ...]:
    """Return the distinct non-empty items of a comma-separated list."""
    return tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def parse_size_with_unit(text: str) -> int:
    """Parse a size. A number below 1 MiB without a unit is rejected, because the unit was probably omitted."""
    size_bytes = parse_size(text)
    if 0 < size_bytes < 1 << 20 and not text.strip()[-1].isalpha():
        raise ValueError(f"{text} has no unit, so it would mean bytes. Write {text}GiB or {text}MiB.")
    return size_bytes


def format_suggestion(name: str, candidates: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence to append that names the closest of `candidates`, or "" if none is within `cutoff`."""
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(name[:100].lower(), by_lowercase, n=1, cutoff=cutoff)
    return f" Did you mean {by_lowercase[matches[0]]!r}?" if matches else ""
