"""The entry point: builds the Typer application from the command table, and runs it."""

import re
import sys
from collections.abc import Iterable
from importlib import import_module

import typer

from hotseat.errors import Error

# The module and the function of each command. Only the invoked command is imported, so `hotseat ps` starts quickly.
COMMANDS = {
    "serve": ("serve", "serve_models"),
    "check": ("check", "check_config"),
    "pull": ("pull", "pull_model"),
    "ps": ("ps", "print_status"),
    "why": ("why", "explain_model"),
    "requests": ("requests", "list_requests"),
    "cancel": ("requests", "cancel_request"),
    "load": ("load", "load_model"),
    "unload": ("load", "unload_model"),
    "logs": ("logs", "print_logs"),
    "run": ("run", "run_command"),
    "simulate": ("simulate", "simulate_workload"),
    "service": ("service", "manage_service"),
}
_SINGLE_DASH_LONG_OPTION = re.compile(r"-[a-z][a-z-]+(=.*)?")


def main() -> None:
    arguments = _normalize_arguments(sys.argv[1:])
    if arguments[:1] == ["--version"]:
        from importlib.metadata import version

        print("hotseat", version("hotseat"))
        return
    app = _build_app(arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS)
    try:
        app(arguments, prog_name="hotseat")
    except Error as error:
        sys.exit(f"hotseat: {error}")


def _build_app(command_names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        help="Many models, one GPU, no thrash.",
        callback=lambda: None,  # without a callback, Typer turns a single command into the top-level command
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in command_names:
        module_name, function_name = COMMANDS[name]
        module = import_module(f"hotseat.cli.{module_name}")
        app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(getattr(module, function_name))
    return app


def _normalize_arguments(arguments: list[str]) -> list[str]:
    """Accept llama-swap's command lines, which omit `serve` and may write a long option with a single dash."""
    if not arguments or not (arguments[0] in ("serve", "check", "service") or arguments[0].startswith("-")):
        return arguments
    arguments = [f"-{argument}" if _SINGLE_DASH_LONG_OPTION.fullmatch(argument) else argument for argument in arguments]
    return arguments if arguments[0] in (*COMMANDS, "-h", "--help", "--version") else ["serve", *arguments]
