"""Finds weights that change on disk. A worker that has loaded them would go on answering, fluently and wrongly."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from baton_agent.coordinator.listings import Listings
from baton_agent.errors import BatonError
from baton_agent.models.catalogue import layers_in_words
from baton_agent.models.library import Library
from baton_agent.node.stock import uses
from baton_agent.node.worker import Worker
from baton_agent.waiting import race
from baton_contract import HOLES_FILE

EVERY_S = 5.0
FIRST_RECHECK_S = 600.0
"""After a deploy or this node's start, since the files may have lain for years. Not at once, so as to slow neither."""
RECHECK_EVERY_S = 14 * 24 * 3600.0


@dataclass(frozen=True)
class Weights:
    """The files that a worker is given some layers in."""

    folder: Path
    digest: str
    layers: range
    inodes: Mapping[Path, int]
    obtained_s: float

    @classmethod
    def at(cls, folder: Path, digest: str, layers: range) -> Self:
        return cls(folder, digest, layers, _inodes(folder), time.monotonic())

    def fault(self, library: Library) -> str | None:
        """Blocks, but reads no weights."""
        if layers := {*self.layers} & library.unsound_layers(self.digest, self.folder, self.obtained_s):
            return f"the weights of {layers_in_words(layers)} have changed on disk, in {self.folder}"
        # An import replaces only what is damaged, and may be done before this node has seen the damage.
        replaced = (path for path, inode in _inodes(self.folder).items() if inode != self.inodes.get(path, inode))
        return next((f"{path} was replaced" for path in replaced), None)


async def watch(
    library: Library, listings: Listings, workers: Callable[[], Sequence[tuple[Worker, Sequence[Weights]]]]
) -> NoReturn:
    """Hashing a large file takes minutes, and a worker is ended without waiting for the rest of that."""
    due_s: dict[str, float] = {}

    def in_use() -> list[str]:
        loaded = (each.digest for _, weights in workers() for each in weights)
        return [*dict.fromkeys([*loaded, *uses(listings.all(), ())])]

    async def hash_what_was_touched() -> None:
        for digest in in_use():
            await library.settle_doubts(digest)

    async def until_unused(digest: str) -> None:
        while digest in in_use():  # noqa: ASYNC110
            await asyncio.sleep(EVERY_S)

    async def hash_what_is_due() -> None:
        nonlocal due_s
        due_s = {digest: due_s.get(digest, time.monotonic() + FIRST_RECHECK_S) for digest in in_use()}
        for digest in due_s:
            if due_s[digest] <= time.monotonic():
                due_s[digest] = time.monotonic() + FIRST_RECHECK_S  # if it fails
                await race(library.recheck(digest), until_unused(digest))
                due_s[digest] = time.monotonic() + RECHECK_EVERY_S

    async def end_workers() -> None:
        for worker, weights in workers():
            for each in weights:
                if fault := await asyncio.to_thread(each.fault, library):
                    # Its supervisor obtains the slice again before the next start.
                    worker.end(f"was ended, because {fault}")

    await race(_repeat(hash_what_was_touched), _repeat(hash_what_is_due), _repeat(end_workers))


def _inodes(folder: Path) -> dict[Path, int]:
    inodes = {}
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            if path.name != HOLES_FILE:
                inodes[path] = path.stat().st_ino
    return inodes


async def _repeat(step: Callable[[], Awaitable[None]]) -> NoReturn:
    while True:
        await asyncio.sleep(EVERY_S)
        with contextlib.suppress(BatonError, OSError):  # the keeper reports a disk that cannot be used
            await step()
