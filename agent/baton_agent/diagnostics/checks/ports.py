"""Whether a node could listen where it is set to, and whether others could dial it there."""

from collections.abc import Iterator, Sequence

from baton_agent.diagnostics.checks.outcome import Level, Outcome
from baton_agent.errors import BatonError
from baton_agent.mesh import addresses
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.credentials import Credentials
from baton_agent.mesh.roster import Node


def check_free(node: str, api: str, mesh: Address | None, held: Credentials | None) -> Iterator[Outcome]:
    """For a host whose node is not running. Each port is taken as `baton serve` would take it, and given back."""
    from baton_agent.api import server  # slow to import, and a running node's ports need none of it

    try:
        server.listen(api).close()
        yield Outcome("ports", (node,), Level.OK, f"The API can listen on {api} (TCP).")
    except BatonError as error:
        yield _refused(node, error)
    stored = held.listener if held else None
    if wanted := mesh or (stored and stored.address):
        try:
            free = addresses.bindable(wanted, or_any_port=not (mesh or (stored and stored.chosen)))
            yield Outcome("ports", (node,), Level.OK, f"The mesh can listen on {free} (UDP).")
        except BatonError as error:
            yield _refused(node, error)


def _refused(node: str, error: BatonError) -> Outcome:
    cause, _, remedy = str(error).partition(". ")
    return Outcome("ports", (node,), Level.FAULT, f"{cause}.", remedy)


def judge_held(node: Node, api: str | None, others: Sequence[Node]) -> Outcome:
    """For a running node, which has its ports. A compute node has no API."""
    dialled = ", ".join(map(str, node.endpoints))
    is_hidden = bool(node.endpoints) and all(end.is_loopback for end in node.endpoints)
    if is_hidden and any(not end.is_loopback for other in others for end in other.endpoints):
        cause = f"The mesh listens only on {dialled}, which no other machine can dial."
        return Outcome("ports", (node.name,), Level.WARNING, cause, "Start the node with --mesh 0.0.0.0:7447.")
    mesh = f"Other nodes dial {dialled} (UDP)." if dialled else "A lone node opens no mesh port."
    return Outcome("ports", (node.name,), Level.OK, f"The API is at {api}. {mesh}" if api else mesh)
