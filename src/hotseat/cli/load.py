"""`hotseat load` and `hotseat unload`."""

import json
from contextlib import ExitStack
from typing import Annotated, Any

import typer

from hotseat.cli.gateway_client import UrlOption, stream_lines
from hotseat.errors import Error
from hotseat.units import format_duration


def load_model(model: Annotated[str, typer.Argument(help="A model name or alias.")], url: UrlOption = None) -> None:
    """Queue a load of a model, and return when it is ready."""
    result = run_operation(url, "load", model)
    duration = format_duration(result["took_s"])
    _print_escaped(f"{model} was already loaded" if result["was_ready"] else f"{model} is ready, after {duration}")


def unload_model(
    model: Annotated[str | None, typer.Argument(help="Default: every model.")] = None,
    url: UrlOption = None,
    is_forced: Annotated[bool, typer.Option("--force", "-f", help="Cancel its requests, and any load of it.")] = False,
) -> None:
    """Unload a model after its running requests have finished."""
    if unloaded_models := run_operation(url, "unload", model, force="true" if is_forced else None)["unloaded"]:
        _print_escaped(f"unloaded {', '.join(unloaded_models)}")
    else:
        _print_escaped(f"{model} was not loaded" if model else "nothing was loaded")


def run_operation(url: str | None, operation: str, model: str | None, force: str | None = None) -> Any:
    """Run `operation` on the gateway, display any progress events, and return the final event."""
    with ExitStack() as stack:
        update_progress = None
        for line in filter(bytes.strip, stream_lines(url, "POST", operation, model=model, force=force)):
            event = json.loads(line.removeprefix(b"data:"))
            if "error" in event:
                raise Error(event["error"])
            if "done" in event:
                return event
            from hotseat.cli.progress_bar import open_progress_bar

            update_progress = update_progress or stack.enter_context(open_progress_bar())
            update_progress(event["reason"], event.get("fraction"))
    raise Error(
        f"The gateway closed the connection before it could {operation} {model or 'the models'}. "
        "Check that it is still running, and retry."
    )


def _print_escaped(message: str) -> None:
    from hotseat.status import escape_control_characters

    print(escape_control_characters(message))
