"""Resolves the model name in a request through profiles, selectors, aliases and peers, in that order."""

from enum import IntEnum, auto

from msgspec import Struct

from hotseat.config import ApiKeyPolicy, ModelConfig, PeerConfig, PeerModel, SelectorConfig
from hotseat.config.name_index import strip_default_tag
from hotseat.gateway.errors import HttpError
from hotseat.gateway.state import Gateway


class RouteTarget(Struct, frozen=True):
    id: str  # the same for every name that resolves to it
    name: str  # the id or alias that was resolved
    upstream_name: str  # the model name to send upstream
    config: ModelConfig | PeerConfig


class _Readiness(IntEnum):
    READY = auto()
    STARTING = auto()
    COLD = auto()


def normalize_name(gateway: Gateway, name: str) -> str:
    """Return `name` as the configuration spells it."""
    return strip_default_tag(name, gateway.profile_pins, gateway.config.name_index)


def is_known_name(gateway: Gateway, name: str) -> bool:
    name = normalize_name(gateway, name)
    return name in gateway.profile_pins or name in gateway.config.name_index


def is_name_allowed(gateway: Gateway, name: str, key: ApiKeyPolicy) -> bool:
    """Return whether `key` may use what the normalized `name` resolves to now, and may see what else it names."""
    if key.models is None:
        return True
    index = gateway.config.name_index
    if name in key.models and name not in index:  # a name that only a profile defines
        return True
    pinned_name = gateway.profile_pins.get(name) or name
    return _is_entry_allowed(gateway, pinned_name, key) and (name not in index or _is_entry_allowed(gateway, name, key))


def is_model_allowed(gateway: Gateway, model_id: str, key: ApiKeyPolicy) -> bool:
    """Return whether `key` lists the local or peer model, by any of its names."""
    if key.models is None:
        return True
    entry = gateway.config.models.get(model_id) or gateway.config.name_index.get(model_id)
    return entry is not None and _is_entry_listed(gateway, entry, key.models)


def resolve_local_model_id(gateway: Gateway, name: str, key: ApiKeyPolicy) -> str:
    """Return the id of the model to load, unload or inspect. A profile does not redirect a model's id or alias."""
    entry = gateway.config.name_index.get(normalize_name(gateway, name))
    if isinstance(entry, ModelConfig) and not is_model_allowed(gateway, entry.id, key):
        raise gateway.build_unknown_model_error(name, key)
    model = entry if isinstance(entry, ModelConfig) else resolve_model(gateway, name, key).config
    if isinstance(model, PeerConfig):
        message = f"Model {name!r} runs on the peer {model.id!r}. Send this request to that server."
        raise HttpError(404, message, "model_not_found")
    return model.id


def resolve_model(gateway: Gateway, name: str, key: ApiKeyPolicy) -> RouteTarget:
    name = normalize_name(gateway, name)
    pinned_name = gateway.profile_pins.get(name, name)
    entry = gateway.config.name_index.get(pinned_name) if pinned_name else None
    if not (pinned_name and entry and is_name_allowed(gateway, name, key)):
        raise gateway.build_unknown_model_error(name, key)
    return _select_target(gateway, entry) if isinstance(entry, SelectorConfig) else _build_target(gateway, pinned_name)


def _is_entry_allowed(gateway: Gateway, name: str, key: ApiKeyPolicy) -> bool:
    entry = gateway.config.name_index.get(name)
    if entry is not None and _is_entry_listed(gateway, entry, key.models or ()):
        return True
    return isinstance(entry, SelectorConfig) and all(
        _is_entry_allowed(gateway, target, key) for target in entry.targets
    )


def _is_entry_listed(gateway: Gateway, entry: object, names: tuple[str, ...]) -> bool:
    index = gateway.config.name_index
    return any(index.get(strip_default_tag(name, index)) is entry for name in names)


def _build_target(gateway: Gateway, name: str) -> RouteTarget:
    entry = gateway.config.name_index[name]
    if isinstance(entry, PeerModel):
        return RouteTarget(f"{entry.peer.id}/{entry.model}", name, entry.model, entry.peer)
    assert isinstance(entry, ModelConfig)
    return RouteTarget(entry.id, name, entry.upstream_model_name or name, entry)


def _select_target(gateway: Gateway, selector: SelectorConfig) -> RouteTarget:
    targets = [_build_target(gateway, name) for name in selector.targets]
    if selector.strategy == "pin":
        return targets[0]
    if selector.strategy == "warm":
        return min(targets, key=lambda target: _get_readiness(gateway, target))
    counts = gateway.in_flight_counts
    if below_threshold := [target for target in targets if counts[target.id] < selector.spillover_threshold]:
        return min(below_threshold, key=lambda target: _get_readiness(gateway, target) is _Readiness.COLD)
    return min(targets, key=lambda target: counts[target.id])


def _get_readiness(gateway: Gateway, target: RouteTarget) -> _Readiness:
    state = gateway.get_model_state(target.id) if isinstance(target.config, ModelConfig) else None
    if state == "ready":
        return _Readiness.READY
    is_starting = state in ("loading", "waking") or gateway.in_flight_counts[target.id]
    return _Readiness.STARTING if is_starting else _Readiness.COLD
