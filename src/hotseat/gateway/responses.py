"""Response encodings and headers that several routes share."""

from collections.abc import Iterable

import msgspec
from aiohttp import web

EVENT_STREAM = "text/event-stream"
NO_BUFFERING_HEADERS = {"X-Accel-Buffering": "no"}  # nginx would otherwise buffer a stream


def build_json_response(value: object, headers: Iterable[tuple[str, str]] = (), status: int = 200) -> web.Response:
    return web.Response(
        status=status, body=msgspec.json.encode(value), headers=headers, content_type="application/json"
    )


def encode_sse_event(value: object) -> bytes:
    """Return a server-sent event whose data is `value` as JSON."""
    return b"data: %s\n\n" % msgspec.json.encode(value)
