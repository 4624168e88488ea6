"""What the coordinator tells the commands, as JSON. Scripts depend on these names."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Any

from baton_agent.coordinator.coordinator import Coordinator, Rollout
from baton_agent.coordinator.deployment import Blueprint, Deployment, Slice
from baton_agent.coordinator.estimate import SlicePlan
from baton_agent.coordinator.placement import Plan

type Report = dict[str, Any]

PROGRESS_EVERY_S = 0.25
# A worker that takes longer is shown with the figures that it last gave.
FRESH_PULSE_S = 0.5


def plan(blueprint: Blueprint) -> Report:
    return {
        "name": blueprint.model.name,
        **_capacity(blueprint.plan),
        "estimated_bytes": blueprint.plan.total.estimated_bytes,
        "slices": [_planned_slice(part) for part in blueprint.plan.slices],
        "notes": list(blueprint.plan.notes),
    }


async def status(coordinator: Coordinator, node: str, url: str) -> Report:
    deployments = await asyncio.gather(*(_deployment(deployment, node) for deployment in coordinator.deployed()))
    return {"url": url, "nodes": [{"name": node, "state": "alive"}], "deployments": deployments}


async def progress(rollout: Rollout) -> AsyncGenerator[Report]:
    """`waiting` while other deploys go first, then `plan`, `loaded` now and then, and last `ready` or `error`."""
    planned = False
    while not rollout.task.done():
        await asyncio.wait([rollout.task], timeout=PROGRESS_EVERY_S)
        if (deployment := rollout.deployment) and deployment.blueprint:
            if not planned:
                planned = True
                yield {"plan": plan(deployment.blueprint)}
            yield {"loaded": deployment.loaded_fraction}
        elif not rollout.task.done():
            yield {"waiting": True}
    error = rollout.withdrawn if rollout.task.cancelled() else rollout.task.result()
    yield {"error": error} if error else {"ready": rollout.name}


def _capacity(plan: Plan | None) -> Report:
    figures = (plan.context_tokens, plan.parallel, plan.cache_tokens) if plan else (None, None, None)
    return dict(zip(("context", "parallel", "cache_tokens"), figures, strict=True))


def _planned_slice(part: SlicePlan) -> Report:
    cards = zip(part.cards, part.card_layers, part.card_usage, strict=True)
    return {
        "layers": [part.first_layer, part.end_layer],
        **asdict(part.total),
        "estimated_bytes": part.estimated_bytes,
        "cards": [
            {"uuid": uuid, "layers": count, "estimated_bytes": use.estimated_bytes} for uuid, count, use in cards
        ],
    }


async def _deployment(deployment: Deployment, node: str) -> Report:
    slices = await asyncio.gather(*(_running_slice(part, node) for part in deployment.slices))
    return {
        "name": deployment.name,
        "state": deployment.phase.value,
        "reason": deployment.reason,
        **_capacity(deployment.blueprint.plan if deployment.blueprint else None),
        "slices": slices,
    }


async def _running_slice(part: Slice, node: str) -> Report:
    supervisor = part.supervisor
    if supervisor.worker:
        await supervisor.worker.pulse(FRESH_PULSE_S)
    worker = supervisor.worker
    return {
        "node": node,
        **_planned_slice(part.plan),
        "pid": worker.pid if worker else None,
        "compute": worker.compute if worker else None,
        "restarts": supervisor.restarts,
        "last_exit": supervisor.last_exit,
        "last_exit_at": supervisor.last_exit_at,
        "sequences": worker.last_pulse.sequences if worker else 0,
        "steps": worker.last_pulse.steps if worker else 0,
    }
