"""Plans and deploys as the commands print them, as JSON. Scripts depend on these names."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import asdict
from typing import Any

from baton_agent.coordinator.estimate import SlicePlan
from baton_agent.coordinator.plan import Plan
from baton_agent.coordinator.rollout import PROGRESS_EVERY_S, Rollout

type View = dict[str, Any]
type Names = Callable[[str], str]  # a node's name, from its id


def plan(name: str, plan: Plan, names: Names) -> View:
    return {
        "name": name,
        **capacity(plan),
        "estimated_bytes": plan.total.estimated_bytes,
        "slices": [planned_slice(part, names) for part in plan.slices],
        "notes": [*plan.reasons, *plan.notes],
    }


def capacity(plan: Plan | None) -> View:
    figures = (plan.context_tokens, plan.parallel, plan.cache_tokens) if plan else (None, None, None)
    return dict(zip(("context", "parallel", "cache_tokens"), figures, strict=True))


def planned_slice(part: SlicePlan, names: Names) -> View:
    cards = zip(part.cards, part.card_layers, part.card_usage, strict=True)
    return {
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
        if placement := rollout.placement:
            if not planned:
                planned = True
                view = plan(placement.cargo.name, placement.plan, names)
                yield {"plan": view | {"notes": [*view["notes"], *rollout.notes]}}
            copied_bytes = sum(part.copied_bytes for part in rollout.slices)
            if copied_bytes < (copy_bytes := sum(part.copy_bytes for part in rollout.slices)):
                yield {"copied": copied_bytes, "of": copy_bytes}
            else:
                yield {"loaded": sum(part.loaded_fraction for part in rollout.slices) / len(placement.plan.slices)}
        elif not rollout.task.done():
            yield {"waiting": True}
    if rollout.task.cancelled():
        yield {"error": rollout.withdrawn, "withdrawn": True}
    elif error := rollout.task.result():
        yield {"error": error}
    else:
        yield {"ready": rollout.name}
