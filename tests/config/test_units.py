import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hotseat.units import format_size, parse_budget, parse_size

GIB = 1 << 30


@pytest.mark.parametrize(
    "text", ["24G", "24 GB", "24gib", "24GiB", "24Gi", " 24.0 gb ", "24576M", "24\u00a0GB", 24 * GIB]
)
def test_equivalent_spellings_parse_to_same_size(text):
    assert parse_size(text) == 24 * GIB


@pytest.mark.parametrize(
    ("text", "expected_bytes"), [("1.5GiB", 3 * GIB // 2), (".5k", 512), ("0", 0), ("100B", 100), (8e9, 8 * 10**9)]
)
def test_fractions_and_bytes(text, expected_bytes):
    assert parse_size(text) == expected_bytes


@pytest.mark.parametrize("text", ["", "GB", "1,5GB", "-1G", -1, "24 gigs", "80%", "nan", True, None, "1G2", "9" * 5000])
def test_invalid_size_is_rejected_with_example(text):
    with pytest.raises(ValueError, match="24GiB"):
        parse_size(text)


def test_parse_budget():
    assert parse_budget("auto") == "auto"
    assert parse_budget({"cuda:0": "2G", "cuda:1": 5}) == {"cuda:0": 2 * GIB, "cuda:1": 5}


@given(st.integers(0, 1 << 50))
@example(1070)
def test_formatted_size_round_trips_within_half_a_percent(size_bytes):
    assert parse_size(format_size(size_bytes)) == pytest.approx(size_bytes, rel=0.005)
