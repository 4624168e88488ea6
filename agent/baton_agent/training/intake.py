"""What is checked before a job is taken, and before any of its data moves."""

import secrets
import time
from collections.abc import Collection

from baton_agent.api.caller import ADMIN
from baton_agent.coordinator.census import OutOfReach, find_model, stores
from baton_agent.coordinator.listings import Listings
from baton_agent.coordinator.training import refuse_untrainable
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.models import names
from baton_agent.node.inventory import Model
from baton_agent.training.folder import ID_PREFIX
from baton_agent.training.limits import MAX_OPEN_JOBS, MAX_OPEN_JOBS_OF_A_KEY
from baton_agent.training.record import Job, JobError, Order


def new_job(owner: str, order: Order, base_name: str) -> Job:
    unique = secrets.token_hex(4)
    ending = f"-ft-{f'{order.suffix}-' if order.suffix else ''}{unique}"
    return Job(
        id=f"{ID_PREFIX}{time.time_ns():016x}{unique}",
        owner=owner,
        order=order.but(model=base_name),
        name=order.name or base_name[: names.LONGEST_NAME - len(ending)] + ending,
        created_s=int(time.time()),
    )


async def find_base(cluster: Cluster, caller: str, order: Order) -> Model:
    try:
        model = await find_model(cluster, order.model)
    except OutOfReach as error:
        # Only the operator is told what else the stores hold.
        words = str(error) if caller == ADMIN else f"No stored model is named {order.model!r}. Ask the operator."
        raise JobError("model_not_found", words, "model") from None
    try:
        refuse_untrainable(model)
    except BatonError as error:
        raise JobError("model_not_trainable", str(error), "model") from None
    options, manifest = order.options, model.manifest
    if (options.max_tokens or 0) > manifest.max_context_tokens:
        message = f"{model.name} holds at most {manifest.max_context_tokens:,} tokens. Give a lower --max-tokens."
        raise JobError("invalid_option", message)
    if (options.slices or 0) > (layer_count := len(manifest.cpu.layer_bytes)):
        raise JobError("invalid_option", f"{model.name} has only {layer_count} layers. Give fewer --slices.")
    return model


async def require_unused(cluster: Cluster, name: str) -> None:
    names.checked(name)
    stored = {each["name"].lower() for models in (await stores(cluster)).values() for each in models}
    if name.lower() in stored or Listings(cluster).replicas(name):
        raise JobError(
            "name_taken",
            f"There is already a model named {name}. Choose another --name, or delete it with `baton remove {name}`.",
        )


def require_unclaimed(name: str, others: Collection[Job]) -> None:
    """`others` have not ended."""
    for other in others:
        if other.name.lower() == name.lower():
            message = f"Another job is making {other.name}. Choose another --name, or run `baton jobs cancel {name}`."
            raise JobError("name_taken", message)


def require_room(job: Job, others: Collection[Job]) -> None:
    """In the queue, and for its name."""
    require_unclaimed(job.name, others)
    remedy = "that have not ended, which is its limit. Wait for one, or cancel one."
    if job.owner != ADMIN and sum(other.owner == job.owner for other in others) >= MAX_OPEN_JOBS_OF_A_KEY:
        raise JobError("too_many_jobs", f"This key has {MAX_OPEN_JOBS_OF_A_KEY} jobs {remedy}")
    if len(others) >= MAX_OPEN_JOBS:
        raise JobError("too_many_jobs", f"The cluster has {MAX_OPEN_JOBS} jobs {remedy}")
