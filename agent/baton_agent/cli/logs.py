"""`baton logs`."""

from typing import Annotated

import typer

from baton_agent.cli.events import (
    CollectorOption,
    FollowOption,
    JsonOption,
    LastOption,
    NodeOption,
    RunOption,
    heading,
    show,
)
from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.events import Logged
from baton_agent.diagnostics.query import Query


def logs(
    follow: FollowOption = False,
    node: NodeOption = None,
    source: Annotated[
        str | None, typer.Option(help="Only `agent`, a deployment's workers, or one such as NAME.layers-0-9.")
    ] = None,
    last: LastOption = None,
    run: RunOption = None,
    collector: CollectorOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print what the agents and the workers of every node wrote, including those that are gone."""
    query = Query(node, (Logged.kind,), source=source, run=run, latest=last, follow=follow)
    show(query, collector, None if as_json else _line)


def _line(record: Record) -> str:
    event = record.event  # another release's may be unknown
    words = f"{event.source}: {event.text}" if isinstance(event, Logged) else str(event)
    return f"{heading(record)} {words}".replace("\n", "\n    ")
