"""`baton plan`, `baton deploy` and `baton undeploy`."""

import json
import sys
from typing import Any

from baton_agent.cli import client
from baton_agent.cli.options import AsJson, Cache, Context, Draft, Name, Parallel, Replicas, Slices, Speculation
from baton_agent.cli.progress import showing_progress
from baton_agent.cli.rollout import showing_rollout, summary, with_replicas
from baton_agent.cli.terminal import columns, layers, printable
from baton_agent.node.folder import StateFolder
from baton_agent.sizes import format_bytes

_FIGURES = ("weights", "cache", "overhead", "estimated")


def plan(
    name: Name,
    slices: Slices = None,
    context: Context = None,
    parallel: Parallel = None,
    cache: Cache = None,
    draft: Draft = None,
    speculation: Speculation = True,
    replicas: Replicas = None,
    as_json: AsJson = False,
) -> None:
    """Show how a model would be sliced, and the most memory that each slice would use. Nothing is changed."""
    state = StateFolder.locate()
    order = as_order(
        name,
        replicas,
        slices=slices,
        context=context,
        parallel=parallel,
        cache=cache,
        draft=draft,
        speculation=speculation,
    )
    try:
        report = client.order(state, "plan", order)
    except client.NoNode:
        report = _plan_without_node(state, name, order["wishes"], replicas)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    rows = [["LAYERS", "NODE", "DEVICE", *(figure.upper() for figure in _FIGURES)]]
    for part in report["slices"]:
        rows.append(
            [
                layers(part),
                part["node"],
                _devices(part),
                *(format_bytes(part[f"{f}_bytes"], round_up=True) for f in _FIGURES),
            ]
        )
    print(printable("\n".join([summary(report), *columns(with_replicas(rows, report)), *report["notes"]])))


def deploy(
    name: Name,
    slices: Slices = None,
    context: Context = None,
    parallel: Parallel = None,
    cache: Cache = None,
    draft: Draft = None,
    speculation: Speculation = True,
    replicas: Replicas = None,
) -> None:
    """Serve a stored model in the cluster, now and after a restart. Returns when the model answers.

    An adapter runs on its base's pipeline. If the base is not running, it is deployed too, with these options.
    """
    order = as_order(
        name,
        replicas,
        slices=slices,
        context=context,
        parallel=parallel,
        cache=cache,
        draft=draft,
        speculation=speculation,
    )
    try:
        with (
            client.connect(StateFolder.locate()) as node,
            node.stream("POST", "/control/deploy", json=order) as response,
            showing_rollout(name) as show,
        ):
            for line in client.checked(response).iter_lines():
                show(event := json.loads(line))
    except KeyboardInterrupt:
        print(printable(f"The deploy carries on. `baton undeploy {name}` stops it."), file=sys.stderr)
        raise
    print(f"{event['ready']} is ready.")


def undeploy(name: Name) -> None:
    """Stop serving a model, and end its requests. It stays in the store."""
    state = StateFolder.locate()
    order = as_order(name)
    try:
        if base := client.order(state, "undeploy", order):
            print(f"Its base, {base}, is still deployed. `baton undeploy {base}` stops that too.", file=sys.stderr)
    except client.NoNode:
        from baton_agent.coordinator import offline

        if not offline.is_coordinator(state):
            raise
        with state.claim():
            offline.undeploy(state, order["name"])
        if not offline.is_alone(state):
            print("The other nodes may go on serving it until this one runs again.", file=sys.stderr)
    print(f"{order['name']} is undeployed.")


def as_order(name: str, replicas: int | None = None, **wishes: int | str | None) -> dict[str, Any]:
    shown = {key: printable(wish) if isinstance(wish, str) else wish for key, wish in wishes.items()}
    return {"name": printable(name), "wishes": shown, "replicas": replicas}


def _plan_without_node(state: StateFolder, name: str, wishes: dict[str, Any], replicas: int | None) -> dict[str, Any]:
    """What `baton serve NAME` would do. Its modules are slow to import, and a running node has them already."""
    from baton_agent.coordinator import offline
    from baton_agent.coordinator.plan import Wishes
    from baton_agent.models.store import Store

    with showing_progress() as progress:
        model = Store(state.models).get(name, progress)
    report = offline.plan(state, model, Wishes(**wishes), count=replicas)
    if not offline.is_alone(state):
        report["notes"].append("No node is running here, so this plan counts this host alone and not its cluster.")
    return report


def _devices(part: dict[str, Any]) -> str:
    first, end = part["layers"]
    on_cpu = end - first > sum(card["layers"] for card in part["cards"])
    return " + ".join(["CPU"] * on_cpu + [f"{card['uuid'][:12]} ({card['layers']} layers)" for card in part["cards"]])
