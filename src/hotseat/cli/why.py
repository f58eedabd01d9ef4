"""`hotseat why`."""

from typing import Annotated

import typer

from hotseat.cli.gateway_client import UrlOption, fetch_text


def explain_model(model: Annotated[str, typer.Argument(help="A model name or alias.")], url: UrlOption = None) -> None:
    """Explain what blocks a model's requests, and why it was loaded or unloaded."""
    print(fetch_text(url, "why", model=model), end="")
