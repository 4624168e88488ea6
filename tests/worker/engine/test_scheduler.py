import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, PAGE_TOKENS, Sampling
from baton_worker.engine.scheduler import Scheduler, Sequence


def sequence(number, length):
    return Sequence(number, [number * 1000 + at for at in range(length)], length, Sampling(seed=number))


def shape(step):
    return [(row.sequence, row.start, len(row.tokens), row.outputs) for row in step.rows]


class Slices:
    """Keeps what real slices would, and objects to whatever they could not run."""

    def __init__(self, parallel, cache_tokens):
        self.parallel, self.cache_tokens, self.cache = parallel, cache_tokens, {}

    def run(self, step):
        for freed in step.free:
            del self.cache[freed]
        assert sum(len(row.tokens) for row in step.rows) <= MAX_STEP_TOKENS
        assert len({row.sequence for row in step.rows}) == len(step.rows)
        for row in step.rows:
            assert row.HasField("sampling") == (row.sequence not in self.cache)
            assert row.tokens and row.start == len(self.cache.setdefault(row.sequence, []))
            self.cache[row.sequence] += row.tokens
        assert len(self.cache) <= self.parallel
        assert sum(-(-len(tokens) // PAGE_TOKENS) for tokens in self.cache.values()) * PAGE_TOKENS <= self.cache_tokens
        return [row.sequence for row in step.rows if row.outputs]


CONTEXT = 320
REQUESTS = st.tuples(
    st.integers(0, 30), st.integers(1, CONTEXT - 1), st.integers(1, 90), st.none() | st.integers(0, 20)
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(REQUESTS, max_size=12), st.integers(1, 6), st.integers(CONTEXT // PAGE_TOKENS, 60))
def test_every_request_finishes_within_the_pool_and_leaves_nothing_behind(requests, parallel, pages):
    scheduler = Scheduler(parallel=parallel, cache_tokens=pages * PAGE_TOKENS)
    slices, live = Slices(parallel, pages * PAGE_TOKENS), {}
    for now in range(2000):
        for number, (arrives, length, _, patience) in enumerate(requests):
            if now == arrives:
                live[number] = sequence(number, length)
                scheduler.add(live[number])
            if patience is not None and now == arrives + patience and number in live:
                scheduler.remove(live.pop(number))
        step = scheduler.next_step()
        if step is None:
            assert not live
            if now > 30:
                break
            continue
        for number in slices.run(step):
            assert slices.cache[number] == live[number].tokens
            live[number].tokens.append(now)
            if len(live[number].tokens) == min(CONTEXT, requests[number][1] + requests[number][2]):
                scheduler.remove(live.pop(number))
    assert not live
    assert not slices.cache


def test_a_long_prompt_is_chunked_beside_a_stream_that_keeps_decoding():
    scheduler, stream = Scheduler(parallel=2, cache_tokens=4096), sequence(0, 3)
    scheduler.add(stream)
    scheduler.next_step()
    scheduler.add(sequence(1, 300))
    stream.tokens.append(7)
    assert shape(scheduler.next_step()) == [(0, 3, 1, 1), (1, 0, 255, 0)]
    stream.tokens.append(7)
    assert shape(scheduler.next_step()) == [(0, 4, 1, 1), (1, 255, 45, 1)]


def test_a_request_waits_while_the_pool_is_full():
    scheduler, first = Scheduler(parallel=8, cache_tokens=64), sequence(0, 40)
    scheduler.add(first)
    scheduler.add(sequence(1, 40))
    assert shape(scheduler.next_step()) == [(0, 0, 40, 1)]
    scheduler.remove(first)
    step = scheduler.next_step()
    assert (list(step.free), shape(step)) == ([0], [(1, 0, 40, 1)])


@pytest.mark.parametrize(("elapsed_s", "chunk"), [(0.1, 256), (25.6, 100), (900, 32)])
def test_chunks_shrink_on_a_slow_host(elapsed_s, chunk):
    scheduler = Scheduler(parallel=1, cache_tokens=4096)
    scheduler.add(sequence(0, 1000))
    scheduler.record_time(scheduler.next_step(), elapsed_s)
    assert shape(scheduler.next_step()) == [(0, 256, chunk, 0)]


def test_a_step_that_the_clock_did_not_see_leaves_the_chunk_size_alone():
    scheduler = Scheduler(parallel=1, cache_tokens=4 * MAX_STEP_TOKENS)
    scheduler.add(sequence(1, 3 * MAX_STEP_TOKENS))
    scheduler.record_time(scheduler.next_step(), 0.0)
    assert shape(scheduler.next_step()) == [(1, MAX_STEP_TOKENS, MAX_STEP_TOKENS, 0)]
