"""The HTTP layer that the built-in servers share: authentication, errors in OpenAI's format, and the health check."""

import asyncio
import hmac
import logging
import sys
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from hotseat.json_depth import decode_bounded_json

_HEALTH_PATH = "/health"

_logger = logging.getLogger(__name__)


class InvalidInputError(Exception):
    """Becomes a response with status 400."""


class ModelService(Protocol):
    @property
    def handlers(self) -> Mapping[str, Handler]:
        """By POST path, without the optional prefix `/v1`."""


async def read_json_body[T](request: web.Request, body_type: type[T]) -> T:
    try:
        return decode_bounded_json(await request.read(), body_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInputError(f"The request body is invalid: {error}.") from None


def encode_json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def create_app(service: ModelService, api_key: str) -> web.Application:
    expected_header = f"Bearer {api_key}".encode()

    @web.middleware
    async def require_api_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        header = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path == _HEALTH_PATH or hmac.compare_digest(header, expected_header):
            return await handler(request)
        return _build_error_response(401, "Send requests to the hotseat gateway.")

    async def reject_route(request: web.Request) -> web.Response:
        paths = " and ".join(f"/v1{path}" for path in service.handlers)
        return _build_error_response(404, f"This model serves only POST {paths}.")

    # The gateway limits the size of a body.
    app = web.Application(middlewares=[require_api_key, _convert_errors], client_max_size=sys.maxsize)
    app.router.add_get(_HEALTH_PATH, _get_health)
    for path, handler in service.handlers.items():
        app.add_routes([web.post(path, handler), web.post(f"/v1{path}", handler)])
    app.router.add_route("*", "/{path:.*}", reject_route)
    return app


def run_server(service: ModelService, host: str, port: int, api_key: str) -> None:
    """SIGTERM keeps its default action: the gateway has drained the server, and a clean exit would slow the swap."""

    async def serve_forever() -> None:
        runner = web.AppRunner(create_app(service, api_key), access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, host, port).start()
        await asyncio.Event().wait()

    asyncio.run(serve_forever())


async def _get_health(_: web.Request) -> web.Response:
    return encode_json_response({"status": "ok"})


@web.middleware
async def _convert_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except InvalidInputError as error:
        return _build_error_response(400, str(error))
    except Exception as error:
        _logger.exception("%s failed", request.path)
        return _build_error_response(500, f"The model failed with {type(error).__name__}: {error}")


def _build_error_response(status: int, message: str) -> web.Response:
    error_type = "server_error" if status >= 500 else "invalid_request_error"
    return encode_json_response({"error": {"message": message, "type": error_type, "code": status}}, status)
