import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotseat import json_depth
from hotseat.json_depth import MAX_JSON_DEPTH, JsonDepthError, check_json_depth

strings = st.text('[]{}"\\\né', max_size=12)
values = st.recursive(
    strings | st.integers(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(strings, children, max_size=3),
)


def measure_depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(measure_depth, value.values() if isinstance(value, dict) else value), default=0)


@settings(deadline=None, max_examples=300)
@given(value=values, chunk_bytes=st.sampled_from([1, 2, 3, 7, 1 << 16]))
def test_limit_is_exact_for_any_strings_and_chunk_boundaries(value, chunk_bytes):
    padding = MAX_JSON_DEPTH - measure_depth(value)
    at_limit = "[" * padding + json.dumps(value, ensure_ascii=False) + "]" * padding
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_depth, "_CHUNK_BYTES", chunk_bytes)
        check_json_depth(at_limit)
        with pytest.raises(JsonDepthError):
            check_json_depth(f"[{at_limit}]")


def test_closing_brackets_in_strings_do_not_reduce_the_depth():
    with pytest.raises(JsonDepthError):
        check_json_depth(rb'["]\"]\\",' * (MAX_JSON_DEPTH + 1))
