"""Sends a translated request upstream, with the retries that emulate Ollama's lenient behaviour."""

import re
from collections.abc import Sequence

import msgspec
from aiohttp import web
from msgspec import Struct

from hotseat.backends.http import BodyPart, HttpResponse
from hotseat.backends.server.adapters import GENERIC_ADAPTER
from hotseat.gateway.errors import HttpError, parse_upstream_error
from hotseat.gateway.model_resolver import RouteTarget
from hotseat.gateway.ollama.requests import OPTIONAL_FIELDS, JsonObject
from hotseat.gateway.payload import REMOVED, JsonPayload
from hotseat.gateway.request_body import RequestBody
from hotseat.gateway.route_kinds import check_route_kind
from hotseat.gateway.state import Gateway
from hotseat.gateway.upstream_request import UpstreamRequest, get_forwarded_headers
from hotseat.json_depth import decode_bounded_json

_UNKNOWN_FIELD_PATTERN = re.compile(rb"unexpected|unrecognized|unknown", re.IGNORECASE)


class _TokenizeResponse(Struct):
    tokens: list[int]


class TranslatedRequest:
    """Call its methods inside `async with self.upstream`."""

    def __init__(
        self,
        gateway: Gateway,
        request: web.Request,
        target: RouteTarget,
        ttl_s: float | None,
        path: str,
        fields: JsonObject,
        num_ctx: int = 0,
    ) -> None:
        check_route_kind(target, path)
        self._path = path
        self._optional_fields = {name for name in OPTIONAL_FIELDS if _has_field(fields, name)}
        body = RequestBody(gateway)
        body.append(msgspec.json.encode({"model": target.upstream_name, **fields}))
        self._payload = JsonPayload(body)
        headers = get_forwarded_headers(gateway, request, target)
        self._headers = self._payload.correct_content_type([pair for pair in headers if pair[0].lower() != "accept"])
        self.upstream = UpstreamRequest(
            gateway, request, target, ttl_s, self._payload.compute_affinity, body=body, num_ctx=num_ctx
        )

    async def send(self) -> HttpResponse:
        """Return a successful response. Retry without the optional fields that the server rejects as unknown."""
        while True:
            response = await self.upstream.send("POST", self._headers, self._build_content)
            if response.status < 300:
                return response
            error_body = await response.read()
            rejected_fields = {name for name in self._optional_fields if name.rpartition(".")[2].encode() in error_body}
            if not rejected_fields or not _UNKNOWN_FIELD_PATTERN.search(error_body):
                error = parse_upstream_error(response.status, error_body)
                if GENERIC_ADAPTER.is_unsupported_input(error.message):
                    error.status = 400  # clients retry a 5xx status, and a retry cannot succeed
                raise error
            self._optional_fields -= rejected_fields
            self._payload.apply_edits((name, REMOVED) for name in rejected_fields)

    async def send_with_truncation(self) -> HttpResponse:
        """Send an embedding request. If an input exceeds the server's token limit, truncate it and retry."""
        tried_limits: set[int] = set()  # the batch size and the context size are separate limits
        while True:
            try:
                return await self.send()
            except HttpError as error:
                token_limit = GENERIC_ADAPTER.parse_token_limit(error.message)
                if token_limit is None or token_limit in tried_limits:
                    raise
            tried_limits.add(token_limit)
            await self._truncate_inputs(token_limit)

    def _build_content(self, target: RouteTarget) -> tuple[str, Sequence[BodyPart]]:
        self._payload.rewrite_for_target(target)
        return self._path, self._payload.get_parts()

    async def _truncate_inputs(self, token_limit: int) -> None:
        inputs = self._payload.body.decode(JsonObject)["input"]
        special_tokens = await self._tokenize_text("")
        truncated_inputs = []
        for item in [inputs] if isinstance(inputs, str) else inputs:
            tokens = await self._tokenize_text(item) if isinstance(item, str) else item
            if len(tokens) >= token_limit:
                suffix = tokens[-1:] if tokens[-1:] == special_tokens[-1:] else []  # keep, e.g., BERT's separator
                tokens = tokens[: token_limit - 1 - len(suffix)] + suffix
            truncated_inputs.append(tokens)
        self._payload.apply_edits([("input", truncated_inputs)])

    async def _tokenize_text(self, text: str) -> list[int]:
        def build_content(target: RouteTarget) -> tuple[str, Sequence[BodyPart]]:
            fields = {"model": target.upstream_name, "content": text, "add_special": True}
            return "/tokenize", [msgspec.json.encode(fields)]

        response = await self.upstream.send("POST", self._headers, build_content)
        try:
            return decode_bounded_json(await response.read(), _TokenizeResponse).tokens
        except msgspec.DecodeError:
            message = "The input is too long, and the backend has no /tokenize to truncate it. Send a shorter input."
            raise HttpError(400, message) from None


def _has_field(fields: JsonObject, dotted_name: str) -> bool:
    parent_name, _, name = dotted_name.rpartition(".")
    return name in (fields.get(parent_name, {}) if parent_name else fields)
