"""Parses the names that resolve to other models: aliases, peers, selectors and profiles."""

from collections.abc import Mapping
from typing import get_args

from hotseat.config.llama_swap.model import read_filters, read_listing, read_proxy_url, read_timeouts
from hotseat.config.llama_swap.routing import require_known_model
from hotseat.config.llama_swap.section import ConfigSection
from hotseat.config.name_index import build_name_index, map_names_to_ids
from hotseat.config.schema import (
    Config,
    ModelConfig,
    PeerConfig,
    ProfileConfig,
    SelectorConfig,
    SelectorStrategy,
    UpstreamTimeouts,
)
from hotseat.config.text import split_commas


def check_aliases(root: ConfigSection, models: Mapping[str, ModelConfig]) -> None:
    entries = root.get_section("models")
    entries.known_keys.update(models)
    ids_by_alias: dict[str, str] = {}
    for model in models.values():
        for alias in model.aliases:
            if (owner_id := ids_by_alias.setdefault(alias, model.id)) != model.id:
                raise entries.build_error(
                    model.id, f"duplicate alias {alias!r}: {owner_id!r} has it too. Keep it on one model."
                )
            if alias in models:
                entries.add_warning(model.id, f"the alias {alias!r} has no effect, as a model has that id.", alias)


def read_peers(root: ConfigSection, models: Mapping[str, ModelConfig]) -> dict[str, PeerConfig]:
    entries, peers = root.get_section("peers"), {}
    used_names = set(map_names_to_ids(models))
    for peer_id in entries:
        entry = entries.get_section(peer_id)
        peer_models = tuple(dict.fromkeys(entry.get_strings("models")))
        if not peer_models:
            raise entry.build_error("models", "is missing. List the models that this peer serves.")
        for name in (f"{peer_id}/{model}" for model in peer_models):
            if name in used_names:
                raise entry.build_error("models", f"the name {name!r} is already in use. Rename the peer.")
            used_names.add(name)
        peers[peer_id] = PeerConfig(
            peer_id,
            timeouts=read_timeouts(entry, UpstreamTimeouts(response_header_s=60)),
            proxy_url=read_proxy_url(entry),
            models=peer_models,
            api_key=entry.get_string("apiKey") or None,
            filters=read_filters(entry),
            forwarded_headers=split_commas(",".join(entry.get_strings("forwardHeaders")).lower()),
        )
    return peers


def read_selectors(root: ConfigSection, config: Config) -> dict[str, SelectorConfig]:
    entries, selectors = root.get_section("selectors"), {}
    name_index, ids_by_name = build_name_index(config), map_names_to_ids(config.models)
    for name in entries:
        entry = entries.get_section(name)
        if name in ids_by_name:
            raise entries.build_error(name, "a model already has this name. Rename the selector.")
        strategy, targets = entry.get_choice("strategy", get_args(SelectorStrategy)), entry.get_strings("targets")
        if not targets:
            raise entry.build_error("targets", "is missing. List the models to choose from.")
        for target in targets:
            if target in entries.mapping:
                raise entry.build_error("targets", f"{target!r} is a selector. List its models instead.")
            require_known_model(entry, "targets", target, name_index)
            if strategy == "warm" and target not in ids_by_name:
                raise entry.build_error(
                    "targets", f"{target!r} is a peer's model, and `warm` supports only local models. Use `pin`."
                )
        local_ids = [ids_by_name[target] for target in targets if target in ids_by_name]
        if strategy == "spillover" and config.colocation_rules and len(local_ids) > 1:
            other_ids = frozenset(local_ids[1:])
            if other_ids not in config.colocation_rules.get_compatible_sets(local_ids[0], other_ids):
                raise entry.build_error(
                    "targets", "must run together. Put them in one set, or a group with `swap: false`."
                )
        spillover_threshold = entry.get_section("settings").get_integer("spillover", minimum=1) or 1
        selectors[name] = SelectorConfig(name, strategy, targets, spillover_threshold, read_listing(entry))
    return selectors


def read_profiles(root: ConfigSection, config: Config) -> dict[str, ProfileConfig]:
    entries, profiles = root.get_section("profiles"), {}
    name_index = build_name_index(config)
    for name in entries:
        if isinstance(entries.get_raw(name), list):
            raise entries.build_error(name, "a list is the old form of profiles. To run models together, use `groups`.")
        entry = entries.get_section(name)
        pins_section = entry.get_section("pins")
        pins = {pin: pins_section.get_string(pin) or None for pin in pins_section}
        if not pins:
            raise entry.build_error("pins", "is missing. Map at least one requested name to a model.")
        for pin, target in pins.items():
            if target:
                require_known_model(pins_section, pin, target, name_index)
        profiles[name] = ProfileConfig(pins, entry.get_string("description"))
    return profiles
