"""Two ways to wait that asyncio lacks."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable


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


async def race[T](*entrants: Awaitable[T]) -> T:
    """The outcome of whichever ends first, once the others have been cancelled and have ended too.

    A TaskGroup would lose a cancellation that arrives together with a child's failure.
    """
    tasks = [asyncio.ensure_future(entrant) for entrant in entrants]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()
