import mmap
import os

import pytest

from baton_agent.coordinator.estimate import SlicePlan, Usage
from baton_agent.coordinator.plan import fits, remaining
from baton_agent.node.memory import Holding, private_bytes, without_workers
from baton_agent.node.resources import Card, Resources

ON_CPU = SlicePlan("here", 0, 4, Usage(weights_bytes=40, cache_bytes=20, overhead_bytes=10))
ON_CARD = SlicePlan("here", 0, 4, Usage(overhead_bytes=10), ("GPU-a",), (4,), (Usage(40, 20, 5),))


@pytest.mark.parametrize("touched_bytes", [0, 10, 30])
def test_a_promise_counts_once_however_much_of_it_is_resident(touched_bytes):
    free = Resources(100 - touched_bytes, cores=1)  # mapped weights never show
    whole = without_workers(free, [Holding(touched_bytes, ON_CPU)], cap_bytes=None)
    assert remaining(whole, [ON_CPU]).memory_bytes == 30


@pytest.mark.parametrize(("holding", "free_bytes"), [(Holding(0, None), 100), (Holding(0, ON_CARD), 40)])
def test_a_promise_on_a_card_counts_once_before_and_after_the_load(holding, free_bytes):
    free = Resources(100, cores=1, cards=(Card("GPU-a", "a", free_bytes), Card("GPU-b", "b", 100)))
    room = remaining(without_workers(free, [holding], cap_bytes=None), [ON_CARD])
    assert [card.free_bytes for card in room.cards] == [35, 100]
    assert not fits([ON_CARD], room)
    assert fits([ON_CPU], room)


@pytest.mark.parametrize(("cap_bytes", "expected"), [(None, 110), (500, 110), (50, 50), (0, 0)])
def test_a_cap_only_ever_lowers_the_total(cap_bytes, expected):
    assert without_workers(Resources(100, cores=1), [Holding(10, None)], cap_bytes).memory_bytes == expected


def test_private_memory_is_what_was_touched_and_no_file_backs(tmp_path):
    size = 64 * 2**20
    with (tmp_path / "weights").open("wb+") as file:
        file.truncate(size)
        weights = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ)
    cache = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    before = private_bytes(os.getpid())
    assert weights.find(b"x") == -1
    assert private_bytes(os.getpid()) - before < size / 4
    cache[:: mmap.PAGESIZE] = b"x" * (size // mmap.PAGESIZE)
    assert private_bytes(os.getpid()) - before == pytest.approx(size, rel=0.25)
