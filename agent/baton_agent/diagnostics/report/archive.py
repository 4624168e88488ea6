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
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from baton_agent.cli.terminal import printable
from baton_agent.diagnostics.events import Heartbeat, Logged, Snapshot
from baton_agent.diagnostics.query import place
from baton_agent.diagnostics.report import summary, timeline
from baton_agent.diagnostics.report.clocks import Clocks
from baton_agent.diagnostics.report.evidence import Evidence, Vantage
from baton_agent.diagnostics.report.finding import stamp
from baton_agent.diagnostics.report.findings import Diagnosis, diagnose
from baton_agent.diagnostics.report.packing import Packer
from baton_agent.diagnostics.shelf import parsed
from baton_agent.diagnostics.store import Source, Store

# The summary comes first, so that it can be read at once from a bundle of any size.
SUMMARY, TIMELINE = FIRST = ("summary.md", "timeline.jsonl")
_BUFFER_BYTES = 1 << 20
_ALL_SAMPLES, _ONE_SAMPLE_IN = 300, 10


@dataclass(frozen=True)
class Report:
    evidence: Evidence
    diagnosis: Diagnosis


def lay_out(store: Store, packer: Packer, vantage: Vantage, reader: str | None, since_s: float | None) -> Report:
    """Gives the packer a bundle's files. The given times are by the clock of the node `reader`, if any."""
    sources = store.nodes()
    clocks = Clocks(parsed(line for source in sources for line in _thinned(store.lines(source.id, [Heartbeat.kind]))))
    if reader:
        vantage = replace(vantage, now_s=vantage.now_s and clocks.corrected_s(reader, vantage.now_s))
        since_s = since_s and clocks.corrected_s(reader, since_s)
    entries = timeline.merged((store.lines(source.id) for source in sources), clocks)
    evidence = Evidence.of_timeline(_filed(entries, packer, sources, since_s), vantage, since_s)
    diagnosis = diagnose(evidence)
    packer.append({SUMMARY: summary.markdown(evidence, diagnosis, clocks).encode()})
    packer.finish()
    return Report(evidence, diagnosis)


def may_replace(path: Path) -> bool:
    """Whether the file is empty, or an earlier bundle."""
    try:
        with tarfile.open(path, "r:gz") as archive:
            return (first := archive.next()) is not None and first.name == SUMMARY
    except (tarfile.TarError, EOFError, zlib.error):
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
    entries: Iterable[timeline.Entry], packer: Packer, sources: list[Source], since_s: float | None
) -> Iterator[timeline.Entry]:
    """Passes on all the entries, and writes those since `since_s`."""
    homes = _homes(sources)
    waiting: defaultdict[str, list[bytes]] = defaultdict(list)
    all_events, own_events = waiting[TIMELINE], {node: waiting[f"{home}/events.jsonl"] for node, home in homes.items()}
    packer.append({TIMELINE: b""})
    size_bytes = 0
    for entry in entries:
        time_s, record, line = entry
        if since_s is None or time_s >= since_s:
            (minute, milliseconds), event = divmod(round(1000 * time_s), 60_000), record.event
            at = b"%b%02d.%03dZ" % (_minute(minute), milliseconds // 1000, milliseconds % 1000)
            all_events += (b'{"time":"', at, b'",', line[1:])
            own_events[record.node].append(line)
            if type(event) is Logged:
                text = printable(event.text).replace("\n", "\n    ").encode()
                waiting[f"{homes[record.node]}/logs/{_file_name(event.source)}.log"] += (at, b" ", text, b"\n")
            elif type(event) is Snapshot:
                waiting[f"{homes[record.node]}/snapshots.jsonl"].append(line)
            if (size_bytes := size_bytes + len(line)) >= _BUFFER_BYTES:
                _hand_over(waiting, packer)
                size_bytes = 0
        yield entry
    _hand_over(waiting, packer)


def _hand_over(waiting: dict[str, list[bytes]], packer: Packer) -> None:
    packer.append({name: b"".join(parts) for name, parts in waiting.items() if parts})
    for parts in waiting.values():
        parts.clear()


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
