"""The routes of Ollama's API."""

import asyncio
from contextlib import suppress
from functools import partial
from importlib.metadata import version

import msgspec
from aiohttp import web

from hotseat.config import ModelConfig
from hotseat.gateway.auth import get_key_policy
from hotseat.gateway.errors import HttpError
from hotseat.gateway.key_restrictions import build_restricted_error
from hotseat.gateway.model_resolver import RouteTarget
from hotseat.gateway.ollama.catalog import (
    check_image_support,
    describe_model,
    get_completion_features,
    list_models,
    list_running_models,
    resolve_ollama_name,
)
from hotseat.gateway.ollama.output_format import JsonOutputValidator
from hotseat.gateway.ollama.requests import (
    ChatRequest,
    CompletionRequest,
    EmbedRequest,
    GenerateRequest,
    JsonObject,
    OllamaRequest,
)
from hotseat.gateway.ollama.responses import ResponseTranslator
from hotseat.gateway.ollama.translated_request import TranslatedRequest
from hotseat.gateway.request_body import read_body, read_json
from hotseat.gateway.response_stream import FIRST_KEEP_ALIVE_S, KEEP_ALIVE_INTERVAL_S
from hotseat.gateway.responses import NO_BUFFERING_HEADERS, build_json_response
from hotseat.gateway.state import Gateway
from hotseat.gateway.upstream_request import UpstreamRequest

# Clients enable features by version, so this is the version of Ollama whose API is implemented.
API_VERSION = "0.12.11"
_MODEL_STORE_ROUTES = ("push", "create", "copy", "delete", "blobs")
# Errors on these paths use Ollama's format.
PATH_PREFIXES = tuple(
    f"/api/{name}"
    for name in ("chat", "generate", "embed", "show", "pull", "tags", "ps", "version", *_MODEL_STORE_ROUTES)
)
_ENCODER = msgspec.json.Encoder()


def add_routes(app: web.Application, gateway: Gateway) -> None:
    app.router.add_post("/api/chat", partial(_create_completion, ChatRequest, gateway))
    app.router.add_post("/api/generate", partial(_create_completion, GenerateRequest, gateway))
    app.router.add_post("/api/embed", partial(_create_embeddings, gateway))
    app.router.add_post("/api/embeddings", partial(_create_embeddings, gateway))
    app.router.add_post("/api/show", partial(_show_model, gateway))
    app.router.add_get("/api/tags", partial(_get_tags, gateway))
    app.router.add_get("/api/ps", partial(_get_running_models, gateway))
    app.router.add_get("/api/version", _get_version)
    for name in _MODEL_STORE_ROUTES:
        app.router.add_route("*", f"/api/{name}{{rest:(/.*)?}}", _reject_model_store_request)


def encode_error_line(error: HttpError) -> bytes:
    return _ENCODER.encode_lines([{"error": error.message.encode(errors="replace").decode()}])


async def _create_completion(
    schema: type[CompletionRequest], gateway: Gateway, request: web.Request
) -> web.StreamResponse:
    def build_context(response_text: str) -> JsonObject:
        return body.decode(GenerateRequest).build_context(response_text)

    body = await read_body(gateway, request)
    parsed = body.decode(schema)
    target, is_streaming = resolve_ollama_name(gateway, parsed.model, get_key_policy(request)), parsed.is_streaming
    validator = JsonOutputValidator(parsed.output_schema) if parsed.has_format else None
    translator = ResponseTranslator(parsed.model, build_context if schema is GenerateRequest else None, validator)
    if parsed.is_empty:
        done_reason = await _load_or_unload_model(gateway, request, target, parsed)
        return build_json_response(translator.build_chunk() | {"done": True, "done_reason": done_reason})
    if parsed.has_images:
        await asyncio.to_thread(check_image_support, target)
    get_features = partial(get_completion_features, target.config)
    translated = TranslatedRequest(
        gateway, request, target, parsed.ttl_s, *parsed.translate_body(get_features), parsed.num_ctx
    )
    del parsed  # free its images before the request waits in the queue
    if is_streaming:
        return await _stream_completion(request, translated, translator)
    async with translated.upstream as upstream:
        translator.record_grant()
        fields = await translator.translate_response(await translated.send())
        return build_json_response(fields, upstream.build_queue_headers())


async def _stream_completion(
    request: web.Request, translated: TranslatedRequest, translator: ResponseTranslator
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson", **NO_BUFFERING_HEADERS})

    async def write_lines(lines: bytes) -> None:
        if not response.prepared:
            response.headers.extend(translated.upstream.build_queue_headers())
            await response.prepare(request)
        await response.write(lines)

    async def send_keep_alives() -> None:
        await asyncio.sleep(FIRST_KEEP_ALIVE_S)
        with suppress(ConnectionError):
            while True:  # NDJSON has no comments, but an empty chunk does not change the result
                await write_lines(_ENCODER.encode_lines([translator.build_chunk()]))
                await asyncio.sleep(KEEP_ALIVE_INTERVAL_S)

    keep_alive_task = asyncio.create_task(send_keep_alives())
    try:
        async with translated.upstream:
            translator.record_grant()
            async for chunks in translator.translate_stream(await translated.send()):
                keep_alive_task.cancel()
                await write_lines(_ENCODER.encode_lines(chunks))
    except HttpError as error:
        if not response.prepared:
            raise
        if request.transport and request.transport.get_write_buffer_size():
            request.transport.abort()  # the client has stopped reading
        else:
            await write_lines(encode_error_line(error))
    finally:
        keep_alive_task.cancel()
    return response


async def _load_or_unload_model(
    gateway: Gateway, request: web.Request, target: RouteTarget, parsed: OllamaRequest
) -> str:
    """Handle a request with no input, and return its `done_reason`."""
    if parsed.ttl_s != 0:
        async with UpstreamRequest(gateway, request, target, parsed.ttl_s, num_ctx=parsed.num_ctx):
            return "load"
    if (key := get_key_policy(request)).is_restricted:
        raise build_restricted_error(key, "unload models")
    if isinstance(target.config, ModelConfig):
        await gateway.unload_model(target.id)
    return "unload"


async def _create_embeddings(gateway: Gateway, request: web.Request) -> web.Response:
    parsed = await read_json(gateway, request, EmbedRequest)
    target, translator = (
        resolve_ollama_name(gateway, parsed.model, get_key_policy(request)),
        ResponseTranslator(parsed.model),
    )
    is_legacy_route = request.path.endswith("/embeddings")
    if not (texts := parsed.prompt if is_legacy_route else parsed.input):
        await _load_or_unload_model(gateway, request, target, parsed)
        return build_json_response({"embedding": []} if is_legacy_route else {"model": parsed.model, "embeddings": []})
    options = {"truncate": False} if parsed.truncate is False else {}  # some servers truncate by default
    translated = TranslatedRequest(
        gateway, request, target, parsed.ttl_s, "/v1/embeddings", {"input": texts, **options}, parsed.num_ctx
    )
    send_request = translated.send if parsed.truncate is False else translated.send_with_truncation
    dimensions = parsed.dimensions
    del parsed, texts  # free the input before the request waits in the queue
    async with translated.upstream as upstream:
        translator.record_grant()
        fields = translator.translate_embeddings(await (await send_request()).read(), dimensions)
    if is_legacy_route:
        fields = {"embedding": next(iter(fields["embeddings"]), [])}
    return build_json_response(fields, upstream.build_queue_headers())


async def _show_model(gateway: Gateway, request: web.Request) -> web.Response:
    parsed = await read_json(gateway, request, OllamaRequest)
    target = resolve_ollama_name(gateway, parsed.model or parsed.name, get_key_policy(request))
    return build_json_response(await asyncio.to_thread(describe_model, gateway, target))


async def _get_tags(gateway: Gateway, request: web.Request) -> web.Response:
    return build_json_response({"models": await list_models(gateway, get_key_policy(request))})


async def _get_running_models(gateway: Gateway, request: web.Request) -> web.Response:
    return build_json_response({"models": await list_running_models(gateway, get_key_policy(request))})


async def _get_version(_: web.Request) -> web.Response:
    """llama-swap has the same path; `commit` and `build_date` are its fields."""
    commit = f"hotseat {version('hotseat')}"
    return build_json_response({"version": API_VERSION, "commit": commit, "build_date": "unknown"})


async def _reject_model_store_request(request: web.Request) -> web.Response:
    remedy = "Name the model in `hotseat serve` or its configuration; GET /api/tags lists the available models."
    raise HttpError(501, f"hotseat only reads Ollama's store, and does not support {request.path[:100]}. {remedy}")
