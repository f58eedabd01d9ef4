"""The recording format: one JSON object for each line, with times and sizes and never any request content."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from hotseat.errors import Error
from hotseat.json_depth import check_json_depth

VERSION = 1
REMEDY = "Pass a file written by `hotseat serve --record`."
Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class _Row(Struct, omit_defaults=True, tag_field="row"):
    pass


class StartRow(_Row, tag="start"):
    """Begins a run. A file may contain several runs in sequence."""

    version: int


class MachineRow(_Row, tag="machine"):
    devices: dict[str, int | None]  # allocatable bytes; None: unknown
    starvation_timeout_s: Seconds | None = field(default=None, name="patience_s")
    max_models: int | None = None


class ModelRow(_Row, tag="model"):
    """A later row with the same name replaces an earlier one."""

    name: str
    size_bytes: int | None = None
    load_s: Seconds | None = None  # used if there is no `TransitionRow` for a load
    offloaded_bytes: int | None = field(default=None, name="parked_bytes")
    slots: Annotated[int, Meta(ge=1)] | None = None
    max_replicas: int = field(default=1, name="max_seats")
    device_count: int = field(default=1, name="span")
    ttl_s: Seconds | None = None
    starvation_timeout_s: Seconds | None = field(default=None, name="patience_s")


class TransitionRow(_Row, tag="move"):
    model: str
    kind: str = field(name="verb")  # the value of a `TransitionKind`
    duration_s: Seconds = field(name="took_s")


class RequestRow(_Row, tag="request"):
    models: tuple[str, ...]  # empty for a reservation
    at_s: Seconds
    work_s: Seconds
    wait_s: Seconds = 0.0
    priority: int = 0
    memory_bytes: int = 0
    is_exclusive: bool = field(default=False, name="exclusive")

    @property
    def ended_at_s(self) -> float:
        return self.at_s + self.wait_s + self.work_s


Row = StartRow | MachineRow | ModelRow | TransitionRow | RequestRow


def read_rows(path: Path) -> Iterator[Row]:
    decoder = msgspec.json.Decoder(Row)
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except (OSError, UnicodeError) as error:
        raise Error(f"Cannot read {path}: {error}. {REMEDY}") from None
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            check_json_depth(line)
            row = decoder.decode(line)
        except msgspec.DecodeError as error:
            if 1 < line_number == len(lines) and not line.endswith("\n"):
                return  # the gateway is still writing this line, or was killed
            raise Error(f"{path}, line {line_number}: {error}. {REMEDY}") from None
        if isinstance(row, StartRow) and row.version > VERSION:
            raise Error(f"{path} has format version {row.version}, and this hotseat reads up to {VERSION}. Upgrade it.")
        yield row
