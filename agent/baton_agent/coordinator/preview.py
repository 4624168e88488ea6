"""What `baton plan` shows: a plan, with the disk that it takes on each node and the speed that it should give."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from baton_agent.coordinator import disks, forecast, views
from baton_agent.coordinator.census import Census, find_model, find_models
from baton_agent.coordinator.coordinator import Coordinator
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.listings import Listings
from baton_agent.coordinator.plan import Plan, Wishes
from baton_agent.coordinator.spares import spare_bytes
from baton_agent.coordinator.state import DesiredState
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.calls import Call
from baton_agent.mesh.roster import Record, Role
from baton_agent.mesh.streams import StreamError
from baton_agent.models.catalogue import Holding
from baton_agent.models.foreseeing import Unstored
from baton_agent.node import gauge
from baton_agent.node.folder import StateFolder
from baton_agent.replica_names import number_of
from baton_contract.speed import Speeds, Subject

USUAL_PROMPT_TOKENS = 500


class Question(Record):
    name: str
    wishes: Wishes = Wishes()
    replicas: int | None = None
    prompt_tokens: int | None = None
    unstored: Unstored | None = None  # in place of the stored model of that name
    asker: str = ""  # the member that would store it


PREVIEW: Call[Question, views.View] = Call("preview", Question, dict[str, Any])


@dataclass(frozen=True)
class Preview:
    question: Question
    desire: Desire
    plans: Mapping[int, Plan]  # by the replica's number
    census: Census
    notes: Sequence[str] = ()

    @property
    def to_time(self) -> set[str]:
        """The nodes whose speeds are needed."""
        makes_text = bool(self.desire.model.manifest.layer_work)
        return {node for plan in self.plans.values() for node in plan.nodes if makes_text} & {*self.census.surveys}

    @property
    def subject(self) -> Subject:
        return forecast.subject_to_time(self.desire.model.manifest, self.desire.wishes.cache)

    @property
    def plan(self) -> views.View:
        return views.plan(self.desire.model.name, self.plans, self._name, self.notes)

    def view(self, speeds: Mapping[str, Speeds | str]) -> views.View:
        """`speeds` has, for each node that was to be timed, its figures or why there are none."""
        plan, known = self.plan, {node: each for node, each in speeds.items() if isinstance(each, Speeds)}
        return plan | {
            "disks": list(self._disks()),
            "predictions": list(self._predictions(known)),
            "notes": [*plan["notes"], *self._doubts(speeds)],
        }

    def _name(self, node: str) -> str:
        return next((each.name for each in self.census.nodes if each.id == node), node)

    def _disks(self) -> Iterator[views.View]:
        model, surveys, plans = self.desire.model, self.census.surveys, list(self.plans.values())
        nodes = [node for node in self.census.nodes if node.id in surveys]
        rooms = {n.id: surveys[n.id].disk_bytes - surveys[n.id].margin_bytes for n in nodes if n.role is Role.MEMBER}
        spares = spare_bytes(model.digest, plans, {n.id: surveys[n.id].holding for n in nodes}, rooms)
        for node in nodes:
            survey, parts = surveys[node.id], [part for plan in plans for part in plan.on(node.id)]
            held, store, free = disks.held_bytes(model, survey.holding), 0, survey.disk_bytes
            if (unstored := self.question.unstored) and node.id == self.question.asker:
                held, store, free = unstored.held_bytes, unstored.peak_bytes, unstored.free_bytes
            copy = disks.copy_bytes(model, parts, survey.holding)
            if parts or held or store or spares.get(node.id):
                yield {
                    "node": node.name,
                    "held_bytes": held,
                    "store_bytes": store,
                    "slices_bytes": copy,
                    "peak_bytes": held + store + copy,
                    "free_bytes": free,
                    "spares_bytes": spares.get(node.id, 0),
                }

    def _predictions(self, speeds: Mapping[str, Speeds]) -> Iterator[views.View]:
        manifest, hosts = self.desire.for_planning().manifest, {host.id: host for host in self.census.hosts(())}
        for number, plan in self.plans.items():
            if (asked := self.question.prompt_tokens) and asked >= plan.context_tokens:
                raise BatonError(
                    f"A prompt of {asked:,} tokens leaves no room for an answer in a context of "
                    f"{plan.context_tokens:,}. Lower --prompt-tokens, or raise --context."
                )
            if all(node in speeds and node in hosts for node in plan.nodes):
                prompt_tokens = asked or max(1, min(USUAL_PROMPT_TOKENS, plan.context_tokens // 2))
                yield {"replica": number, **asdict(forecast.predict(manifest, plan, hosts, speeds, prompt_tokens))}

    def _doubts(self, speeds: Mapping[str, Speeds | str]) -> Iterator[str]:
        for node, each in sorted(speeds.items()):
            if isinstance(each, str):
                yield f"No speed is predicted, because {self._name(node)} could not be timed. {each}"
            elif each.was_busy:
                yield f"{self._name(node)} was busy while it was timed, so the prediction, for an idle host, is rough."
        if speeds and any(part.cards for plan in self.plans.values() for part in plan.slices):
            yield "Cards are not timed, but judged by their memory's bandwidth, so the prediction is rough."


def serve_preview(cluster: Cluster, coordinator: Coordinator, state: StateFolder) -> None:
    async def of_stored(question: Question) -> Preview:
        placements, notes = await coordinator.plan(question.name, question.wishes, question.replicas)
        cargo = placements[0].cargo  # for an adapter, its base's
        known = next(iter(DesiredState(state).replicas(cargo.deployment)), None)
        desire = await find_models(cluster, cargo.deployment, cargo.wishes, known, afresh=True)
        plans = {number_of(each.cargo.name): each.plan for each in placements}
        return Preview(question, desire, plans, await Census.take(cluster, cargo.digest), notes)

    async def of_unstored(question: Question, unstored: Unstored) -> Preview:
        draft = await find_model(cluster, question.wishes.draft) if question.wishes.draft else None
        desire = Desire(wishes=question.wishes, model=unstored.model, draft=draft)
        census = await Census.take(cluster, unstored.model.digest)
        stocked = {
            node: replace(each, holding=Holding(whole=node == question.asker)) for node, each in census.surveys.items()
        }
        census, beside = replace(census, surveys=stocked), Listings(cluster).others(desire.name)
        plans = await asyncio.to_thread(census.place_all, desire, beside, (), question.replicas or 1)
        return Preview(question, desire, dict(enumerate(plans, 1)), census)

    async def time(node: str, subject: Subject) -> Speeds | str:
        try:
            async with asyncio.timeout(gauge.TIME_LIMIT_S):
                return await gauge.SPEEDS.ask(cluster.mesh, node, subject)
        except (TimeoutError, StreamError):
            return "It did not answer."
        except BatonError as error:
            return str(error)

    async def answer(question: Question) -> views.View:
        preview = await (of_unstored(question, question.unstored) if question.unstored else of_stored(question))
        # One at a time, since several nodes may share a host.
        return preview.view({node: await time(node, preview.subject) for node in preview.to_time})

    PREVIEW.serve(cluster.mesh, answer)
