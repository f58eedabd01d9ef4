"""Parses groups, the matrix and priorities, at the top level or under `routing`."""

import math
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from hotseat.config.llama_swap.matrix import MatrixExpressionError, compile_matrix
from hotseat.config.llama_swap.section import ConfigSection
from hotseat.config.name_index import map_names_to_ids
from hotseat.config.schema import ModelConfig
from hotseat.config.text import format_suggestion
from hotseat.core import ColocationRules, GroupRules, MatrixRules, ModelGroup


def read_routing(root: ConfigSection, models: dict[str, ModelConfig], has_limit: bool) -> ColocationRules | None:
    """Return the colocation rules, and update `models` with their priorities and eviction costs.

    `has_limit`: a budget or a model count also applies, so ungrouped models may be resident together.
    """
    routing = root.get_section("routing")
    _read_priorities(routing.get_section("scheduler"), models)

    router = routing.get_section("router")
    settings = router.get_section("settings")
    has_router_rules = any([router.get_raw("use"), settings.get_raw("groups"), settings.get_raw("matrix")])
    top_level_keys = [key for key in ("groups", "matrix") if root.get_raw(key)]
    if len(top_level_keys) + has_router_rules > 1:
        raise root.build_error(top_level_keys[0], "use only one of `groups`, `matrix` and `routing.router`.")
    if top_level_keys:
        settings, uses_matrix = root, top_level_keys == ["matrix"]
    else:
        uses_matrix = router.get_choice("use", ("group", "matrix"), "group") == "matrix"
        if not uses_matrix and settings.get_raw("matrix"):
            settings.add_warning("matrix", "has no effect until `routing.router.use` is `matrix`.")

    if uses_matrix:
        return _read_matrix(settings.get_section("matrix"), models)
    groups_by_model = _read_groups(settings.get_section("groups"), models)
    return None if has_limit and not groups_by_model else GroupRules(groups_by_model, ModelGroup(swap=not has_limit))


def require_known_model(section: ConfigSection, key: str, name: str, known_names: Collection[str]) -> None:
    if name not in known_names:
        suggestion = format_suggestion(name, known_names)
        raise section.build_error(key, f"no model is named {name!r}. Define it, or remove it here.{suggestion}")


def _read_priorities(scheduler: ConfigSection, models: dict[str, ModelConfig]) -> None:
    scheduler.get_choice("use", ("fifo",), "fifo")
    priorities = scheduler.get_section("settings").get_section("fifo").get_section("priority")
    ids_by_name = map_names_to_ids(models)
    for name in priorities:
        require_known_model(priorities, name, name, ids_by_name)
        model = models[ids_by_name[name]]
        priority = model.priority or priorities.get_integer(name, minimum=-math.inf) or 0
        models[model.id] = replace(model, priority=priority)


def _read_groups(groups: ConfigSection, models: Mapping[str, ModelConfig]) -> dict[str, ModelGroup]:
    groups_by_model: dict[str, ModelGroup] = {}
    ids_by_name = map_names_to_ids(models)
    for name in groups:
        entry = groups.get_section(name)
        group = ModelGroup(
            name, entry.get_boolean("swap", True), entry.get_boolean("exclusive", True), entry.get_boolean("persistent")
        )
        for member in entry.get_strings("members"):
            require_known_model(entry, "members", member, ids_by_name)
            if (first_group := groups_by_model.setdefault(ids_by_name[member], group)) != group:
                raise entry.build_error(
                    "members", f"{member!r} is already in the group {first_group.name!r}. Keep it in one."
                )
    return groups_by_model


def _read_matrix(matrix: ConfigSection, models: dict[str, ModelConfig]) -> MatrixRules:
    ids_by_name = {model_id: model_id for model_id in models}
    variables, costs, sets = matrix.get_section("vars"), matrix.get_section("evict_costs"), matrix.get_section("sets")
    for name in variables:
        ids_by_name[name] = variables.get_string(name)
        require_known_model(variables, name, ids_by_name[name], models)
    for name in costs:
        require_known_model(costs, name, name, ids_by_name)
        model = models[ids_by_name[name]]
        models[model.id] = replace(model, eviction_cost_factor=costs.get_integer(name, minimum=1) or 1)
    if not sets.mapping:
        raise matrix.build_error("sets", "is missing. Name at least one set, such as `both: a & b`.")
    try:
        return compile_matrix({name: sets.get_string(name) for name in sets}, ids_by_name)
    except MatrixExpressionError as error:
        raise sets.build_error(error.set_name, str(error)) from None
