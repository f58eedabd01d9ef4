import json
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotseat.backends.server.planning import CapacityPlan
from hotseat.config.llama_swap.matrix import MatrixExpressionError, compile_matrix

IDS_BY_NAME = {name: name for name in "abcdef"}


def build_yaml(names="abcde", **settings):
    return json.dumps({"models": {name: {"cmd": "run ${PORT}"} for name in names}, **settings})


def list_compatible_sets(rules, model_id, residents):
    return ["".join(sorted(members)) for members in rules.get_compatible_sets(model_id, frozenset(residents))]


def test_one_model_is_resident_unless_there_is_a_budget(load_config):
    assert list_compatible_sets(load_config(build_yaml()).colocation_rules, "a", "bc") == [""]
    assert load_config(build_yaml(budget="1G")).colocation_rules is None
    assert load_config(build_yaml(), budget="auto").colocation_rules is None


GROUPS = {
    "pair": {"members": ["a", "b"], "swap": False},
    "side": {"members": ["c"], "exclusive": False},
    "persistent": {"members": ["d"], "persistent": True, "exclusive": False},
}


@pytest.mark.parametrize("settings", [{"groups": GROUPS}, {"routing": {"router": {"settings": {"groups": GROUPS}}}}])
def test_group_rules(load_config, settings):
    rules = load_config(build_yaml("abcdef", **settings)).colocation_rules
    assert list_compatible_sets(rules, "a", "bcde") == ["bd"]
    assert list_compatible_sets(rules, "c", "abde") == ["abde"]
    assert list_compatible_sets(rules, "e", "acdf") == ["d"]


def test_budget_allows_ungrouped_models_to_be_colocated(load_config):
    rules = load_config(build_yaml("abcdef", groups=GROUPS, budget="1G")).colocation_rules
    assert list_compatible_sets(rules, "e", "acdf") == ["df"]


MATRIX = {"vars": {"x": "a"}, "evict_costs": {"x": 7, "b": 2}, "sets": {"big": "+llm & c | d", "llm": "x | b"}}


@pytest.mark.parametrize(
    "settings",
    [{"matrix": MATRIX}, {"routing": {"router": {"use": "matrix", "settings": {"matrix": MATRIX, "groups": GROUPS}}}}],
)
def test_matrix_rules(load_config, settings):
    config = load_config(build_yaml(**settings))
    assert list_compatible_sets(config.colocation_rules, "c", "abd") == ["a", "b"]
    assert list_compatible_sets(config.colocation_rules, "d", "ac") == [""]
    assert list_compatible_sets(config.colocation_rules, "e", "ac") == [""]
    assert [model.eviction_cost_factor for model in config.models.values()] == [7, 2, 1, 1, 1]
    assert list(CapacityPlan(config).find_colocatable_sets()) == [["a", "c"], ["b", "c"]]
    assert config.colocation_rules == load_config(build_yaml(**settings)).colocation_rules


def test_matrix_of_a_trillion_sets_is_not_expanded():
    left, right = ([f"{side}{index}" for index in range(40)] for side in "lr")
    expression = " & ".join(f"({first} | {second})" for first, second in zip(left, right, strict=True))
    matrix = compile_matrix({"all": expression}, {name: name for name in left + right})
    assert list(matrix.get_compatible_sets("r7", frozenset(left))) == [frozenset(left) - {"l7"}]
    assert all(len(members) == 39 for members in matrix.get_compatible_sets("r7", frozenset(left + right) - {"r7"}))


def test_repeated_set_references_do_not_grow_exponentially():
    sets = {"s0": "a | b"} | {f"s{index}": f"+s{index - 1} & +s{index - 1}" for index in range(1, 80)}
    assert list_compatible_sets(compile_matrix(sets, IDS_BY_NAME), "a", "bc") == ["b"]


def combine_expressions(operation):
    operator, (left_text, left), (right_text, right) = operation
    sets = left | right if operator == "|" else {first | second for first, second in product(left, right)}
    return f"({left_text} {operator} {right_text})", sets


expressions = st.recursive(
    st.sampled_from("abcdef").map(lambda name: (name, {frozenset(name)})),
    lambda children: st.tuples(st.sampled_from("&|"), children, children).map(combine_expressions),
    max_leaves=10,
)


@given(
    st.lists(expressions, min_size=1, max_size=3), st.sampled_from("abcdef"), st.frozensets(st.sampled_from("abcdef"))
)
def test_matrix_matches_exhaustive_expansion(sets, model_id, residents):
    residents -= {model_id}
    matrix = compile_matrix({f"s{index}": text for index, (text, _) in enumerate(sets)}, IDS_BY_NAME)
    allowed = {members & residents for _, expansion in sets for members in expansion if model_id in members}
    allowed.add(frozenset())
    maximal_sets = {members for members in allowed if not any(members < other for other in allowed)}
    assert set(matrix.get_compatible_sets(model_id, residents)) == maximal_sets


@given(st.text("ab&|()+ s", max_size=12))
def test_any_expression_compiles_or_raises_expression_error(text):
    try:
        matrix = compile_matrix({"s": text}, IDS_BY_NAME)
    except MatrixExpressionError as error:
        assert error.set_name == "s"
    else:
        assert text.count("(") == text.count(")")
        assert list_compatible_sets(matrix, "a", "b") in ([""], ["b"])


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"groups": {"g": {"members": ["aa"]}}}, "groups.g.members: no model is named 'aa'"),
        ({"groups": {"g": {"members": ["a"]}, "h": {"members": ["a"]}}}, "already in the group 'g'"),
        ({"groups": GROUPS, "matrix": MATRIX}, "only one of"),
        ({"groups": GROUPS, "routing": {"router": {"use": "group"}}}, "only one of"),
        ({"routing": {"router": {"use": "matrix"}}}, "matrix.sets: is missing"),
        ({"matrix": {"sets": {"s": "a & (b"}}}, "matrix.sets.s: a `(` is never closed"),
        ({"matrix": {"sets": {"s": "+t", "t": "a & +s"}}}, "s -> t -> s"),
        ({"matrix": {"sets": {"s": "(" * 5000}}}, "nested too deeply"),
        ({"matrix": {"sets": {"s": "a"}, "evict_costs": {"a": 0}}}, "evict_costs.a: must be at least 1"),
        ({"routing": {"scheduler": {"settings": {"fifo": {"priority": {"z": 1}}}}}}, "no model is named 'z'"),
    ],
)
def test_invalid_routing_is_rejected(get_config_error, settings, expected_message):
    assert expected_message in get_config_error(build_yaml(**settings))


def test_colocatable_sets_depend_on_sizes_and_devices(load_config):
    def list_colocatable_sets(budget):
        sizes = {"a": "10G", "b": "8G", "c": "16G", "unknown": None}
        models = {name: {"cmd": "run ${PORT}", "memory": size} for name, size in sizes.items()}
        config = load_config(json.dumps({"budget": budget, "models": models}))
        return list(CapacityPlan(config).find_colocatable_sets())

    assert list_colocatable_sets("24G") == [["a", "b"], ["b", "c"]]
    assert list_colocatable_sets({"cuda:0": "16G", "cuda:1": "9G"}) == [["a", "b"], ["b", "c"]]
    assert list_colocatable_sets({"cuda:0": "17G", "cuda:1": "7G"}) == []
