"""What a restricted API key may request. The routes are an allowlist, so a new one is closed to it by default."""

import re

from aiohttp import web

from hotseat.config import ApiKeyPolicy, ModelConfig, PeerConfig
from hotseat.gateway.errors import HttpError

# A backend's other routes can show the prompts of other clients (/slots), or change the model for all of them.
_BACKEND_ROUTES = (
    r"POST (/v1|/v)?/(chat/completions|completions?|responses(/input_tokens)?|messages(/count_tokens)?|infill"
    r"|embeddings?|rerank(ing)?|score|classify|moderations|tokenize|detokenize|apply-template"
    r"|audio/(transcriptions|translations|speech)|images/(generations|edits|variations))",
    r"POST /sdapi/v1/(txt2img|img2img)|POST /audioapi/v1/tasks/run",
    r"(GET|HEAD) /(health|props|v1/realtime|v1/audio/voices|sdapi/v1/loras)",
)
# Their handlers filter by key.
_GATEWAY_ROUTES = (
    r"(GET|HEAD) /(|ui|ui/.*|running|models|models/sse|v1/models(/.+)?|api/(tags|ps|version))",
    r"(GET|HEAD) /hotseat/(session|models|requests|usage|status|ps|why|feed|pulls)",
    r"POST /(api/(chat|generate|embed|embeddings|show|pull)|models/load|hotseat/(load|pull))",
    r"DELETE /hotseat/requests/[^/]+",
    r"\w+ /upstream/.+",
)
_BACKEND_ROUTE_PATTERN = re.compile("|".join(_BACKEND_ROUTES))
_ROUTE_PATTERN = re.compile("|".join(_BACKEND_ROUTES + _GATEWAY_ROUTES))


def check_route_access(request: web.Request, key: ApiKeyPolicy) -> None:
    if key.is_restricted and not _ROUTE_PATTERN.fullmatch(route := f"{request.method} {request.rel_url.raw_path}"):
        raise build_restricted_error(key, f"use {route[:200]}")


def check_passthrough_access(key: ApiKeyPolicy, target: ModelConfig | PeerConfig, method: str, path: str) -> None:
    """The body of a passthrough request is not read, so on a peer it could name any model."""
    if key.is_restricted and (
        isinstance(target, PeerConfig) or not _BACKEND_ROUTE_PATTERN.fullmatch(f"{method} {path}")
    ):
        raise build_restricted_error(key, f"use {method} {path[:200]} of a backend")


def limit_priority(key: ApiKeyPolicy, requested_priority: int | None, model: ModelConfig | None) -> int | None:
    """Return the priority of a request. None stands for the model's."""
    if requested_priority is None:
        return key.priority
    if not key.is_restricted:
        return requested_priority
    return min(requested_priority, (model.priority if model else 0) if key.priority is None else key.priority)


def build_restricted_error(key: ApiKeyPolicy, action: str) -> HttpError:
    remedy = "Use a plain key, or one with `admin: true`."
    return HttpError(403, f"The API key {key.name!r} is restricted, and may not {action}. {remedy}", "key_restricted")
