"""`baton doctor`."""

import asyncio
import contextlib
import io
import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter

from baton_agent.cli import client
from baton_agent.cli.options import AsJson
from baton_agent.cli.terminal import printable
from baton_agent.diagnostics.checks import ports
from baton_agent.diagnostics.checks.host import check_host
from baton_agent.diagnostics.checks.outcome import PATIENCE_S, Level, Outcome
from baton_agent.errors import BatonError
from baton_agent.mesh import credentials
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.credentials import Credentials
from baton_agent.mesh.roster import Role
from baton_agent.mesh.settings import default_name
from baton_agent.node import runtime
from baton_agent.node.folder import StateFolder
from baton_agent.service import layout

# A node has a limit on each of its own waits. This is for one that is suspended meanwhile.
_SILENCE_S = 600.0
_INDENT = " " * 9

_Listen = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="With no node running: the API's address to try.")
]
_Mesh = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="With no node running: the mesh's.")]


def doctor(listen: _Listen = None, mesh: _Mesh = None, as_json: AsJson = False) -> None:
    """Check each host, every link, and a pipeline of stub workers across the cluster.

    It needs no model, so if it passes while a model fails, the fault is not the network's. With no node running, it
    checks this host and one stub. The exit status is 0 unless there is a fault.
    """
    for given in filter(None, (listen, mesh)):
        Address.parse(given)
    outcomes = []
    for outcome in _examine(listen, mesh):
        outcomes.append(outcome)
        if not as_json:
            print(printable(_in_words(outcome)), flush=True)
    faults = [outcome for outcome in outcomes if outcome.level is Level.FAULT]
    if as_json:
        print(json.dumps({"passed": not faults, "checks": list(map(asdict, outcomes))}, indent=2), flush=True)
    if faults:
        count = "One fault." if len(faults) == 1 else f"{len(faults)} faults. The first:"
        raise BatonError(f"{count} {faults[0].cause.partition(chr(10))[0]} {faults[0].remedy}")
    if not as_json:
        print(f"\n{_conclusion(outcomes)}")


def _examine(listen: str | None, mesh: str | None) -> Iterator[Outcome]:
    name = default_name()
    try:
        state = StateFolder.locate()
        held = credentials.load(state.mesh)
        name = held.node.name if held else name
        if not _is_running(state):
            yield from _without_node(name, state, held, listen, mesh)
        elif held is None:
            yield from _alone(name, state, "This node has not joined its cluster yet.", "See its output.")
        elif held.node.role is Role.MEMBER:
            yield from _on_member(state, held)
        else:
            yield ports.judge_held(held.node, None, held.roster.nodes)
            yield from _alone(name, state, f"This is a {held.node.role} node.", "Run `baton doctor` on a member.")
    except (BatonError, OSError) as error:
        cause, _, remedy = str(error).partition(". ")
        remedy = remedy or "Check the state folder's disk and its owner."
        yield Outcome("node", (name,), Level.FAULT, f"{cause.rstrip('.')}.", remedy)


def _is_running(state: StateFolder) -> bool:
    """A node that is starting or suspended counts, and holds its ports."""
    try:
        with state.claim():
            return False
    except BatonError:
        return True
    except OSError:
        return False  # the check of the disk says why


def _without_node(
    name: str, state: StateFolder, held: Credentials | None, listen: str | None, mesh: str | None
) -> Iterator[Outcome]:
    if layout.is_services(state.root):
        remedy = "`journalctl -u baton` says why, and `systemctl start baton` starts it."
        yield Outcome("node", (name,), Level.FAULT, "This host's service is not running.", remedy)
    try:
        defaults = _defaults_of_serve()
    except typer.Exit as refusal:
        yield Outcome("settings", (name,), Level.FAULT, str(refusal.__cause__), "Correct it, or no node can start.")
    else:
        mesh = mesh or defaults["mesh"]
        yield from ports.check_free(name, listen or defaults["listen"], Address.parse(mesh) if mesh else None, held)
    yield from _alone(name, state, f"No node is running in {state.root}.", "Start one with `baton serve`.")


def _defaults_of_serve() -> dict[str, Any]:
    """`baton serve`'s own parser reads them, from the environment and the settings file. It exits if one is wrong."""
    from baton_agent.cli.serve import serve  # slow to import

    application = typer.Typer()
    application.command()(serve)
    with contextlib.redirect_stderr(io.StringIO()):
        return typer.main.get_command(application).make_context("serve", []).params


def _alone(name: str, state: StateFolder, cause: str, remedy: str) -> Iterator[Outcome]:
    from baton_agent.diagnostics.checks.pipeline import check_alone  # gRPC is slow to import

    yield from check_host(name, state)
    yield Outcome("link", (name,), Level.SKIPPED, cause, remedy)
    yield asyncio.run(check_alone(name, state, runtime.command(), PATIENCE_S))


def _on_member(state: StateFolder, held: Credentials) -> Iterator[Outcome]:
    try:
        url = client.status(state)["url"]
    except client.NoNode:  # `baton serve MODEL` imports first, which can take minutes
        yield from _alone(held.node.name, state, "This node is still starting.", "Run this again when it is listening.")
        return
    yield ports.judge_held(held.node, url, held.roster.nodes)
    read = TypeAdapter(Outcome).validate_python
    with client.connect(state) as node, node.stream("POST", "/control/doctor", timeout=_SILENCE_S) as response:
        for event in map(json.loads, client.checked(response).iter_lines()):
            if "error" in event:
                raise BatonError(event["error"])
            yield read(event)


def _in_words(outcome: Outcome) -> str:
    level = outcome.level.upper() if outcome.level is Level.FAULT else outcome.level.value
    lines = f"{outcome.check} ({' > '.join(outcome.nodes)}): {outcome.cause}"
    lines += f"\nRemedy: {outcome.remedy}" if outcome.remedy else ""
    return level.ljust(len(_INDENT)) + textwrap.indent(lines, _INDENT).removeprefix(_INDENT)


def _conclusion(outcomes: Sequence[Outcome]) -> str:
    levels = [outcome.level for outcome in outcomes]
    warnings = levels.count(Level.WARNING)
    found = f"No fault, and {warnings} warning{'s' * (warnings > 1)}." if warnings else "No fault."
    if Level.SKIPPED in levels:
        return f"{found} This host can run workers. Its links were not checked."
    return f"{found} Workers run and frames go round, so if a model fails, see `baton status` and `baton verify NAME`."
