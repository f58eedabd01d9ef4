"""Rejects a request that its model's kind cannot serve, before the model is loaded and others are evicted for it."""

from hotseat.config import ModelConfig
from hotseat.discovery import ModelKind
from hotseat.gateway.errors import HttpError
from hotseat.gateway.model_resolver import RouteTarget

# The first route of each kind is the one that an error message recommends.
_ROUTES_BY_KIND: dict[str, tuple[str, ...]] = {
    ModelKind.CHAT: ("/chat/completions", "/completions", "/completion", "/responses", "/messages", "/infill"),
    ModelKind.EMBEDDING: ("/embeddings", "/embedding"),
    ModelKind.RERANKING: ("/rerank", "/reranking"),
    ModelKind.TRANSCRIPTION: ("/audio/transcriptions", "/audio/translations"),
}
_KINDS_BY_ROUTE = {route: kind for kind, routes in _ROUTES_BY_KIND.items() for route in routes}


def may_serve_chat(entry: object) -> bool:
    """Return True for a peer or a selector, and for a model whose kind is unknown."""
    return not isinstance(entry, ModelConfig) or not entry.served_kinds or ModelKind.CHAT in entry.served_kinds


def check_route_kind(target: RouteTarget, path: str) -> None:
    """Raise `HttpError` if `path` belongs to a kind of model that `target` is known not to be."""
    if not isinstance(target.config, ModelConfig) or not (served_kinds := target.config.served_kinds):
        return
    required_kind = _KINDS_BY_ROUTE.get(path.removeprefix("/v1").removeprefix("/v"))
    if required_kind and required_kind not in served_kinds:
        message = (
            f"Model {target.name!r} is for {served_kinds[0]}, not for {required_kind}. "
            f"Use another model, or send this one's requests to /v1{_ROUTES_BY_KIND[served_kinds[0]][0]}."
        )
        raise HttpError(400, message, "wrong_model_kind")
