"""A node's part in `baton import NAME --from-cluster`: it gathers the files among the model's downloads."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import pydantic

from baton_agent.coordinator.census import no_such_model, stores
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.roster import Role
from baton_agent.models import names
from baton_agent.models.library import Library
from baton_agent.models.store import Store
from baton_agent.node.stock import as_entry, kept_models
from baton_agent.waiting import cancel_all

_REPORT_S = 0.5


class Wanted(pydantic.BaseModel, frozen=True):
    name: str
    content: str | None = None  # of the damaged model that this node's store has under that name


async def gather_model(
    cluster: Cluster, store: Store, library: Library, wanted: Wanted
) -> AsyncGenerator[dict[str, Any]]:
    """Its progress, and at last the model's entry with the `folder` of its files. The asker holds the model's lock."""
    if cluster.mesh.node.role is not Role.MEMBER:
        raise BatonError("A compute node is given only the layers that it runs. Run this on a member.")
    entry, report = await _choose(cluster, wanted), {"done": 0, "total": 0}
    folder = store.downloads(names.checked(wanted.name))
    gathering = asyncio.create_task(
        library.gather(
            entry["digest"], folder, cluster.present_others, lambda done, total: report.update(done=done, total=total)
        )
    )
    try:
        while not (await asyncio.wait([gathering], timeout=_REPORT_S))[0]:
            yield dict(report)
        yield entry | {"folder": str(gathering.result().absolute())}
    finally:
        await cancel_all([gathering])


async def _choose(cluster: Cluster, wanted: Wanted) -> dict[str, Any]:
    """As a deploy does: what the stores have under the name, or else the latest that there are copies of."""

    def is_wanted(entry: dict[str, Any]) -> bool:
        is_namesake = "digest" in entry and entry["name"].lower() == wanted.name.lower()
        return is_namesake and wanted.content in (None, entry["content"])

    held, kept = await asyncio.gather(stores(cluster), kept_models(cluster))
    stored = [each for entries in held.values() for each in entries if is_wanted(each)]
    if len({each["content"] for each in stored}) > 1:
        raise BatonError(
            f"The members' stores hold different models named {wanted.name}. Run `baton export` on the one whose "
            "model you mean, and import that file here."
        )
    copied = filter(is_wanted, (as_entry(each) for models in kept.values() for each in models))
    if not (entries := stored or sorted(copied, key=lambda each: -each["created"])):
        raise BatonError(no_such_model(cluster, wanted.name, held))
    return dict(min(entries, key=lambda each: bool(each["problem"])))
