"""What a job asks of the cluster's memory, and whether it would get that if its turn were now."""

import asyncio
import contextlib

from baton_agent.coordinator.census import Census, OutOfReach
from baton_agent.coordinator.listings import Listings
from baton_agent.coordinator.plan import DoesNotFit
from baton_agent.coordinator.training import TrainingOrder
from baton_agent.membership.driver import Cluster
from baton_agent.node.inventory import Model
from baton_agent.training import schedule
from baton_agent.training.record import Job, JobError
from baton_contract.training import MICRO_BATCH_TOKENS


def ring_order(job: Job, model: Model) -> TrainingOrder:
    """Until its data is checked, the least that it can need: examples shorter than a micro-batch save nothing."""
    options, recipe = job.order.options, job.recipe
    return TrainingOrder(
        job=job.id,
        model=model,
        rank=recipe.rank if recipe else schedule.rank_of(options),
        seed=options.seed,
        longest_example_tokens=(
            recipe.longest_tokens if recipe else min(MICRO_BATCH_TOKENS, model.manifest.max_context_tokens)
        ),
        slices=options.slices,
        on_compute_nodes=options.on_compute_nodes,
    )


async def require_memory(cluster: Cluster, job: Job, model: Model) -> None:
    """Beside the deployments. The jobs ahead will have freed theirs, and weights that are away may have come back."""
    desire = ring_order(job, model).desire()
    census = await Census.take(cluster, model.digest)
    beside = [other for other in Listings(cluster).others(desire.name) if not other.cargo.training]
    try:
        with contextlib.suppress(OutOfReach):
            await asyncio.to_thread(census.place, desire, beside)
    except DoesNotFit as error:
        if not census.silent:  # a node that was only slow to answer may have the room
            raise JobError("does_not_fit", str(error)) from None
