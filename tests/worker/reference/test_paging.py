import pytest

from baton_contract.worker_pb2 import Row
from baton_worker.reference.paging import PageTables


def pages_after(tables, sequence, start, count):
    return list(tables.place([Row(sequence=sequence, start=start, tokens=[0] * count)])[0].pages)


def test_the_lowest_free_page_is_used_first():
    tables = PageTables(8)
    assert pages_after(tables, 1, 0, 17) == [0, 1]
    assert pages_after(tables, 2, 0, 16) == [2]
    tables.free(1)
    assert pages_after(tables, 2, 16, 33) == [2, 0, 1, 3]


def test_a_rewind_returns_the_pages_past_its_end():
    tables = PageTables(3)
    pages_after(tables, 1, 0, 48)
    assert pages_after(tables, 1, 15, 1) == [0]
    assert pages_after(tables, 2, 0, 32) == [1, 2]


def test_a_row_cannot_leave_a_gap_in_the_cache():
    tables = PageTables(3)
    pages_after(tables, 1, 0, 4)
    with pytest.raises(ValueError, match="holds 4 tokens"):
        pages_after(tables, 1, 5, 1)


def test_a_full_pool_is_an_error_and_never_a_shared_page():
    tables = PageTables(1)
    pages_after(tables, 1, 0, 1)
    with pytest.raises(ValueError, match="no page left"):
        pages_after(tables, 2, 0, 1)
