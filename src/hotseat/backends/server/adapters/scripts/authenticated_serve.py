"""Runs `transformers serve`, which has no API key option, and rejects every request without $HOTSEAT_BACKEND_API_KEY.

Usage: python authenticated_serve.py /path/to/transformers serve ARGUMENTS
"""

import hmac
import os
import signal
import sys
from typing import Any

API_KEY_VARIABLE = "HOTSEAT_BACKEND_API_KEY"


class ApiKeyMiddleware:
    """ASGI middleware. `/health` is public, as it is in llama-server."""

    def __init__(self, app: Any, api_key: str) -> None:
        self._app = app
        self._expected_header = f"Bearer {api_key}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._is_authorized(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": b"Send requests to the hotseat gateway.\n"})

    def _is_authorized(self, scope: Any) -> bool:
        return hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self._expected_header)


def exit_on_signal(_server: Any, signal_number: int, _frame: Any) -> None:
    """The gateway has drained the server, so uvicorn's graceful shutdown would only add 0.2 s to every swap."""
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)


def main() -> None:
    import uvicorn
    from transformers.cli.transformers import main as run_transformers

    api_key, load_config = os.environ.pop(API_KEY_VARIABLE), uvicorn.Config.load

    def load_authenticated_config(config: Any) -> None:
        load_config(config)
        config.loaded_app = ApiKeyMiddleware(config.loaded_app, api_key)

    uvicorn.Config.load = load_authenticated_config  # type: ignore[assignment]
    uvicorn.Server.handle_exit = exit_on_signal  # type: ignore[assignment]
    del sys.argv[0]
    run_transformers()  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
