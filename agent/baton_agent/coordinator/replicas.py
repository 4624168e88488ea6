"""What a deploy does to a deployment's replicas: which stay, which go, and in what order the rest change. Pure."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from baton_agent.coordinator.census import Census
from baton_agent.coordinator.listings import Listing, Placement
from baton_agent.coordinator.plan import Plan
from baton_agent.coordinator.spread import replicas_by_node
from baton_agent.errors import BatonError
from baton_agent.replica_names import MOST_REPLICAS, deployment_of, number_of


@dataclass(frozen=True)
class Change:
    staying: Sequence[Placement]
    new: Sequence[Placement]  # each replaces the one of its name, if there is one
    leaving: Sequence[Listing]

    @property
    def placements(self) -> list[Placement]:
        return sorted([*self.staying, *self.new], key=lambda each: number_of(each.cargo.name))


def count_of(asked: int | None, present: int) -> int:
    if asked is not None and not 1 <= asked <= MOST_REPLICAS:
        raise BatonError(f"--replicas {asked} is not possible. Give a number from 1 to {MOST_REPLICAS}.")
    return asked or present or 1


def refuse_if_replica(name: str) -> None:
    if (deployment := deployment_of(name)) != name:
        raise BatonError(
            f"{name} is not a deployment. `baton deploy {deployment} --replicas N` sets how many replicas run."
        )


def worth_keeping(listings: Sequence[Listing], count: int, well: Collection[str]) -> list[Listing]:
    """Those that are `well` come first, and of them those that share no node."""
    kept: list[Listing] = []

    def drawbacks(listing: Listing) -> tuple[bool, int, bool]:
        loads, current = replicas_by_node(each.current.plan for each in kept if each.current), listing.current
        shared = max(loads[node] for node in current.plan.nodes) if current else len(kept)
        return listing.name not in well, shared, not current or bool(current.rebuilt)

    for _ in listings[:count]:
        kept.append(min((each for each in listings if each not in kept), key=drawbacks))
    return [each for each in listings if each in kept]


def numbered(plans: Sequence[Plan], replaced: Sequence[Listing], taken: Collection[int]) -> dict[int, Plan]:
    """A replica is replaced by the plan that is most on its own nodes, which can then have its memory."""
    left, found = list(plans), {}
    for listing in replaced:
        nodes = set(listing.current.plan.nodes if listing.current else ())
        shared = [len(nodes.intersection(plan.nodes)) for plan in left]
        found[number_of(listing.name)] = left.pop(shared.index(max(shared)))
    return found | dict(zip((number for number in itertools.count(1) if number not in taken), left, strict=False))


def batches(census: Census, new: Sequence[Placement], listed: Sequence[Placement]) -> list[Sequence[Placement]]:
    """All at once if they fit beside what is `listed`. Or else one by one, so that some replica always answers.

    Other weights come all at once even so, since a failure halfway would leave two models under one name.
    """
    if census.has_room([each.plan for each in new], listed):
        return [new]
    for placement in new:
        old = [each for each in listed if each.cargo.name.lower() == placement.cargo.name.lower()]
        listed = [each for each in listed if each not in old]
        if not census.has_room([placement.plan], listed) or any(
            o.cargo.content != placement.cargo.content for o in old
        ):
            return [new]
        listed = [*listed, placement]
    return [[placement] for placement in new]
