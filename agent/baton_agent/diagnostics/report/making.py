"""Makes a bundle from whatever this host can reach."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from baton_agent.diagnostics import reading
from baton_agent.diagnostics.query import Query
from baton_agent.diagnostics.report import archive
from baton_agent.diagnostics.report.evidence import Vantage
from baton_agent.diagnostics.report.packing import Packer
from baton_agent.diagnostics.shelf import Shelf
from baton_agent.diagnostics.store import OWN_LIMITS, Gathered
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder


def make(
    state: StateFolder,
    output: IO[bytes],
    progress: Callable[[str], None],
    *,
    collector: str | None = None,
    run: str | None = None,
    since_s: float | None = None,
) -> archive.Report:
    """`since_s` is by this host's clock."""
    with _workshop(state) as workshop, ThreadPoolExecutor(1) as thread:
        with _working_in(workshop):
            progress("Gathering events")
            asked_s = time.time()
            gathered = reading.copy(state, workshop / "store", Query(run=run), collector)
            if not gathered.store.nodes():
                raise BatonError(_why_empty(state, gathered, collector, run))
            progress("Examining them")
            own = None if collector else _own_node(state)
            vantage = _vantage(state, gathered, own, asked_s)
            packer = Packer(workshop / "files", thread)
            report = archive.lay_out(gathered.store, packer, vantage, own, since_s)
        progress("Writing the bundle")
        packer.write(output, archive.FIRST)
    return report


def _vantage(state: StateFolder, gathered: Gathered, own: str | None, asked_s: float) -> Vantage:
    gaps = tuple(gathered.gaps)
    if gathered.clock_s is not None:
        return Vantage(gathered.clock_s, is_collector=True, gaps=gaps)
    if not gathered.offline:
        return Vantage(asked_s, gaps=gaps)
    if not _is_claimed(state):
        return Vantage(idle_node=own, gaps=gaps)
    # What runs here is a collector, or else a relay, a compute node or a node that is still joining.
    return Vantage(asked_s, gaps=gaps) if own else Vantage(asked_s, is_collector=True)


def _own_node(state: StateFolder) -> str | None:
    last = Shelf(state.journal, OWN_LIMITS).last()
    return last.node if last else None


def _is_claimed(state: StateFolder) -> bool:
    try:
        with state.claim():
            return False
    except BatonError:
        return True


def _why_empty(state: StateFolder, gathered: Gathered, collector: str | None, run: str | None) -> str:
    if run is not None:
        return f"There are no events of a run named {run}. A bundle without --run lists each node's runs."
    if collector:
        return "That collector holds no events. Give its other address to nodes, with `baton serve --collector`."
    if not gathered.offline:
        return f"No events could be read. {' '.join(gathered.gaps)}".strip()
    return (
        f"There are no events in {state.root}: no node has run there. Run this where one has, "
        "with the same BATON_STATE or with sudo, or give --collector ADDRESS."
    )


@contextlib.contextmanager
def _workshop(state: StateFolder) -> Iterator[Path]:
    """On whichever disk has more room, since the fault may be that the node's own is full."""
    places = [state.scratch] * state.scratch.is_dir()
    with contextlib.suppress(FileNotFoundError):  # as when every temporary folder is full
        places.append(Path(tempfile.gettempdir()))
    place = max(places or [state.root], key=lambda place: shutil.disk_usage(place).free)
    with _working_in(place):
        folder = tempfile.TemporaryDirectory(prefix="baton-bundle-", dir=place)
    with folder as path:
        yield Path(path)


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatonError(
            f"Cannot put a bundle together in {error.filename or folder}: {error.strerror}. "
            "Set TMPDIR to a folder on a disk with room, such as /dev/shm."
        ) from error
