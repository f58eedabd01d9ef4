"""Progress on standard error: a bar in a terminal, otherwise one line for each new reason."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from hotseat.status import escape_control_characters


@contextmanager
def open_progress_bar() -> Iterator[Callable[[str, float | None], None]]:
    """Yield `update_progress(reason, fraction)`. `fraction` is None when the total duration is unknown."""
    console = Console(stderr=True)
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    last_reason_template = ""

    def update_progress(reason: str, fraction: float | None) -> None:
        nonlocal last_reason_template
        description = escape_control_characters(reason)
        progress.tasks[0].total = None if fraction is None else 1
        progress.update(task_id, description=description, completed=fraction or 0)
        # Ignore numbers in the comparison, so that a countdown prints only one line.
        reason_template = re.sub(r"[\d.]+ ?(?:[KMGT]?i?B\b)?", "", reason)
        if reason.startswith("downloading"):  # it may take an hour, so each tenth prints a line
            reason_template += str(int((fraction or 0) * 10))
        if not console.is_terminal and reason_template != last_reason_template:
            last_reason_template = reason_template
            console.out(description, highlight=False)

    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task_id = progress.add_task("", total=None)
        yield update_progress
