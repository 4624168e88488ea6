"""What a running node offers the console: a bundle, and the recent failures."""

import asyncio
import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from baton_agent.diagnostics import events, gathering
from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.pages import Question
from baton_agent.diagnostics.query import Marks, Query
from baton_agent.diagnostics.report import timeline
from baton_agent.diagnostics.report.clocks import Clocks
from baton_agent.diagnostics.report.evidence import Evidence, Vantage
from baton_agent.diagnostics.report.finding import Finding
from baton_agent.diagnostics.report.findings import diagnose
from baton_agent.diagnostics.shelf import parsed
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.node.folder import StateFolder
from baton_agent.release import release_folder

_CHUNK_BYTES = 1 << 16
_NICENESS = 10
_MOST_FAILURES = 50
_ROUTINE = tuple(kind.kind for kind in (events.Heartbeat, events.Snapshot, events.Logged, events.RequestFinished))
# How many of each node's latest records the failures are found among: those that are news, and those that are routine.
_SAMPLES = (Query(without=_ROUTINE, latest=500), Query(kinds=_ROUTINE[:2], latest=20))


def report_routes(cluster: Cluster, state: StateFolder) -> APIRouter:
    routes, failures, making = APIRouter(prefix="/control"), Failures(cluster), asyncio.Lock()

    @routes.get("/failures")
    async def recent() -> list[dict[str, Any]]:
        return [_shown(finding) for finding in await failures.recent()]

    @routes.get("/bundle")
    async def bundle() -> Response:
        chunks = bundle_chunks(state)
        async with making:  # one at a time, and a refusal comes before the response has begun
            first = await anext(chunks)

        async def whole() -> AsyncIterator[bytes]:
            async with aclosing(chunks):
                yield first
                async for chunk in chunks:
                    yield chunk

        return StreamingResponse(whole(), media_type="application/gzip")

    return routes


async def bundle_chunks(state: StateFolder) -> AsyncGenerator[bytes]:
    """A .tar.gz. The command makes it, since in this process the work would hold up every token that passes."""
    baton = [sys.executable] if release_folder() else [sys.executable, "-P", "-m", "baton_agent"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("BATON_")}
    pipes: dict[str, Any] = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    child = await asyncio.create_subprocess_exec(
        *baton, "bundle", "-o", "-", env=environment | {"BATON_STATE": str(state.root)}, **pipes
    )
    assert child.stdout
    try:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, child.pid, _NICENESS)
        while chunk := await child.stdout.read(_CHUNK_BYTES):
            yield chunk
        _, words = await child.communicate()
        if child.returncode:
            reason = words.decode(errors="replace").partition("Error: ")[2].strip()
            raise BatonError(reason or f"`baton bundle` ended with status {child.returncode}. Run it on the node.")
    finally:
        if child.returncode is None:
            child.terminate()


class Failures:
    """Keeps each node's latest records, and asks only for what is new, so that it is cheap to poll."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._lock = asyncio.Lock()
        self._marks: dict[Query, dict[str, Marks]] = {query: {} for query in _SAMPLES}
        self._lines: dict[tuple[str, Query], list[bytes]] = {}

    async def recent(self) -> list[Finding]:
        """The causes that a summary would give, newest first."""
        async with self._lock:
            asked_s = time.time()
            for query, marks in self._marks.items():
                async with aclosing(gathering.pages(self._cluster, Question(query, dict(marks)))) as pages:
                    async for page in pages:
                        page.note(marks)
                        if page.lines:
                            lines = self._lines.setdefault((page.node, query), [])
                            lines += page.lines.splitlines()
                            del lines[: -(query.latest or 0)]
            return await asyncio.to_thread(self._examine, asked_s)

    def _examine(self, asked_s: float) -> list[Finding]:
        routine: list[Record] = [
            record for (_, query), lines in self._lines.items() if query.kinds for record in parsed(lines)
        ]
        clocks = Clocks(routine)
        vantage = Vantage(clocks.corrected_s(self._cluster.id, asked_s))
        diagnosis = diagnose(Evidence.of_timeline(timeline.merged(self._lines.values(), clocks), vantage))
        findings = [*filter(None, [diagnosis.first]), *diagnosis.others]
        # A killed node is dated by its last event, which may be an earlier fault. So the later finding wins a tie.
        return sorted(findings, key=lambda finding: finding.last_s)[::-1][:_MOST_FAILURES]


def _shown(finding: Finding) -> dict[str, Any]:
    fields = {
        name: value for name, value in dataclasses.asdict(finding).items() if name not in ("involves", "via_relay")
    }
    return fields | {"last_s": finding.last_s}
