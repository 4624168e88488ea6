"""`baton simulate`: checks the membership protocol's promises on a simulated network."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from baton_agent.cli.progress import showing_progress
from baton_agent.errors import BatonError
from baton_agent.membership.scenarios import SCENARIOS

_DEFAULT_SEEDS = 10
_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class _Worst:
    value: float
    limit: float | None
    seed: int


@dataclass(frozen=True)
class _Failure:
    seed: int
    cause: str
    replay: str


@dataclass
class _Report:
    scenario: str
    runs: int = 0
    worst: dict[str, _Worst] = field(default_factory=dict)
    failures: list[_Failure] = field(default_factory=list)


def simulate(
    scenario: Annotated[
        list[str] | None,
        typer.Option(help=f"One of {', '.join(SCENARIOS)}. Repeatable; by default, all."),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help=f"How many seeds to run: {_DEFAULT_SEEDS}, or 1 if --seed is given.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="The first seed.")] = None,
    nodes: Annotated[
        int | None, typer.Option(min=2, max=1024, help="The cluster's size. By default, each scenario's own.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Run the membership protocol on a simulated network, and check what it promises. Needs no running node."""
    for name in scenario or []:
        if name not in SCENARIOS:
            raise BatonError(f"There is no scenario {name!r}. Choose from {', '.join(SCENARIOS)}.")
    first = seed or 0
    chosen = range(first, first + (seeds or (_DEFAULT_SEEDS if seed is None else 1)))
    with showing_progress(in_bytes=False) as progress:
        reports = [_run(name, chosen, nodes, progress) for name in scenario or SCENARIOS]
    (_print_json if as_json else _print_table)(reports)
    if failures := [failure for report in reports for failure in report.failures]:
        for failure in failures[:_FAILURES_SHOWN]:
            typer.echo(f"{failure.cause}. Replay it with: {failure.replay}", err=True)
        raise BatonError(f"{len(failures)} of {sum(report.runs for report in reports)} runs failed.")


def _run(name: str, seeds: range, nodes: int | None, progress: Callable[[str, int, int], None]) -> _Report:
    report = _Report(name)
    for seed in seeds:
        progress(name, report.runs, len(seeds))
        report.runs += 1
        try:
            figures = SCENARIOS[name].run(seed, nodes)
            causes = [f"{each.name}: {_number(each.value)}, limit {each.limit}" for each in figures if each.failed]
        except Exception as error:  # A crash in the protocol is a finding, and needs its seed like any other.
            figures, causes = [], [f"the run crashed with {error!r}"]
        for figure in figures:
            if figure.name not in report.worst or figure.value > report.worst[figure.name].value:
                report.worst[figure.name] = _Worst(figure.value, figure.limit, seed)
        if causes:
            replay = f"baton simulate --scenario {name} --seed {seed}" + (f" --nodes {nodes}" if nodes else "")
            report.failures.append(_Failure(seed, "; ".join(causes), replay))
    return report


def _number(value: float) -> str:
    return "never" if math.isinf(value) else f"{round(value, 2):g}"


def _print_json(reports: list[_Report]) -> None:
    documents = [asdict(report) for report in reports]
    for document in documents:
        for worst in document["worst"].values():
            worst["value"] = None if math.isinf(worst["value"]) else round(worst["value"], 3)
    print(json.dumps({"scenarios": documents}, indent=2))


def _print_table(reports: list[_Report]) -> None:
    table = Table("Scenario", "Passed", "Figure", "Worst", "Limit", "Seed", box=None)
    for report in reports:
        heading = [report.scenario, f"{report.runs - len(report.failures)}/{report.runs}"]
        for name, worst in report.worst.items():
            limit = "" if worst.limit is None else _number(worst.limit)
            table.add_row(*heading, name, _number(worst.value), limit, str(worst.seed))
            heading = ["", ""]
    Console().print(table)
