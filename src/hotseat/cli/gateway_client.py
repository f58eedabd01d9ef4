"""The `--url` option and the HTTP requests of the commands that connect to a running gateway."""

from collections.abc import Iterator
from http.client import HTTPException
from typing import Annotated
from urllib.parse import urlencode

import typer

from hotseat.client.address import DEFAULT_URL, GatewayAddress
from hotseat.errors import Error

READ_TIMEOUT_S = 10

UrlOption = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help=f"The gateway's address. Default: HOTSEAT_URL, else {DEFAULT_URL}. Set an API key in HOTSEAT_API_KEY.",
    ),
]


def stream_lines(
    url: str | None, method: str, route: str, timeout_s: float | None = READ_TIMEOUT_S, **query: str | None
) -> Iterator[bytes]:
    """Request `/hotseat/{route}`, and yield the response's lines as they arrive. Omit None values from `query`."""
    address = GatewayAddress.resolve(url)
    query_string = urlencode({name: value for name, value in query.items() if value is not None}, errors="replace")
    with address.send_request(method, f"/hotseat/{route}?{query_string}", timeout_s=timeout_s) as response:
        if response.headers.get_content_type() == "text/html":
            raise Error(f"{address.url} returned an HTML page. Check that it is the address of a hotseat gateway.")
        try:
            yield from response
        except (OSError, HTTPException) as cause:
            raise address.build_unreachable_error(cause) from cause


def fetch_text(url: str | None, route: str, model: str | None = None) -> str:
    return b"".join(stream_lines(url, "GET", route, model=model)).decode()
