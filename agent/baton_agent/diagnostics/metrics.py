"""Each node's counters, and the whole cluster's as JSON or for Prometheus.

A compute node serves no API, and a member's may be out of Prometheus's reach. So any member answers for all, by asking
them over the mesh. Labels name only nodes, listed deployments and their slices, so their number is bounded.
"""

import asyncio
import bisect
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, get_args, get_type_hints

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from baton_agent.coordinator.listings import Listing, Listings
from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.events import RequestFinished, RequestRecovered
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.calls import Call
from baton_agent.node.entries import Entries
from baton_agent.node.slices import Slices
from baton_agent.replica_names import deployment_of, number_of
from baton_contract.worker_pb2 import PulseReply

# From a small model on a card to a long prompt for a large one on a CPU.
_BOUNDS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, float("inf"))
_OUTCOMES = get_args(get_type_hints(RequestFinished)["outcome"])
# Well inside Prometheus's usual timeout of 10 s. A worker that is slower is shown with the figures that it last gave.
_ANSWER_S, _FRESH_PULSE_S = 2.0, 0.5


@dataclass
class Durations:
    count: int = 0
    sum: float = 0.0
    buckets: list[int] = field(default_factory=lambda: [0] * len(_BOUNDS_S))  # each on its own, not cumulative

    def observe(self, duration_s: float | None) -> None:
        if duration_s is not None:
            self.count += 1
            self.sum += duration_s
            self.buckets[bisect.bisect_left(_BOUNDS_S, duration_s)] += 1


@dataclass
class Tally:
    """Of the requests for one deployment that one node took, counted as each ends, but for generated tokens."""

    requests: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_OUTCOMES, 0))
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    accepted_guesses: int = 0
    rejected_guesses: int = 0
    recoveries: int = 0
    first_token_s: Durations = field(default_factory=Durations)
    next_token_s: Durations = field(default_factory=Durations)  # each request's mean
    total_s: Durations = field(default_factory=Durations)

    def add(self, request: RequestFinished) -> None:
        self.requests[request.outcome] += 1
        self.prompt_tokens += request.prompt_tokens
        self.cached_tokens += request.cached_tokens
        self.accepted_guesses += request.accepted_guesses
        self.rejected_guesses += request.rejected_guesses
        self.first_token_s.observe(request.first_token_s)
        if request.outcome == "ok":
            self.total_s.observe(request.total_s)
            if request.first_token_s is not None and request.completion_tokens > 1:
                self.next_token_s.observe((request.total_s - request.first_token_s) / (request.completion_tokens - 1))


@dataclass(frozen=True)
class Queue:
    """At a replica's first slice, so of all nodes' requests."""

    running: int
    waiting: int


@dataclass(frozen=True)
class SliceFigures:
    deployment: str
    replica: int
    layers: tuple[int, int]
    steps: int
    steps_s: float
    restarts: int


@dataclass(frozen=True)
class NodeFigures:
    started_s: float
    deployments: dict[str, Tally]
    queues: dict[str, Queue]  # by the replica's name
    slices: list[SliceFigures]
    round_trips_s: dict[str, float]  # by the peer's name


_FIGURES: Call[None, NodeFigures] = Call("figures", None, NodeFigures)


class Meter:
    """Keeps one node's counters, from its journal's events, and tells them to any member."""

    def __init__(self, cluster: Cluster, slices: Slices, entries: Entries, delivered: Counter[str]) -> None:
        """`delivered` counts tokens by deployment as they leave, since an answer can take minutes to end."""
        self._delivered = delivered
        self._cluster = cluster
        self._listings = Listings(cluster)
        self._slices = slices
        self._entries = entries
        self._started_s = time.time()
        self._tallies: dict[str, Tally] = {}
        cluster.journal.subscribe(self._note)
        _FIGURES.serve(cluster.mesh, self._figures)

    def _note(self, record: Record) -> None:
        event = record.event
        if isinstance(event, RequestFinished | RequestRecovered):
            if event.deployment not in self._tallies:
                self._follow_listings()
            if (tally := self._tallies.get(event.deployment)) is None:
                return
            if isinstance(event, RequestFinished):
                tally.add(event)
            else:
                tally.recoveries += 1

    def _served(self) -> dict[str, Listing]:
        """Any key may read the figures, so they leave out fine-tuning jobs, each of which is one key's own."""
        return {name: listing for name, listing in self._listings.all().items() if not listing.job}

    def _follow_listings(self) -> None:
        """Counters start at zero before the first request, or Prometheus would not see that one."""
        self._tallies = {name: self._tallies.get(name) or Tally() for name in map(deployment_of, self._served())}

    async def _figures(self, question: None) -> NodeFigures:
        await asyncio.gather(*(part.worker.pulse(_FRESH_PULSE_S) for part in self._slices.live() if part.worker))
        self._follow_listings()
        for name, tally in self._tallies.items():
            tally.generated_tokens += self._delivered[name]
        self._delivered.clear()
        queues, slices = {}, []
        for name, listing in self._served().items():
            if (placement := listing.current or listing.next) is None:
                continue
            for task in placement.tasks:
                if part := self._slices.get(task):
                    pulse = part.worker.last_pulse if part.worker else PulseReply()
                    layers = (task.part.first_layer, task.part.end_layer)
                    restarts = part.supervisor.restarts if part.supervisor else 0
                    slices.append(
                        SliceFigures(deployment_of(name), number_of(name), layers, pulse.steps, pulse.steps_s, restarts)
                    )
                    if task.is_first and (pipeline := self._entries.pipelines.get(placement.id)):
                        running = min(pulse.sequences, pipeline.requests)
                        queues[name] = Queue(running, pipeline.requests - running)
        cluster = self._cluster
        round_trips_s = {
            cluster.name(member.node): member.round_trip_s
            for member in cluster.membership.members().values()
            if member.round_trip_s is not None and not cluster.absence(member.node)
        }
        takes_requests = cluster.mesh.node.role in _FIGURES.askers
        return NodeFigures(self._started_s, self._tallies if takes_requests else {}, queues, slices, round_trips_s)


async def _poll(cluster: Cluster) -> dict[str, NodeFigures | None]:
    answers = await _FIGURES.poll(cluster.mesh, cluster.present(), None, _ANSWER_S)
    return {node.name: answers.get(node.id) for node in cluster.nodes}


async def cluster_figures(cluster: Cluster) -> dict[str, Any]:
    """Every node's `NodeFigures` by its name, as JSON, or null for one that did not answer."""
    return {"nodes": {name: figures and asdict(figures) for name, figures in (await _poll(cluster)).items()}}


async def exposition(cluster: Cluster) -> bytes:
    registry = CollectorRegistry()  # never the library's global one, since a process may hold several nodes
    registry.register(_Scrape(await _poll(cluster)))
    return generate_latest(registry)


def routes(cluster: Cluster) -> APIRouter:
    router = APIRouter()

    @router.get("/metrics", include_in_schema=False)
    async def metrics() -> Response:
        return Response(await exposition(cluster), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


_COUNTERS: dict[str, tuple[str, Callable[[Tally], int]]] = {
    "prompt_tokens": ("Tokens of prompts.", lambda tally: tally.prompt_tokens),
    "cached_prompt_tokens": ("Tokens of prompts that were found in the cache.", lambda tally: tally.cached_tokens),
    "generated_tokens": ("Tokens of answers.", lambda tally: tally.generated_tokens),
    "draft_tokens": ("Guessed tokens that were checked.", lambda t: t.accepted_guesses + t.rejected_guesses),
    "accepted_draft_tokens": ("Guessed tokens that were right.", lambda tally: tally.accepted_guesses),
    "recoveries": ("Times that a request went on in another pipeline.", lambda tally: tally.recoveries),
}
_HISTOGRAMS: dict[str, tuple[str, Callable[[Tally], Durations]]] = {
    "time_to_first_token": ("From a request's arrival to its first token.", lambda tally: tally.first_token_s),
    "time_per_output_token": ("An answer's mean time for each later token.", lambda tally: tally.next_token_s),
    "request_duration": ("From arrival to end, of requests that succeeded.", lambda tally: tally.total_s),
}


class _Scrape(Collector):
    def __init__(self, nodes: Mapping[str, NodeFigures | None]) -> None:
        self._nodes = nodes
        self._up = {name: figures for name, figures in nodes.items() if figures}

    def collect(self) -> list[Metric]:
        return [*self._of_nodes(), *self._of_requests(), *self._of_slices()]

    def _of_nodes(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("baton_node_up", "Whether the node answered for this scrape.", labels=["node"])
        started = GaugeMetricFamily("baton_node_start_time_seconds", "When its agent started.", labels=["node"])
        trips = GaugeMetricFamily("baton_link_round_trip_seconds", "Of recent probes.", labels=["node", "peer"])
        for node in self._nodes:
            up.add_metric([node], node in self._up)
        for node, figures in self._up.items():
            started.add_metric([node], figures.started_s)
            for peer, round_trip_s in figures.round_trips_s.items():
                trips.add_metric([node, peer], round_trip_s)
        yield from (up, started, trips)

    def _of_requests(self) -> Iterator[Metric]:
        labels = ["node", "deployment"]
        tallies = [([node, name], each) for node, own in self._up.items() for name, each in own.deployments.items()]
        ended = CounterMetricFamily("baton_requests", "Requests that have ended.", labels=[*labels, "outcome"])
        for values, tally in tallies:
            for outcome, count in tally.requests.items():
                ended.add_metric([*values, outcome], count)
        yield ended
        for name, (meaning, count_of) in _COUNTERS.items():
            counter = CounterMetricFamily(f"baton_{name}", meaning, labels=labels)
            for values, tally in tallies:
                counter.add_metric(values, count_of(tally))
            yield counter
        for name, (meaning, durations_of) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"baton_{name}_seconds", meaning, labels=labels)
            for values, tally in tallies:
                durations = durations_of(tally)
                buckets = zip(map(floatToGoString, _BOUNDS_S), itertools.accumulate(durations.buckets), strict=False)
                histogram.add_metric(values, list(buckets), durations.sum)
            yield histogram

    def _of_slices(self) -> Iterator[Metric]:
        labels = ["node", "deployment", "replica"]
        sliced = [*labels, "layers"]
        running = GaugeMetricFamily("baton_requests_running", "Requests that are being computed.", labels=labels)
        waiting = GaugeMetricFamily("baton_requests_waiting", "Requests queued at the first slice.", labels=labels)
        steps = SummaryMetricFamily("baton_slice_step_seconds", "The time that a slice's steps take.", labels=sliced)
        restarts = CounterMetricFamily("baton_worker_restarts", "Restarts of a slice's worker.", labels=sliced)
        for node, figures in self._up.items():
            for name, queue in figures.queues.items():
                values = [node, deployment_of(name), str(number_of(name))]
                running.add_metric(values, queue.running)
                waiting.add_metric(values, queue.waiting)
            for part in figures.slices:
                values = [node, part.deployment, str(part.replica), f"{part.layers[0]}-{part.layers[1] - 1}"]
                steps.add_metric(values, part.steps, part.steps_s)
                restarts.add_metric(values, part.restarts)
        yield from (running, waiting, steps, restarts)
