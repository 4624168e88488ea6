"""How a command reads records: through the running node, from a standalone collector, or from this folder's files."""

import contextlib
import heapq
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from baton_agent.cli import client
from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.pages import PAGE, QUESTION, Page, Question, paginate, written_by
from baton_agent.diagnostics.query import Marks, Query
from baton_agent.diagnostics.shelf import Shelf, parsed
from baton_agent.diagnostics.standalone import client as standalone
from baton_agent.diagnostics.standalone.access import Access
from baton_agent.diagnostics.store import OWN_LIMITS, Gathered, Store
from baton_agent.errors import BatonError
from baton_agent.mesh import credentials
from baton_agent.mesh.roster import Role
from baton_agent.node.folder import StateFolder

FOLLOW_S = 0.5
_SPOOL_BYTES = 16 << 20  # of one node's lines in memory, so that a full disk stops no ordinary reading
_PATIENCE_S = 60.0


def copy(state: StateFolder, into: Path, query: Query = Query(), collector: str | None = None) -> Gathered:  # noqa: B008
    gathered = Gathered(Store(into))
    for page in _pages(state, Question(query), collector):
        gathered.take(page)
    return gathered


def names(state: StateFolder, collector: str | None = None) -> dict[str, str]:
    """Of the nodes that have records, by id."""
    pages = _pages(state, Question(Query(latest=1)), collector)
    return {record.node: record.name for page in pages for record in parsed(page.lines.splitlines())}


def records(
    state: StateFolder, query: Query, collector: str | None = None, on_gap: Callable[[str], None] = lambda _: None
) -> Iterator[Record]:
    """In order of time, by each node's own clock. `on_gap` is told when something can no longer be read."""
    after: dict[str, Marks] = {}
    gaps: list[str] = []

    def read(query: Query, *, is_first: bool) -> Iterator[Page]:
        nonlocal gaps
        known, gaps = gaps, []
        try:
            for page in _pages(state, Question(query, after), collector):
                page.note(after)
                gaps += filter(None, [page.gap])
                yield page
        except BatonError as error:
            if is_first:
                raise
            gaps.append(str(error))
        for gap in gaps:
            if gap not in known:
                on_gap(gap)
        if is_first and query.node and not after and not query.follow:
            raise BatonError(f"There are no records of a node named {query.node}. `baton status` lists the nodes.")

    merged = _in_order(read(query, is_first=True))
    yield from merged if query.latest is None else deque(merged, query.latest)
    while query.follow:
        time.sleep(FOLLOW_S)
        yield from _in_order(read(replace(query, latest=None), is_first=False))


def _in_order(pages: Iterable[Page]) -> Iterator[Record]:
    with contextlib.ExitStack() as stack:
        spools: dict[str, IO[bytes]] = {}
        for page in pages:
            if page.lines:
                if page.node not in spools:
                    spools[page.node] = stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES))
                spools[page.node].write(page.lines)
        for spool in spools.values():
            spool.seek(0)
        yield from heapq.merge(*map(parsed, spools.values()), key=lambda record: record.wall_s)


def _pages(state: StateFolder, question: Question, collector: str | None) -> Iterator[Page]:
    if collector is not None:
        yield from standalone.pages(Access.parse(collector, "read"), question)
        return
    try:
        with (
            client.connect(state) as node,
            node.stream(
                "POST", "/control/journal", content=QUESTION.dump_json(question), timeout=_PATIENCE_S
            ) as answer,
        ):
            stored = credentials.load(state.mesh) if answer.is_error else None
            if stored is None or stored.node.role is Role.MEMBER:
                yield from map(PAGE.validate_json, _lines(client.checked(answer).iter_bytes()))
                return
        reason = "A compute node may read only its own records."
    except client.NoNode:
        reason = f"No node is serving in {state.root}, so these are only the records that are stored there."
    yield Page(gap=reason, offline=True)
    yield from _from_files(state, question)


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """httpx's own would also split at the line separators of Unicode."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines


def _from_files(state: StateFolder, question: Question) -> Iterator[Page]:
    after = {node: dict(marks) for node, marks in question.after.items()}
    for page in Store(state.collected).pages(question.query, question.after):
        page.note(after)
        yield page
    own = Shelf(state.journal, OWN_LIMITS)
    if (last := own.last()) and question.query.wants_node(last.node, last.name):
        marks, lines = own.read(after.get(last.node, {}), question.query)
        yield from paginate(last.node, marks, written_by(last.node, lines))
