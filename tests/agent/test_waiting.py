import asyncio
import functools

import pytest

from baton_agent.waiting import Changes, together


class Works:
    """Each runs until it is cancelled, and takes a moment to end."""

    def __init__(self):
        self.started, self.running = [], set()

    async def run(self, name):
        self.started.append(name)
        self.running.add(name)
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            self.running.remove(name)


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def test_when_one_work_fails_the_others_have_ended_before_its_error_is_raised():
    async def fail():
        raise LookupError

    async def scene():
        works = Works()
        with pytest.raises(LookupError):
            await together([works.run("a"), fail()])
        assert (works.started, works.running) == (["a"], set())

    asyncio.run(scene())


def test_works_follow_the_wanted_keys_and_none_outlives_their_keeper():
    async def scene():
        works, changes, wanted = Works(), Changes(), {"a", "b"}
        keeper = asyncio.create_task(
            changes.keep_running(lambda: {name: functools.partial(works.run, name) for name in wanted})
        )
        await settle()
        wanted ^= {"a", "c"}
        changes.notify()
        await settle()
        assert (sorted(works.started), works.running) == (["a", "b", "c"], {"b", "c"})
        keeper.cancel()
        await asyncio.wait([keeper])
        assert not works.running

    asyncio.run(scene())
