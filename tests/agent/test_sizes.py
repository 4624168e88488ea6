import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_agent.errors import BatonError
from baton_agent.sizes import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("text", "count"),
    [("8GB", 8 * 10**9), (" 8 gb ", 8 * 10**9), ("8G", 8 * 10**9), ("512MiB", 2**29), ("1.5Gi", 3 * 2**29), ("7B", 7)],
)
def test_a_size_is_read_in_its_own_unit(text, count):
    assert parse_bytes(text) == count


@pytest.mark.parametrize("text", ["", "8", "GB", "-1GB", "1,5GB", "1e3MB", "8GBs", "٨GB", "9" * 5000 + "GB"])
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(BatonError, match="such as 8GB"):
        parse_bytes(text)


def test_sizes_are_shown_to_three_figures():
    assert [format_bytes(count) for count in (0, 999, 269_060_552, 3_429_000_000)] == [
        "0 B",
        "999 B",
        "269 MB",
        "3.42 GB",
    ]
    assert format_bytes(999_000_001, round_up=True) == "1 GB"


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 10**15))
def test_a_size_rounded_up_is_enough_and_one_rounded_down_is_there(count):
    below, above = parse_bytes(format_bytes(count)), parse_bytes(format_bytes(count, round_up=True))
    assert 0.99 * count <= below <= count <= above <= 1.01 * count
