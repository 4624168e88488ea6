import numpy as np
import pytest
import torch
import transformers

from baton_contract.worker_pb2 import Row, Sampling
from baton_worker.engine.sampling import NOT_FINITE, Sampler, candidates, choose

NOTHING = np.empty(0, np.uint32)


def random_logits(seed, size=500):
    return np.random.default_rng(seed).normal(0, 1.5, size).astype(np.float32)


def draw(logits, position=0, **settings):
    return choose(logits.copy(), Sampling(**settings), np.zeros(position, np.uint32), position).token


@pytest.mark.parametrize("seed", range(40))
def test_the_same_tokens_pass_as_in_transformers(seed):
    random, logits = np.random.default_rng(seed), random_logits(seed)
    temperature, top_k = random.uniform(0.6, 2), int(random.choice([1, 5, 60, 499, 900]))
    top_p, min_p = random.choice([0, 0.3, 0.9, 1]), random.choice([0, 0.01, 0.3, 1])
    expected = torch.tensor(logits[None])
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        expected = warper(None, expected)
    tokens, _ = candidates(logits, Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p))
    assert tokens.tolist() == expected[0].isfinite().nonzero().flatten().tolist()


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_softmax(varying):
    logits, draws = random_logits(1, 12), 5000
    counts = np.bincount([draw(logits, temperature=1.4, **{varying: at}) for at in range(draws)], minlength=12)
    expected = torch.tensor(logits / 1.4).softmax(0).numpy() * draws
    assert ((counts - expected) ** 2 / expected).sum() < 31.3  # chi-squared with 11 degrees of freedom, at 0.001


def test_rounding_errors_over_a_large_vocabulary_rarely_change_a_draw():
    logits = random_logits(2, 50_000)
    rounded = logits + random_logits(3, 50_000) * np.float32(1e-3)
    changed = sum(draw(logits, seed=at, temperature=1) != draw(rounded, seed=at, temperature=1) for at in range(100))
    assert changed <= 1


def test_a_vanishing_temperature_is_greedy():
    logits = random_logits(4)
    assert draw(logits, temperature=5e-324, top_p=0.5) == draw(logits) == logits.argmax()


def test_the_repetition_penalty_is_that_of_transformers():
    logits, before = random_logits(5), np.array([3, 9, 9, 200, 41, 7], np.uint32)
    penalty = transformers.RepetitionPenaltyLogitsProcessor(1.7)
    expected = penalty(torch.tensor(before[None].astype(int)), torch.tensor(logits[None]))
    choose(logits, Sampling(repetition_penalty=1.7), before, 3)
    np.testing.assert_allclose(logits, expected[0], rtol=1e-6)


def test_presence_and_frequency_count_the_answer_and_not_the_prompt():
    logits = np.zeros(4, np.float32)
    choose(logits, Sampling(presence_penalty=1, frequency_penalty=0.25), np.array([0, 1, 1, 1, 2], np.uint32), 1)
    assert logits.tolist() == [0, -1.75, -1.25, 0]


def test_logprobs_are_the_models_own_whatever_the_settings():
    logits = random_logits(6)
    expected = torch.tensor(logits).log_softmax(0)
    settings = Sampling(temperature=0.3, top_k=2, presence_penalty=2, top_logprobs=4)
    sample = choose(logits, settings, np.array([logits.argmax()], np.uint32), 0)
    assert list(sample.top_tokens) == expected.topk(4).indices.tolist()
    assert list(sample.top_logprobs) == pytest.approx(expected.topk(4).values.tolist(), abs=1e-5)
    assert sample.logprob == pytest.approx(expected[sample.token].item(), abs=1e-5)


@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_a_failure_and_no_token(damage):
    logits = random_logits(7)
    logits[17] = damage
    assert choose(logits, Sampling(), NOTHING, 0).failure == NOT_FINITE


def test_a_draw_does_not_depend_on_how_the_rows_arrived():
    settings, tokens = Sampling(seed=9, temperature=1, frequency_penalty=2), [5, 6, 7, 8, 8, 9]
    logits = np.stack([random_logits(at, 10) for at in range(3)])
    at_once = Sampler().sample([Row(tokens=tokens, outputs=3, sampling=settings, prompt_tokens=3)], logits.copy())

    sampler = Sampler()
    sampler.sample([Row(tokens=[5, 6, 7, 1, 1], sampling=settings, prompt_tokens=3)], logits[:0])  # rewound below
    singly = [sampler.sample([Row(start=3 + at, tokens=[tokens[3 + at]], outputs=1)], logits[[at]]) for at in range(3)]
    assert at_once == [samples[0] for samples in singly]
