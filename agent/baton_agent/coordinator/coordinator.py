"""Makes what runs match what the operator asked for."""

import asyncio
import contextlib
from dataclasses import asdict, dataclass, field

from baton_agent.coordinator import memory
from baton_agent.coordinator.deployment import Blueprint, Deployment, Phase
from baton_agent.coordinator.placement import DoesNotFit, Wishes, place, remaining
from baton_agent.coordinator.state import DesiredState
from baton_agent.errors import BatonError
from baton_agent.models.files import Progress
from baton_agent.models.store import Store, StoredModel
from baton_agent.node import resources
from baton_agent.node.folder import StateFolder
from baton_agent.node.supervisor import Policy, sweep
from baton_agent.sizes import format_bytes

STOPPING = "The node is stopping."


@dataclass(eq=False)
class Rollout:
    """One `deploy`. It goes on whether or not anyone is watching."""

    name: str
    wishes: Wishes
    deployment: Deployment | None = None  # once its turn has come and it is planned
    withdrawn: str | None = None  # why the task was cancelled
    task: asyncio.Task[str | None] = field(init=False)  # gives the reason if it failed


class Coordinator:
    """Used from the event loop alone. Deploys take turns; no other change waits, so none is seen half made."""

    def __init__(self, state: StateFolder, policy: Policy, cap_bytes: int | None = None) -> None:
        self._state = state
        self._policy = policy
        self._cap_bytes = cap_bytes
        self._store = Store(state.models)
        self._desired = DesiredState(state)
        self._listed: dict[str, Deployment] = {}
        self._all: list[Deployment] = []  # also those that are about to replace a listed one, or on their way out
        self._rollouts: set[Rollout] = set()
        self._turn = asyncio.Lock()
        self._closed = False

    def deployed(self) -> list[Deployment]:
        return list(self._listed.values())

    def restore(self, progress: Progress) -> None:
        """Plans the stored deployments for today's memory. Nothing runs or changes until `start`."""
        for name, wishes in self._desired.wishes().items():
            try:
                blueprint = self.plan(self._store.get(name, progress), Wishes(**wishes))
                self._listed[name] = self._create(name, blueprint)
            except (BatonError, OSError) as error:
                self._listed[name] = self._create(name, None)
                self._listed[name].fail(str(error))

    def start(self) -> None:
        """Only for the process that has claimed the state folder."""
        self._desired.forget_unconfirmed()
        sweep(self._state)
        for deployment in self._listed.values():
            deployment.start()

    async def close(self) -> None:
        self._closed = True
        await self._end(None, STOPPING)

    async def fetch(self, name: str) -> StoredModel:
        def heed_closing(*progress: object) -> None:
            # Checking a large model can take minutes, and nothing else can stop a thread.
            if self._closed:
                raise BatonError(STOPPING)

        return await asyncio.to_thread(self._store.get, name, heed_closing)

    def plan(self, model: StoredModel, wishes: Wishes) -> Blueprint:
        """What `deploy` would run. It may have the memory of the deployment that it would replace."""
        old = self._listed.get(model.name)
        if old and old.wanted and old.blueprint and (old.blueprint.model, old.blueprint.wishes) == (model, wishes):
            return old.blueprint
        others = [other for other in self._all if other.wanted and other.name != model.name]
        room = self._room(others)
        try:
            return Blueprint(model, wishes, place(model.manifest, room, wishes), room.cores)
        except DoesNotFit as error:
            raise BatonError(f"{error}{self._claims_in_words(others)}") from error

    def deploy(self, name: str, wishes: Wishes) -> Rollout:
        if self._closed:
            raise BatonError(STOPPING)
        rollout = Rollout(self._store.find(name) or name, wishes)
        rollout.task = asyncio.create_task(self._roll_out(rollout))
        self._rollouts.add(rollout)
        rollout.task.add_done_callback(lambda _: self._rollouts.discard(rollout))
        return rollout

    async def undeploy(self, name: str) -> None:
        """Returns when its memory is free."""
        name = next((listed for listed in self._listed if listed.lower() == name.lower()), name)
        if not any(rollout.name == name for rollout in self._rollouts):
            self._desired.require(name)
        self._desired.forget(name)
        await self._end(name, f"{name} was undeployed.")

    async def _end(self, name: str | None, reason: str) -> None:
        """Ends all that has this name, or else everything."""
        for rollout in self._rollouts:
            if name in (None, rollout.name):
                rollout.withdrawn = reason
                rollout.task.cancel()
        ending = [deployment for deployment in self._all if name in (None, deployment.name)]
        for deployment in ending:
            deployment.stop(reason, temporary=name is None)
        self._listed = {listed: kept for listed, kept in self._listed.items() if name not in (None, listed)}
        for deployment in ending:
            await deployment.wait_until_gone()

    async def _roll_out(self, rollout: Rollout) -> str | None:
        try:
            async with self._turn:
                blueprint = self.plan(await self.fetch(rollout.name), rollout.wishes)
                old = self._listed.get(rollout.name)
                if old and old.blueprint is blueprint:
                    rollout.deployment = old
                    await old.wait_until_ready()
                else:
                    await self._replace(rollout, old, blueprint)
        except (BatonError, OSError) as error:
            return str(error)
        return None

    async def _replace(self, rollout: Rollout, old: Deployment | None, blueprint: Blueprint) -> None:
        """The old deployment serves until the new one answers, if there is memory for both."""
        name = rollout.name
        room = self._room([other for other in self._all if other.wanted])
        self._desired.begin(name)
        new = rollout.deployment = self._create(name, blueprint)
        redeployed = f"{name} was deployed again with other settings."
        if not (old and old.phase is Phase.READY and memory.fits(blueprint.plan, room)):
            self._listed[name] = new
            if old:
                old.stop(redeployed, temporary=True)
        self._launch(new)
        try:
            await new.wait_until_ready()
            self._desired.confirm(name, asdict(blueprint.wishes))
        except BatonError as error:
            new.stop(str(error))
            await self._roll_back(name, old)
            raise
        self._listed[name] = new
        if old:
            old.stop(redeployed, temporary=True)
            await old.wait_until_gone()

    async def _roll_back(self, name: str, old: Deployment | None) -> None:
        if old is None:
            del self._listed[name]
            # On a full disk the entry stays, but it is unconfirmed, and so is never resumed.
            with contextlib.suppress(BatonError):
                self._desired.forget(name)
        elif old.phase is Phase.STOPPED:
            again = self._listed[name] = self._create(name, old.blueprint)
            self._launch(again)
            with contextlib.suppress(BatonError):
                await again.wait_until_ready()
        else:
            self._listed[name] = old

    def _create(self, name: str, blueprint: Blueprint | None) -> Deployment:
        deployment = Deployment(name, blueprint, self._state, self._policy)
        self._all = [*(other for other in self._all if not other.gone), deployment]
        return deployment

    def _launch(self, deployment: Deployment) -> None:
        deployment.start(after=[other for other in self._all if not other.wanted])

    def _room(self, beside: list[Deployment]) -> resources.Resources:
        """It never pauses, since the memory of a worker that ended between its readings would count twice."""
        free = resources.measure()
        holdings = [
            memory.Holding(memory.private_bytes(worker.pid), None if worker.compute is None else part.plan)
            for deployment in self._all
            for part in deployment.slices
            if (worker := part.supervisor.worker)
        ]
        whole = memory.without_workers(free, holdings, self._cap_bytes)
        return remaining(whole, [other.blueprint.plan for other in beside if other.blueprint])

    def _claims_in_words(self, others: list[Deployment]) -> str:
        words = "" if self._cap_bytes is None else f" --memory limits this node to {format_bytes(self._cap_bytes)}."
        for other in others:
            promised = format_bytes(sum(part.plan.estimated_bytes for part in other.slices))
            words += f" `baton undeploy {other.name}` would free {promised}."
        return words
