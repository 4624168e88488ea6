"""What `status` says of the tensors that fewer than two members hold. Scripts depend on these names."""

from collections.abc import Callable
from typing import Any

from baton_agent.mesh.calls import Call
from baton_agent.models.catalogue import layers_in_words, runs_of
from baton_agent.node.stock import Picture, Shortfall
from baton_agent.sizes import format_bytes

type View = dict[str, Any]

# A node asks itself. The answer is by the deployment's name, in lower case.
COPIES_VIEW: Call[None, View] = Call("stock/view", None, dict[str, Any])


def copies_view(picture: Picture, names: Callable[[str], str]) -> View:
    found: dict[str, list[View]] = {}
    for digest, use in picture.uses.items():
        short = [_shortfall(picture, digest, each, names) for each in picture.shortfalls(digest)]
        for deployment in use.deployments:
            found.setdefault(deployment, []).extend(short)
    return {deployment: {"short": short} for deployment, short in found.items()}


def _shortfall(picture: Picture, digest: str, shortfall: Shortfall, names: Callable[[str], str]) -> View:
    name, layers, holders = picture.uses[digest].name, shortfall.layers, [*map(names, shortfall.holders)]
    is_whole = not layers or len(layers) == len(picture.spreads[digest].layers)
    what = name if is_whole else f"{layers_in_words(layers)} of {name}"
    fact = f"There is only one copy of {what}, on {holders[0]}" if holders else f"No member that is up holds {what}"
    return {
        "model": name,
        "layers": [[run.start, run.stop] for run in runs_of(layers)],
        "nodes": holders,
        "cause": shortfall.cause,
        "reason": f"{fact}. {_why(picture, digest, shortfall, names)}",
    }


def _why(picture: Picture, digest: str, shortfall: Shortfall, names: Callable[[str], str]) -> str:
    nodes = " and ".join(map(names, shortfall.nodes))
    match shortfall.cause:
        case "copying":
            spread = picture.spreads[digest]
            size_bytes = spread.cost_bytes({*shortfall.layers}, spread.held.get(shortfall.nodes[0], set()))
            return f"Another is being made on {nodes}, with up to {format_bytes(size_bytes)} still to copy."
        case "waiting":
            return f"Another is made in {max(picture.awaited(digest).values()):.0f} s, unless {nodes} returns first."
        case "disk":
            return f"There is too little disk space for another on {nodes}."
        case "failing":
            node, stock = names(shortfall.nodes[0]), picture.stocks[shortfall.nodes[0]]
            if stock.problem and shortfall.nodes[0] not in picture.spreads[digest].fixed:
                return f"{node} could not make another: {stock.problem.rstrip('.')}."
            command = f"baton import {picture.uses[digest].name} --from-cluster"
            return f"The model in the store of {node} is damaged. Run `{command}` there, or import it again."
        case "alone":
            return "No other member is up." if picture.missing else "A second needs another member: see `baton invite`."
        case "lost":
            away = " or ".join(map(names, picture.missing))
            return f"Bring {away} back, or import the model again." if away else "Import the model again."
