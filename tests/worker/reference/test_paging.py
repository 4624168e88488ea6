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


def test_a_shared_page_returns_to_the_pool_with_its_last_owner():
    tables = PageTables(4)
    pages_after(tables, 1, 0, 40)
    assert tables.fork(1, 2, 33) == (2, 3)
    assert tables.fork(2, 3, 16) is None
    tables.free(1)
    tables.free(2)
    assert pages_after(tables, 4, 0, 48) == [1, 2, 3]
    tables.free(3)
    assert pages_after(tables, 4, 48, 1) == [1, 2, 3, 0]


@pytest.mark.parametrize("sequence", [1, 2])
def test_neither_side_of_a_fork_may_write_into_a_shared_page(sequence):
    tables = PageTables(8)
    pages_after(tables, 1, 0, 40)
    tables.fork(1, 2, 35)
    for start in (0, 16, 31):
        with pytest.raises(ValueError, match="shares"):
            pages_after(tables, sequence, start, 1)
    assert pages_after(tables, sequence, 32, 1)[:2] == [0, 1]
    tables.free(3 - sequence)
    assert pages_after(tables, sequence, 3, 1) == [0]


@pytest.mark.parametrize(
    ("fork", "cause"),
    [((1, 2, 21), "holds 20"), ((7, 2, 1), "holds 0"), ((1, 1, 16), "already exists"), ((1, 2, 17), "no page left")],
)
def test_a_fork_that_cannot_be_made_changes_nothing(fork, cause):
    tables = PageTables(2)
    pages_after(tables, 1, 0, 20)
    with pytest.raises(ValueError, match=cause):
        tables.fork(*fork)
    tables.free(1)
    assert pages_after(tables, 2, 0, 32) == [0, 1]
