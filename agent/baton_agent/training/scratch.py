"""Folders in `StateFolder.training` that mean nothing after a restart, and blocking work on a job's files."""

import asyncio
import contextlib
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from baton_agent.node.folder import PRIVATE

_PREFIX = "scratch-"


def sweep(root: Path) -> None:
    for folder in root.glob(f"{_PREFIX}*"):
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def scratch(root: Path) -> Iterator[Path]:
    """An empty folder, which is deleted unless it has been renamed."""
    (folder := _new_name(root)).mkdir(PRIVATE)
    try:
        yield folder
    finally:
        discard(root, folder)


def discard(root: Path, folder: Path) -> None:
    """It goes at once and whole, by a rename. Freeing gigabytes takes longer than a node may stand still."""
    with contextlib.suppress(OSError):
        threading.Thread(target=shutil.rmtree, args=(folder.rename(_new_name(root)), True), daemon=True).start()


def _new_name(root: Path) -> Path:
    return root / f"{_PREFIX}{secrets.token_hex(8)}"


async def in_thread[T](work: Callable[[threading.Event], T]) -> T:
    """Cancelling it sets the event and waits for the thread, so that nothing writes to a folder as it is deleted."""
    unwanted = threading.Event()
    thread = asyncio.ensure_future(asyncio.to_thread(work, unwanted))
    try:
        return await asyncio.shield(thread)
    finally:
        unwanted.set()
        with contextlib.suppress(Exception):
            await thread
