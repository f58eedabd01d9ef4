"""`hotseat ps`."""

import time
from typing import Annotated

import typer

from hotseat.cli.gateway_client import UrlOption, fetch_text
from hotseat.client.address import GatewayUnreachable

REFRESH_INTERVAL_S = 0.5


def print_status(
    url: UrlOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the full status as one line of JSON.")] = False,
    should_watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh until interrupted.")] = False,
) -> None:
    """Show memory usage, models, leases and queued requests."""
    route = "status" if as_json else "ps"
    text = fetch_text(url, route)
    if not should_watch:
        print(text)
        return

    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, redirect_stdout=False) as live:
        while True:
            if as_json or not live.console.is_terminal:
                print(text, end="\n" if as_json else "\n\n", flush=True)
            else:
                live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
            time.sleep(REFRESH_INTERVAL_S)
            try:
                text = fetch_text(url, route)
            except GatewayUnreachable as error:
                if as_json:
                    raise
                text = str(error)
