"""Which hosts to use, and in which order: first how few have room, then which of that many are quickest."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations, islice, pairwise, product

from baton_agent.coordinator.cuts import Cutter, Ring, Seat, Slices
from baton_agent.coordinator.layout import usable_cards
from baton_agent.coordinator.plan import Host
from baton_agent.coordinator.timing import hop_ms, hops_ms, reading_ms

# These keep the search quick in a large cluster: the hosts tried for one purpose, and the changes tried to one ring.
SHORTLIST = 8
MOST_CHANGES = 400


def smallest_ring(cutter: Cutter, slices: int | None) -> Ring | None:
    """Some ring with room: of the fewest hosts, or, for a given number of slices, of the most."""
    if cutter.least_bytes(cutter.layers, slices or 1) > sum(cutter.room_bytes.values()):
        return None
    nodes = sorted(cutter.hosts, key=lambda node: -cutter.room_bytes[node])
    alone = ((Seat(node, slices),) for node in nodes)
    if cutter.manifest.why_not_sliceable or len(nodes) == 1 or slices == 1:
        tries: list[Iterable[Ring]] = [alone]
    elif slices is None:
        tries = [alone, _rings(cutter, [Seat(node, None) for node in nodes], range(2, len(cutter.layers) + 1))]
    else:
        tries = [_rings(cutter, [Seat(node, 1) for node in nodes], [slices]), _doubled(cutter, nodes, slices), alone]
    return next((ring for rings in tries for ring in rings if cutter.cut(ring)), None)


def _rings(cutter: Cutter, seats: Sequence[Seat], sizes: Iterable[int]) -> Iterator[Ring]:
    """The roomiest few rings of each size. Only the ends are special, for the embedding and the head."""

    def able(first: bool, last: bool, count: int) -> list[Seat]:
        return list(islice((seat for seat in seats if cutter.offer(seat, first, last).most), count))

    ends = [pair for pair in product(able(True, False, SHORTLIST), able(False, True, SHORTLIST)) if pair[0] != pair[1]]
    middles = sorted(able(False, False, len(cutter.layers)), key=lambda seat: -cutter.offer(seat, False, False).most)
    for size in sizes:
        rings = [(a, *[seat for seat in middles[:size] if seat not in (a, z)][: size - 2], z) for a, z in ends]
        yield from sorted((ring for ring in rings if len(ring) == size), key=cutter.shortfall)[:SHORTLIST]


def _doubled(cutter: Cutter, nodes: Sequence[str], slices: int) -> Iterator[Ring]:
    """Rings of fewer hosts than slices, largest first. Further slices go to idle cards, then by free memory."""

    def can(node: str, first: bool, last: bool) -> bool:
        return cutter.offer(Seat(node, 1), first, last).most > 0

    entry = [*islice((node for node in nodes if can(node, True, False)), 1)]
    others = (node for node in nodes if node not in entry and (can(node, False, False) or can(node, False, True)))
    able = [*entry, *islice(others, slices - 2)] if entry else []
    cards = {node: len(usable_cards(cutter.manifest, cutter.hosts[node])) for node in able}
    for size in range(len(able), 1, -1):
        if cutter.least_bytes(cutter.layers, slices) > sum(cutter.room_bytes[node] for node in able[:size]):
            return
        counts = dict.fromkeys(able[:size], 1)
        for _ in range(slices - size):
            counts[max(counts, key=lambda n: (counts[n] < cards[n], cutter.room_bytes[n] / (counts[n] + 1)))] += 1
        yield from _rings(cutter, [Seat(*item) for item in counts.items()], [size])


def quickest(cutter: Cutter, ring: Ring, rest: Sequence[Host] = ()) -> tuple[Ring, Slices]:
    """The quickest ring found of the size of `ring`, which has room. `rest` runs the other layers, from the next on."""

    def ties(ring: Ring) -> tuple[int, int, int, Ring]:
        copies = sum(not cutter.hosts[seat.node].holds_model for seat in ring)
        nodes = [*(seat.node for seat in ring), *(host.id for host in rest)]
        crossings = sum(one != other for one, other in pairwise([*nodes, nodes[0]]))
        return copies, crossings, -sum(cutter.room_bytes[seat.node] for seat in ring), ring

    def links_ms(nodes: Iterable[str]) -> int:
        return hops_ms([*(cutter.hosts[node] for node in nodes), *rest])

    @functools.cache
    def rough(ring: Ring) -> tuple[object, ...]:
        time_ms = cutter.share(ring)[1] / 1e6 + links_ms(seat.node for seat in ring)
        return max(0, cutter.shortfall(ring)), round(time_ms, 3), ties(ring)

    def exact(found: tuple[Ring, Slices]) -> tuple[object, ...]:
        ring, slices = found
        time_ms = reading_ms(cutter.manifest, cutter.hosts, slices) + links_ms(part.node for part in slices)
        return round(time_ms, 3), ties(ring)

    if len(ring) == 1:
        rings: list[Ring] = [(Seat(node, ring[0].workers),) for node in cutter.hosts]
    else:
        rings = [ring, *(_improved(cutter, start, rough) for start in _starts(cutter, ring))]
    return min(((ring, slices) for ring in rings if (slices := cutter.cut(ring))), key=exact)


def _shortlist(cutter: Cutter, nodes: Iterable[str], near: str) -> list[str]:
    """The fastest of `nodes`, the roomiest, and those closest to `near`."""
    roomiest = sorted(nodes, key=lambda node: -cutter.room_bytes[node])
    fastest = sorted(roomiest, key=lambda node: -top_speed(cutter, node))
    closest = _closest(cutter, fastest, near)
    return list(dict.fromkeys(node for ranking in (fastest, roomiest, closest) for node in ranking[:SHORTLIST]))


def top_speed(cutter: Cutter, node: str) -> float:
    host = cutter.hosts[node]
    return max([host.resources.bytes_per_s, *(card.bytes_per_s for card in usable_cards(cutter.manifest, host))])


def _closest(cutter: Cutter, nodes: Iterable[str], near: str) -> list[str]:
    return sorted(nodes, key=lambda node: (node != near, hop_ms(cutter.hosts[near], cutter.hosts[node])))


def _starts(cutter: Cutter, ring: Ring) -> Iterator[Ring]:
    """`ring`, and the neighbours of several hosts: no change of a single host leads from one site to another."""
    workers = {seat.node: seat.workers for seat in ring}
    middles = _closest(cutter, (seat.node for seat in ring[1:-1]), ring[0].node)
    yield ring[0], *(Seat(node, workers[node]) for node in middles), ring[-1]
    roomiest = sorted(cutter.hosts, key=lambda node: -cutter.room_bytes[node])
    for anchor in _shortlist(cutter, roomiest, ring[0].node)[:SHORTLIST]:
        nodes = _closest(cutter, roomiest, anchor)
        yield tuple(Seat(node, seat.workers) for node, seat in zip(nodes, ring, strict=False))


def _improved(cutter: Cutter, ring: Ring, cost: Callable[[Ring], tuple[object, ...]]) -> Ring:
    """Makes the best single change, again and again while that helps."""
    left = MOST_CHANGES
    while changes := list(islice(_changes(cutter, ring), left)):
        left -= len(changes)
        before, ring = ring, min([ring, *changes], key=cost)
        if ring == before:
            break
    return ring


def _changes(cutter: Cutter, ring: Ring) -> Iterator[Ring]:
    for node in _shortlist(cutter, sorted(cutter.hosts.keys() - {seat.node for seat in ring}), ring[0].node):
        for index, seat in enumerate(ring):
            yield *ring[:index], Seat(node, seat.workers), *ring[index + 1 :]
    for index in range(1, len(ring)):
        yield ring[index:] + ring[:index]
    for start, last in combinations(range(len(ring)), 2):
        yield ring[:start] + ring[start : last + 1][::-1] + ring[last + 1 :]
