"""A model being served: a supervisor for each slice, and the pipeline through their workers."""

import asyncio
import contextlib
import enum
import itertools
import logging
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from baton_agent.api.serving import Unavailable
from baton_agent.coordinator.estimate import SlicePlan, layer_count
from baton_agent.coordinator.pipeline import Pipeline
from baton_agent.coordinator.placement import Plan, Wishes
from baton_agent.errors import BatonError
from baton_agent.models.store import StoredModel
from baton_agent.node.folder import StateFolder
from baton_agent.node.supervisor import Assignment, Policy, Supervisor
from baton_contract.worker_pb2 import GenerateEvent, GenerateRequest, LoadRequest

log = logging.getLogger(__name__)


class Phase(enum.StrEnum):
    LOADING = "loading"
    READY = "ready"
    RESTARTING = "restarting"
    FAILED = "failed"
    STOPPED = "stopped"  # never listed: its workers are on their way out


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to start a deployment, or to start it again as it was."""

    model: StoredModel
    wishes: Wishes
    plan: Plan
    threads: int

    def assignment(self, part: SlicePlan) -> Assignment:
        load = LoadRequest(
            path=str(self.model.path),
            format=self.model.manifest.format,
            first_layer=part.first_layer,
            end_layer=part.end_layer,
            layer_count=layer_count(self.model.manifest),
            card_layers=part.card_layers,
            context_tokens=self.plan.context_tokens,
            parallel=self.plan.parallel,
            cache_tokens=self.plan.cache_tokens,
            threads=self.threads,
        )
        return Assignment(self.model.name, load, part.cards, part.total.weights_bytes)


@dataclass(frozen=True)
class Slice:
    plan: SlicePlan
    supervisor: Supervisor


class Deployment:
    """Runs once: from `start` until it fails or is stopped. With no blueprint, it can only record a failure."""

    def __init__(self, name: str, blueprint: Blueprint | None, state: StateFolder, policy: Policy) -> None:
        self.name = name
        self.blueprint = blueprint
        self.created = blueprint.model.created if blueprint else 0
        self.parallel = blueprint.plan.parallel if blueprint else 1
        self.phase = Phase.LOADING
        self.reason: str | None = None
        self.slices: list[Slice] = []
        if blueprint:
            self.slices = [Slice(p, Supervisor(blueprint.assignment(p), state, policy)) for p in blueprint.plan.slices]
        self._changed = asyncio.Event()
        self._pipeline: Pipeline | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def wanted(self) -> bool:
        """Whether it runs or is going to, and so has a claim on its plan's memory."""
        return self.phase not in (Phase.FAILED, Phase.STOPPED)

    @property
    def gone(self) -> bool:
        return not self.wanted and (self._task is None or self._task.done())

    @property
    def loaded_fraction(self) -> float:
        workers = [part.supervisor.worker for part in self.slices]
        fractions = (w.last_pulse.loaded_fraction if w.compute is None else 1.0 for w in workers if w)
        return sum(fractions) / len(workers)

    def start(self, after: Sequence["Deployment"] = ()) -> None:
        """`after` are those whose memory it needs."""
        if self.wanted:
            self._task = asyncio.create_task(self._run(after))

    def stop(self, reason: str, *, temporary: bool = False) -> None:
        """Fails its requests now. Its workers follow: see `wait_until_gone`."""
        if self.wanted:
            self._enter(Phase.STOPPED, reason, temporary=temporary)
            if self._task:
                self._task.cancel()

    def fail(self, reason: str) -> None:
        log.error("%s has failed. %s", self.name, reason)
        self._enter(Phase.FAILED, reason, temporary=False)

    async def wait_until_ready(self) -> None:
        while self.phase is not Phase.READY:
            if not self.wanted:
                raise BatonError(self.reason)
            self._changed.clear()
            await self._changed.wait()

    async def wait_until_gone(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateEvent]:
        if self._pipeline is None or self.phase is not Phase.READY:
            raise self._unavailable()
        async with contextlib.aclosing(self._pipeline.generate(request)) as events:
            async for event in events:
                yield event

    def _unavailable(self) -> Unavailable:
        messages = {
            Phase.LOADING: f"{self.name} is still loading.",
            Phase.RESTARTING: f"{self.name} is restarting. {self.reason}",
            Phase.FAILED: f"{self.name} has failed, and `baton deploy` tries it again. {self.reason}",
        }
        return Unavailable(messages.get(self.phase, str(self.reason)), temporary=self.wanted)

    def _enter(self, phase: Phase, reason: str | None, *, temporary: bool = True) -> None:
        if self.wanted:
            self.phase, self.reason = phase, reason
            self._changed.set()
            if self._pipeline and reason:
                self._pipeline.close(reason, temporary=temporary)

    async def _run(self, after: Sequence["Deployment"]) -> None:
        try:
            for other in after:
                await other.wait_until_gone()
            async with asyncio.TaskGroup() as tasks:
                for part in self.slices:
                    tasks.create_task(part.supervisor.run())
                tasks.create_task(self._keep_linked())
        except* Exception as errors:
            cause = errors.exceptions[0]
            if not isinstance(cause, BatonError | OSError):
                log.error("This is a fault in Baton:", exc_info=errors)
            self.fail(str(cause))

    async def _keep_linked(self) -> None:
        for epoch in itertools.count(1):
            workers = [await part.supervisor.loaded() for part in self.slices]
            if any(worker.ended.done() for worker in workers):
                continue  # it ended while a later one was loading
            self._pipeline = Pipeline(workers, epoch)
            reason = await self._pipeline.run(self._note_answer)
            self._enter(Phase.LOADING if self.phase is Phase.LOADING else Phase.RESTARTING, reason)

    def _note_answer(self) -> None:
        for part in self.slices:
            part.supervisor.note_answer()
        if self.phase is Phase.RESTARTING:
            log.info("%s answers again.", self.name)
        self._enter(Phase.READY, None)
