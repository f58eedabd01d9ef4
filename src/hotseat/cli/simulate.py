"""`hotseat simulate`."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from hotseat.units import format_size, parse_size

if TYPE_CHECKING:
    from hotseat.simulator.replay import ReplayResult

ROW_TITLES = {  # by field of `ReplayResult`
    "requests": "requests served",
    "refused": "rejected as too large",
    "loads": "loads",
    "mean_wait_s": "mean wait",
    "p95_wait_s": "95th percentile wait",
    "worst_wait_s": "worst wait",
    "mean_latency_s": "mean latency",
}


def simulate_workload(
    file: Annotated[Path, Argument(help="A recording from `hotseat serve --record`, or one written by hand.")],
    budgets: Annotated[
        list[str] | None, Option("--budget", metavar="SIZE", help="Memory budget per device. Repeat to compare.")
    ] = None,
    starvation_timeouts_s: Annotated[
        list[float] | None,
        Option("--patience", metavar="SECONDS", min=0, help="The starvation timeout. Repeat to compare."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Replay a recorded workload with other settings, and compare wait times and load counts."""
    from msgspec import to_builtins

    from hotseat.simulator.recording_format import read_rows
    from hotseat.simulator.replay import Recording

    budgets_bytes: list[int | None] = [_parse_budget_option(budget) for budget in budgets or ()]
    timeouts_s: list[float | None] = list(starvation_timeouts_s or ())
    logging.disable()
    recording = Recording(read_rows(file))
    results = {"recorded": recording.summarize()} if recording.has_transitions else {}
    for budget_bytes in budgets_bytes or [None]:
        for timeout_s in timeouts_s or [None]:
            results[_format_settings(budget_bytes, timeout_s)] = recording.replay(budget_bytes, timeout_s)
    if as_json:
        print(json.dumps(to_builtins(results), indent=2))
    else:
        _print_table(results)


def _parse_budget_option(budget: str) -> int:
    try:
        budget_bytes = parse_size(budget)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--budget") from None
    if not budget_bytes:
        raise typer.BadParameter("No model fits in 0 bytes. Use a size such as 24GiB.", param_hint="--budget")
    return budget_bytes


def _format_settings(budget_bytes: int | None, starvation_timeout_s: float | None) -> str:
    """Return the column title of one replay, which is also its public key in the JSON output."""
    settings = [] if budget_bytes is None else [format_size(budget_bytes)]
    if starvation_timeout_s is not None:
        settings.append(f"patience {starvation_timeout_s:g} s")
    return ", ".join(settings) or "replayed"


def _print_table(results: dict[str, ReplayResult]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table("", *(Column(title, justify="right") for title in results), box=None)
    for field, title in ROW_TITLES.items():
        values = [getattr(result, field) for result in results.values()]
        if any(values) or field != "refused":
            table.add_row(title, *(f"{value:.2f} s" if field.endswith("_s") else str(value) for value in values))
    Console().print(table)
