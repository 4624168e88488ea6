"""`summary.md`, and its lead for a terminal. Whatever came from a node stays text in both."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from baton_agent.cli.terminal import printable
from baton_agent.diagnostics import events
from baton_agent.diagnostics.report import absences, deployments, sections
from baton_agent.diagnostics.report.clocks import Clocks
from baton_agent.diagnostics.report.evidence import Evidence
from baton_agent.diagnostics.report.finding import Finding, duration, hour, sentence, stamp
from baton_agent.diagnostics.report.findings import Diagnosis
from baton_agent.diagnostics.report.sections import Table
from baton_agent.diagnostics.report.silences import describe

_MOST_IN_LEAD = 5
_MOST_IN_FULL = 20
_MOST_LISTED = 50
_AROUND_S = 30.0
_MOST_AROUND = 20  # on each side

# A span of code shows anything as it is. Elsewhere, an underscore inside a word is the only harmless mark.
_MARKUP = re.compile(r"(?<!`)`[^`|]+`(?!`)|(?P<mark>[\\`*\[\]<>|#&~$]|(?<![^\W_])_|_(?![^\W_]))")
_ID = re.compile(r"\b[0-9a-f]{16}\b")


def lead(evidence: Evidence, diagnosis: Diagnosis) -> tuple[str, list[str]]:
    """The title and the lines that follow it, as plain text."""
    first, gaps = diagnosis.first, sections.gaps(evidence, diagnosis.since_s)
    notices = list(deployments.notices(evidence, diagnosis.since_s))[:_MOST_IN_LEAD]
    if first:
        title = f"First cause: {first.headline}"
        lines = [f"Node: {first.node}", f"Remedy: {first.remedy}", f"When: {_when(first)}"]
        lines += [f"Uncertain: {first.doubt}"] * bool(first.doubt)
        # Those that still do harm, and then the latest.
        others = sorted(diagnosis.others, key=lambda each: (not each.stands, -each.last_s))
        lines += [f"Also: {each.headline} {_when(each)}" for each in others[:_MOST_IN_LEAD]]
        if len(others) > _MOST_IN_LEAD:
            lines.append(f"Also: {len(others) - _MOST_IN_LEAD:,} more, under Other causes.")
        lines += [each.line for each in notices]
    else:
        since_s = max(diagnosis.since_s, min(evidence.lives(node)[0].first_s for node in list(evidence.histories)))
        if notices:
            title = f"Healthy{' as far as its events show' * bool(gaps)}, but {notices[0].clause}."
        elif gaps:
            title = "Healthy as far as its events show, but some are missing."
        else:
            title = "Healthy: nothing went wrong."
        nodes = len(evidence.histories)
        lines = [f"Examined: {nodes} node{'s' * (nodes != 1)}, from {stamp(since_s)} to {stamp(evidence.end_s)} UTC."]
        lines += [each.line for each in notices]
        if diagnosis.earlier:
            lines.append(f"Before that: {len(diagnosis.earlier):,} under Earlier. `--since` looks further back.")
    return title, lines + [f"Missing: {gap}" for gap in gaps[:_MOST_IN_LEAD]]


def for_terminal(evidence: Evidence, diagnosis: Diagnosis) -> str:
    title, lines = lead(evidence, diagnosis)
    return "\n".join([_one_line(title), *(f"  {_one_line(line)}" for line in lines)])


def markdown(evidence: Evidence, diagnosis: Diagnosis, clocks: Clocks) -> str:
    return "\n\n".join(filter(None, _blocks(evidence, diagnosis, clocks))) + "\n"


def _blocks(evidence: Evidence, diagnosis: Diagnosis, clocks: Clocks) -> Iterator[str]:
    title, lines = lead(evidence, diagnosis)
    yield f"# {_text(title)}"
    yield _bullets(lines)
    if first := diagnosis.first:
        yield "## Evidence"
        yield from _details(first)
    if diagnosis.others:
        yield "## Other causes"
        for other in diagnosis.others[-_MOST_IN_FULL:]:
            yield f"### {_text(other.headline)}"
            yield _bullets(
                [f"Remedy: {other.remedy}", f"When: {_when(other)}", other.doubt and f"Uncertain: {other.doubt}"]
            )
            yield from _details(other)
    if earlier := sorted(diagnosis.earlier + diagnosis.others[:-_MOST_IN_FULL], key=lambda each: each.time_s):
        yield "## Earlier"
        yield _bullets([f"{_when(each)} {each.headline}" for each in earlier[-_MOST_LISTED:]])
        yield f"{len(earlier) - _MOST_LISTED:,} older ones are left out." if len(earlier) > _MOST_LISTED else ""
    yield "## Nodes and their lifetimes"
    yield _table(sections.lifetimes(evidence))
    yield "## The first peer to go dead"
    yield _bullets(_first_death(evidence, min(diagnosis.since_s, first.time_s if first else diagnosis.since_s)))
    for heading, table in (
        ("Incarnations", sections.incarnations(evidence)),
        ("Message sizes and delays", sections.links(evidence)),
        ("The table of names", sections.names(evidence)),
        ("Requests", sections.requests(evidence)),
        ("Clocks and resources", sections.hosts(evidence, clocks)),
        ("Event counts", sections.counts(evidence)),
    ):
        yield f"## {heading}"
        yield _table(table)
    if gaps := sections.gaps(evidence, None):
        yield "## What is missing"
        yield _bullets(gaps[:_MOST_LISTED])
    if first:
        yield "## The timeline around the first cause"
        yield _code(_around(evidence, first.time_s))
    yield f"Times are UTC, by {_text(sections.reference(evidence, clocks))}. `timeline.jsonl` has every event."


def _when(finding: Finding) -> str:
    often = f", and {finding.count - 1:,} more time{'s' * (finding.count > 2)} until {stamp(finding.last_s)}"
    if finding.mended_s is not None:
        soon = f"{duration(max(0.0, finding.mended_s - finding.time_s))} later"
        end = f" It was over {soon if finding.count == 1 else f'at {stamp(finding.mended_s)}'}."
    else:
        end = " Nothing shows that it is over." if finding.lasting or finding.deployment else ""
    return f"{stamp(finding.time_s)} UTC{often * (finding.count > 1)}.{end}"


def _details(finding: Finding) -> Iterator[str]:
    consequences = [f"Consequence: {each}" for each in Counter(finding.consequences)]
    yield _bullets([*finding.evidence, *consequences[:_MOST_IN_FULL]])
    if finding.last_lines:
        yield "Its last lines:"
        yield _code(finding.last_lines)


def _first_death(evidence: Evidence, since_s: float) -> list[str]:
    deaths = [loss for loss in absences.losses(evidence) if loss.verdict and loss.dead_s >= since_s]
    if not deaths:
        return ["None."]
    first = deaths[0]
    observer, peer = evidence.name(first.observer), evidence.name(first.peer)
    answering = (loss for loss in deaths if (loss.observer, loss.peer) == (first.peer, first.observer))
    if mutual := next((loss for loss in answering if loss.from_s <= first.span[1]), None):
        other_side = describe(evidence, mutual)
    elif evidence.ran(first.peer, first.from_s, first.dead_s):
        other_side = f"The process of {peer} lived through that time, and did not list {observer} as dead."
    elif before := [life for life in evidence.lives(first.peer) if life.first_s <= first.dead_s]:
        other_side = (
            f"{peer} recorded nothing from {hour(before[-1].last_s)} on, and had not listed {observer} as dead."
        )
    else:
        other_side = f"No event of {peer} is held for that time."
    back = f"{observer} heard from {peer} again, or stopped waiting, at {hour(first.until_s)}." if first.until_s else ""
    title = f"{peer}, at {stamp(first.dead_s)}."
    return [title, f"The view of {observer}: {describe(evidence, first)}", f"The view of {peer}: {other_side}", back]


def _around(evidence: Evidence, time_s: float) -> list[str]:
    moments = evidence.between(time_s - _AROUND_S, time_s + _AROUND_S)
    start = max(0, sum(moment.time_s < time_s for moment in moments) - _MOST_AROUND // 2)
    lines = []
    for moment in moments[start : start + 2 * _MOST_AROUND]:
        fields = {} if isinstance(moment.event, events.Enrolled) else dict(vars(moment.event))
        fields.pop("last_lines", None)
        shown = {name: f"{value:.3g}" if isinstance(value, float) else value for name, value in fields.items()}
        words = ", ".join(f"{name}={value}" for name, value in shown.items() if value not in (None, ""))
        words = _ID.sub(lambda found: evidence.name(found[0]), sentence(words)[:-1])
        at = f"{hour(moment.time_s)}.{int(moment.time_s % 1 * 1000):03}"
        lines.append(_one_line(f"{at} {evidence.name(moment.node)} {moment.event.kind} {words}")[:300])
    return lines


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _text(text: str) -> str:
    return _MARKUP.sub(lambda found: f"\\{found[0]}" if found["mark"] else found[0], _one_line(text))


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines if line)


def _code(lines: Sequence[str]) -> str:
    """Indented, since any fence could be closed by a line."""
    return textwrap.indent(printable("\n".join(lines)), "    ")


def _table(table: Table) -> str:
    header, *rows = table
    if not rows:
        return "None."
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (header, *rows[: sections.MOST_ROWS])]
    lines.insert(1, f"|{'---|' * len(header)}")
    if len(rows) > sections.MOST_ROWS:
        lines.append(f"\n{len(rows) - sections.MOST_ROWS:,} more rows are left out.")
    return "\n".join(lines)
