import math
import random

import pytest

from baton_contract.training import MICRO_BATCH_TOKENS, tokens_in_flight
from baton_contract.worker_pb2 import Example, Train
from baton_worker.engine.refusal import Refused
from baton_worker.training.batches import batch_tokens, check, input_tokens, may_start, micro_batches


def example(length, mark=0):
    return Example(tokens=[mark] * length, counted=b"\0" + b"\1" * (length - 1))


@pytest.mark.parametrize("seed", range(20))
def test_each_example_is_in_one_micro_batch_which_is_within_the_planned_size(seed):
    chance = random.Random(seed)
    longest = chance.choice([20, 200, 900])
    examples = [example(chance.randint(2, longest), mark) for mark in range(chance.randint(1, 60))]
    batches = micro_batches(examples, lanes=chance.randint(1, 6))
    assert sorted(each.tokens[0] for batch in batches for each in batch) == list(range(len(examples)))
    assert all(len(batch) == 1 or batch_tokens(batch) <= MICRO_BATCH_TOKENS for batch in batches)
    assert all(may_start(batch_tokens(batch), [], 1, longest) for batch in batches)


def test_one_lane_packs_what_several_would_share_out():
    examples = [example(31)] * 8
    assert [len(micro_batches(examples, lanes)) for lanes in (1, 2)] == [1, 8]


def test_the_smallest_micro_batches_go_first_and_last():
    batches = micro_batches([example(length + 1) for length in (500, 300, 700, 400, 600)], lanes=2)
    assert list(map(batch_tokens, batches)) == [300, 500, 700, 600, 400]


def test_nothing_is_computed_from_the_last_counted_token_on():
    silent = Example(tokens=[1, 2, 3], counted=bytes(3))
    assert input_tokens(Example(tokens=range(6), counted=bytes([0, 1, 0, 1, 0, 0]))) == 3
    assert micro_batches([silent, example(5)], lanes=1) == [[example(5)]]


def test_tokens_in_flight_stay_within_the_plan_however_many_lanes_there_are():
    flying = []
    while may_start(900, flying, lanes=50, context_tokens=1000):
        flying.append(900)
    assert tokens_in_flight(1000) - 900 < sum(flying) <= tokens_in_flight(1000)


@pytest.mark.parametrize(
    ("train", "words"),
    [
        (Train(examples=[example(5), example(11)]), "Example 2 of the step has 11 tokens"),
        (Train(examples=[example(5, mark=100)]), "has the token 100"),
        (Train(examples=[Example(tokens=[1, 2], counted=b"\0")]), "a 0 or a 1 for each token"),
        (Train(examples=[Example(tokens=[1, 2], counted=b"\0\2")]), "a 0 or a 1 for each token"),
        (Train(examples=[Example(tokens=[1, 2], counted=b"\1\1")]), "counts its first token"),
        (Train(examples=[Example(tokens=[1, 2], counted=b"\0\0"), Example()]), "No token of the step counts"),
        (Train(examples=[example(5)], learning_rate=math.nan), "learning rate is nan"),
        (Train(examples=[example(5)], learning_rate=-1), "learning rate is -1"),
    ],
)
def test_a_faulty_step_is_refused_with_the_cause(train, words):
    with pytest.raises(Refused, match=words):
        check(train, context_tokens=10, vocabulary_size=100)
