"""`baton events`."""

import contextlib
import dataclasses
import difflib
import json
import os
import re
import sys
from collections.abc import Callable
from datetime import datetime
from typing import Annotated

import typer

from baton_agent.cli.terminal import printable, say
from baton_agent.diagnostics import reading
from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.events import KINDS, Enrolled, Heartbeat, Logged, Snapshot
from baton_agent.diagnostics.query import Query
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder

CollectorOption = Annotated[
    str | None,
    typer.Option(
        "--collector",
        metavar="ADDRESS",
        envvar="BATON_COLLECTOR_READ",
        help="Read from `baton collector`, by its address that starts with baton-read-.",
    ),
]
RunOption = Annotated[str | None, typer.Option("--run", metavar="ID", help="Only this run's.")]
NodeOption = Annotated[str | None, typer.Option("--node", metavar="NODE", help="Only this node's, by name or id.")]
FollowOption = Annotated[bool, typer.Option("--follow", "-f", help="Go on printing, until Ctrl-C.")]
LastOption = Annotated[int | None, typer.Option("--last", "-n", min=0, metavar="N", help="Start with the last N.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print a JSON object a line.")]

_ID = re.compile(r"\b[0-9a-f]{16}\b")


def events(
    follow: FollowOption = False,
    node: NodeOption = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(help="Only this kind; it may be repeated. Heartbeats and snapshots need this, or --json."),
    ] = None,
    last: LastOption = None,
    run: RunOption = None,
    collector: CollectorOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print what has happened on every node, including those that are gone."""
    kinds = tuple(_known(word) for words in kind or () for word in words.split(","))
    routine = (Logged.kind,) if as_json else (Logged.kind, Heartbeat.kind, Snapshot.kind)
    query = Query(node, kinds, () if kinds else routine, run=run, latest=last, follow=follow)
    show(query, collector, None if as_json else _Wording(collector).line)


def show(query: Query, collector: str | None, wording: Callable[[Record], str] | None) -> None:
    """With no `wording`, as JSON."""
    try:
        with contextlib.suppress(KeyboardInterrupt):
            for record in reading.records(StateFolder.locate(), query, collector, say):
                text = printable(wording(record)) if wording else json.dumps(json.loads(record.line()))
                print(text, flush=query.follow)
            sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def heading(record: Record) -> str:
    return f"{datetime.fromtimestamp(record.wall_s).isoformat(' ', 'milliseconds')} {record.name}"


def _known(word: str) -> str:
    if (kind := word.strip().lower().replace("-", "_")) not in KINDS:
        nearest = difflib.get_close_matches(kind, KINDS, 1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The kinds are {', '.join(sorted(KINDS))}."
        raise BatonError(f"There is no kind of event named {word}. {hint}")
    return kind


class _Wording:
    """Shows other nodes by name. Whatever spans lines is indented, so that no text can pass for an event."""

    def __init__(self, collector: str | None) -> None:
        self._names = reading.names(StateFolder.locate(), collector)

    def line(self, record: Record) -> str:
        self._names[record.node] = record.name
        if isinstance(record.event, Enrolled):
            self._names = record.event.names | self._names  # a node has the last word on its own name
        fields = dataclasses.asdict(record.event)  # type: ignore[call-overload]  # each kind is a dataclass
        last_lines = fields.pop("last_lines", ())
        words = " ".join(f"{name}={_shown(value)}" for name, value in fields.items() if value not in (None, "", ()))
        if not isinstance(record.event, Enrolled):
            words = _ID.sub(lambda found: self._names.get(found[0], found[0]), words)
        return "\n".join([f"{heading(record)} {record.event.kind} {words}", *last_lines]).replace("\n", "\n    ")


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, str):
        return value if re.fullmatch(r"[^\s\"]+", value) else f'"{value}"'
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
