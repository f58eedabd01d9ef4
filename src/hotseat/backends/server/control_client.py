"""The client for hotseat's own requests to a server: sleep, wake, probes and prompt caches."""

from typing import Any

from hotseat.backends.http import HttpClient
from hotseat.config import BusyProbeConfig, HttpCall
from hotseat.json_depth import decode_bounded_json


class ControlClient:
    """Every failure is an `OSError`."""

    def __init__(self, url: str, api_key: str, timeout_s: float) -> None:
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._client = HttpClient(url, self.headers)
        self._timeout_s = timeout_s

    async def send_call(self, call: HttpCall) -> bytes:
        """Return the response body."""
        if call.method != "GET":
            self._client.close()  # a new connection is faster than the keep-alive probe that reuse would wait for
        status, body = await self._client.fetch(call.method, call.path, call.body, self._timeout_s)
        if status >= 300:
            raise OSError(f"{call.method} {call.path} returned status {status}: {body[:300].decode(errors='replace')}")
        return body

    async def fetch_json(self, call: HttpCall) -> Any:
        try:
            return decode_bounded_json(await self.send_call(call), object)
        except ValueError as error:
            raise OSError(f"{call.method} {call.path} did not return JSON") from error

    async def evaluate_probe(self, probe: BusyProbeConfig) -> bool:
        document = await self.fetch_json(HttpCall(probe.path, "GET"))
        return any(_get_field(document, field) for field in probe.fields) if probe.fields else bool(document)

    def close(self) -> None:
        self._client.close()


def _get_field(document: Any, dotted_name: str) -> Any:
    for key in dotted_name.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document
