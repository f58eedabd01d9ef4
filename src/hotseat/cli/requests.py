"""`hotseat requests` and `hotseat cancel`."""

import json
from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import quote

import typer

from hotseat.cli.gateway_client import UrlOption, stream_lines
from hotseat.status import TextTable, escape_control_characters
from hotseat.units import format_duration

MAX_USER_AGENT_LENGTH = 24

type JsonRow = dict[str, Any]


def list_requests(
    url: UrlOption = None,
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=0, help="At most this many running, waiting and finished requests each.")
    ] = 20,
    shows_usage: Annotated[bool, typer.Option("--usage", help="Show the totals of each key and model.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
) -> None:
    """Show the running, waiting and recent requests."""
    route = "usage" if shows_usage else "requests"
    text = b"".join(stream_lines(url, "GET", route, limit=None if shows_usage else str(limit))).decode()
    if as_json:
        print(text)
    elif rows := json.loads(text)[route]:
        cells = [(_format_usage if shows_usage else _format_request)(row) for row in rows]
        print(TextTable(list(cells[0]), [list(row.values()) for row in cells]).render_text())
    else:
        print("no requests")


def cancel_request(
    request_id: Annotated[str, typer.Argument(metavar="ID", help="An id that `hotseat requests` prints.")],
    url: UrlOption = None,
) -> None:
    """Cancel a running or waiting request, or a load."""
    row = json.loads(b"".join(stream_lines(url, "DELETE", f"requests/{quote(request_id, '', errors='replace')}")))
    print(escape_control_characters(f"cancelled request {row['id']} to {row['model']}"))


def _format_request(row: JsonRow) -> dict[str, str]:
    """Return the cells by heading."""
    client, rate = row["client"], row["tokens_per_second"]
    user_agent = (client["user_agent"] or "")[:MAX_USER_AGENT_LENGTH]
    cancellation = row["cancelled_by"] and f"by {row['cancelled_by']}"
    failure = row["outcome"] == "failed" and _join_values([row["status"], row["error_code"]])
    return {
        "ID": row["id"],
        "STATE": row["outcome"] or row["state"],
        "MODEL": row["model"],
        "ROUTE": row["route"],
        "CLIENT": _join_values([client["key"], client["address"], user_agent]),
        "LABEL": row["label"],
        "QUEUED": _format_seconds(row["queue_s"]),
        "FIRST TOKEN": _format_seconds(row["time_to_first_token_s"]),
        "TOTAL": _format_seconds(row["duration_s"]),
        **_format_token_counts(row),
        "TOKENS/S": f"{rate:.1f}" if rate else "",
        "DETAIL": row["wait_reason"] or cancellation or failure or "",
    }


def _format_usage(row: JsonRow) -> dict[str, str]:
    return {
        "KEY": row["key"],
        "MODEL": row["model"],
        "REQUESTS": f"{row['requests']:,}",
        **_format_token_counts(row),
        "QUEUED": _format_seconds(row["queue_s"]),
        "RUNNING": _format_seconds(row["running_s"]),
    }


def _format_token_counts(row: JsonRow) -> dict[str, str]:
    counts = {kind.upper(): row[f"{kind}_tokens"] for kind in ("prompt", "cached", "generated")}
    return {heading: "" if count is None else f"{count:,}" for heading, count in counts.items()}


def _format_seconds(duration_s: float | None) -> str:
    return "" if duration_s is None else format_duration(round(duration_s, 3))


def _join_values(values: Sequence[object]) -> str:
    return " ".join(str(value) for value in values if value)
