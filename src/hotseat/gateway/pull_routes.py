"""The routes that download a model: Ollama's /api/pull, and /hotseat/pull for the command line and the dashboard."""

import hashlib
import ipaddress
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from hotseat.errors import Error
from hotseat.gateway.auth import get_key_policy
from hotseat.gateway.errors import HttpError
from hotseat.gateway.key_restrictions import build_restricted_error
from hotseat.gateway.model_pulls import ModelPull, PullManager
from hotseat.gateway.ollama.catalog import resolve_ollama_name
from hotseat.gateway.request_body import read_json
from hotseat.gateway.responses import EVENT_STREAM, NO_BUFFERING_HEADERS, build_json_response, encode_sse_event
from hotseat.gateway.state import Gateway

_PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP")

type PullEvents = AsyncGenerator[dict[str, object], None]


class _OllamaPullRequest(msgspec.Struct):
    model: str = ""
    name: str = ""  # older clients send this instead of `model`
    stream: bool | None = None


def add_routes(app: web.Application, gateway: Gateway) -> None:
    handlers = PullHandlers(gateway)
    app.router.add_post("/api/pull", handlers.pull_for_ollama)
    app.router.add_post("/hotseat/pull", handlers.pull_model)
    app.router.add_get("/hotseat/pulls", handlers.list_pulls)


class PullHandlers:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._manager = PullManager(gateway)

    async def list_pulls(self, request: web.Request) -> web.Response:
        pulls = (
            []
            if get_key_policy(request).is_restricted
            else [pull.build_event() for pull in self._manager.pulls.values()]
        )
        return build_json_response({"is_allowed": self._is_pull_allowed(request), "pulls": pulls})

    async def pull_model(self, request: web.Request) -> web.StreamResponse:
        name = request.query.get("model", "")

        async def generate_events() -> PullEvents:
            async with aclosing(self._follow_pull(request, name)) as pulls:
                async for pull in pulls:
                    yield pull.build_event()
            yield {"done": True, "model": resolve_ollama_name(self._gateway, name, get_key_policy(request)).id}

        return await _stream_events(request, generate_events(), EVENT_STREAM, encode_sse_event)

    async def pull_for_ollama(self, request: web.Request) -> web.StreamResponse:
        parsed = _OllamaPullRequest()
        if request.body_exists:
            parsed = await read_json(self._gateway, request, _OllamaPullRequest)

        async def generate_events() -> PullEvents:
            async with aclosing(self._follow_pull(request, parsed.model or parsed.name)) as pulls:
                async for pull in pulls:
                    yield _build_ollama_event(pull)
            yield {"status": "success"}

        if parsed.stream is not False:
            return await _stream_events(request, generate_events(), "application/x-ndjson", _encode_json_line)
        last_event = None
        async for event in generate_events():
            last_event = event
        return build_json_response(last_event)

    async def _follow_pull(self, request: web.Request, name: str) -> AsyncGenerator[ModelPull, None]:
        """Yield nothing for a model that is already served, whoever asks."""
        with suppress(HttpError):
            resolve_ollama_name(self._gateway, name, get_key_policy(request))
            return
        if (key := get_key_policy(request)).is_restricted:
            raise build_restricted_error(key, "download models")
        if not self._is_pull_allowed(request):
            remedy = "Run `hotseat pull` on the gateway's machine, or start the gateway with `--allow-pull all`."
            raise HttpError(403, f"This client may not download models. {remedy}", "pull_not_allowed")
        async with aclosing(self._manager.follow_pull(name)) as pulls:
            async for pull in pulls:
                yield pull

    def _is_pull_allowed(self, request: web.Request) -> bool:
        policy = self._gateway.config.pull_policy
        if get_key_policy(request).is_restricted:
            return False
        return policy == "all" or (policy == "local" and _is_local_request(request))


def _is_local_request(request: web.Request) -> bool:
    """A reverse proxy and a web page also connect from loopback, but on behalf of another machine."""
    if not _is_loopback_host(request.remote) or any(name in request.headers for name in _PROXY_HEADERS):
        return False
    try:
        origin = request.headers.get("Origin", "//localhost")
        return all(_is_loopback_host(urlsplit(url).hostname) for url in (f"//{request.host}", origin))
    except ValueError:
        return False


def _is_loopback_host(host: str | None) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host or "")
        return address.is_loopback or address.is_unspecified  # OLLAMA_HOST is often 0.0.0.0
    return host == "localhost"


def _build_ollama_event(pull: ModelPull) -> dict[str, object]:
    if not pull.total_bytes:
        return {"status": "pulling manifest"}
    digest = hashlib.sha256(pull.name.encode()).hexdigest()  # clients draw one bar for each digest
    progress = {"digest": f"sha256:{digest}", "total": pull.total_bytes, "completed": pull.completed_bytes}
    return {"status": f"pulling {digest[:12]}", **progress}


def _encode_json_line(event: object) -> bytes:
    return msgspec.json.encode(event) + b"\n"


async def _stream_events(
    request: web.Request, events: PullEvents, content_type: str, encode_event: Callable[[object], bytes]
) -> web.StreamResponse:
    """An error before the first event is an HTTP status, and a later one is the last event."""
    response = web.StreamResponse(headers={"Content-Type": content_type, **NO_BUFFERING_HEADERS})
    with suppress(ConnectionError):
        async with aclosing(events):
            try:
                async for event in events:
                    await response.prepare(request)
                    await response.write(encode_event(event))
            except Error as error:
                if not response.prepared:
                    raise
                await response.write(encode_event({"error": str(error)}))
    return response
