"""Finds weights that change on disk. A worker that has them mapped would go on answering, fluently and wrongly."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

from baton_agent.coordinator.listings import Listings, SliceTask
from baton_agent.errors import BatonError
from baton_agent.models.catalogue import layers_in_words
from baton_agent.models.library import Library
from baton_agent.node.stock import uses
from baton_agent.node.worker import Worker
from baton_agent.waiting import race

EVERY_S = 5.0


async def watch(
    library: Library, listings: Listings, workers: Callable[[], Sequence[tuple[SliceTask, Worker]]]
) -> NoReturn:
    """Hashing a large file takes minutes, and a worker is ended without waiting for the rest of that."""

    async def hash_what_was_touched() -> None:
        for digest in dict.fromkeys([*(task.cargo.digest for task, _ in workers()), *uses(listings.all(), ())]):
            await library.settle_doubts(digest)

    async def end_workers() -> None:
        for task, worker in workers():
            if layers := {*task.part.layers} & await asyncio.to_thread(library.unsound_layers, task.cargo.digest):
                # Its supervisor obtains the slice again before the next start.
                worker.end(f"was ended, because the weights of {layers_in_words(layers)} have changed on disk")

    await race(_repeat(hash_what_was_touched), _repeat(end_workers))


async def _repeat(step: Callable[[], Awaitable[None]]) -> NoReturn:
    while True:
        await asyncio.sleep(EVERY_S)
        with contextlib.suppress(BatonError, OSError):  # the keeper reports a disk that cannot be used
            await step()
