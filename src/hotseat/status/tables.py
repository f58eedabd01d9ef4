"""Renders a status as tables: plain text for terminals, HTML for notebooks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple, Self

from msgspec import structs

from hotseat.status.structs import RAM, DeviceStatus, LeaseStatus, RequestStatus, Status, WorkerStatus
from hotseat.units import format_duration, format_size

MAX_ROWS = 20  # of leases, of waiting requests, and of unloaded models


class StatusReport(Status, frozen=True):
    """A status that prints as tables, and renders in a notebook."""

    workers: tuple[WorkerStatus, ...] = ()

    @classmethod
    def from_status(cls, status: Status, workers: Iterable[WorkerStatus] = ()) -> Self:
        return cls(**structs.asdict(status), workers=tuple(workers))

    def __repr__(self) -> str:
        return "\n\n".join(table.render_text() for table in _build_tables(self) if table.rows or table.footer)

    def _repr_html_(self) -> str:
        return "".join(table.render_html() for table in _build_tables(self) if table.rows or table.footer)


def escape_control_characters(text: str) -> str:
    """Replace control characters with escape sequences, so that a name cannot inject terminal commands."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def get_activity(state: str, lease_count: int, is_in_grace_period: bool) -> str:
    """Return `state`, with "ready" refined to "busy", "held" (in its grace period) or "idle"."""
    if state != "ready":
        return state
    return "busy" if lease_count else "held" if is_in_grace_period else "idle"


class TextTable(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    footer: str = ""

    def render_text(self) -> str:
        cells = self._format_cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join(filter(None, [*lines, self.footer]))

    def render_html(self) -> str:
        rows = (
            "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
            for index, row in enumerate(self._format_cells())
            for tag in ["td" if index else "th"]
        )
        footer = f"<p>{self.footer}</p>" if self.footer else ""
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>{footer}"

    def _format_cells(self) -> list[list[str]]:
        """Return the headings and the rows as text, without empty columns."""
        columns = (column for column in zip(self.headings, *self.rows, strict=True) if any(column[1:]))
        formatted = [[escape_control_characters(str(cell or "")) for cell in column] for column in columns]
        return [list(row) for row in zip(*formatted, strict=True)]


def _build_tables(report: StatusReport) -> Iterator[TextTable]:
    yield TextTable(
        ("DEVICE", "NODE", "IN USE", "OTHER PROGRAMS"),
        [
            (device.name, device.node, _format_usage(device), _format_nonzero_size(device.taken_bytes))
            for device in report.devices
        ],
    )
    yield TextTable(
        ("LIMIT", "IN USE"), [(name, _format_limit(name, *amounts)) for name, amounts in report.limits.items()]
    )
    yield _build_model_table(report)
    yield TextTable(
        ("WORKER", "NODE", "MODEL", "STATE", "AGE"),
        [
            (worker.pid, worker.node, worker.model, worker.state, format_duration(worker.age_s))
            for worker in report.workers
        ],
    )
    # A plain lease is already counted in its model's row.
    leases = [lease for lease in report.leases if (lease.name,) != lease.models or lease.paused or lease.exclusive]
    yield TextTable(
        ("HOLDER", "STATE", "FOR", "PRIORITY", "HOLDS"),
        [_build_lease_row(lease) for lease in leases[:MAX_ROWS]],
        _format_omitted_count(len(leases)),
    )
    yield TextTable(
        ("#", "WAITING", "FOR", "PRIORITY", "WHY"),
        [_build_request_row(request) for request in report.queue[:MAX_ROWS]],
        _format_omitted_count(report.waiting),
    )


def _build_model_table(status: Status) -> TextTable:
    active = [name for name, model in status.models.items() if model.state != "unloaded" or model.waiting]
    unloaded = [name for name, model in status.models.items() if model.state == "unloaded" and not model.waiting]
    omits_unloaded = len(unloaded) > MAX_ROWS
    return TextTable(
        ("MODEL", "STATE", "AGE", "MEMORY", "ON", "RUNNING", "WAITING", "LOADS", "LAST TRANSITION"),
        [_build_model_row(name, status) for name in (active if omits_unloaded else active + unloaded)],
        f"{len(unloaded)} models are not loaded" if omits_unloaded else "",
    )


def _build_model_row(name: str, status: Status) -> Sequence[object]:
    model = status.models[name]
    replicas = [replica for replica in status.seats if replica.model == name]
    ages_s = [replica.age_s for replica in replicas if replica.state == model.state]
    devices = [device for replica in replicas for device in replica.device_bytes] if len(status.devices) > 1 else []
    streamed = f" (streams {format_size(model.streamed_bytes)} more)" if model.streamed_bytes else ""
    return (
        name,
        get_activity(model.state, model.leases, any(replica.held for replica in replicas)),
        format_duration(max(ages_s)) if ages_s else "",
        _format_nonzero_size(model.resident_bytes) + streamed,
        ", ".join(devices),
        model.leases,
        model.waiting,
        model.loads,
        model.reason,
    )


def _build_lease_row(lease: LeaseStatus) -> Sequence[object]:
    resources = [*lease.models, _format_nonzero_size(lease.memory_bytes), "exclusive access" * lease.exclusive]
    state = "paused" if lease.paused else "running"
    return lease.name, state, format_duration(lease.age_s), lease.priority, ", ".join(filter(None, resources))


def _build_request_row(request: RequestStatus) -> Sequence[object]:
    waited = format_duration(request.waited_s) + " (starving)" * request.due
    return request.place, request.name, waited, request.priority, request.reason


def _format_nonzero_size(size_bytes: int) -> str:
    return format_size(size_bytes) if size_bytes else ""


def _format_usage(device: DeviceStatus) -> str:
    if device.capacity_bytes is None:
        return f"{format_size(device.used_bytes)}, no budget" if device.used_bytes else "no budget"
    return f"{format_size(device.used_bytes)} of {format_size(device.capacity_bytes)}"


def _format_limit(name: str, used: int, capacity: int) -> str:
    return f"{format_size(used)} of {format_size(capacity)}" if name.endswith(RAM) else f"{used} of {capacity}"


def _format_omitted_count(row_count: int) -> str:
    return f"and {row_count - MAX_ROWS} more" if row_count > MAX_ROWS else ""
