"""What a node tells any member that asks: how its slices are doing, and what it has room and weights for."""

import asyncio
import contextlib
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import psutil

from baton_agent.coordinator.listings import Listings, Placement
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.calls import Call
from baton_agent.models.library import Holding
from baton_agent.node.adapting import AdapterState
from baton_agent.node.cards import Obstacle, find_obstacles
from baton_agent.node.entries import Entries
from baton_agent.node.folder import StateFolder
from baton_agent.node.keeping import disk_usage
from baton_agent.node.pipeline import Phase
from baton_agent.node.resources import Resources
from baton_agent.node.ring import Ring
from baton_agent.node.runtime import has_cuda_torch
from baton_agent.node.slices import LocalSlice, Slices
from baton_contract import RELEASE
from baton_contract.worker_pb2 import CONTRACT_VERSION

# A node that takes longer is left out, as one that is frozen would be.
ANSWER_S = 4.0
# A worker that takes longer is shown with the figures that it last gave.
_FRESH_PULSE_S = 0.5
_RELEASE_S = 15.0


@dataclass(frozen=True)
class SliceReport:
    pid: int | None = None
    compute: str | None = None
    resident_bytes: int | None = None  # on the host, with the weights that it has mapped
    restarts: int = 0
    last_exit: str | None = None
    last_exit_at: str | None = None
    sequences: int = 0
    steps: int = 0
    steps_s: float = 0.0
    copied_bytes: int = 0
    copy_bytes: int = 0
    loaded_fraction: float = 0.0
    shortage: str | None = None  # of memory or disk space
    without_draft: str | None = None
    waiting_for: str | None = None  # weights that nobody has offered
    failure: str | None = None
    adapters: dict[str, AdapterState] = field(default_factory=dict)  # by deploy


@dataclass(frozen=True)
class NodeReport:
    contract_version: int
    slices: dict[str, SliceReport]  # by "placement/index"
    pipelines: dict[str, tuple[Phase, str | None]]  # by placement
    problems: list[str] = field(default_factory=list)
    counters: dict[str, Any] = field(default_factory=dict)
    links: dict[str, tuple[str, float | None]] = field(default_factory=dict)  # by peer: the path, and a round trip's s
    epochs: dict[str, int] = field(default_factory=dict)  # of the pipelines that are ready
    version: str = ""
    is_stopping: bool = False


@dataclass(frozen=True)
class Survey:
    contract_version: int
    resources: Resources  # as they would be with no workers
    cap_bytes: int | None
    round_trips_s: dict[str, float]
    holding: Holding
    disk_bytes: int  # free for slices, once the spare copies have given way
    obstacles: tuple[Obstacle, ...] = ()  # the cards among its resources that a backend cannot use
    has_cuda_torch: bool = False
    margin_bytes: int = 0  # of those, what new spare copies may not take
    copy_bytes_per_s: float | None = None  # if it has timed a copy


# The question is whether to ask each worker for fresh figures.
REPORT: Call[bool, NodeReport] = Call("report", bool, NodeReport)
# The question is a model's digest.
SURVEY: Call[str, Survey] = Call("survey", str, Survey)

# Answered once the workers of these placements are gone.
RELEASED: Call[list[str], None] = Call("released", list[str], None)


async def reports_on(placement: Placement, cluster: Cluster, timeout_s: float = ANSWER_S) -> dict[str, NodeReport]:
    return await REPORT.poll(cluster.mesh, {*placement.plan.nodes} & {*cluster.present()}, False, timeout_s)


async def wait_until_released(placements: list[Placement], cluster: Cluster) -> None:
    nodes = {node for placement in placements for node in placement.plan.nodes} & {*cluster.present()}
    await RELEASED.poll(cluster.mesh, nodes, [placement.id for placement in placements], _RELEASE_S)


class Reporter:
    def __init__(self, cluster: Cluster, slices: Slices, entries: Entries, ring: Ring, state: StateFolder) -> None:
        self._cluster = cluster
        self._slices = slices
        self._entries = entries
        self._ring = ring
        self._state = state
        # On a host with cards this first takes seconds, which no survey could wait for.
        self._obstacles = find_obstacles(state)
        REPORT.serve(cluster.mesh, self._report)
        SURVEY.serve(cluster.mesh, self._survey)
        RELEASED.serve(cluster.mesh, self._wait_until_released)

    async def _wait_until_released(self, placements: list[str]) -> None:
        await self._cluster.changes.until(lambda: Listings(self._cluster).placements().keys().isdisjoint(placements))
        await self._slices.settled()

    async def _report(self, fresh: bool) -> NodeReport:
        if fresh:
            workers = [part.worker for part in self._slices.live() if part.worker]
            await asyncio.gather(*(worker.pulse(_FRESH_PULSE_S) for worker in workers))
        slices = {
            f"{placement.id}/{index}": self._describe(part)
            for placement in Listings(self._cluster).placements().values()
            for index, task in enumerate(placement.tasks)
            if (part := self._slices.get(task))
        }
        pipelines = {key: (each.phase, each.reason) for key, each in self._entries.pipelines.items()}
        counters = asdict(self._cluster.membership.counters)
        problems = [*self._cluster.mesh.problems(), *(obstacle.words for obstacle in self._obstacles)]
        cluster = self._cluster
        peers = cluster.present_others()
        links = {peer: (cluster.mesh.path(peer).value, cluster.membership.member(peer).round_trip_s) for peer in peers}
        epochs = {key: each.epoch.number for key, each in self._entries.pipelines.items() if each.epoch}
        is_stopping = self._ring.is_stopping
        return NodeReport(CONTRACT_VERSION, slices, pipelines, problems, counters, links, epochs, RELEASE, is_stopping)

    def _describe(self, part: LocalSlice) -> SliceReport:
        report = SliceReport(
            copied_bytes=part.copied_bytes,
            copy_bytes=part.copy_bytes,
            shortage=part.shortage,
            without_draft=part.without_draft,
            waiting_for=self._slices.library.waiting_for(part.task.cargo.digest, part.task.part.layers),
            failure=part.failure,
            adapters=part.adapters.states(part.worker),
        )
        if by := part.supervisor:
            report = replace(report, restarts=by.restarts, last_exit=by.last_exit, last_exit_at=by.last_exit_at)
        if worker := part.worker:
            with contextlib.suppress(psutil.Error):
                report = replace(report, resident_bytes=psutil.Process(worker.pid).memory_info().rss)
            pulse = worker.last_pulse
            report = replace(
                report, pid=worker.pid, compute=worker.compute, sequences=pulse.sequences, steps=pulse.steps
            )
            loaded_fraction = pulse.loaded_fraction if worker.compute is None else 1.0
            report = replace(report, steps_s=pulse.steps_s, loaded_fraction=loaded_fraction)
        return report

    async def _survey(self, digest: str) -> Survey:
        self._obstacles = await asyncio.to_thread(find_obstacles, self._state)  # a driver can load after the node
        holding = await self._slices.library.holding(digest)
        members = self._cluster.membership.members().values()
        round_trips_s = {member.node: member.round_trip_s for member in members if member.round_trip_s is not None}
        slices = self._slices
        yielding_bytes = slices.keeper.yielding_bytes
        room, disk_bytes = slices.room(), slices.disk_bytes() + yielding_bytes
        cards = (self._obstacles, has_cuda_torch())
        copying = (disk_usage(self._state)[1] + yielding_bytes, slices.library.bytes_per_s)
        return Survey(CONTRACT_VERSION, room, slices.cap_bytes, round_trips_s, holding, disk_bytes, *cards, *copying)
