"""What the nodes tell each other of the weights on their disks, and what one node concludes from that."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from baton_agent.coordinator import awaiting, spares
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.listings import Listing, adapters_of
from baton_agent.coordinator.spares import COPIES, Spread
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.calls import WORKING_NODES, Call
from baton_agent.models.catalogue import ADAPTER_LAYERS
from baton_agent.models.library import Share
from baton_agent.models.summary import describe
from baton_agent.node.inventory import Model
from baton_agent.replica_names import deployment_of

ANSWER_S = 2.0
AFTER_DEATH_S = 30.0
"""No request waits for a spare, so even a small one is not made for a node that its service manager is restarting."""


@dataclass(frozen=True)
class Origin:
    """The stored model that a copy was made from."""

    name: str
    content: str
    created: int


@dataclass(frozen=True)
class Stock:
    """One node's word on the models that it was asked about, by their digests."""

    shares: dict[str, Share]
    outlook: str  # equal on nodes that have the same release, coordinator and listings
    room_bytes: int = 0  # for further spares
    wanted: frozenset[str] = frozenset()  # by a deployment or a job, as far as it knows
    labelled: frozenset[str] = frozenset()
    supplied: frozenset[str] = frozenset()  # its store has these intact, or has a later model under their name
    is_copying: bool = False  # to or from it, for a slice
    problem: str | None = None  # why its last spare could not be made


STOCK: Call[dict[str, Origin | None], Stock] = Call("stock", dict[str, Origin | None], Stock, WORKING_NODES)
KEPT: Call[None, list[Model]] = Call("stock/kept", None, list[Model])


async def kept_models(cluster: Cluster) -> dict[str, list[Model]]:
    """By member, the models that it has labelled copies of."""
    return await KEPT.poll(cluster.mesh, cluster.present_members(), None, ANSWER_S)


async def kept_model(cluster: Cluster, name: str) -> Model | None:
    """The latest model of this name that there are copies of, for when no store has it."""
    models = (each for kept in (await kept_models(cluster)).values() for each in kept)
    return max((each for each in models if each.name.lower() == name.lower()), key=lambda m: m.created, default=None)


def as_entry(model: Model) -> dict[str, Any]:
    """As a store lists its models."""
    facts = model.model_dump(include={"name", "size_bytes", "created", "digest", "content"})
    return facts | describe(model.manifest, model.base) | {"problem": None}


@dataclass
class Use:
    """What the deployments want of one model."""

    name: str
    deployments: set[str] = field(default_factory=set)  # in lower case
    running: dict[str, set[int]] = field(default_factory=dict)  # by node
    drafting: set[str] = field(default_factory=set)  # the nodes that run all of it as a draft, if they could get it


def uses(listings: Mapping[str, Listing], desires: Iterable[Desire]) -> dict[str, Use]:
    """By digest. A deployment that has no pipeline for now has no digest in its listing, but has one in its desire."""
    found: dict[str, Use] = {}

    def use(digest: str, name: str, user: str) -> Use:
        found.setdefault(digest, Use(name)).deployments.add(deployment_of(user).lower())
        return found[digest]

    for desire in (each for each in desires if not each.training):
        for model in filter(None, (desire.model, desire.draft)):
            use(model.digest, model.name, desire.name)
    for listing in (each for each in listings.values() if not each.job):
        for adapter in listing.adapters:
            use(adapter.digest, adapter.name, listing.name)
        for placement in listing.placements:
            cargo = placement.cargo
            for part in placement.plan.slices:
                use(cargo.digest, cargo.deployment, cargo.name).running.setdefault(part.node, set()).update(part.layers)
                for adapter in adapters_of(cargo.name, cargo.content, listings):
                    use(adapter.digest, adapter.name, adapter.name).running[part.node] = set(ADAPTER_LAYERS)
            if cargo.draft:
                use(cargo.draft.digest, cargo.draft.name, cargo.name).drafting.add(placement.entry)
    return found


type Cause = Literal["copying", "waiting", "disk", "failing", "alone", "lost"]


@dataclass(frozen=True)
class Shortfall:
    """Layers that fewer than two members hold. With no layers, it is of a whole model."""

    layers: tuple[int, ...]
    holders: tuple[str, ...]
    cause: Cause
    nodes: tuple[str, ...]  # those that the cause is about


@dataclass(frozen=True)
class Picture:
    """The cluster's weights, as one node saw them at one moment."""

    node: str
    uses: Mapping[str, Use]
    stocks: Mapping[str, Stock]  # its own among them
    members: tuple[str, ...]  # those that answered. Only their word counts, and only their copies
    missing: Mapping[str, float]  # the other members, and for how many seconds each has given no answer
    known_s: Mapping[str, float]  # by digest, for how long this node has known it to be deployed
    dead: Set[str]  # the nodes that went without a word. Any other that is missing is stopped, starting or busy
    bytes_per_s: float

    @cached_property
    def spreads(self) -> dict[str, Spread]:
        """Of the deployed models that some member has a part of."""
        return {spread.digest: spread for digest in self.uses if (spread := self._spread(digest))}

    @cached_property
    def allotted(self) -> dict[str, dict[str, set[int]]]:
        return spares.allot(self.spreads.values(), {node: self.stocks[node].room_bytes for node in self.members})

    @property
    def is_agreed(self) -> bool:
        return len({self.stocks[node].outlook for node in (self.node, *self.members)}) == 1

    def to_fetch(self, digest: str) -> dict[str, set[int]]:
        """By member, the spares that it has yet to make."""
        held = self.spreads[digest].held
        lacking = {node: layers - held.get(node, set()) for node, layers in self.allotted[digest].items()}
        return {node: layers for node, layers in lacking.items() if layers}

    def awaited(self, digest: str) -> dict[str, float]:
        """The members that may soon be back with their copies, and for how many more seconds none is made for them."""
        spread = self.spreads[digest]
        sizes = (spread.cost_bytes(new, spread.held.get(node, set())) for node, new in self.to_fetch(digest).items())
        after_death_s = max(AFTER_DEATH_S, awaiting.wait_s(max(sizes, default=0) / self.bytes_per_s))
        remaining_s = {
            node: (after_death_s if node in self.dead else awaiting.REBOOT_S) - missing_s
            for node, missing_s in self.missing.items()
            if missing_s <= self.known_s[digest]  # one that went before the deploy has nothing of it
        }
        return {node: seconds for node, seconds in remaining_s.items() if seconds > 0}

    def dispensable(self, digest: str, layer_count: int, copies: int) -> set[int]:
        """The layers of this node's copy that could go, and leave a deployed model this many on other members."""
        everything, stocks = set(range(layer_count)), [self.stocks[node] for node in self.members]
        own = self.stocks[self.node].shares.get(digest)
        if own and own.is_stored:
            return everything if own.is_intact else set()
        if spread := self.spreads.get(digest):
            sure = [node for node in self.members if (share := self.stocks[node].shares.get(digest)) and share.is_sure]
            return spares.backed_up(spread, self.node, sure, copies)
        if digest in self.uses or any(digest in stock.wanted for stock in stocks):
            return set()
        # Copies may be all that is left of a model. Then only `baton remove` deletes them.
        is_forgotten = not self.missing and not any(digest in stock.labelled for stock in stocks)
        return everything if is_forgotten or any(digest in stock.supplied for stock in stocks) else set()

    def unused(self, digest: str, layer_count: int) -> set[int]:
        allotted = self.allotted.get(digest, {}).get(self.node, set())
        return self.dispensable(digest, layer_count, COPIES) - allotted

    def shortfalls(self, digest: str) -> Iterator[Shortfall]:
        if (spread := self.spreads.get(digest)) is None:
            yield Shortfall((), (), "lost", ())
            return
        awaited = tuple(self.awaited(digest))
        for holders, layers in spares.short(spread, self.members).items():
            causes: dict[tuple[Cause, tuple[str, ...]], list[int]] = {}
            for layer in layers:
                causes.setdefault(self._cause(spread, layer, awaited), []).append(layer)
            yield from (Shortfall(tuple(own), holders, *cause) for cause, own in causes.items())

    def _cause(self, spread: Spread, layer: int, awaited: tuple[str, ...]) -> tuple[Cause, tuple[str, ...]]:
        others = tuple(node for node in self.members if layer not in spread.held.get(node, ()))
        allotted = self.allotted[spread.digest]
        if not spread.holders(layer, spread.held):
            return "lost", ()
        if awaited and others:
            return "waiting", awaited
        if getting := tuple(n for n in others if layer in {*allotted.get(n, ()), *spread.running.get(n, ())}):
            return "copying", getting
        if failing := tuple(node for node in others if self.stocks[node].problem or node in spread.fixed):
            return "failing", failing
        return ("disk", others) if others else ("alone", ())

    def _spread(self, digest: str) -> Spread | None:
        shares = {node: stock.shares[digest] for node, stock in self.stocks.items() if digest in stock.shares}
        if (sizes := next((shares[node] for node in self.members if node in shares), None)) is None:
            return None
        use, held = self.uses[digest], {node: share.layers for node, share in shares.items()}
        running = {node: use.running.get(node, set()) for node in self.stocks}
        running |= {node: running[node] | held[node] for node in use.drafting & held.keys()}
        fixed = {node for node, share in shares.items() if share.is_stored}
        running |= {node: running[node] & held[node] for node in fixed}
        return Spread(digest, sizes.common_bytes, sizes.layer_bytes, held, running, fixed)
