"""`hotseat logs`."""

import sys
from typing import Annotated

import typer

from hotseat.cli.gateway_client import UrlOption, stream_lines


def print_logs(
    model: Annotated[str | None, typer.Argument(help="Default: the logs of every backend and of hotseat.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Stream new output until interrupted.")] = False,
    url: UrlOption = None,
) -> None:
    """Print a backend's recent output."""
    for line in stream_lines(url, "GET", "logs", timeout_s=None, model=model, follow="true" if follow else None):
        sys.stdout.buffer.write(line)
        sys.stdout.flush()
