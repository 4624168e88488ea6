import asyncio
import random

import pytest
import torch

from baton_contract.worker_pb2 import Finished, GenerateRequest, LoadRequest, Sampling, TokenIds
from tests.worker.engine.ring import Ring
from tests.worker.engine.toy import SIZE, continued, mostly_repeating, toy


def scoring(prompt, max_tokens, **more):
    sampling = Sampling(top_logprobs=1)
    return GenerateRequest(token_ids=TokenIds(ids=prompt), max_tokens=max_tokens, echo=True, sampling=sampling, **more)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_prompts_scores_are_those_of_transformers_cold_and_cached(slices, settings, oracle, max_tokens):
    prompt = random.Random(0).choices(range(5, 269), k=70)
    with torch.no_grad():
        expected = oracle.model(torch.tensor([prompt])).logits[0].log_softmax(-1)

    async def scene():
        return [await ring.events(scoring(prompt, max_tokens)) for _ in range(2)]

    with Ring(slices, settings, lanes=3) as ring:
        for _, echo, *deltas, end in ring.play(scene):
            _, *scored = echo.echo.tokens
            assert [each.logprob for each in scored] == pytest.approx(
                expected[range(69), prompt[1:]].tolist(), abs=1e-4
            )
            assert [each.top[0].logprob for each in scored] == pytest.approx(expected[:-1].amax(-1).tolist(), abs=1e-4)
            assert len(deltas) == end.finished.completion_tokens == max_tokens


@pytest.mark.parametrize("seed", range(12))
def test_scoring_keeps_the_contract_among_streams_guesses_and_evictions(seed):
    dice = random.Random(seed)
    settings = LoadRequest(context_tokens=160, cache_tokens=192, parallel=dice.choice([1, 3, 8]))
    opening = dice.choices(range(SIZE), k=40)
    requests = []
    for _ in range(10):
        prompt = opening[: dice.choice([1, 2, 40])]
        for _ in range(dice.choice([0, 9, 60])):
            prompt.append(mostly_repeating(prompt) if dice.random() < 0.7 else 0)
        requests.append(scoring(prompt, dice.choice([0, 1, 60])))

    async def scene():
        return await asyncio.gather(*map(ring.events, requests))

    with Ring([toy(settings, mostly_repeating)], settings, lanes=1 + seed % 3, speculates=True) as ring:
        for request, (_, echo, *rest) in zip(requests, ring.play(scene), strict=True):
            prompt = list(request.token_ids.ids)
            best = [b"%d," % mostly_repeating(prompt[:end]) for end in range(1, len(prompt))]
            assert [each.spelling for each in echo.echo.tokens] == [b"%d," % token for token in prompt]
            assert [each.top[0].spelling for each in echo.echo.tokens[1:]] == best
            assert "".join(event.delta.text for event in rest) == continued(
                mostly_repeating, prompt, request.max_tokens
            )


def test_an_echo_without_scores_or_an_answer_computes_nothing_and_may_fill_the_context():
    settings = LoadRequest(context_tokens=16, cache_tokens=16, parallel=1)
    with Ring([toy(settings, mostly_repeating)], settings) as ring:
        wanted = GenerateRequest(token_ids=TokenIds(ids=[7] * 16), echo=True, max_tokens=0)
        _, echo, end = ring.play(lambda: ring.events(wanted))
    assert (echo.echo.text, end.finished, ring.steps) == ("7," * 16, Finished(reason=Finished.REASON_LENGTH), [])


@pytest.mark.parametrize(("answered", "echoes"), [([], 1), ([3], 0)])
def test_a_replay_echoes_again_only_if_nothing_was_answered(answered, echoes):
    settings = LoadRequest(context_tokens=64, cache_tokens=64, parallel=1)
    wanted = scoring([1, 2], 3, replay={"prompt": [1, 2], "answer": answered})
    with Ring([toy(settings, mostly_repeating)], settings) as ring:
        assert sum(event.HasField("echo") for event in ring.play(lambda: ring.events(wanted))) == echoes
