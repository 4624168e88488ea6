"""Which member keeps a spare copy of which layers. Pure: every node works it out for itself, and they agree."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from baton_agent.coordinator.plan import Plan
from baton_agent.models.catalogue import Holding

COPIES = 2
_MARGIN_SHARE = 0.1
_MOST_MARGIN_BYTES = 5 * 10**9

type Layers = Mapping[str, Set[int]]  # by node


@dataclass(frozen=True)
class Spread:
    """Where one deployed model is. A layer stands for all that a slice of it alone would read."""

    digest: str
    common_bytes: int  # what a node needs for any layer: all of a model that cannot be sliced
    layer_bytes: Sequence[int]
    held: Layers
    running: Layers  # held, or on their way
    fixed: Set[str] = field(default_factory=frozenset)  # the nodes that neither gain nor lose a layer, such as a store

    @property
    def layers(self) -> range:
        return range(len(self.layer_bytes))

    def holders(self, layer: int, among: Iterable[str]) -> list[str]:
        return [node for node in among if layer in self.held.get(node, ())]

    def cost_bytes(self, layers: Set[int], beside: Set[int]) -> int:
        """The disk that `layers` take on a node that has those `beside` anyway."""
        common_bytes = self.common_bytes if layers and not beside else 0
        return common_bytes + sum(self.layer_bytes[layer] for layer in layers - beside)


def margin_bytes(volume_bytes: int) -> int:
    """What spare copies leave free, for logs, uploads and whatever else shares the volume."""
    return min(int(_MARGIN_SHARE * volume_bytes), _MOST_MARGIN_BYTES)


def allot(spreads: Iterable[Spread], room_bytes: Mapping[str, int]) -> dict[str, dict[str, set[int]]]:
    """By digest and member, the layers to keep beside its own slices and store, whether or not it has them yet.

    `room_bytes` has the members that are up, and no other node. A copy that exists is never moved.
    """
    # Small models go first, so that one which fits nowhere does not cost the others their copies.
    spreads = sorted(spreads, key=lambda each: (each.common_bytes + sum(each.layer_bytes), each.digest))
    room = dict(room_bytes)
    for spread in spreads:
        for node in room:
            room[node] -= spread.cost_bytes(spread.running.get(node, set()), spread.held.get(node, set()))
    return {spread.digest: _allot_one(spread, room) for spread in spreads}


def _allot_one(spread: Spread, room: dict[str, int]) -> dict[str, set[int]]:
    """Takes what it allots out of `room`."""
    has = {node: {*spread.held.get(node, ()), *spread.running.get(node, ())} for node in room}
    spares = defaultdict[str, set[int]](set)
    for layer in spread.layers:
        if not spread.holders(layer, spread.held):
            continue
        running = {node for node in room if layer in spread.running.get(node, ())}
        count = len(running | (spread.fixed & {*spread.holders(layer, room)}))
        for node in sorted(room.keys() - running - spread.fixed, key=lambda node: _rank(spread, layer, node)):
            cost_bytes = spread.cost_bytes({layer}, has[node])
            if count < COPIES and (not cost_bytes or cost_bytes <= room[node]):
                count += 1
                room[node] -= cost_bytes
                has[node].add(layer)
                spares[node].add(layer)
    return dict(spares)


def _rank(spread: Spread, layer: int, node: str) -> tuple[bool, int, int, str]:
    """Its holders, and then those that a rebuild would choose: an idle node, or else the nearest round the ring.

    Free space is no part of it, since that wavers, and two nodes must not see two orders.
    """
    count = len(spread.layer_bytes)
    distances = (min((layer - own) % count, (own - layer) % count) for own in spread.running.get(node, ()))
    lot = zlib.crc32(f"{spread.digest}{node}".encode())
    return layer not in spread.held.get(node, ()), min(distances, default=0), lot, node


def backed_up(spread: Spread, node: str, members: Collection[str], copies: int) -> set[int]:
    """The layers that a node does not run, and that this many of the other `members` hold."""
    others = [member for member in members if member != node]
    layers = {layer for layer in spread.layers if len(spread.holders(layer, others)) >= copies}
    return layers - spread.running.get(node, set())


def short(spread: Spread, members: Collection[str]) -> dict[tuple[str, ...], list[int]]:
    """The layers that too few of these members hold, by those that do."""
    found = defaultdict[tuple[str, ...], list[int]](list)
    for layer in spread.layers:
        if len(holders := spread.holders(layer, members)) < COPIES:
            found[tuple(holders)].append(layer)
    return dict(found)


def spare_bytes(
    digest: str, plans: Sequence[Plan], holdings: Mapping[str, Holding], room_bytes: Mapping[str, int]
) -> dict[str, int]:
    """What each member would fetch as spares once `plans` ran. The layers of a slice count as equally large."""
    layer_bytes = [part.total.weights_bytes // len(part.layers) for part in plans[0].slices for _ in part.layers]
    held = {node: set(range(len(layer_bytes)) if each.whole else each.layers) for node, each in holdings.items()}
    running = {node: {n for plan in plans for part in plan.on(node) for n in part.layers} for node in holdings}
    spread = Spread(digest, 0, layer_bytes, held, running)
    spares = allot([spread], room_bytes)[digest]
    return {node: spread.cost_bytes(spares.get(node, set()), held.get(node, set())) for node in room_bytes}
