"""`hotseat run`: reserves part of a gateway's devices while a command runs."""

import os
import shlex
import shutil
import signal
import sys
from typing import Annotated

import typer

from hotseat.cli.gateway_client import UrlOption
from hotseat.errors import Error

# Every argument after the command's name belongs to the command.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}
# The exit statuses that shells use.
EXIT_NOT_EXECUTABLE = 126
EXIT_NOT_FOUND = 127


def run_command(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    url: UrlOption = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Memory to reserve. Default: all, or none with --exclusive.")
    ] = None,
    is_exclusive: Annotated[bool, typer.Option("--exclusive", help="Let nothing else run concurrently.")] = False,
    priority: Annotated[int, typer.Option(help="A higher priority is granted first, and preempts a lower one.")] = 0,
    label: Annotated[str | None, typer.Option(help="The name shown in `hotseat ps`. Default: the command.")] = None,
) -> None:
    """Reserve capacity on a gateway's devices, run a command, and exit with its status."""
    from hotseat.client.address import GatewayAddress
    from hotseat.client.command_reservation import CommandReservation
    from hotseat.system.foreground import exit_with_status, run_in_foreground

    program = command[0]
    if not shutil.which(program):
        is_existing_path = os.sep in program and os.access(program, os.F_OK)
        _print_diagnostic(f"{program}: {'not executable' if is_existing_path else 'command not found'}")
        raise typer.Exit(EXIT_NOT_EXECUTABLE if is_existing_path else EXIT_NOT_FOUND)
    try:
        reservation = CommandReservation(
            GatewayAddress.resolve(url),
            memory=memory or (None if is_exclusive else "all"),
            is_exclusive=is_exclusive,
            priority=priority,
            label=label or _build_default_label(command),
            on_message=_print_diagnostic,
        )
    except ValueError as error:
        raise Error(str(error)) from None
    try:
        with reservation as environment:
            exit_status = run_in_foreground(command, os.environ | environment)
    except KeyboardInterrupt:
        exit_status = -signal.SIGINT
    except OSError as error:
        _print_diagnostic(f"{program}: {error.strerror}")
        exit_status = EXIT_NOT_EXECUTABLE
    exit_with_status(exit_status)


def _build_default_label(command: list[str]) -> str:
    """Use at most two arguments: the others may contain secrets, and every client of the gateway can read a label."""
    return shlex.join(os.path.basename(argument) for argument in command[:2] if "=" not in argument)  # noqa: PTH119


def _print_diagnostic(message: str) -> None:
    from hotseat.status import escape_control_characters

    print(f"hotseat: {escape_control_characters(message)}", file=sys.stderr, flush=True)
