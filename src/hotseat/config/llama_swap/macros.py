"""Expands `${name}` macros."""

import re
from collections.abc import Collection, Mapping

from hotseat.config.text import format_suggestion

MAX_VALUE_LENGTH = 1 << 20  # macros that each reference the previous one twice grow exponentially

MACRO_NAME = re.compile(r"[A-Za-z0-9_-]{1,63}")
_MACRO_REFERENCE = re.compile(r"\$\{([A-Za-z0-9_-]+)\}")
# Each reserved name, with the explanation of its scope.
RESERVED_MACROS = {
    "PORT": "It works only in a model whose cmd uses it.",
    "PID": "It works only in cmdStop.",
    "MODEL_ID": "It works only inside a model.",
}


def expand_macros(text: str, macros: Mapping[str, str], deferred_macros: Collection[str] = ()) -> str:
    """Expand each macro once, in reverse order of definition. `deferred_macros` may remain in the result.

    If `text` is exactly one reference, the result is the macro's own value, so a `PlainScalar` keeps its type.
    """
    referenced_names = set(_MACRO_REFERENCE.findall(text))
    for name in reversed(list(macros)):
        if name in referenced_names:
            reference, value = f"${{{name}}}", macros[name]
            if len(text) + text.count(reference) * len(value) > MAX_VALUE_LENGTH:
                raise ValueError(f"its macros expand to over {MAX_VALUE_LENGTH:,} characters. Nest fewer of them.")
            text = value if text == reference else text.replace(reference, value)
            referenced_names = set(_MACRO_REFERENCE.findall(text))
    for name in sorted(referenced_names.difference(deferred_macros)):
        if name in RESERVED_MACROS:
            raise ValueError(f"${{{name}}} has no value here. {RESERVED_MACROS[name]}")
        if name in macros:
            raise ValueError(
                f"a macro uses ${{{name}}} before it is defined. Move {name} above the macros that use it."
            )
        raise ValueError(
            f"unknown macro ${{{name}}}. Define it under `macros`, or write ${{env.{name}}} for an environment "
            f"variable.{format_suggestion(name, macros)}"
        )
    return text
