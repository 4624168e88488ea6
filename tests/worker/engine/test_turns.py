"""The scheduler with several API keys, which sequences name by their scopes."""

from random import Random

import pytest

from baton_contract.worker_pb2 import LoadRequest, Sampling
from baton_worker.engine.pool import Pool, Sequence
from baton_worker.engine.scheduler import Scheduler


class Run:
    def __init__(self, parallel, cache_tokens):
        self.pool = Pool(LoadRequest(parallel=parallel, cache_tokens=cache_tokens), keeps_history=True)
        self.scheduler = Scheduler(self.pool, parallel=parallel, lanes=1)
        self.sequences, self.began, self.ended, self.evicted = [], [], [], []

    def ask(self, key, prompt_tokens, answer_tokens):
        number = len(self.sequences)
        tokens = [number * 10_000 + at for at in range(prompt_tokens)]
        sequence = Sequence(number, tokens, prompt_tokens, prompt_tokens + answer_tokens, Sampling(), key)
        self.sequences.append(sequence)
        self.scheduler.add(sequence)
        return sequence

    def unfinished(self, key):
        return [each for each in self.sequences if each.scope == key and len(each.tokens) < each.max_tokens]

    def step(self):
        running = self.pool.open_sequences()
        step = self.scheduler.next_step({}, 1)
        self.evicted += [self.sequences[order.sequence] for order in step.orders if order.sequence in running]
        self.began += [self.sequences[n] for n in self.scheduler.found_in_cache if self.sequences[n] not in self.began]
        self.scheduler.returned(step, 0.01)
        for row in step.rows:
            sequence = self.sequences[row.sequence]
            sequence.tokens += [7] * row.outputs
            if len(sequence.tokens) == sequence.max_tokens:
                self.scheduler.remove(sequence)
                self.ended.append(sequence)

    def until(self, condition, each_step=lambda: None):
        for _ in range(5000):
            if condition():
                return
            each_step()
            self.step()
        raise AssertionError("it starved")


@pytest.mark.parametrize(("parallel", "cache_tokens"), [(1, 4096), (4, 4096), (8, 256)])
def test_one_keys_hundred_requests_do_not_go_before_anothers_one(parallel, cache_tokens):
    run = Run(parallel, cache_tokens)
    for _ in range(100):
        run.ask("flood", 40, 5)
    run.step()
    before, single = len(run.began), run.ask("single", 40, 5)
    run.until(lambda: single in run.began)
    assert run.began.index(single) <= before + 1


def test_keys_that_all_wait_take_strict_turns_at_one_place():
    run = Run(1, 4096)
    for key in "aaabbbccc":
        run.ask(key, 3, 2)
    run.until(lambda: len(run.ended) == 9)
    assert "".join(each.scope for each in run.began) == "abcabcabc"


def test_a_key_with_long_answers_does_not_gather_all_the_places():
    run = Run(4, 4096)
    for _ in range(20):
        run.ask("long", 3, 200)
        run.ask("short", 3, 2)
    run.until(lambda: not run.unfinished("short"))
    assert sum(each.scope == "long" for each in run.began) <= 3


def test_eviction_falls_on_the_key_that_holds_most_and_not_on_the_youngest():
    run = Run(8, 512)
    heavy = [run.ask("heavy", 100, 150) for _ in range(3)]
    run.until(lambda: len(run.began) == 3)
    light = run.ask("light", 10, 60)
    run.until(lambda: light in run.ended)
    assert run.evicted == [heavy[-1]]


@pytest.mark.parametrize("seed", range(8))
def test_a_request_that_needs_the_whole_pool_ends_among_other_keys_endless_ones(seed):
    random = Random(seed)
    run = Run(random.randint(2, 6), 256)

    def keep_asking():
        for key in "abc":
            while len(run.unfinished(key)) < 3:
                run.ask(key, random.randint(1, 30), random.randint(1, 60))

    run.until(lambda: run.ended, keep_asking)
    prompt_tokens = random.randint(100, 250)
    large = run.ask("large", prompt_tokens, 256 - prompt_tokens)
    asked = list(run.sequences)
    run.until(lambda: large in run.ended and all(each in run.ended for each in asked), keep_asking)


@pytest.mark.parametrize("seed", range(8))
def test_with_one_key_requests_begin_in_order_and_the_youngest_is_evicted(seed):
    random = Random(seed)
    run = Run(random.randint(3, 6), 256)
    for _ in range(20):
        run.ask("only", random.randint(1, 40), random.randint(40, 150))
    while len(run.ended) < 20:
        running, known = sorted(run.pool.open_sequences(), reverse=True), len(run.evicted)
        run.step()
        assert [each.id for each in run.evicted[known:]] == running[: len(run.evicted) - known]
    assert run.evicted and run.began == run.sequences
