import numpy as np
import pytest
import torch
import transformers

from baton_contract.worker_pb2 import Row, Sampling
from baton_worker.engine.sampling import NOT_FINITE, Sampler, choose

NOTHING = np.empty(0, np.uint32)


def random_logits(seed, size=500):
    return np.random.default_rng(seed).normal(0, 1.5, size).astype(np.float32)


def draw(logits, position=0, **settings):
    return choose(logits.copy(), Sampling(**settings), np.zeros(position, np.uint32), position).token


@pytest.mark.parametrize("seed", range(40))
def test_the_same_tokens_pass_as_in_transformers(seed):
    random, logits = np.random.default_rng(seed), np.full(1200, -40, np.float32)
    logits[random.choice(1200, 10, replace=False)] = random.uniform(0, 1.5, 10)  # each likely enough to be drawn
    temperature, top_k = random.uniform(0.9, 1.4), int(random.choice([1, 5, 8, 10]))
    top_p, min_p = random.choice([0, 0.3, 0.9, 1]), random.choice([0, 0.01, 0.3, 1])
    expected = torch.tensor(logits[None])
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        expected = warper(None, expected)
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    drawn = {draw(logits, seed=at, **settings) for at in range(250)}
    assert drawn == set(expected[0].isfinite().nonzero().flatten().tolist())


@pytest.mark.parametrize(("varying", "top_p"), [("seed", 1), ("position", 1), ("seed", 0.6)])
def test_draws_follow_the_softmax(varying, top_p):
    logits, draws = np.full(2000, -np.inf, np.float32), 4000
    logits[[0, 512, 1024, 1536, 7, 519, 1999, 300, 301, 302, 303, 815]] = random_logits(1, 12) / 2  # some share a group
    drawn = [draw(logits, temperature=1.4, top_p=top_p, **{varying: at}) for at in range(draws)]
    allowed = transformers.TopPLogitsWarper(top_p)(None, torch.tensor(logits[None] / 1.4))[0]
    counts, expected = np.bincount(drawn, minlength=2000), allowed.softmax(0).numpy() * draws
    assert not counts[expected == 0].any()
    assert np.nansum((counts - expected) ** 2 / np.where(expected, expected, np.nan)) < 31.3  # chi-squared, at 0.001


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


@pytest.mark.parametrize("right_guesses", [0, 1, 2])
def test_a_row_of_guesses_draws_what_single_rows_would_and_stops_at_the_first_wrong_one(right_guesses):
    settings, tokens = Sampling(seed=9, temperature=1, frequency_penalty=2), [5, 6, 7, 8]
    logits = np.stack([random_logits(at, 10) for at in range(3)])
    sampler, singly = Sampler(), []
    sampler.sample([Row(tokens=[5, 6, 7, 1, 1], sampling=settings, prompt_tokens=3)], logits[:0])  # rewound below
    for at in range(3):
        singly += sampler.sample([Row(start=3 + at, tokens=tokens[-1:], outputs=1)], logits[[at]])
        tokens.append(singly[-1].token)

    tokens[4 + right_guesses] += 1
    rows = [Row(tokens=tokens[:6], outputs=3, sampling=settings, prompt_tokens=3)]
    rows.append(Row(sequence=1, tokens=[1], outputs=1, sampling=Sampling()))
    *at_once, other = Sampler().sample(rows, np.concatenate([logits, np.eye(1, 10, 4, np.float32)]))
    assert (at_once, other.token) == (singly[: right_guesses + 1], 4)
