import asyncio
import json
import math
from collections import Counter

import numpy as np
import pytest

from baton_contract.worker_pb2 import Conversation, Finished, GenerateRequest, LoadRequest, Sampling
from baton_worker.engine.grammar.guide import Alphabet, Guide, pack_spellings
from baton_worker.engine.sampling import choose
from tests.worker.engine.ring import Ring
from tests.worker.engine.talkers import (
    CITY,
    IDS,
    STOPS,
    TEMPLATES,
    Words,
    asking,
    gathered,
    reciting,
    reply,
    talker,
    tools,
)
from tests.worker.engine.toy import SIZE, novel

CITIES = {"type": "array", "items": {"type": "object", **CITY}, "minItems": 6, "maxItems": 6}


def wanting(schema, seed=0, **conversation):
    request = asking(**conversation)
    request.MergeFrom(GenerateRequest(json_schema=json.dumps(schema), sampling=Sampling(seed=seed, temperature=3)))
    return request


def are_cities(text):
    return len(cities := json.loads(text)) == 6 and all(each in ({"city": "Oslo"}, {"city": "Łódź"}) for each in cities)


def test_random_weights_follow_a_schema_the_same_whole_sliced_and_with_a_draft(slices, whole, settings):
    async def scene():
        return await asyncio.gather(*(ring.answer(wanting(CITIES, seed)) for seed in range(2)))

    with Ring([whole], settings) as ring:
        plain = ring.play(scene)
    with Ring(slices, settings, lanes=2, speculates=True, draft=whole) as ring:
        guessed = ring.play(scene)
    assert [text for text, _ in plain] == [text for text, _ in guessed]
    assert all(are_cities(text) and finished.reason == Finished.REASON_STOP for text, finished in guessed)
    assert all(finished.accepted_guesses and finished.rejected_guesses for _, finished in guessed)
    assert sum(bool(step.spellings) for step in ring.steps) == 1


def test_an_evicted_or_cached_request_finds_its_place_in_the_grammar_again():
    requests = [wanting(CITIES, seed) for seed in range(4)]

    async def scene():
        alone = [await ring.text(each) for each in requests]
        ring.steps.clear()
        return alone, await asyncio.gather(*map(ring.text, requests))

    ring = talker(TEMPLATES["hermes"], novel, LoadRequest(context_tokens=192, cache_tokens=192, parallel=4))
    alone, together = ring.play(scene)
    assert alone == together
    assert all(map(are_cities, alone))
    assert sum(bool(row.grammar) for step in ring.steps for row in step.rows) > len(requests), "none was evicted"


@pytest.mark.parametrize("style", ["hermes", "llama", "mistral", "mistral named", "granite"])
@pytest.mark.parametrize("named", ["", "weather"])
def test_a_random_model_makes_a_required_call(style, named):
    request = asking(tools=tools(), tool_choice=Conversation.TOOL_CHOICE_REQUIRED, required_tool=named)
    request.sampling.temperature = 3
    request.sampling.logit_bias[IDS[STOPS[0]]] = 9  # so that it makes few
    _, text, calls, finished = reply(talker(TEMPLATES[style], novel), request)
    assert (text, finished.reason) == ("", Finished.REASON_TOOL_CALLS)
    assert not named or [name for name, _ in calls] == [named]
    valid = {"weather": [{"city": "Oslo"}, {"city": "Łódź"}], "weather_now": [{}]}
    assert all(json.loads(arguments) in valid[name] for name, arguments in calls)


def test_a_new_epoch_goes_on_from_any_token_of_thinking_or_a_call():
    request = asking(tools=tools(strict=True))
    model = reciting('<think>hm</think>So<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}</tool_call>')
    ring = talker(TEMPLATES["thinking"], model)
    accepted, *deltas, end = ring.play(lambda: ring.events(request))
    assert gathered([each.delta for each in deltas]) == ("hm", "So", [("weather", '{"city": "Oslo"}')])
    for delivered in range(0, len(deltas) + 1, 5):
        request.replay.prompt[:] = accepted.accepted.prompt
        request.replay.answer[:] = [each.delta.token for each in deltas[:delivered]]
        ring = talker(TEMPLATES["thinking"], model)
        assert ring.play(lambda ring=ring: ring.events(request)) == [accepted, *deltas[delivered:], end]


@pytest.mark.parametrize(
    ("style", "script"),
    [
        ("thinking", "<think>hm</think>\n\n7"),
        ("harmony", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>7"),
    ],
)
def test_a_model_may_think_before_its_json(style, script):
    request = asking()
    request.json_schema = '{"const": 8}'
    assert reply(talker(TEMPLATES[style], reciting(script)), request)[:2] == ("hm", "8")


def test_a_matcher_that_fails_ends_only_its_own_request():
    broken = wanting(CITIES)
    broken.replay.prompt[:], broken.replay.answer[:] = b"Hi", b"no JSON"
    ring = talker(TEMPLATES["hermes"], novel)

    async def scene():
        return await asyncio.gather(ring.events(broken), ring.text(wanting(CITIES)))

    events, text = ring.play(scene)
    assert "could not be kept to its schema" in events[-1].failure
    assert are_cities(text)


def test_requests_without_a_grammar_send_no_spellings():
    ring = talker(TEMPLATES["hermes"], reciting("Hello"))
    assert reply(ring, asking(tools=tools()))[1] == "Hello"
    assert not any(step.spellings for step in ring.steps)


def test_allowed_tokens_keep_their_proportions_and_the_models_own_logprobs():
    guide = Guide('%llguidance {"no_forcing": true}\nstart: "a" | "b"', Alphabet(pack_spellings(Words(None))))
    logits = np.full(SIZE, -50, np.float32)
    logits[list(b"abc")] = np.log([0.1, 0.3, 0.6])
    samples = [
        choose(logits.copy(), Sampling(seed=seed, temperature=1, top_logprobs=1), np.zeros(1, np.uint32), 1, guide)
        for seed in range(1500)
    ]
    counts = Counter(chr(sample.token) for sample in samples)
    assert counts.keys() == {"a", "b"}
    assert counts["a"] / len(samples) == pytest.approx(0.25, abs=0.03)
    assert {(round(math.exp(each.logprob), 3), *each.top_tokens) for each in samples} == {(0.1, 99), (0.3, 99)}
