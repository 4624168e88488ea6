import asyncio
from collections import Counter
from random import Random

import pytest

from baton_agent.api.dispatch import MAX_WAITING, Dispatcher, has_room
from baton_agent.api.errors import ApiError
from baton_contract.worker_pb2 import Finished, GenerateEvent, GenerateRequest, Refusal


class Slots:
    """Runs requests as a worker does: some at once, in order of arrival."""

    name, parallel = "m", 4

    def __init__(self):
        self.started, self.held, self._slots = [], 0, asyncio.Semaphore(self.parallel)

    async def generate(self, request):
        self.held += 1
        try:
            async with self._slots:
                self.started.append(request.text)
                await (asyncio.Future() if request.text == "for ever" else asyncio.sleep(0))
                refused = request.text == "bad"
                yield GenerateEvent(refusal=Refusal()) if refused else GenerateEvent(finished=Finished())
        finally:
            self.held -= 1


def start(dispatcher, model, *texts, caller="a"):
    async def finished_choices():
        choices = []

        async def listen(choice, _):
            choices.append(choice)

        await dispatcher.generate(model, caller, (GenerateRequest(text=text) for text in texts), len(texts), listen)
        return sorted(choices)

    return asyncio.create_task(finished_choices())


def test_batches_larger_than_the_queue_finish_and_let_a_later_request_past():
    async def run():
        dispatcher, model, size = Dispatcher(None), Slots(), 2 * MAX_WAITING
        batches = [start(dispatcher, model, *["batch"] * size) for _ in range(2)]
        assert await asyncio.gather(*batches, start(dispatcher, model, "late")) == [[*range(size)]] * 2 + [[0]]
        assert model.started.index("late") <= 2 * model.parallel

    asyncio.run(run())


def test_choices_count_against_the_queue_until_they_are_cancelled():
    async def run():
        dispatcher, model = Dispatcher(None), Slots()
        held = [start(dispatcher, model, *["for ever"] * 9) for _ in range(MAX_WAITING // model.parallel + 1)]
        with pytest.raises(ApiError, match="no room"):
            await start(dispatcher, model, "late")
        for task in held:
            task.cancel()
        await asyncio.wait(held)
        assert (model.held, await start(dispatcher, model, "late")) == (0, [0])

    asyncio.run(run())


def test_a_queue_that_one_key_has_filled_takes_another_keys_request():
    async def run():
        dispatcher, model = Dispatcher(None), Slots()
        held = [start(dispatcher, model, "for ever") for _ in range(MAX_WAITING + model.parallel)]
        held.append(other := start(dispatcher, model, "for ever", caller="b"))
        with pytest.raises(ApiError, match="no room"):
            await start(dispatcher, model, "late")
        assert not other.done()
        for task in held:
            task.cancel()
        await asyncio.wait(held)

    asyncio.run(run())


@pytest.mark.parametrize("keys", [1, 2, 5, 15])
def test_every_key_has_its_share_of_a_queue_that_stays_bounded(keys):
    random, held, limit = Random(keys), Counter(), 40
    for _ in range(3000):
        caller, places = min(random.randrange(keys), random.randrange(keys)), random.randint(1, 4)
        if random.random() < 0.2:
            held -= Counter({caller: places})
        elif has_room(held, caller, places, limit):
            held[caller] += places
        else:
            assert held.total() + places > limit and held[caller] + places > limit // keys
        assert held.total() <= sum(limit // count for count in range(1, keys + 1))


def test_a_refused_choice_ends_the_others_and_is_named():
    async def run():
        model = Slots()
        with pytest.raises(ApiError) as refusal:
            await start(Dispatcher(None), model, "for ever", "fine", "bad", "for ever")
        assert (refusal.value.choice, model.held) == (2, 0)

    asyncio.run(run())
