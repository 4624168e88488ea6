"""Runs the slices that the listings give to this node, and no others."""

import asyncio
import logging
from pathlib import Path
from typing import Literal

from baton_agent.coordinator.listings import Draft, Listings, SliceTask
from baton_agent.coordinator.plan import fits, remaining
from baton_agent.diagnostics.events import SliceFailed, SliceWaiting
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.calls import WORKING_NODES
from baton_agent.mesh.roster import Role
from baton_agent.models import library
from baton_agent.models.catalogue import ADAPTER_LAYERS, layers_in_words
from baton_agent.models.files import SPARE_DISK_BYTES
from baton_agent.models.store import Store
from baton_agent.node import damage, memory, resources
from baton_agent.node.adapting import AdapterFiles, Adapters
from baton_agent.node.assignment import Assignment, assignment
from baton_agent.node.folder import StateFolder
from baton_agent.node.keeping import Keeper, disk_usage
from baton_agent.node.supervisor import Policy, Supervisor
from baton_agent.node.worker import Worker
from baton_agent.sizes import format_bytes
from baton_agent.waiting import race

log = logging.getLogger(__name__)

_ROOM_CHECK_S = 1.0
_DRAFT_PATIENCE_S = 5.0


class LocalSlice:
    """It waits for memory, fetches its weights, and then has a supervisor until it fails or is withdrawn."""

    job: asyncio.Task[None]

    def __init__(self, task: SliceTask, adapters: Adapters) -> None:
        self.task = task
        self.adapters = adapters
        self.withdrawn = False
        self.has_room = False
        self.shortage: str | None = None
        self.without_draft: str | None = None
        self.copied_bytes = self.copy_bytes = 0
        self.weights: damage.Weights | None = None  # those that its worker is given
        self.supervisor: Supervisor | None = None
        self.failure: str | None = None
        self.linking: asyncio.Task[object] | None = None  # a worker is in one ring at a time

    @property
    def worker(self) -> Worker | None:
        return self.supervisor.worker if self.supervisor else None

    @property
    def is_linked(self) -> bool:
        return self.linking is not None and not self.linking.done()

    def note_copy(self, done_bytes: int, total_bytes: int) -> None:
        self.copied_bytes, self.copy_bytes = done_bytes, total_bytes


class Slices:
    def __init__(self, cluster: Cluster, state: StateFolder, policy: Policy, cap_bytes: int | None) -> None:
        self.cap_bytes = cap_bytes
        self._sources = cluster.present_others
        self.library = library.Library(
            Store(state.models), state.copies, cluster.mesh.open, self._may_fetch, self._is_computing
        )
        self.keeper = Keeper(cluster, state, self.library, lambda: [part.task for part in self.live()])
        self._adapter_files = AdapterFiles(self.library, self._sources)
        self._cluster = cluster
        self._listings = Listings(cluster)
        self._state = state
        self._policy = policy
        self._wanted: dict[SliceTask, LocalSlice] = {}
        self._all: list[LocalSlice] = []  # also those on their way out
        self._stopped = False
        cluster.mesh.serve(library.SERVICE, self.library.serve, WORKING_NODES)

    def get(self, task: SliceTask) -> LocalSlice | None:
        return self._wanted.get(task)

    def live(self) -> list[LocalSlice]:
        return [part for part in self._all if not part.job.done()]

    async def run(self) -> None:
        try:
            await race(
                self._keep_following(), self.keeper.run(), damage.watch(self.library, self._listings, self._loaded)
            )
        finally:
            self._stopped = True
            await self.settled()

    async def settled(self) -> None:
        """Returns when the workers of withdrawn slices are gone, and their memory is free."""
        self._follow()
        if leaving := [part.job for part in self.live() if part.withdrawn]:
            await asyncio.wait(leaving)

    def room(self) -> resources.Resources:
        """What would be free with no workers. It never pauses, or a worker that ended meanwhile would count twice."""
        free = resources.measure()
        holdings = [
            memory.Holding(memory.private_bytes(worker.pid), None if worker.compute is None else part.task.part)
            for part in self._all
            if (worker := part.worker)
        ]
        return memory.without_workers(free, holdings, self.cap_bytes)

    def disk_bytes(self) -> int:
        """What copies may still take."""
        return max(0, disk_usage(self._state)[0] - SPARE_DISK_BYTES)

    def _loaded(self) -> list[tuple[Worker, list[damage.Weights]]]:
        """Each worker, and the weights that its answers depend on. A draft's guesses are all checked."""
        return [
            (worker, [part.weights, *part.adapters.weights])
            for part in self._all
            if (worker := part.worker) and part.weights
        ]

    def _is_computing(self) -> bool:
        return any(worker.last_pulse.sequences or worker.last_pulse.busy for worker, _ in self._loaded())

    async def _keep_following(self) -> None:
        async for _ in self._cluster.changes.watch():
            self._follow()

    def _follow(self) -> None:
        placements = () if self._stopped else self._listings.placements().values()
        tasks = [task for placement in placements for task in placement.tasks if task.part.node == self._cluster.id]
        if self._wanted.keys() != set(tasks):
            self._cluster.changes.notify()
        for task in self._wanted.keys() - tasks:
            leaving = self._wanted.pop(task)
            leaving.withdrawn = True
            leaving.job.cancel()
        for task in tasks:
            if task not in self._wanted:
                part = self._wanted[task] = LocalSlice(task, Adapters(task, self._cluster, self._adapter_files))
                part.job = asyncio.create_task(self._run(part))
                self._all = [*self.live(), part]

    async def _run(self, part: LocalSlice) -> None:
        task = part.task
        try:
            await self._wait_for_room(part)
            part.supervisor = Supervisor(await self._assign(part), self._state, self._policy, self._cluster.journal)
            self._cluster.changes.notify()
            await race(part.supervisor.run(lambda: self._assign(part)), part.adapters.run(part.supervisor))
        except Exception as error:
            log.error("%s has failed. %s", task.cargo.name, error, exc_info=not isinstance(error, BatonError | OSError))
            part.failure, layers = str(error), task.part.layers
            self._cluster.journal.record(SliceFailed(task.cargo.name, layers.start, layers.stop, part.failure))
            self._cluster.changes.notify()

    async def _assign(self, part: LocalSlice) -> Assignment:
        """For each worker anew: the files may have been found under another name, which now has other weights."""
        task, part.without_draft = part.task, None
        path = await self._obtain(part)
        part.weights = await asyncio.to_thread(damage.Weights.at, path, task.cargo.digest, task.part.layers)
        draft = await self._obtain_draft(part, task.cargo.draft) if task.cargo.draft and task.is_first else None
        return assignment(task, path, draft, self._node_name())

    async def _wait_for_room(self, part: LocalSlice) -> None:
        """The plan may be older than this node's last start, and the memory gone since."""
        wanted = part.task.part
        while True:
            await self.settled()
            room = remaining(self.room(), [other.task.part for other in self.live() if other.has_room])
            if fits([wanted], room):
                part.has_room, part.shortage = True, None
                return
            size = format_bytes(wanted.estimated_bytes, round_up=True)
            self._lack(part, "memory", f"no longer has room for {layers_in_words(wanted.layers)} ({size} of memory)")
            await asyncio.sleep(_ROOM_CHECK_S)

    async def _obtain(self, part: LocalSlice) -> Path:
        """A full disk is a shortage and not a failure: another node may take the slice, or space may be made."""
        layers = part.task.part.layers

        def lacking_bytes() -> int:
            if part.copied_bytes >= part.copy_bytes:
                return 0
            return max(0, sum(each.copy_bytes - each.copied_bytes for each in self.live()) - self.disk_bytes())

        while True:
            try:
                return await self.library.obtain(part.task.cargo.digest, layers, self._sources, part.note_copy)
            except BatonError:
                if not lacking_bytes():
                    raise
            while (needed_bytes := lacking_bytes()) and not await self.keeper.give_way(needed_bytes):
                size = format_bytes(part.copy_bytes - part.copied_bytes, round_up=True)
                if lacking_bytes():  # spares may have just given way to another slice
                    where = f"{size} in {self._state.copies}"
                    self._lack(part, "disk", f"has no disk space for {layers_in_words(layers)} ({where})")
                    await asyncio.sleep(_ROOM_CHECK_S)
            part.shortage = None

    def _lack(self, part: LocalSlice, what: Literal["memory", "disk"], words: str) -> None:
        is_news, part.shortage = not part.shortage, f"{self._cluster.mesh.node.name} {words}"
        if is_news:
            name, layers = part.task.cargo.name, part.task.part.layers
            self._cluster.journal.record(SliceWaiting(name, layers.start, layers.stop, what, f"Node {part.shortage}."))

    async def _obtain_draft(self, part: LocalSlice, draft: Draft) -> Path | None:
        """A draft only adds speed, so a slice does without one that is out of reach."""
        layers = range(draft.layer_count)

        async def give_up() -> Path:
            reason = None
            while not reason:
                await asyncio.sleep(_DRAFT_PATIENCE_S)
                reason = self.library.waiting_for(draft.digest, layers)
            raise BatonError(reason)

        try:
            return await race(self.library.obtain(draft.digest, layers, self._sources, part.note_copy), give_up())
        except BatonError as error:
            part.copied_bytes = part.copy_bytes
            part.without_draft = f"It runs without its draft, {draft.name}: {str(error).rstrip('.')}."
            log.warning("%s: %s", part.task.cargo.name, part.without_draft)
            return None

    def _node_name(self) -> str | None:
        return self._cluster.mesh.node.name if len(self._cluster.nodes) > 1 else None

    def _may_fetch(self, peer: str, digest: str) -> list[range] | None:
        node = self._cluster.mesh.roster.get(peer)
        if node and node.role is Role.MEMBER:
            return None
        placements = [each for each in self._listings.placements().values() if peer in each.plan.nodes]
        carried = (self._listings.adapters(each.cargo.name, each.cargo.content) for each in placements)
        if any(adapter.digest == digest for adapters in carried for adapter in adapters):
            return [ADAPTER_LAYERS]
        return [part.layers for each in placements if each.cargo.digest == digest for part in each.plan.on(peer)]


def contract_mismatch(subject: str, version: int, coordinator_version: int) -> str:
    return (
        f"{subject} has version {version} of the worker contract, and the coordinator has version "
        f"{coordinator_version}, so it is given no new slice. Install the same release of Baton on both."
    )
