"""Keeps a slice's worker holding the adapters that are listed for its deployment, and no others."""

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import grpc

from baton_agent.coordinator.listings import Adapter, Listings, SliceTask
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.models.catalogue import ADAPTER_LAYERS, layers_in_words
from baton_agent.models.library import Library
from baton_agent.node.damage import Weights
from baton_agent.node.supervisor import Supervisor
from baton_agent.node.worker import Worker, WorkerEnded, failure_in_words
from baton_agent.waiting import race
from baton_contract.worker_pb2 import AdaptRequest

log = logging.getLogger(__name__)

_PATIENCE_S = 5.0
# An adapter under which a worker ends this often is given up, or it would keep its base from answering too.
_MOST_DEATHS = 2
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)

_Phase = Literal["failed", "waiting", "loading", "ready"]


@dataclass(frozen=True)
class AdapterState:
    """On one slice. It is waiting when its files cannot be had for now."""

    content: str
    phase: _Phase
    reason: str | None = None


def least_ready(states: Iterable[AdapterState]) -> AdapterState:
    return min(states, key=lambda state: get_args(_Phase).index(state.phase))


def state_on_ring(content: str, slices: Iterable[Mapping[str, AdapterState]]) -> AdapterState:
    """A slice may have equal adapters under several names, and one of them is enough."""

    def on_slice(states: Mapping[str, AdapterState]) -> AdapterState:
        own = [state for state in states.values() if state.content == content] or [AdapterState(content, "loading")]
        return next((state for state in own if state.phase == "ready"), own[0])

    return least_ready(map(on_slice, slices))


class AdapterFiles:
    """A node's slices take turns to ask for an adapter, so that none seems to be stuck while another copies it."""

    def __init__(self, library: Library, sources: Callable[[], Sequence[str]]) -> None:
        self._library = library
        self._sources = sources
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def obtain(self, adapter: Adapter) -> Path:
        async with self._turns[adapter.digest]:
            return await self._library.obtain(adapter.digest, ADAPTER_LAYERS, self._sources, lambda *_: None)

    def why_stuck(self, adapter: Adapter) -> str | None:
        if (cause := self._library.waiting_for(adapter.digest, ADAPTER_LAYERS)) is None:
            return None
        cause = cause.replace(layers_in_words(ADAPTER_LAYERS), "the files that were deployed")
        return f"{cause}. If another is now stored under its name, `baton deploy {adapter.name}` serves the new one"


class Adapters:
    def __init__(self, task: SliceTask, cluster: Cluster, files: AdapterFiles) -> None:
        self._task = task
        self._cluster = cluster
        self._files = files
        self._worker: Worker | None = None
        self._held: dict[Adapter, Path] = {}
        self._weights: dict[Adapter, Weights] = {}
        self._waiting: dict[Adapter, str | None] = {}
        self._failures: dict[Adapter, str] = {}
        self._deaths: Counter[Adapter] = Counter()

    @property
    def weights(self) -> list[Weights]:
        """Of those that the worker has now."""
        is_running = self._worker and not self._worker.ended.done()
        return [self._weights[adapter] for adapter in self._held if is_running]

    def states(self, worker: Worker | None) -> dict[str, AdapterState]:
        """By deploy. What another worker held is not ready."""

        def state(adapter: Adapter) -> AdapterState:
            if worker is self._worker and adapter in self._held:
                return AdapterState(adapter.content, "ready")
            if failure := self._failures.get(adapter):
                return AdapterState(adapter.content, "failed", failure)
            reason = self._waiting.get(adapter)
            return AdapterState(adapter.content, "waiting" if reason else "loading", reason)

        return {adapter.deploy: state(adapter) for adapter in self._wanted()}

    async def run(self, supervisor: Supervisor) -> None:
        while True:
            self._worker, self._held = await supervisor.loaded(), {}
            with contextlib.suppress(WorkerEnded):
                await self._follow(self._worker)

    def _wanted(self) -> list[Adapter]:
        return Listings(self._cluster).adapters(self._task.cargo.name, self._task.cargo.content)

    async def _follow(self, worker: Worker) -> None:
        """Each worker's files are found anew, since a folder of the store may have been given another adapter's."""
        changes, fetches = self._cluster.changes, dict[Adapter, asyncio.Task[Path]]()
        worker.ended.add_done_callback(lambda _: changes.notify())
        try:
            async for _ in changes.watch():
                if worker.ended.done():
                    return
                wanted = self._wanted()
                for adapter in fetches.keys() - wanted:
                    fetches.pop(adapter).cancel()
                for adapter in wanted - fetches.keys():
                    fetches[adapter] = asyncio.create_task(self._fetch(adapter))
                    fetches[adapter].add_done_callback(lambda _: changes.notify())
                if self._held.keys() - wanted:
                    self._held = {adapter: path for adapter, path in self._held.items() if adapter in wanted}
                    await _adapt(worker, self._held)
                for adapter, fetch in fetches.items():
                    if fetch.done() and adapter not in self._held and adapter not in self._failures:
                        await self._add(worker, adapter, fetch.result())
        finally:
            for fetch in fetches.values():
                fetch.cancel()

    async def _fetch(self, adapter: Adapter) -> Path:
        def note(cause: str | None) -> None:
            reason = cause and f"Node {self._cluster.mesh.node.name} cannot get {adapter.name}: {cause.rstrip('.')}."
            if reason != self._waiting.get(adapter):
                self._waiting[adapter] = reason
                self._cluster.changes.notify()

        async def watch() -> Path:
            while True:
                await asyncio.sleep(_PATIENCE_S)
                note(self._files.why_stuck(adapter))

        try:
            while True:
                try:
                    return await race(self._files.obtain(adapter), watch())
                except (BatonError, OSError) as error:
                    note(str(error))
                await asyncio.sleep(_PATIENCE_S)
        finally:
            self._waiting.pop(adapter, None)

    async def _add(self, worker: Worker, adapter: Adapter, path: Path) -> None:
        """One at a time, so that a refusal is known to be this one's."""
        weights = await asyncio.to_thread(Weights.at, path, adapter.digest, ADAPTER_LAYERS)
        try:
            failure = await _adapt(worker, {**self._held, adapter: path})
        except WorkerEnded as ending:
            self._deaths[adapter] += 1
            if self._deaths[adapter] < _MOST_DEATHS:
                raise
            failure = str(ending)
        if failure:
            self._failures[adapter] = f"{adapter.name} could not be loaded. {failure}"
            log.error("%s", self._failures[adapter])
        else:
            self._held[adapter] = path
            self._weights = {each: self._weights.get(each, weights) for each in self._held} | {adapter: weights}
            del self._deaths[adapter]
        self._cluster.changes.notify()


async def _adapt(worker: Worker, held: Mapping[Adapter, Path]) -> str | None:
    """Why the worker refused, if it did. It is then as it was."""

    async def call() -> str | None:
        try:
            await worker.stub.Adapt(AdaptRequest(paths={each.content: str(path) for each, path in held.items()}))
        except grpc.aio.AioRpcError as error:
            if error.code() not in _REFUSALS:
                raise
            return failure_in_words(error)
        return None

    if worker.ended.done():
        raise worker.obituary()
    return await worker.ask("load its adapters", call())
