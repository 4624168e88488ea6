"""Tells the operator why a plan uses the nodes that it does, and what room each node has."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from baton_agent.coordinator.cuts import Cutter, Seat
from baton_agent.coordinator.layout import usable_cards
from baton_agent.coordinator.plan import Host, Plan, Wishes
from baton_agent.coordinator.rings import top_speed
from baton_agent.coordinator.timing import UNKNOWN_ROUND_TRIP_S, hop_ms, hops_ms, round_trip_s
from baton_agent.node.resources import Card
from baton_agent.sizes import format_bytes
from baton_agent.wording import in_series
from baton_contract.worker_pb2 import Manifest

MOST_NAMES = 8


def for_placing(cutter: Cutter, wishes: Wishes, plan: Plan) -> tuple[str, ...]:
    """`cutter` has the capacity at which the nodes were chosen."""
    left_out = defaultdict(list)
    for host in cutter.hosts.values():
        if host.id not in plan.nodes:
            left_out[_why_not(cutter, plan, host)].append(host.name)
    chosen = _listed([cutter.hosts[node].name for node in plan.nodes])
    return (
        _how_many(cutter, wishes, plan),
        f"The quickest choice found is {chosen}. Faster nodes take more of the weights, and equal ones share them "
        "evenly, the embedding and the head included."
        if len(plan.nodes) > 1
        else f"Of the members with room, none is quicker than {chosen}.",
        *(f"Not used, {why}: {_listed(names)}." for why, names in left_out.items()),
        *_links(cutter.hosts, plan),
    )


def for_mending(hosts: Mapping[str, Host], old: Plan, new: Plan) -> tuple[str, ...]:
    moved = [part for part in new.slices if part not in old.slices or new.capacity != old.capacity]
    places = _listed([f"{part.first_layer}-{part.end_layer - 1} on {hosts[part.node].name}" for part in moved])
    return (f"After the loss of a slice, layers {places} were placed anew.", *_links(hosts, new))


def _how_many(cutter: Cutter, wishes: Wishes, plan: Plan) -> str:
    count = len(plan.nodes)
    if cutter.manifest.why_not_sliceable:
        return "This model cannot be cut, so it runs whole on one member."
    if wishes.slices == count:
        return f"--slices {count} gives each slice a node of its own."
    if wishes.slices:
        return f"--slices {wishes.slices} puts several slices on one node, since no more nodes have room for one."
    if count == 1:
        return "One node has room for the whole model, so no step crosses the network."
    return f"It takes {count} nodes to hold the model with a context of {cutter.capacity.context_tokens:,} tokens."


def _why_not(cutter: Cutter, plan: Plan, host: Host) -> str:
    ring = [cutter.hosts[node] for node in plan.nodes]
    if len(plan.slices) == 1 and not host.may_enter:
        return "because a compute node cannot run the first slice"
    shares = (range(plan.on(node)[0].first_layer, plan.on(node)[-1].end_layer) for node in plan.nodes)
    if not any(cutter.layout(Seat(host.id, None), layers) for layers in shares):
        return "for too little free memory"
    if top_speed(cutter, host.id) < min(top_speed(cutter, node) for node in plan.nodes):
        return "for being slower"
    if len(ring) > 1 and min(hop_ms(host, other) for other in ring) > hops_ms(ring) / len(ring):
        return "for slower or unmeasured links"
    return "for being no quicker"


def _links(hosts: Mapping[str, Host], plan: Plan) -> Iterable[str]:
    ring = [hosts[part.node] for part in plan.slices]
    if len(plan.nodes) > 1:
        yield f"On their links, a token's {len(ring)} hops take {hops_ms(ring):,} ms."
    if any(round_trip_s(*link) is None for link in pairwise([*ring, ring[0]])):
        yield f"A link that is not yet measured counts as a round trip of {UNKNOWN_ROUND_TRIP_S * 1000:.0f} ms."


def room_on_each(manifest: Manifest, hosts: Iterable[Host]) -> str:
    def room(host: Host) -> str:
        cards = usable_cards(manifest, host)
        words = f"{host.name} has {format_bytes(host.resources.memory_bytes)} free"
        words += f" ({free_on_cards(cards)})" if cards else ""
        return words if host.may_enter else f"{words}, but as a compute node cannot run the first slice"

    rooms = "; ".join(room(host) for host in sorted(hosts, key=lambda host: host.name)) or "none is available"
    if manifest.why_not_sliceable:
        return f"It cannot be cut, so one member must hold all of it. Of the nodes, {rooms}."
    overhead = format_bytes(manifest.cpu.runtime_bytes + manifest.cpu.scratch_bytes, round_up=True)
    return f"Each further slice adds at least {overhead}, and a layer cannot be divided. Of the nodes, {rooms}."


def free_on_cards(cards: Iterable[Card]) -> str:
    return ", ".join(f"{format_bytes(card.free_bytes)} free on {card.name}" for card in cards)


def _listed(names: Sequence[str]) -> str:
    return in_series(names, MOST_NAMES)
