"""A pipeline in this process."""

import asyncio
from unittest import mock

from baton_worker.engine.draft import Drafter
from baton_worker.engine.entry import Entry
from baton_worker.engine.pool import Pool
from baton_worker.engine.prompts import Prompts
from baton_worker.engine.speculation import Speculator
from baton_worker.engine.stage import Stage


async def _in_this_thread(work, *arguments):
    """Another thread would let the host's load decide how many steps pass before a request arrives."""
    await asyncio.sleep(0)
    return work(*arguments)


class Ring:
    """Slices, and every step that went round them. Its clock moves only by `cost_s` for each step."""

    def __init__(self, slices, settings, *, lanes=1, speculates=False, draft=None, cost_s=lambda tokens: 1.0):
        self.stages = [Stage(part.slice, is_last=part is slices[-1]) for part in slices]
        self.draft_stage = draft and Stage(draft.slice, is_last=True)
        self.steps, self.most_in_flight, self.now_s = [], 0, 0.0
        self.cost_s, self.draft_token_s = cost_s, 0.01
        self.draft_steps, self._flying = [], []
        tokenizer = slices[0].tokenizer
        drafter = draft and Drafter(settings, tokenizer.vocabulary.size, self._draft)
        speculator = Speculator(drafter, lambda: self.now_s) if speculates else None
        prompts, pool = Prompts(tokenizer, settings.context_tokens), Pool(settings, keeps_history=True)
        self.entry = Entry(prompts, settings, pool, speculator, lanes, lambda: self.now_s)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for stage in filter(None, [*self.stages, self.draft_stage]):
            stage.reset()

    async def events(self, request):
        return [event async for event in self.entry.generate(request)]

    async def answer(self, request):
        events = await self.events(request)
        return "".join(event.delta.text for event in events), events[-1].finished

    async def text(self, request):
        return (await self.answer(request))[0]

    def play(self, scene):
        async def main():
            async with asyncio.TaskGroup() as self._tasks:
                self.running = self._tasks.create_task(self.entry.run(self._send))
                result = await scene()
                self.running.cancel()
            return result

        with mock.patch("baton_worker.engine.entry.in_turn", _in_this_thread):
            return asyncio.run(main())

    async def _draft(self, step):
        self.now_s += self.draft_token_s * (10 + sum(len(row.tokens) for row in step.rows)) / 11
        self.draft_steps.append(step)
        return self.draft_stage.run(step)

    async def _send(self, step):
        self.steps.append(step)
        self._flying.append(step)
        self.most_in_flight = max(self.most_in_flight, len(self._flying))
        self._tasks.create_task(self._circulate(step))

    async def _circulate(self, step):
        for stage in self.stages:
            step = stage.run(step)
            await asyncio.sleep(0)
        if rows := self._flying.pop(0).rows:
            self.now_s += self.cost_s(sum(len(row.tokens) for row in rows))
        self.entry.take(step)
