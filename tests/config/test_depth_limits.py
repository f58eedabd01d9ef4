"""Each limit is exactly 100 levels, whatever the interpreter's recursion limit."""

import json

import pytest

MODEL = {"cmd": "run ${PORT}"}


def build_aliases(depth):
    anchors = [f"l{level}: &l{level} [*l{level - 1}]" for level in range(1, depth)]
    return "\n".join(["models: {}", "l0: &l0 x", *anchors])


def build_parentheses(depth):
    return json.dumps({"models": {"a": MODEL}, "matrix": {"sets": {"s": "(" * depth + "a" + ")" * depth}}})


def build_set_references(depth):
    sets = {f"s{level}": f"+s{level + 1}" for level in range(depth)} | {f"s{depth}": "a"}
    return json.dumps({"models": {"a": MODEL}, "matrix": {"sets": sets}})


def build_pattern(depth):
    return json.dumps({"models": {}, "upstream": {"ignorePaths": [r"(\)[)]" * depth + r"\([(]" + ")" * depth]}})


def build_dotted_key(depth):
    return json.dumps({"models": {"a": MODEL | {"filters": {"setParams": {".".join("k" * depth): 1}}}}})


@pytest.mark.parametrize(
    "build_config", [build_aliases, build_parentheses, build_set_references, build_pattern, build_dotted_key]
)
def test_depth_is_limited_to_100(load_config, get_config_error, build_config):
    load_config(build_config(100))
    assert "nested too deeply. The limit is 100 levels" in get_config_error(build_config(101))
