"""The address of a running gateway, and plain HTTP requests to it."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import NamedTuple
from urllib.parse import urlsplit

from hotseat.errors import Error

DEFAULT_URL = "http://127.0.0.1:8080"
CONNECT_TIMEOUT_S = 5
MAX_ERROR_BODY_BYTES = 65536


class GatewayUnreachable(Error):
    """No gateway responds at the address."""


class GatewayAddress(NamedTuple):
    url: str  # with any path prefix, and no trailing slash
    headers: dict[str, str]

    @classmethod
    def resolve(cls, url: str | None = None, api_key: str | None = None) -> GatewayAddress:
        """Use the arguments, else HOTSEAT_URL and HOTSEAT_API_KEY, else `DEFAULT_URL` with no key."""
        url = url or os.environ.get("HOTSEAT_URL") or DEFAULT_URL
        url = url if "://" in url else f"http://{url}"
        api_key = (api_key or os.environ.get("HOTSEAT_API_KEY", "")).strip()
        if not api_key.isprintable():
            raise Error("The API key contains a line break or another control character. Pass only the key.")
        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isascii():
                # Users often pass their OpenAI base URL.
                url = url.rstrip("/").removesuffix("/v1")
                return cls(url, {"Authorization": f"Bearer {api_key}"} if api_key else {})
        raise Error(f"{url!r} is not a gateway's address. Write it like {DEFAULT_URL}.")

    def send_request(
        self, method: str, path: str, body: bytes | None = None, timeout_s: float | None = None
    ) -> HTTPResponse:
        """Return the unread response. For an error status, raise `Error` with the gateway's message."""
        parts = urlsplit(self.url)
        # urllib would send the key to a proxy that the environment names, or to the target of a redirect.
        connection_class = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        headers = {name: value.encode() for name, value in self.headers.items()} | {"Connection": b"close"}
        try:
            connection = connection_class(parts.hostname or "", parts.port, timeout=CONNECT_TIMEOUT_S)
            connection.request(method, parts.path + path, body, headers)
            connection.sock.settimeout(timeout_s)
            response = connection.getresponse()
        except (OSError, HTTPException) as cause:
            raise self.build_unreachable_error(cause) from cause
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            with response:
                raise Error(self._read_error_message(response))
        return response

    def build_unreachable_error(self, cause: Exception) -> GatewayUnreachable:
        return GatewayUnreachable(
            f"No gateway answers at {self.url} ({getattr(cause, 'strerror', None) or cause}). "
            "Start one with `hotseat serve`, or give its address with --url or HOTSEAT_URL."
        )

    def _read_error_message(self, response: HTTPResponse) -> str:
        from hotseat.json_depth import check_json_depth  # keeps msgspec out of the start-up time of `hotseat ps`

        if response.status == HTTPStatus.UNAUTHORIZED:
            problem = "refused the key" if self.headers else "needs a key"
            return f"The gateway at {self.url} {problem}. Set HOTSEAT_API_KEY to one of its apiKeys."
        with suppress(ValueError, LookupError, TypeError):
            check_json_depth(body := response.read(MAX_ERROR_BODY_BYTES))
            error = json.loads(body)["error"]
            if error["code"] != "no_route":
                return str(error["message"])
        return f"{self.url} answered {response.status} {response.reason}. Is that a hotseat gateway's address?"
