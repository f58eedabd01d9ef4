"""Verifies the output of a request with a `format`, because a backend may accept the constraint and ignore it."""

from contextlib import suppress
from typing import Any

import msgspec

from hotseat.gateway.errors import HttpError
from hotseat.json_depth import decode_bounded_json

_FIRST_CHARACTERS = {"object": "{", "array": "[", "string": '"'}
_ANY_FIRST_CHARACTER = '{["-0123456789tfn'
_MAX_CHECKED_DEPTH = 32
_COMBINATOR_KEYWORDS = ("anyOf", "oneOf", "allOf")
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "number": (int, float),
    "integer": (int, float),  # 1.0 is an integer too
    "boolean": (bool,),
    "null": (type(None),),
}


def build_format_error(cause: str) -> HttpError:
    remedy = "Remove `format`, or use a model whose server supports structured output, such as a GGUF model."
    return HttpError(400, f"`format` cannot be applied: {cause}. {remedy}", "unsupported_input")


class JsonOutputValidator:
    """`schema` is None for `format: "json"`. Only the keywords that every engine enforces are verified.

    A complete validator would reject output that Ollama returns, such as an array that violates `uniqueItems`.
    """

    def __init__(self, schema: dict[str, Any] | None) -> None:
        json_type = "object" if schema is None else str(schema.get("type"))
        self._first_characters = _FIRST_CHARACTERS.get(json_type, _ANY_FIRST_CHARACTER)
        self._has_started = False
        self._schema = schema

    def check_fragment(self, content: str) -> None:
        """Reject prose at its first character, before a stream has sent any of it."""
        if not self._has_started and (content := content.lstrip()):
            self._has_started = True
            if content[0] not in self._first_characters:
                raise build_format_error("the backend ignored it")

    def check_complete(self, content: str) -> None:
        try:
            decode_bounded_json(content, msgspec.Raw)
        except msgspec.DecodeError:
            raise build_format_error("the backend ignored it, or `options.stop` truncated the output") from None
        with suppress(msgspec.DecodeError):  # a number is out of range
            if self._schema and not self._matches_schema(msgspec.json.decode(content), self._schema):
                raise build_format_error("the backend returned JSON that does not match the schema")

    def _matches_schema(self, value: Any, schema: Any, depth: int = 0) -> bool:
        if not isinstance(schema, dict) or depth > _MAX_CHECKED_DEPTH or any(map(schema.get, _COMBINATOR_KEYWORDS)):
            return True
        if isinstance(reference := schema.get("$ref"), str):
            return self._matches_schema(value, self._resolve_reference(reference), depth + 1)
        if isinstance(allowed_values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            return value in allowed_values
        if type(value) not in _PYTHON_TYPES.get(str(schema.get("type")), (type(value),)):
            return False
        if isinstance(value, list) and "prefixItems" not in schema:
            return all(self._matches_schema(item, schema.get("items"), depth + 1) for item in value)
        if not (isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict)):
            return True
        required_names = schema["required"] if isinstance(schema.get("required"), list) else ()
        if any(isinstance(name, str) and name in properties and name not in value for name in required_names):
            return False
        return all(self._matches_schema(field, properties.get(name), depth + 1) for name, field in value.items())

    def _resolve_reference(self, reference: str) -> Any:
        """Return None unless it refers to a part of the same schema."""
        document_url, *keys = reference.split("/", _MAX_CHECKED_DEPTH)
        node: Any = self._schema if document_url == "#" else None
        for key in keys:
            node = node.get(key) if isinstance(node, dict) else None
        return node
