"""Ways to wait that asyncio lacks."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from typing import Any


class Changes:
    """Wakes whoever follows a node's state. They look at the state itself, so no change is ever missed or queued."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def notify(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def watch(self, every_s: float | None = None) -> AsyncIterator[None]:
        """Yields at once, after any change since it last did, and at least this often."""
        while True:
            change = self._next
            yield
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(every_s):
                    await change.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._next.wait()

    async def keep_running[Key](self, wanted: Callable[[], Mapping[Key, Callable[[], Awaitable[None]]]]) -> None:
        """Until cancelled. A key's work starts when `wanted` gains the key, and is cancelled when it loses it."""
        tasks: dict[Key, asyncio.Future[None]] = {}
        try:
            async for _ in self.watch():
                works = wanted()
                for key in tasks.keys() - works.keys():
                    tasks.pop(key).cancel()
                for key in works.keys() - tasks.keys():
                    tasks[key] = asyncio.ensure_future(works[key]())
        finally:
            await cancel_all(tasks.values())


async def cancel_all(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Returns when they have ended, in whatever way."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def together(works: Iterable[Awaitable[None]]) -> None:
    """Runs all, or until one fails. None is still under way when this has ended."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def race[T](*entrants: Awaitable[T]) -> T:
    """The outcome of whichever ends first, once the others have been cancelled and have ended too.

    A TaskGroup would lose a cancellation that arrives together with a child's failure.
    """
    tasks = [asyncio.ensure_future(entrant) for entrant in entrants]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all(tasks)
    return next(task for task in tasks if task in done).result()
