"""Closes the open streams that a reloaded configuration no longer authorizes."""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from hotseat.config import ApiKeyPolicy, Config
from hotseat.gateway.auth import authorize_request, get_key_policy
from hotseat.gateway.errors import HttpError

log = logging.getLogger("hotseat")


class OpenStreams:
    """The GET requests whose handler has begun its response: every feed, log stream, WebSocket and reservation.

    Other requests end by themselves, so a key rotation does not interrupt them.
    """

    def __init__(self) -> None:
        self._streams: dict[int, web.Request | None] = {}  # by the request's `id`; None until its response begins

    async def run_handler(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._streams[id(request)] = None
        try:
            return await handler(request)
        finally:
            del self._streams[id(request)]

    def record_response_start(self, request: web.Request, config: Config) -> None:
        if id(request) in self._streams:
            self._streams[id(request)] = request
            _close_if_unauthorized(request, config)  # its key may have been revoked while it waited for a model

    def close_unauthorized(self, config: Config) -> None:
        for request in list(self._streams.values()):
            if request is not None:
                _close_if_unauthorized(request, config)


def _get_access(key: ApiKeyPolicy) -> tuple[bool, tuple[str, ...] | None]:
    return key.is_restricted, key.models


def _close_if_unauthorized(request: web.Request, config: Config) -> None:
    try:
        key = authorize_request(request, config, requires_key=True)
        if key.is_restricted and _get_access(key) != _get_access(get_key_policy(request)):
            raise HttpError(403, "The key's restrictions have changed.", "key_restricted")
    except HttpError as error:
        log.warning("closed %r for %s after the reload: %s", request.path[:100], request.remote, error.code)
        if request.transport:
            request.transport.abort()  # this discards unsent data, and cancels the handler
