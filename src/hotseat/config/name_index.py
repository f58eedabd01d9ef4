"""Indexes the model names that a request may use."""

from collections import Counter
from collections.abc import Container, Mapping

from hotseat.config.schema import Config, ModelConfig, PeerModel, SelectorConfig

DEFAULT_TAG = ":latest"  # Ollama's API lists it after every name that has no tag


def map_names_to_ids(models: Mapping[str, ModelConfig]) -> dict[str, str]:
    """Map each id and alias to its model's id."""
    ids_by_alias = {alias: model.id for model in models.values() for alias in model.aliases}
    return ids_by_alias | {model_id: model_id for model_id in models}


def build_name_index(config: Config) -> dict[str, ModelConfig | PeerModel | SelectorConfig]:
    """Resolve every name. The order of precedence is: selector, model id, alias, peer's model."""
    peer_models = [PeerModel(peer, model) for peer in config.peers.values() for model in peer.models]
    peer_counts = Counter(peer_model.model for peer_model in peer_models)
    return {
        **{peer_model.model: peer_model for peer_model in peer_models if peer_counts[peer_model.model] == 1},
        **{f"{peer_model.peer.id}/{peer_model.model}": peer_model for peer_model in peer_models},
        **{name: config.models[model_id] for name, model_id in map_names_to_ids(config.models).items()},
        **config.selectors,
    }


def strip_default_tag(name: str, *known_names: Container[str]) -> str:
    """Return `name` without `DEFAULT_TAG`, unless the tag is part of a name in `known_names`."""
    if name.endswith(DEFAULT_TAG) and not any(name in names for names in known_names):
        return name.removesuffix(DEFAULT_TAG)
    return name
