"""Fills the gaps that lost slices leave in a plan, moving as few of the others as it can."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, product

from baton_agent.coordinator import awaiting
from baton_agent.coordinator.cuts import Cutter, Seat, Slices
from baton_agent.coordinator.estimate import SlicePlan
from baton_agent.coordinator.plan import Host, Plan, fits, remaining
from baton_agent.coordinator.rings import quickest, smallest_ring
from baton_contract.worker_pb2 import Manifest

# How many slices on each side of a gap may move before a fresh plan is the better try.
MOST_NEIGHBOURS = 4


def patched(manifest: Manifest, hosts: Mapping[str, Host], plan: Plan, lost: Collection[int]) -> Slices | None:
    """Slices of the plan's capacity that include at least one of its own, or None."""
    kept = _able_to_stay(hosts, plan, lost)
    gone = set(range(len(plan.slices))) - kept
    choices = (
        frozenset(kept - {index + step for index in gone for step in range(-before, after + 1)})
        for before, after in product(range(MOST_NEIGHBOURS + 1), repeat=2)
    )
    for staying in sorted(dict.fromkeys(choices), key=len, reverse=True):
        if staying and (slices := _filled(manifest, hosts, plan, staying)):
            return slices
    return None


def _able_to_stay(hosts: Mapping[str, Host], plan: Plan, lost: Collection[int]) -> set[int]:
    kept: set[int] = set()
    for index, part in enumerate(plan.slices):
        beside = [plan.slices[other] for other in kept if plan.slices[other].node == part.node]
        if index not in lost and part.node in hosts and fits([*beside, part], hosts[part.node].resources):
            kept.add(index)
    return kept


def _filled(manifest: Manifest, hosts: Mapping[str, Host], plan: Plan, staying: Collection[int]) -> Slices | None:
    slices = [plan.slices[index] for index in staying]
    runs = [list(run) for stays, run in groupby(plan.slices, key=slices.__contains__) if not stays]
    # The first gap is the hardest to fill, since only a member can. After it, the longest is.
    gaps = [range(run[0].first_layer, run[-1].end_layer) for run in runs]
    for gap in sorted(gaps, key=lambda gap: (gap.start > 0, -len(gap))):
        if (filling := _filling(manifest, hosts, plan, gap, slices)) is None:
            return None
        slices += filling
    return tuple(sorted(slices, key=lambda part: part.first_layer))


def _filling(
    manifest: Manifest, hosts: Mapping[str, Host], plan: Plan, gap: range, placed: Sequence[SlicePlan]
) -> Slices | None:
    onwards = sorted(placed, key=lambda part: (part.first_layer < gap.start, part.first_layer))
    busy = {part.node for part in placed}
    spare = [
        replace(host, resources=remaining(host.resources, (part for part in placed if part.node == host.id)))
        for host in hosts.values()
    ]
    holders = [host for host in spare if host.holds_model or host.held_layers.issuperset(gap)]
    gap_bytes = sum(part.total.weights_bytes for part in plan.slices if part.first_layer in gap)
    # Those that have the layers come first only if that saves a copy which would keep requests waiting.
    is_slow = awaiting.wait_s(gap_bytes / awaiting.USUAL_BYTES_PER_S) > 0
    choices = []
    for group in [holders, spare] if is_slow else [spare]:
        # A card is far quicker than a CPU, even beside another slice. Otherwise an idle node is best.
        for some in (_with_room_on_cards(manifest, plan, gap, group), group):
            choices += [[host for host in some if host.id not in busy], some]
    for candidates in filter(None, choices):
        cutter = Cutter(manifest, plan.capacity, candidates, gap)
        if ring := smallest_ring(cutter, None):
            return quickest(cutter, ring, [hosts[part.node] for part in onwards])[1]
    return None


def _with_room_on_cards(manifest: Manifest, plan: Plan, gap: range, hosts: Sequence[Host]) -> list[Host]:
    cutter = Cutter(manifest, plan.capacity, hosts, gap)
    return [host for host in hosts if cutter.most(Seat(host.id, None), gap, on_cards=True) == len(gap)]
