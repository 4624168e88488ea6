"""What the planner is given, and what it gives back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from baton_agent.cache_type import CacheType
from baton_agent.coordinator.estimate import Capacity, SlicePlan, Usage
from baton_agent.errors import BatonError
from baton_agent.node.resources import Resources


@dataclass(frozen=True)
class Host:
    id: str
    name: str
    resources: Resources
    may_enter: bool  # False for a compute node, which never runs the first slice.
    round_trips_s: Mapping[str, float]  # By peer id. Any may be missing.
    holds_model: bool = False
    held_layers: frozenset[int] = frozenset()  # Those that it has copies of, if it does not hold the whole.


@dataclass(frozen=True)
class Wishes:
    """None leaves the choice to the planner."""

    slices: int | None = None
    context: int | None = None
    parallel: int | None = None
    draft: str | None = None  # a stored model's name
    speculation: bool = True
    cache: CacheType | None = None


@dataclass(frozen=True)
class Plan:
    context_tokens: int
    parallel: int
    cache_tokens: int
    slices: tuple[SlicePlan, ...]
    notes: tuple[str, ...] = ()  # Sentences for the operator, where memory forced a choice.
    reasons: tuple[str, ...] = ()  # Sentences on the choice of nodes. Empty on a cluster of one.
    cache_type: CacheType | None = None  # Of a GGUF that makes text.

    @property
    def capacity(self) -> Capacity:
        return Capacity(self.context_tokens, self.parallel, self.cache_tokens)

    @property
    def nodes(self) -> tuple[str, ...]:
        """The hosts' ids, each once, in the order of the ring."""
        return tuple(dict.fromkeys(part.node for part in self.slices))

    @property
    def lanes(self) -> int:
        """How many slices can compute at once. Those that share cores or a card would only slow each other."""
        return len({(part.node, part.cards) for part in self.slices})

    @property
    def host(self) -> Usage:
        return sum((part.host for part in self.slices), Usage())

    @property
    def total(self) -> Usage:
        return sum((part.total for part in self.slices), Usage())

    @property
    def cpu_layers(self) -> int:
        return sum(part.cpu_layers for part in self.slices)

    def card_bytes(self, uuid: str) -> int:
        return sum(part.card_bytes(uuid) for part in self.slices)

    def on(self, node: str) -> tuple[SlicePlan, ...]:
        return tuple(part for part in self.slices if part.node == node)


class DoesNotFit(BatonError):
    """Each of `alternatives` fits as things are.

    The wishes would fit with `needed_bytes` of host memory: on a lone host, or else on one further member.
    """

    def __init__(self, message: str, needed_bytes: int, alternatives: Sequence[Wishes]) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
        self.alternatives = alternatives


def with_layer_bytes(plan: Plan, layer_bytes: Sequence[int]) -> Plan:
    """With this much more in the weights of each layer, for slices that are each on one device."""

    def heavier(part: SlicePlan) -> SlicePlan:
        more = Usage(weights_bytes=sum(layer_bytes[part.first_layer : part.end_layer]))
        if part.cards:
            return replace(part, card_usage=(part.card_usage[0] + more, *part.card_usage[1:]))
        return replace(part, host=part.host + more)

    return replace(plan, slices=tuple(map(heavier, plan.slices)))


def remaining(resources: Resources, slices: Iterable[SlicePlan]) -> Resources:
    """What is left of one host's `resources` once `slices`, which all run there, have all that they may use."""
    for part in slices:
        cards = (replace(c, free_bytes=max(0, c.free_bytes - part.card_bytes(c.uuid))) for c in resources.cards)
        memory_bytes = max(0, resources.memory_bytes - part.host.estimated_bytes)
        resources = replace(resources, memory_bytes=memory_bytes, cards=tuple(cards))
    return resources


def fits(slices: Iterable[SlicePlan], resources: Resources) -> bool:
    """Whether one host can run all of `slices`. It cannot if it lacks one of their cards."""
    parts = list(slices)
    free = {card.uuid: card.free_bytes for card in resources.cards}
    used = {uuid for part in parts for uuid in part.cards}
    on_cards = all(sum(part.card_bytes(uuid) for part in parts) <= free.get(uuid, -1) for uuid in used)
    return on_cards and sum(part.host.estimated_bytes for part in parts) <= resources.memory_bytes
