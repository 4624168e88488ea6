import asyncio
import contextlib
import random

import pytest

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, CacheOrder, Fork, GenerateRequest, Row, Sampling, Step, TokenIds
from tests.worker.engine.ring import Ring


@pytest.fixture
def ring(slices, settings):
    with Ring(slices, settings) as ring:
        yield ring


def request(length, max_tokens, *, ignore_eos=True, **sampling):
    ids = TokenIds(ids=random.Random(length).choices(range(5, 269), k=length))
    return GenerateRequest(token_ids=ids, max_tokens=max_tokens, ignore_eos=ignore_eos, sampling=Sampling(**sampling))


@pytest.mark.parametrize("length", [1, MAX_STEP_TOKENS - 1, MAX_STEP_TOKENS, MAX_STEP_TOKENS + 1, 3 * MAX_STEP_TOKENS])
def test_a_prompt_of_any_length_in_chunks_gives_the_text_of_transformers(ring, oracle, length):
    wanted = request(length, 8, ignore_eos=False)
    assert ring.play(lambda: ring.text(wanted)) == oracle.text(oracle.greedy(list(wanted.token_ids.ids), 8))


def test_sampled_answers_are_the_same_alone_batched_and_evicted_from_a_full_pool(ring):
    requests = [request(230 + at, 50, seed=at, temperature=1, frequency_penalty=0.5) for at in range(5)]

    async def scene():
        alone = [await ring.text(each) for each in requests]
        ring.steps.clear()
        return alone, await asyncio.gather(*map(ring.text, requests))

    alone, together = ring.play(scene)
    assert together == alone
    assert max(len(step.rows) for step in ring.steps) > 1
    assert sum(row.HasField("sampling") for step in ring.steps for row in step.rows) > len(requests), "none was evicted"


@pytest.mark.parametrize("delivered", [0, 1, 7, 19, 20])
def test_a_replay_gives_exactly_the_events_that_were_still_to_come(ring, delivered):
    wanted = request(30, 20, seed=4, temperature=1, presence_penalty=2)
    wanted.stop.append("never said")

    async def scene():
        accepted, *events = [event async for event in ring.entry.generate(wanted)]
        wanted.replay.prompt[:] = accepted.accepted.prompt
        wanted.replay.answer[:] = [event.delta.token for event in events[:delivered]]
        *again, end = [event async for event in ring.entry.generate(wanted)]
        assert again == [accepted, *events[delivered:-1]]
        assert (end.finished.reason, end.finished.completion_tokens) == (events[-1].finished.reason, 20)

    ring.play(scene)


@pytest.mark.parametrize("steps_before", [1, 6], ids=["in prefill", "in decoding"])
def test_every_slice_frees_a_request_within_two_steps_of_its_client_leaving(ring, steps_before):
    async def scene():
        client = asyncio.create_task(ring.text(request(800, 200)))
        while len(ring.steps) < steps_before:  # noqa: ASYNC110
            await asyncio.sleep(0)
        client.cancel()
        for _ in range(50):
            await asyncio.sleep(0)

    ring.play(scene)
    assert len(ring.steps) <= steps_before + 2
    assert [stage.sequences for stage in ring.stages] == [0, 0, 0]


def test_a_request_that_leaves_the_queue_is_never_computed(ring):
    async def scene():
        first = ring.entry.generate(request(900, 100))
        await anext(first)
        async with contextlib.aclosing(ring.entry.generate(request(900, 5))) as queued:
            await anext(queued)
        async for _ in first:
            pass

    ring.play(scene)
    assert {row.sequence for step in ring.steps for row in step.rows} == {0}


def test_the_end_of_an_epoch_is_an_error_and_not_a_short_answer(ring):
    async def scene():
        with pytest.raises(ConnectionError):
            async for _ in ring.entry.generate(request(3, 500)):
                ring.running.cancel()

    ring.play(scene)


def test_a_slice_that_missed_a_step_refuses_the_next(ring):
    with pytest.raises(RuntimeError, match="position 4, but this slice has cached 0"):
        ring.stages[0].run(Step(rows=[Row(start=4, tokens=[9])]))
    with pytest.raises(RuntimeError, match="takes 4 tokens, but this slice has cached 0"):
        ring.stages[0].run(Step(orders=[CacheOrder(sequence=1, fork=Fork(tokens=4))]))


@pytest.mark.parametrize("shared", [1, 15, 16, 17, MAX_STEP_TOKENS])
@pytest.mark.parametrize("new", [1, MAX_STEP_TOKENS + 1])
def test_after_a_prefix_hit_only_the_rest_is_computed_and_the_text_is_that_of_transformers(ring, oracle, shared, new):
    first, second = request(300, 3), request(new, 8, ignore_eos=False)
    second.token_ids.ids[:] = [*first.token_ids.ids[:shared], 4, *second.token_ids.ids[1:]]

    async def scene():
        await ring.text(first)
        ring.steps.clear()
        return await ring.answer(second)

    text, finished = ring.play(scene)
    assert text == oracle.text(oracle.greedy(list(second.token_ids.ids), 8))
    assert finished.cached_tokens == min(row.start for step in ring.steps for row in step.rows) == shared


def test_penalties_count_the_tokens_that_came_from_the_cache(ring):
    wanted = request(60, 20, seed=1, temperature=1, repetition_penalty=3)

    async def scene():
        return await ring.answer(wanted), await ring.answer(wanted)

    (cold, missed), (warm, hit) = ring.play(scene)
    assert (warm, missed.cached_tokens, hit.cached_tokens) == (cold, 0, 59)


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("drafts", [False, True], ids=["lookup", "draft"])
def test_guesses_and_lanes_change_no_answer(slices, settings, whole, lanes, drafts):
    requests = [request(20 + at, 40, seed=at, temperature=at % 2 * 0.02, top_logprobs=1) for at in range(4)]

    async def scene():
        return await asyncio.gather(*map(ring.answer, requests))

    with Ring(slices, settings) as ring:
        plain = ring.play(scene)
    with Ring(slices, settings, lanes=lanes, speculates=True, draft=whole if drafts else None) as ring:
        guessed = ring.play(scene)
    assert [text for text, _ in guessed] == [text for text, _ in plain]
    assert sum(finished.accepted_guesses for _, finished in guessed) > 0
    assert ring.most_in_flight == lanes


def test_a_prefix_is_shared_only_within_its_scope_by_the_draft_too(slices, settings, whole):
    async def scene():
        found = []
        for scope in ("one", "other", "one"):
            wanted = request(60, 8)
            wanted.cache_scope, before = scope, len(ring.draft_steps)
            cached = (await ring.answer(wanted))[1].cached_tokens
            found.append((cached, min(row.start for step in ring.draft_steps[before:] for row in step.rows) > 0))
        return found

    with Ring(slices, settings, speculates=True, draft=whole) as ring:
        assert ring.play(scene) == [(0, False), (0, False), (59, True)]


def test_a_bias_forces_or_bans_a_token_and_an_unknown_id_is_refused(ring):
    async def tokens(**sampling):
        return [event.delta.token for event in (await ring.events(request(9, 3, **sampling)))[1:-1]]

    async def scene():
        usual = await tokens()
        assert await tokens(logit_bias={77: 100}) == [77] * 3 != usual
        assert usual[0] not in await tokens(logit_bias={usual[0]: -100})
        (event,) = await ring.events(request(9, 3, logit_bias={272: 1}))
        assert event.refusal.param == "logit_bias"

    ring.play(scene)
