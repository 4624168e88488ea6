"""The prefix cache, under random loads."""

import asyncio
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, PAGE_TOKENS, GenerateRequest, LoadRequest, TokenIds
from tests.worker.engine.ring import Ring
from tests.worker.engine.toy import SIZE, continued, mostly_repeating, novel, toy

CONTEXT = 320
ROOMY = LoadRequest(context_tokens=1024, parallel=8, cache_tokens=8192)


def text(seed, length):
    return random.Random(seed).choices(range(SIZE), k=length)


def request(prompt, max_tokens):
    return GenerateRequest(token_ids=TokenIds(ids=prompt), max_tokens=max_tokens)


def half_right(tokens):
    return mostly_repeating(tokens) if len(tokens) % 4 else 0


# When it arrives; which of two texts it starts with, and how much of it; its own tokens; its answer; its patience.
REQUESTS = st.tuples(
    st.integers(0, 150),
    st.integers(0, 1),
    st.integers(0, 270),
    st.integers(1, 40),
    st.integers(1, 60),
    st.none() | st.integers(0, 60),
)


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    st.lists(REQUESTS, max_size=12),
    st.integers(1, 6),
    st.integers(CONTEXT // PAGE_TOKENS, 50),
    st.integers(1, 3),
    st.booleans(),
)
def test_every_request_gets_its_own_answer_within_the_pool(requests, parallel, pages, lanes, drafts):
    load = LoadRequest(context_tokens=CONTEXT, parallel=parallel, cache_tokens=pages * PAGE_TOKENS)
    draft = toy(load, half_right) if drafts else None
    ring = Ring([toy(load, mostly_repeating)], load, lanes=lanes, speculates=True, draft=draft)

    async def pause(turns):
        for _ in range(turns):
            await asyncio.sleep(0)

    async def client(arrives, stem, shared, own, max_tokens, patience):
        await pause(arrives)
        prompt = text(stem, shared) + text(own + 2, own)
        answer = asyncio.create_task(ring.text(request(prompt, max_tokens)))
        if patience is not None:
            await pause(patience)
            answer.cancel()
        await asyncio.wait([answer])
        if not answer.cancelled():
            assert answer.result() == continued(mostly_repeating, prompt, min(max_tokens, CONTEXT - len(prompt)))

    async def scene():
        await asyncio.gather(*(client(*each) for each in requests))
        await pause(30)

    ring.play(scene)
    assert ring.stages[0].sequences == 0


def test_requests_that_arrive_together_compute_their_system_prompt_once():
    ring = Ring([model := toy(ROOMY, novel)], ROOMY)
    requests = [request(text(0, 600) + text(at, 10), 1) for at in range(1, 9)]
    ring.play(lambda: asyncio.gather(*map(ring.text, requests)))
    assert model.slice.computed_tokens == 600 + 8 * 10


def test_a_second_turn_reuses_the_first_turns_answer_too_and_takes_its_place():
    ring, prompt = Ring([model := toy(ROOMY, novel)], ROOMY), text(0, 50)

    async def scene():
        answer = [int(token) for token in (await ring.text(request(prompt, 20))).split(",")[:-1]]
        return await ring.answer(request([*prompt, *answer, 1, 2, 3], 1))

    assert ring.play(scene)[1].cached_tokens == 50 + 19  # the last token was drawn, and never computed
    assert len(model.slice.pages) == 1


def test_the_prefix_that_is_used_outlives_those_that_are_not():
    load = LoadRequest(context_tokens=256, parallel=1, cache_tokens=256)
    ring = Ring([toy(load, novel)], load)

    async def scene():
        return [(await ring.answer(request(text(seed, 96), 1)))[1].cached_tokens for seed in (1, 2, 1, 3, 1, 2)]

    assert ring.play(scene) == [0, 0, 95, 0, 95, 0]


def test_the_most_requests_at_once_leave_no_sequence_for_a_kept_one():
    load = LoadRequest(context_tokens=64, parallel=MAX_STEP_TOKENS, cache_tokens=64 * MAX_STEP_TOKENS)
    ring = Ring([toy(load, novel)], load, speculates=True)
    prompts = [[1, 2, 3, at] for at in range(MAX_STEP_TOKENS + 30)]
    answers = ring.play(lambda: asyncio.gather(*(ring.text(request(each, 12 + each[3] % 9)) for each in prompts)))
    assert answers == [continued(novel, each, 12 + each[3] % 9) for each in prompts]
