"""Output that violates the schema of `format` is an error, since the backend must have ignored the schema."""

import json

import pytest

from hotseat.gateway.errors import HttpError
from hotseat.gateway.ollama.output_format import JsonOutputValidator

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/Pet"}, "uniqueItems": True},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "cycle": {"$ref": "#/properties/cycle"},
        "remote": {"$ref": "other.json#/Pet"},
    },
    "required": ["name"],
    "$defs": {"Pet": {"type": "object", "properties": {"kind": {"enum": ["cat"]}, "age": {"type": "integer"}}}},
}


@pytest.mark.parametrize(
    "output",
    [
        {},
        {"name": 1},
        {"name": "a", "pets": {}},
        *({"name": "a", "pets": [pet]} for pet in ({"kind": "dog"}, {"age": True})),
    ],
)
def test_output_that_violates_the_schema_is_rejected(output):
    with pytest.raises(HttpError, match="does not match the schema"):
        JsonOutputValidator(SCHEMA).check_complete(json.dumps(output))


@pytest.mark.parametrize(
    ("schema", "content"),
    [
        (SCHEMA, '{"name": "a", "pets": [{"kind": "cat"}, {"kind": "cat"}], "note": null, "cycle": 1, "remote": 1}'),
        (SCHEMA, '{"name": "a", "pets": [{"age": 1e999}]}'),
        ({"type": ["object", "null"], "required": [[]], "properties": {"a": 1}, "enum": 1}, '{"a": 1}'),
    ],
)
def test_output_that_an_engine_can_produce_is_accepted(schema, content):
    assert JsonOutputValidator(schema).check_complete(content) is None
