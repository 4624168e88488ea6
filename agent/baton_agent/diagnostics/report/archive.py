"""Writes a bundle from a store of records, in memory that does not grow with them.

summary.md
timeline.jsonl                  every event, with `time` on one clock
nodes/NAME/events.jsonl         as the node recorded them
nodes/NAME/snapshots.jsonl
nodes/NAME/logs/SOURCE.log
"""

import functools
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from baton_agent.cli.terminal import printable
from baton_agent.diagnostics.events import Heartbeat, Logged, Snapshot
from baton_agent.diagnostics.query import place
from baton_agent.diagnostics.report import summary, timeline
from baton_agent.diagnostics.report.clocks import Clocks
from baton_agent.diagnostics.report.evidence import Evidence, Vantage
from baton_agent.diagnostics.report.finding import stamp
from baton_agent.diagnostics.report.findings import Diagnosis, diagnose
from baton_agent.diagnostics.shelf import parsed
from baton_agent.diagnostics.store import Source, Store

SUMMARY, TIMELINE = "summary.md", "timeline.jsonl"
_BUFFER_BYTES = 1 << 20
_ALL_SAMPLES, _ONE_SAMPLE_IN = 300, 10
# Higher levels cost a large bundle seconds, and save little of text that repeats so much.
_COMPRESSION = 2


@dataclass(frozen=True)
class Report:
    evidence: Evidence
    diagnosis: Diagnosis


def lay_out(store: Store, folder: Path, vantage: Vantage, reader: str | None, since_s: float | None) -> Report:
    """Fills an empty folder with a bundle's files. The given times are by the clock of the node `reader`, if any."""
    sources = store.nodes()
    clocks = Clocks(parsed(line for source in sources for line in _thinned(store.lines(source.id, [Heartbeat.kind]))))
    if reader:
        vantage = replace(vantage, now_s=vantage.now_s and clocks.corrected_s(reader, vantage.now_s))
        since_s = since_s and clocks.corrected_s(reader, since_s)
    entries = timeline.merged((store.lines(source.id) for source in sources), clocks)
    evidence = Evidence.of_timeline(_filed(entries, folder, sources, since_s), vantage, since_s)
    diagnosis = diagnose(evidence)
    (folder / SUMMARY).write_text(summary.markdown(evidence, diagnosis, clocks), "utf-8")
    return Report(evidence, diagnosis)


def pack(folder: Path, output: IO[bytes]) -> None:
    """The summary comes first, so that it can be read at once from a bundle of any size."""
    first = [folder / SUMMARY, folder / TIMELINE]
    options = {"compresslevel": _COMPRESSION, "bufsize": 1 << 18, "copybufsize": 1 << 18}
    with tarfile.open(fileobj=output, mode="w|gz", **options) as archive:  # type: ignore[call-overload]
        for path in (*first, *sorted(path for path in folder.rglob("*") if path.is_file() and path not in first)):
            member = tarfile.TarInfo(str(path.relative_to(folder)))
            member.size, member.mtime = path.stat().st_size, int(path.stat().st_mtime)
            with path.open("rb") as file:
                archive.addfile(member, file)


def may_replace(path: Path) -> bool:
    """Whether the file is empty, or an earlier bundle."""
    try:
        with tarfile.open(path, "r|gz") as archive:
            return (first := archive.next()) is not None and first.name == SUMMARY
    except tarfile.TarError:
        return not path.stat().st_size


def _thinned(heartbeats: Iterable[bytes]) -> Iterator[bytes]:
    """All of a process's first ones, and then enough to follow its clock."""
    process, count = "", 0
    for line in heartbeats:
        if found := place(line):
            process, count = found[0], count + 1 if found[0] == process else 0
            if count < _ALL_SAMPLES or count % _ONE_SAMPLE_IN == 0:
                yield line


def _filed(
    entries: Iterable[timeline.Entry], folder: Path, sources: list[Source], since_s: float | None
) -> Iterator[timeline.Entry]:
    """Passes on all the entries, and writes those since `since_s`. However many the files, one is open at a time."""
    homes = _homes(sources)
    waiting: defaultdict[str, bytearray] = defaultdict(bytearray)
    all_events, own_events = waiting[TIMELINE], {node: waiting[f"{home}/events.jsonl"] for node, home in homes.items()}
    for entry in entries:
        time_s, record, line = entry
        if since_s is None or time_s >= since_s:
            milliseconds, event = round(1000 * time_s), record.event
            at = b"%b%02d.%03dZ" % (_minute(milliseconds // 60_000), milliseconds // 1000 % 60, milliseconds % 1000)
            all_events += b'{"time":"%b",%b' % (at, line[1:])
            own_events[record.node] += line
            if type(event) is Logged:
                text = printable(event.text).replace("\n", "\n    ").encode()
                waiting[f"{homes[record.node]}/logs/{_file_name(event.source)}.log"] += b"%b %b\n" % (at, text)
            elif type(event) is Snapshot:
                waiting[f"{homes[record.node]}/snapshots.jsonl"] += line
            if len(all_events) >= _BUFFER_BYTES:
                _append(folder, waiting)
        yield entry
    _append(folder, waiting)


def _append(folder: Path, waiting: dict[str, bytearray]) -> None:
    for name, data in waiting.items():
        if data or name == TIMELINE:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("ab") as file:
                file.write(data)
            data.clear()


def _homes(sources: list[Source]) -> dict[str, str]:
    """A name may have been several nodes', and some disks do not tell letter cases apart."""
    names = [source.name.lower() for source in sources]
    return {
        source.id: f"nodes/{_file_name(source.name)}{f'-{source.id}' * (names.count(source.name.lower()) > 1)}"
        for source in sources
    }


@functools.lru_cache(maxsize=1024)
def _file_name(text: str) -> str:
    """A compute node chooses its sources' names, and must not choose where they are unpacked."""
    return re.sub(r"[^A-Za-z0-9@._-]|^[.-]", "_", text)[:200] or "_"


@functools.lru_cache(maxsize=4)
def _minute(number: int) -> bytes:
    return stamp(60 * number)[:-2].replace(" ", "T").encode()
