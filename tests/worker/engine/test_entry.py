import asyncio
import contextlib
import random

import pytest

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, GenerateRequest, Row, Sampling, Step, TokenIds
from baton_worker.engine.entry import Entry
from baton_worker.engine.prompts import Prompts
from baton_worker.engine.stage import Stage


class Ring:
    """Three real slices in this process, and every step that went round them."""

    def __init__(self, slices, settings):
        self.stages = [Stage(part.slice, is_last=part is slices[-1]) for part in slices]
        self.entry = Entry(Prompts(slices[0].tokenizer, settings.context_tokens), settings)
        self.steps = []

    async def circulate(self, step):
        self.steps.append(step)
        for stage in self.stages:
            step = stage.run(step)
            await asyncio.sleep(0)
        return step

    async def text(self, request):
        return "".join([event.delta.text async for event in self.entry.generate(request)])

    def play(self, scene):
        async def main():
            async with asyncio.TaskGroup() as tasks:
                self.running = tasks.create_task(self.entry.run(self.circulate))
                result = await scene()
                self.running.cancel()
            return result

        return asyncio.run(main())


@pytest.fixture
def ring(slices, settings):
    ring = Ring(slices, settings)
    yield ring
    for stage in ring.stages:
        stage.reset()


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
    assert sum(row.start == 0 for step in ring.steps for row in step.rows) > len(requests), "none was evicted"


@pytest.mark.parametrize("delivered", [0, 1, 7, 19, 20])
def test_a_replay_gives_exactly_the_events_that_were_still_to_come(ring, delivered):
    wanted = request(30, 20, seed=4, temperature=1, presence_penalty=2)
    wanted.stop.append("never said")

    async def scene():
        accepted, *events = [event async for event in ring.entry.generate(wanted)]
        wanted.replay.prompt[:] = accepted.accepted.prompt
        wanted.replay.answer[:] = [event.delta.token for event in events[:delivered]]
        assert [event async for event in ring.entry.generate(wanted)] == [accepted, *events[delivered:]]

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
