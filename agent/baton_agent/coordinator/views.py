"""Plans and deploys as the commands print them, as JSON. Scripts depend on these names."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from baton_agent.coordinator.estimate import SlicePlan
from baton_agent.coordinator.listings import Placement
from baton_agent.coordinator.plan import Plan
from baton_agent.coordinator.rollout import PROGRESS_EVERY_S, Rollout
from baton_agent.coordinator.spread import replicas_by_node
from baton_agent.replica_names import number_of

type View = dict[str, Any]
type Names = Callable[[str], str]  # a node's name, from its id


def plan(name: str, plans: Mapping[int, Plan], names: Names, notes: Sequence[str] = ()) -> View:
    """`plans` are by the replica's number."""
    words = (sentence for each in plans.values() for sentence in (*each.reasons, *each.notes))
    return {
        "name": name,
        "replicas": len(plans),
        **capacity(list(plans.values())),
        "estimated_bytes": sum(each.total.estimated_bytes for each in plans.values()),
        "slices": [planned_slice(part, number, names) for number, each in plans.items() for part in each.slices],
        "notes": [*_exposure(list(plans.values()), names), *dict.fromkeys(words), *notes],
    }


def placed(placements: Sequence[Placement], names: Names, notes: Sequence[str]) -> View:
    plans = {number_of(each.cargo.name): each.plan for each in placements}
    return plan(placements[0].cargo.deployment, plans, names, notes)


def _exposure(plans: Sequence[Plan], names: Names) -> Iterator[str]:
    ((node, count),) = replicas_by_node(plans).most_common(1)
    if count > 1:
        yield f"The loss of {names(node)} would take {count} of the {len(plans)} replicas."
    elif len(plans) > 1:
        yield "No two replicas share a node."


def capacity(plans: Sequence[Plan]) -> View:
    """What every replica has, at least."""
    return {
        "context": min((each.context_tokens for each in plans), default=None),
        "parallel": min((each.parallel for each in plans), default=None),
        "cache_tokens": min((each.cache_tokens for each in plans), default=None),
        "cache_type": next((each.cache_type for each in plans), None),
    }


def planned_slice(part: SlicePlan, replica: int, names: Names) -> View:
    cards = zip(part.cards, part.card_layers, part.card_usage, strict=True)
    return {
        "replica": replica,
        "node": names(part.node),
        "layers": [part.first_layer, part.end_layer],
        **asdict(part.total),
        "estimated_bytes": part.estimated_bytes,
        "cards": [
            {"uuid": uuid, "layers": count, "estimated_bytes": use.estimated_bytes} for uuid, count, use in cards
        ],
    }


async def progress(rollout: Rollout, names: Names) -> AsyncGenerator[View]:
    """`waiting` while other deploys go first, then `plan`, `copied` and `loaded` now and then, and last `ready` or
    `error`. An error that is `withdrawn` was someone's choice.
    """
    planned = False
    while not rollout.task.done():
        await asyncio.wait([rollout.task], timeout=PROGRESS_EVERY_S)
        if rollout.placements:
            if not planned:
                planned = True
                yield {"plan": placed(rollout.placements, names, rollout.notes)}
            copied_bytes = sum(part.copied_bytes for part in rollout.slices)
            if copied_bytes < (copy_bytes := sum(part.copy_bytes for part in rollout.slices)):
                yield {"copied": copied_bytes, "of": copy_bytes}
            else:
                yield {"loaded": sum(part.loaded_fraction for part in rollout.slices) / max(1, len(rollout.slices))}
        elif not rollout.task.done():
            yield {"waiting": True}
    if rollout.task.cancelled():
        yield {"error": rollout.withdrawn, "withdrawn": True}
    elif error := rollout.task.result():
        yield {"error": error}
    else:
        yield {"ready": rollout.name}
