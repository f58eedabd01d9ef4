"""HTTP errors, and their conversion from hotseat's exceptions and from upstream error responses."""

from contextlib import suppress

import msgspec
from aiohttp import web

from hotseat import errors
from hotseat.json_depth import decode_bounded_json

_STATUS_AND_CODE: dict[type[errors.Error], tuple[int, str]] = {
    errors.UnknownModel: (404, "model_not_found"),
    # Clients retry a 5xx status, and a retry of these two cannot succeed.
    errors.ModelTooLarge: (400, "model_too_large"),
    errors.Deadlock: (409, "deadlock"),
    errors.LoadFailed: (502, "load_failed"),
    errors.WorkerLost: (502, "backend_lost"),
    errors.Closed: (503, "shutting_down"),
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(errors.Error):
    """Ends a request with an error response."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code
        self.is_reported = False  # the response listeners have already been called, with the model's id

    def build_fields(self) -> dict[str, str | None]:
        """Return OpenAI's error object."""
        return {
            "message": self.message.encode(errors="replace").decode(),
            "type": _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error"),
            "param": None,
            "code": self.code,
        }

    def encode_body(self) -> bytes:
        """Return OpenAI's error format, plus the top-level `type` that Anthropic's clients require."""
        return msgspec.json.encode({"type": "error", "error": self.build_fields()})

    def build_response(self) -> web.Response:
        response = web.Response(status=self.status, body=self.encode_body(), content_type="application/json")
        if self.status == 401:
            response.headers["WWW-Authenticate"] = 'Basic realm="hotseat"'
        elif self.status in (429, 503):
            response.headers["Retry-After"] = "1"
        return response


def convert_to_http_error(error: errors.Error) -> HttpError:
    if isinstance(error, HttpError):
        return error
    status, code = next((pair for base, pair in _STATUS_AND_CODE.items() if isinstance(error, base)), (500, None))
    return HttpError(status, str(error), code)


def parse_upstream_error(status: int, body: bytes) -> HttpError:
    """Convert an upstream error response that cannot be proxied unchanged."""
    fields = None
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        fields = decode_bounded_json(body, object)
    match fields:
        case {"error": {"message": message}} | {"error": str(message)} | {"detail": message}:
            return HttpError(status, str(message), "backend_refused")
    excerpt = body[:2000].decode(errors="replace")
    return HttpError(status, f"The backend returned status {status}: {excerpt}", "backend_refused")
