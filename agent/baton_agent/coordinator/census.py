"""Asks the nodes what they have, and puts that to the planner."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from baton_agent.coordinator import balance, disks, spread
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.estimate import SlicePlan
from baton_agent.coordinator.listings import Adapter, Placement, adapter_bytes
from baton_agent.coordinator.plan import DoesNotFit, Host, Plan, Wishes, fits, remaining, with_layer_bytes
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.roster import Node, Role
from baton_agent.models.catalogue import unobtainable
from baton_agent.node.cards import without_unusable
from baton_agent.node.inventory import DESCRIBE, LIST, Model
from baton_agent.node.reports import ANSWER_S, SURVEY, Survey
from baton_agent.node.resources import Resources
from baton_agent.node.slices import contract_mismatch
from baton_agent.node.stock import kept_model
from baton_agent.replica_names import belongs_to, deployment_of
from baton_agent.sizes import format_bytes
from baton_contract.worker_pb2 import CONTRACT_VERSION

_CRAMPED = "is given no new layers, because its disk has"


class OutOfReach(BatonError):
    """What is needed is on a node that is not there."""


async def stores(cluster: Cluster) -> dict[str, list[dict[str, Any]]]:
    """Each member's models, this node's first. A compute node is not trusted to supply one."""
    answers = await LIST.poll(cluster.mesh, cluster.present_members(), None, ANSWER_S)
    return {node: answers[node] for node in sorted(answers, key=lambda node: (node != cluster.id, node))}


async def find_models(
    cluster: Cluster, name: str, wishes: Wishes, known: Desire | None, *, afresh: bool = False
) -> Desire:
    """`known` is what is deployed under that name, which can go on from copies when its store is out of reach.

    `afresh` lets it give way to a model that has replaced it in every store.
    """
    model = await find_model(cluster, name, known.model if known else None, afresh=afresh)
    known_draft = known.draft if known and known.wishes.draft == wishes.draft else None
    draft = await find_model(cluster, wishes.draft, known_draft) if wishes.draft else None
    return Desire(wishes=wishes, model=model, draft=draft)


async def find_model(cluster: Cluster, name: str, known: Model | None = None, *, afresh: bool = False) -> Model:
    held = await stores(cluster)
    holders = {node: each for node, models in held.items() for each in models if each["name"].lower() == name.lower()}
    if known:
        same = {node: each for node, each in holders.items() if each.get("content", known.content) == known.content}
        if not same and not (afresh and holders and not unasked(cluster, held)):
            return known
        holders = same or holders
    if len({each["content"] for each in holders.values() if "content" in each}) > 1:
        raise BatonError(
            f"{' and '.join(map(cluster.name, holders))} hold different models named {name}. "
            "Import the one that you mean under another --name."
        )
    if not holders:
        if kept := await kept_model(cluster, name):
            return kept
        raise OutOfReach(no_such_model(cluster, name, held))
    holder = min(holders, key=lambda node: bool(holders[node]["problem"]))
    try:
        return await DESCRIBE.ask(cluster.mesh, holder, name)
    except BatonError:  # what is deployed goes on from its copies, or from another store, when this one is damaged
        is_same = known and holders[holder].get("content", known.content) == known.content
        if known and is_same and (len(holders) > 1 or await kept_model(cluster, name)):
            return known
        raise


def unasked(cluster: Cluster, held: Collection[str]) -> list[str]:
    """The names of the members whose stores are not among these."""
    return [node.name for node in cluster.nodes if node.role is Role.MEMBER and node.id not in held]


def no_such_model(cluster: Cluster, name: str, held: Mapping[str, list[dict[str, Any]]]) -> str:
    names = sorted({each["name"] for models in held.values() for each in models}, key=str.lower)
    away = unasked(cluster, held)
    return (
        f"The store has no model named {name!r}. {f'It has {", ".join(names)}.' if names else 'It is empty.'} "
        + (f"{', '.join(away)} could not be asked. " if away else "")
        + "Add one with `baton import PATH` or `baton pull REPO`."
    )


def _on(node: str, plans: Iterable[Plan]) -> list[SlicePlan]:
    return [part for plan in plans for part in plan.on(node)]


def _others(desire: Desire, beside: Iterable[Placement]) -> list[Placement]:
    """Those that could be undeployed to make room for it."""
    return [each for each in beside if not belongs_to(each.cargo.name, deployment_of(desire.name))]


def _siblings(desire: Desire, beside: Iterable[Placement]) -> list[Plan]:
    """The plans of the other replicas, less any that a deploy with other options is replacing."""
    own = (each for each in beside if belongs_to(each.cargo.name, deployment_of(desire.name)))
    return [each.plan for each in own if each.cargo.wishes == desire.wishes]


@dataclass(frozen=True)
class Census:
    """What the nodes said of their memory, their links and their share of one model."""

    nodes: Sequence[Node]
    surveys: Mapping[str, Survey]
    silent: Collection[str]  # those that did not answer, and are not known to be gone
    # Those whose disks proved too full for a plan, with the slices that each may keep.
    cramped: Mapping[str, Sequence[SlicePlan]] = field(default_factory=dict)
    unstorable_bytes: Mapping[str, int] = field(default_factory=dict)  # what that plan would have copied to each

    @classmethod
    async def take(cls, cluster: Cluster, digest: str) -> Self:
        surveys = await SURVEY.poll(cluster.mesh, cluster.present(), digest, ANSWER_S)
        surveys = {node: survey for node, survey in surveys.items() if not cluster.absence(node)}
        return cls(cluster.nodes, surveys, [node for node in cluster.present() if node not in surveys])

    def place(
        self, desire: Desire, beside: Sequence[Placement], adapters: Sequence[Adapter] = (), count: int = 1
    ) -> list[Plan]:
        """As many of `count` replicas as fit, and at least one.

        The plans leave room for `adapters`, but do not count them, since they come and go.
        """
        extra = adapter_bytes(adapters)
        model, wishes = self._for_planning(desire, extra), desire.wishes
        if job := desire.training:
            return self._solve(desire, beside, (), lambda hosts: [balance.place(model.manifest, hosts, wishes, job)])
        siblings = _siblings(desire, beside)
        plans = self._solve(desire, beside, (), lambda on: spread.place(model.manifest, on, wishes, count, siblings))
        return [with_layer_bytes(plan, [-size for size in extra]) for plan in plans]

    def place_all(
        self, desire: Desire, beside: Sequence[Placement], adapters: Sequence[Adapter], count: int
    ) -> list[Plan]:
        """`count` replicas more than are among `beside`, or a refusal with the number that would fit."""
        staying = len(siblings := _siblings(desire, beside))
        try:
            plans = self.place(desire, beside, adapters, count)
        except DoesNotFit:
            if not staying:
                raise
            plans = []
        if len(plans) == count:
            return plans
        last, fitting = [*siblings, *plans][-1], staying + len(plans)
        size, context = last.total.estimated_bytes, f"{last.context_tokens:,} tokens"
        words = (
            f"{staying + count} replicas of {desire.model.name} do not fit. There is room for {fitting}, with a "
            f"context of {context}. Use --replicas {fitting}, or make room with a smaller --context or --parallel, or "
            f"with {format_bytes(size, round_up=True)} more of free memory on some member for each further replica."
        )
        full_disks = [reason for plan in plans[-1:] for reason in plan.reasons if _CRAMPED in reason]
        raise self._with_causes(DoesNotFit(" ".join([words, *full_disks]), size, []), _others(desire, beside), ())

    def mend(
        self,
        desire: Desire,
        old: Placement,
        lost: Collection[int],
        beside: Sequence[Placement],
        adapters: Sequence[Adapter],
    ) -> Plan:
        if desire.training:
            # Every slice goes back to a checkpoint anyway, and a patched ring would run at the pace of its patch.
            with contextlib.suppress(DoesNotFit):
                return self.place(desire, beside)[0]
            return self.place(desire.but(wishes=replace(desire.wishes, slices=None)), beside)[0]
        extra = adapter_bytes(adapters)
        model, wishes, was = self._for_planning(desire, extra), old.cargo.wishes, with_layer_bytes(old.plan, extra)
        kept = [part for index, part in enumerate(was.slices) if index not in lost]
        siblings = _siblings(desire, beside)
        (plan,) = self._solve(
            desire, beside, kept, lambda hosts: [spread.mend(model.manifest, hosts, wishes, was, lost, siblings)]
        )
        return with_layer_bytes(plan, [-size for size in extra])

    def require_room_for(self, adapter: Adapter, plans: Sequence[Plan], beside: Sequence[Placement]) -> None:
        """`plans` are those of its base's replicas, and count it."""
        if short := [host.name for host in self.hosts(beside) if not fits(_on(host.id, plans), host.resources)]:
            size = sum(adapter.layer_bytes)
            words = (
                f"{adapter.name} does not fit. It adds {format_bytes(size, round_up=True)} to the slices of "
                f"{adapter.base}, and there is no room for that on {' or '.join(short)}. Undeploy another adapter, or "
                f"deploy {adapter.base} with a smaller --context or --parallel."
            )
            raise self._with_causes(DoesNotFit(words, size, []), beside, ())

    def has_room(self, plans: Sequence[Plan], beside: Sequence[Placement]) -> bool:
        return all(fits(_on(host.id, plans), host.resources) for host in self.hosts(beside))

    def require_weights(self, plan: Plan) -> None:
        holdings, count = [survey.holding for survey in self.surveys.values()], plan.slices[-1].end_layer
        if missing := unobtainable(holdings, range(count), count):
            away = ", ".join(node.name for node in self.nodes if node.id not in self.surveys)
            where = f"The only copy is on a node that is not there ({away})." if away else "Import the model again."
            raise OutOfReach(f"No node that is up holds {missing}. {where}")

    def _for_planning(self, desire: Desire, adapter_bytes: Sequence[int]) -> Model:
        """One footprint serves for every node, so it is that of the largest runtime among them."""
        model = desire.for_planning(adapter_bytes)
        return model.under_cuda_torch() if any(each.has_cuda_torch for each in self.surveys.values()) else model

    def _solve(
        self,
        desire: Desire,
        beside: Sequence[Placement],
        kept: Sequence[SlicePlan],
        plan_on: Callable[[list[Host]], list[Plan]],
    ) -> list[Plan]:
        """The planner knows nothing of disks, so it is asked again if a node cannot store what it was given."""
        if not (hosts := self.hosts(beside)):
            raise OutOfReach(" ".join(["No node can take the model.", *self._left_out()]))
        manifest = desire.model.manifest
        hosts, idle_cards = self._with_usable_cards(hosts, manifest.format)
        try:
            plans = plan_on(hosts)
        except DoesNotFit as error:
            raise self._with_causes(error, _others(desire, beside), idle_cards) from None
        self.require_weights(plans[0])
        unstorable = {
            node: size
            for node in spread.replicas_by_node(plans)
            if (size := disks.copy_bytes(desire.model, _on(node, plans), self.surveys[node].holding))
            > self.surveys[node].disk_bytes
        }
        if unstorable:
            cramped = {node: [p for p in kept if p.node == node and node not in self.cramped] for node in unstorable}
            census = replace(
                self, cramped={**self.cramped, **cramped}, unstorable_bytes={**self.unstorable_bytes, **unstorable}
            )
            return census._solve(desire, beside, kept, plan_on)
        return [
            replace(plan, reasons=(*plan.reasons, *self._left_out()), notes=(*plan.notes, *idle_cards))
            for plan in plans
        ]

    def _with_usable_cards(self, hosts: Sequence[Host], model_format: int) -> tuple[list[Host], list[str]]:
        """The hosts without the cards that this format's backend cannot use there, and why it cannot."""
        usable, reasons = [], []
        for host in hosts:
            obstacles = [each for each in self.surveys[host.id].obstacles if each.format == model_format]
            usable.append(replace(host, resources=without_unusable(host.resources, obstacles)))
            reasons += [f"On {host.name}, {obstacle.words}" for obstacle in obstacles]
        return usable, reasons

    def _room(self, node: str, beside: Sequence[Placement]) -> Resources:
        room = remaining(self.surveys[node].resources, [part for other in beside for part in other.plan.on(node)])
        if node not in self.cramped:
            return room
        spare = remaining(room, self.cramped[node])
        pairs = zip(room.cards, spare.cards, strict=True)
        cards = tuple(replace(card, free_bytes=card.free_bytes - left.free_bytes) for card, left in pairs)
        return replace(room, memory_bytes=room.memory_bytes - spare.memory_bytes, cards=cards)

    def hosts(self, beside: Sequence[Placement]) -> list[Host]:
        return [
            Host(
                node.id,
                node.name,
                self._room(node.id, beside),
                may_enter=node.role is Role.MEMBER,
                round_trips_s=survey.round_trips_s,
                holds_model=survey.holding.whole,
                held_layers=frozenset(survey.holding.layers),
            )
            for node in self.nodes
            if (survey := self.surveys.get(node.id)) and survey.contract_version == CONTRACT_VERSION
            if node.id not in self.cramped or self.cramped[node.id]
        ]

    def _left_out(self) -> Iterable[str]:
        for node in self.nodes:
            if (survey := self.surveys.get(node.id)) is None:
                yield f"{node.name} is left out, because it did not answer."
            elif survey.contract_version != CONTRACT_VERSION:
                yield contract_mismatch(node.name, survey.contract_version, CONTRACT_VERSION)
            elif node.id in self.cramped:
                size = format_bytes(self.unstorable_bytes[node.id], round_up=True)
                yield (
                    f"{node.name} {_CRAMPED} {format_bytes(survey.disk_bytes)} free, and its share needs {size}. "
                    "Free some space there, or move its store to a larger disk with `baton store DIR`."
                )

    def _with_causes(self, error: DoesNotFit, beside: Sequence[Placement], idle_cards: Sequence[str]) -> DoesNotFit:
        words = [str(error), *self._left_out(), *idle_cards]
        if self.cramped:  # there was memory enough before that
            words = ["Not enough disk space.", *self._left_out(), "Without that room:", str(error), *idle_cards]
        for node in self.nodes:
            if (survey := self.surveys.get(node.id)) and survey.cap_bytes is not None:
                subject = node.name if len(self.nodes) > 1 else "this node"
                words.append(f"--memory limits {subject} to {format_bytes(survey.cap_bytes)}.")
        for name, other in {each.cargo.deployment: each for each in beside}.items():
            replicas = (each for each in beside if each.cargo.deployment == name)
            promised = format_bytes(sum(each.plan.total.estimated_bytes for each in replicas))
            if other.cargo.training:  # any key may read these words, and the job may be another's
                words.append(f"A fine-tuning job has {promised} until it ends, or is paused: see `baton jobs`.")
            else:
                words.append(f"`baton undeploy {name}` would free {promised}.")
        return DoesNotFit(" ".join(words), error.needed_bytes, error.alternatives)
