"""What the coordinator publishes about each deployment. Every node acts on it, whether or not the coordinator is up."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Literal

from baton_agent.coordinator.estimate import Capacity, SlicePlan
from baton_agent.coordinator.plan import Plan, Wishes, with_layer_bytes
from baton_agent.diagnostics import events
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.membership.names import Entry
from baton_agent.mesh.roster import Record
from baton_agent.replica_names import belongs_to, deployment_of, number_of

_PREFIX = "deployment/1/"  # with the version of these records
# Begins the name of a job's listing. No model's name can.
TRAINING = "training@"


@dataclass(frozen=True)
class Draft:
    """A small model that the first slice guesses with."""

    name: str
    digest: str
    layer_count: int
    max_context_tokens: int


@dataclass(frozen=True)
class Training:
    """What makes a ring's workers train for a job, and not serve."""

    job: str
    rank: int  # zero trains all weights
    seed: int
    on_compute_nodes: bool


@dataclass(frozen=True)
class Adapter:
    """It is no part of a slice's task, so its base's workers take it up and drop it as they run."""

    name: str
    deploy: str  # tells one deploy from the next, which tries again where the first failed
    digest: str
    content: str  # its id in the workers, so that one retrained under its old name is another adapter
    created: int
    base: str  # the deployment that it runs on
    base_content: str
    layer_bytes: tuple[int, ...]


@dataclass(frozen=True)
class Cargo:
    """The model that a deploy chose. It stays the same when the slices are placed again."""

    name: str  # the listing's
    deploy: str  # tells one deploy from the next, so that they share no worker
    wishes: Wishes
    digest: str
    content: str  # names the files alone, so it outlasts an upgrade that cuts them into other pieces
    format: int
    created: int
    draft: Draft | None = None
    training: Training | None = None

    @property
    def deployment(self) -> str:
        return deployment_of(self.name)


@dataclass(frozen=True)
class SliceTask:
    """A slice for a node to run. Its worker lives for as long as an equal task is published."""

    cargo: Cargo
    capacity: Capacity
    layer_count: int
    part: SlicePlan

    @property
    def is_first(self) -> bool:
        return self.part.first_layer == 0


class Placement(Record):
    id: str
    cargo: Cargo
    plan: Plan
    rebuilt: str | None = None  # when and why it replaced an earlier placement

    @property
    def entry(self) -> str:
        return self.plan.slices[0].node

    @property
    def tasks(self) -> list[SliceTask]:
        slices = self.plan.slices
        return [SliceTask(self.cargo, self.plan.capacity, slices[-1].end_layer, part) for part in slices]


class Trouble(Record):
    reason: str
    temporary: bool  # whether the deployment returns by itself once the cause has gone


class Wait(Record):
    """For a node that may be only rebooting. Requests pause meanwhile."""

    until: str  # in ISO 8601
    reason: str


class Listing(Record):
    """Of one replica, an adapter or a job."""

    name: str
    current: Placement | None = None  # takes the requests
    next: Placement | None = None  # is being deployed
    trouble: Trouble | None = None
    wait: Wait | None = None
    has_answered: bool = False
    base: str | None = None  # the model that a job trains, or the deployment that an adapter runs on
    # An adapter's listing has these in place of placements.
    adapter: Adapter | None = None
    next_adapter: Adapter | None = None

    @property
    def adapters(self) -> list[Adapter]:
        return [adapter for adapter in (self.adapter, self.next_adapter) if adapter]

    @property
    def job(self) -> str | None:
        return self.name.removeprefix(TRAINING) if self.name.startswith(TRAINING) else None

    @property
    def kind(self) -> Literal["model", "adapter", "training"]:
        return "training" if self.job else "adapter" if self.base else "model"

    @property
    def placements(self) -> list[Placement]:
        return [placement for placement in (self.current, self.next) if placement]


class Listings:
    """The deployments in the table of names."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def all(self) -> dict[str, Listing]:
        return read_listings(self._cluster.names.values())

    def get(self, name: str) -> Listing | None:
        entry = self._cluster.names.get(_PREFIX + name.lower())
        return _parse(entry.value) if entry and entry.value else None

    def deployments(self) -> dict[str, list[Listing]]:
        """Each one's replicas, in order, by its name in lower case. An adapter or a job has one listing."""
        found: dict[str, list[Listing]] = {}
        for name, listing in self.all().items():
            # A replica is spelled as in the store that supplied it, and two members' stores may differ in case.
            found.setdefault(deployment_of(name).lower(), []).append(listing)
        return {key: _in_order(listings) for key, listings in found.items()}

    def replicas(self, deployment: str) -> list[Listing]:
        return _in_order(listing for name, listing in self.all().items() if belongs_to(name, deployment))

    def placements(self) -> dict[str, Placement]:
        return {placement.id: placement for listing in self.all().values() for placement in listing.placements}

    def others(self, name: str) -> list[Placement]:
        """The placements of every deployment but this one, with all the memory that they are promised."""
        return [self.promised(each) for each in self.placements().values() if not belongs_to(each.cargo.name, name)]

    def adapters(self, base: str, content: str) -> list[Adapter]:
        return adapters_of(base, content, self.all())

    def promised(self, placement: Placement) -> Placement:
        return with_adapters(placement, self.adapters(placement.cargo.name, placement.cargo.content))

    def put(self, listing: Listing) -> None:
        known = {each.id for each in before.placements} if (before := self.get(listing.name)) else set()
        for placement in (each for each in listing.placements if each.id not in known):
            slices = tuple(
                events.PlacedSlice(part.node, part.first_layer, part.end_layer, part.estimated_bytes)
                for part in placement.plan.slices
            )
            self._cluster.journal.record(events.Placed(listing.name, placement.id, slices, placement.rebuilt))
        self._cluster.publish(_PREFIX + listing.name.lower(), listing.encode())

    def delete(self, name: str) -> None:
        self._cluster.publish(_PREFIX + name.lower(), None)


def _in_order(replicas: Iterable[Listing]) -> list[Listing]:
    return sorted(replicas, key=lambda listing: number_of(listing.name))


def read_listings(entries: Iterable[Entry]) -> dict[str, Listing]:
    listings = (_parse(entry.value) for entry in entries if entry.key.startswith(_PREFIX) and entry.value)
    return {listing.name: listing for listing in listings}


def adapters_of(base: str, content: str, listings: Mapping[str, Listing]) -> list[Adapter]:
    """`base` may be a replica's name, since every replica holds them all."""
    listed = (adapter for listing in listings.values() for adapter in listing.adapters)
    return [adapter for adapter in listed if belongs_to(base, adapter.base) and adapter.base_content == content]


def adapter_bytes(adapters: Iterable[Adapter]) -> list[int]:
    """For each layer. A worker holds equal adapters once."""
    distinct = {adapter.content: adapter.layer_bytes for adapter in adapters}
    return [sum(sizes) for sizes in zip_longest(*distinct.values(), fillvalue=0)]


def with_adapters(placement: Placement, adapters: Iterable[Adapter]) -> Placement:
    """For counting memory, and never for publishing: its slices are no longer those that run."""
    sizes = adapter_bytes(adapters)
    return placement.but(plan=with_layer_bytes(placement.plan, sizes)) if sizes else placement


def refuse_if_relied_on(name: str, listings: Mapping[str, Listing]) -> None:
    """For a model that is about to be removed."""
    for listing in listings.values():
        if listing.job and (listing.base or "").lower() == name.lower():
            raise BatonError(f"The job {listing.job} is training {name}. {_stop_job(listing.job)}")
        if any(each.cargo.draft and each.cargo.draft.name.lower() == name.lower() for each in listing.placements):
            user = deployment_of(listing.name)
            raise BatonError(f"{name} is the draft of {user}. Deploy that without --draft, or undeploy it.")


def refuse_if_job(name: str) -> None:
    if name.lower().startswith(TRAINING):
        raise BatonError(f"{name} is a fine-tuning job, and not a deployment. {_stop_job(name[len(TRAINING) :])}")


def _stop_job(job: str) -> str:
    return f"Wait for it to end, or run `baton jobs cancel {job}`."


@lru_cache(maxsize=256)
def _parse(value: bytes) -> Listing:
    return Listing.model_validate_json(value)
