import pytest

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, LoadRequest, Sampling
from baton_worker.engine.pool import Pool, Sequence
from baton_worker.engine.scheduler import Scheduler


def scheduling(*lengths, cache_tokens=8192, lanes=1, keeps_history=True):
    pool = Pool(LoadRequest(parallel=8, cache_tokens=cache_tokens), keeps_history=keeps_history)
    scheduler = Scheduler(pool, parallel=8, lanes=lanes)
    sequences = [sequence(number, length) for number, length in enumerate(lengths)]
    for each in sequences:
        scheduler.add(each)
    return scheduler, sequences


def sequence(number, length):
    return Sequence(number, [number * 10_000 + at for at in range(length)], length, 8192, Sampling())


def shape(step):
    return [(row.sequence, row.start, len(row.tokens), row.outputs) for row in step.rows]


def finish(scheduler, step, sequences, elapsed_s=0.1):
    scheduler.returned(step, elapsed_s)
    for row in step.rows:
        sequences[row.sequence].tokens += [7] * row.outputs
    return shape(step)


def test_a_long_prompt_is_chunked_by_measured_time_beside_a_stream_that_keeps_decoding():
    scheduler, sequences = scheduling(3)
    finish(scheduler, scheduler.next_step({}, 1), sequences)
    sequences.append(sequence(1, 1000))
    scheduler.add(sequences[1])
    assert finish(scheduler, scheduler.next_step({}, 1), sequences, 0.165) == [(0, 3, 1, 1), (1, 0, 32, 0)]
    assert finish(scheduler, scheduler.next_step({}, 1), sequences, 0.01) == [(0, 4, 1, 1), (1, 32, 100, 0)]
    assert finish(scheduler, scheduler.next_step({}, 1), sequences) == [(0, 5, 1, 1), (1, 132, 255, 0)]


def test_a_short_prompt_does_not_wait_for_a_long_one_to_end():
    scheduler, _ = scheduling(5000, 2000, 30)
    assert shape(scheduler.next_step({}, 1)) == [(0, 0, 128, 0), (1, 0, 98, 0), (2, 0, 30, 1)]


def test_a_request_waits_while_the_pool_is_full():
    scheduler, sequences = scheduling(40, 40, cache_tokens=64)
    assert finish(scheduler, scheduler.next_step({}, 1), sequences) == [(0, 0, 40, 1)]
    scheduler.remove(sequences[0])
    step = scheduler.next_step({}, 1)
    assert [(order.sequence, order.WhichOneof("order")) for order in step.orders] == [(0, "keep"), (0, "free")]
    assert shape(step) == [(1, 0, 40, 1)]


def test_a_recurrent_state_is_never_kept_or_forked():
    scheduler, sequences = scheduling(100, keeps_history=False)
    scheduler.add(twin := Sequence(1, list(sequences[0].tokens), 100, 8192, Sampling()))
    assert finish(scheduler, scheduler.next_step({}, 1), [*sequences, twin]) == [(0, 0, 100, 1), (1, 0, 100, 1)]
    scheduler.remove(twin)
    assert [order.WhichOneof("order") for order in scheduler.next_step({}, 1).orders] == ["free"]


@pytest.mark.parametrize(("elapsed_s", "chunk"), [(0.1, 256), (25.6, 100), (900, 32), (0.0, MAX_STEP_TOKENS)])
def test_chunks_shrink_on_a_slow_host(elapsed_s, chunk):
    scheduler, sequences = scheduling(1000)
    finish(scheduler, scheduler.next_step({}, 1), sequences, elapsed_s)
    assert shape(scheduler.next_step({}, 1)) == [(0, 256, chunk, 0)]


def test_a_prompts_chunks_follow_each_other_without_waiting():
    scheduler, _ = scheduling(800, lanes=2)
    assert [shape(scheduler.next_step({}, free)) for free in (2, 1)] == [[(0, 0, 100, 0)], [(0, 100, 100, 0)]]


def test_streams_are_shared_out_among_the_lanes():
    scheduler, sequences = scheduling(*[2] * 7, lanes=3)
    finish(scheduler, scheduler.next_step({}, 3), sequences)
    flying = [scheduler.next_step({}, free) for free in (3, 2, 1)]
    for _ in range(6):
        finish(scheduler, flying.pop(0), sequences)
        flying.append(scheduler.next_step({}, 1))
        assert sorted(row.sequence for step in flying for row in step.rows) == list(range(7))
        assert max(len(step.rows) for step in flying) == 3
