"""Deletes what would otherwise gather for years. The journal, slices' logs, copies and jobs have their own bounds."""

import asyncio
import contextlib
import logging
import time

from baton_agent.durable import DRAFT_PREFIX
from baton_agent.errors import BatonError
from baton_agent.models.store import Store
from baton_agent.node.folder import StateFolder
from baton_agent.retention import Bound, keep_within
from baton_agent.state.contents import RENTAL_LOGS, SET_ASIDE
from baton_agent.state.stamp import read_stamp

log = logging.getLogger(__name__)

DAY_S = 86_400.0
# What no command can still be using, and what one that was killed has left.
_LEFT_BEHIND = Bound(age_s=7 * DAY_S)
BOUNDS = {
    # Each release, and each processor, has its own. One that is needed again takes seconds to compile.
    "kernels/*": Bound(size_bytes=128 << 20),
    "scratch/*": _LEFT_BEHIND,
    f"{DRAFT_PREFIX}*": _LEFT_BEHIND,
    f"mesh/{DRAFT_PREFIX}*": _LEFT_BEHIND,
    RENTAL_LOGS: Bound(count=200, size_bytes=1 << 30),
    # What a restore set aside stays, since it may be the last copy of a cluster's keys.
    f"{SET_ASIDE}/before-rollback-*": Bound(count=10),
}
# Parts of a carried model may come on several trips.
DOWNLOADS_S = 90 * DAY_S


async def run(state: StateFolder) -> None:
    """At a node's start, and then daily."""
    while True:
        try:
            await asyncio.to_thread(tidy, state, time.time())
        except (BatonError, OSError) as error:
            log.warning("Old files could not be cleared away: %s", error)
        await asyncio.sleep(DAY_S)


def tidy(state: StateFolder, now_s: float) -> None:
    stamp = read_stamp(state.root)
    for pattern, bound in BOUNDS.items():
        # In a folder that was there before Baton, or that leads elsewhere, a file may be anybody's.
        top = pattern.split("/")[0]
        if stamp and not (pattern == f"{top}/*" and (top in stamp.shared or (state.root / top).is_symlink())):
            keep_within(bound, state.root.glob(pattern), now_s)
    store = Store(state.models)
    for folder in store.unfinished():
        with contextlib.suppress(BlockingIOError), store.lock(folder.name, wait=False):
            is_download = folder == store.downloads(folder.name)
            keep_within(Bound(age_s=DOWNLOADS_S) if is_download else Bound(count=0), [folder], now_s)
