"""`baton deploy` and `baton undeploy`."""

import json
from typing import Any

from baton_agent.cli import client
from baton_agent.cli.options import Cache, Context, Draft, Name, Parallel, Replicas, Slices, Speculation
from baton_agent.cli.rollout import showing_rollout
from baton_agent.cli.terminal import printable, say
from baton_agent.node.folder import StateFolder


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
        say(f"The deploy carries on. `baton undeploy {name}` stops it.")
        raise
    print(f"{event['ready']} is ready.")


def undeploy(name: Name) -> None:
    """Stop serving a model, and end its requests. It stays in the store."""
    state = StateFolder.locate()
    order = as_order(name)
    try:
        if base := client.order(state, "undeploy", order):
            say(f"Its base, {base}, is still deployed. `baton undeploy {base}` stops that too.")
    except client.NoNode:
        from baton_agent.coordinator import offline

        if not offline.is_coordinator(state):
            raise
        with state.claim():
            offline.undeploy(state, order["name"])
        if not offline.is_alone(state):
            say("The other nodes may go on serving it until this one runs again.")
    print(f"{order['name']} is undeployed.")


def as_order(name: str, replicas: int | None = None, **wishes: int | str | None) -> dict[str, Any]:
    shown = {key: printable(wish) if isinstance(wish, str) else wish for key, wish in wishes.items()}
    return {"name": printable(name), "wishes": shown, "replicas": replicas}
