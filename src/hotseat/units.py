"""Parsing and formatting of memory sizes and durations."""

import re
from collections.abc import Mapping
from typing import Literal

Size = int | str  # bytes, or text such as "24GiB"

# A size for each device by name, one size for the only device, or whatever the machine has free.
Budget = Mapping[str, int] | int | Literal["auto"]

_PREFIXES = "KMGT"
_SIZE_PATTERN = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([KMGT])I?)?B?", re.ASCII | re.IGNORECASE)


def parse_size(size: str | float) -> int:
    """Return `size` in bytes. `24G`, `24 GB` and `24GiB` all mean 24 * 1024**3, as GPU vendors use them."""
    match = _SIZE_PATTERN.fullmatch(" ".join(str(size).split()))
    if not match:
        raise ValueError(f"{size!r} is not a size. Write a number and a unit, such as 24GiB, 1.5G or 512MiB.")
    number, prefix = match.groups()
    integer_digits, _, fraction_digits = number.partition(".")
    unit_bytes = 1 << 10 * (_PREFIXES.index(prefix.upper()) + 1) if prefix else 1
    scale = int("1" + "0" * len(fraction_digits))
    return (int(integer_digits + fraction_digits) * unit_bytes + scale // 2) // scale


def parse_budget(budget: Mapping[str, str | int] | str | int) -> Budget:
    """Parse `"auto"`, a size, or a mapping from device name to size."""
    if isinstance(budget, Mapping):
        return {device: parse_size(size) for device, size in budget.items()}
    return "auto" if budget == "auto" else parse_size(budget)


def format_size(size_bytes: float) -> str:
    """Format a size in binary units: `512 MiB`, `1.5 GiB`."""
    unit = "B"
    for prefix in _PREFIXES:
        if abs(size_bytes) < 1024:
            break
        size_bytes, unit = size_bytes / 1024, f"{prefix}iB"
    return f"{round(size_bytes, 2 if abs(size_bytes) < 100 else 0):g} {unit}"


def format_budget(budget: Budget) -> str:
    if isinstance(budget, Mapping):
        return ", ".join(f"{format_size(size)} on {device}" for device, size in budget.items())
    return budget if isinstance(budget, str) else format_size(budget)


def format_duration(seconds: float) -> str:
    """Format a duration to about two significant digits: `0.013 s`, `1.5 s`, `90 s`, `12 min`, `3 h`."""
    if seconds < 9.95:
        return f"{round(seconds, 3):.2g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
