"""Sees a request through to its end, on whichever pipelines that takes.

The node that took a request keeps its seed, its prompt's ids and every token that it has passed on. A later pipeline,
or another replica, is given those, and sends only what follows.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field

from baton_agent.api.routing import Prefixes, Replica, Traffic
from baton_agent.api.serving import Unavailable
from baton_agent.api.tally import Tally
from baton_agent.coordinator.health import can_do_without, is_whole, obstacle
from baton_agent.coordinator.listings import Listing, Listings, Placement
from baton_agent.diagnostics.events import RequestRecovered
from baton_agent.membership.driver import Cluster
from baton_agent.membership.effects import State
from baton_agent.mesh.streams import Stream
from baton_agent.node.entries import generate_at
from baton_agent.node.pipeline import AdapterAbsent, CutOff, Interrupted, SliceFailed
from baton_agent.replica_names import deployment_of, number_of
from baton_contract.worker_pb2 import GenerateEvent, GenerateRequest

STOPPING = "The node is stopping."
# A request that is cut off this often with no token between may be what is killing the workers.
MOST_FRUITLESS_TRIES = 3
# How long a request waits for a pipeline: this, and the time to copy the model over a slow link.
_PATIENCE_S = 300.0
_SLOW_BYTES_PER_S = 10e6
_RETRY_S = 0.2
# A request leaves a replica that has a suspect node once it has heard nothing for this long. The verdict takes longer.
_SUSPECT_SILENCE_S = 1.0
# Whether the HTTP request that this task works for arrived before the node began to drain.
_CAME_IN_TIME = ContextVar("came_in_time", default=False)


@dataclass(eq=False)
class _Try:
    placement: Placement
    heard_s: float
    may_leave: bool  # not twice with no token between, or false suspicions could keep a long prompt from ending
    streams: set[Stream] = field(default_factory=set)

    def abort(self, reason: str) -> None:
        for stream in list(self.streams):
            stream.abort(reason)


class Router:
    """Every deployment of the cluster, as the OpenAI routes see it."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.listings = Listings(cluster)
        self.traffic = Traffic()
        self.in_flight = 0  # the tries' requests, those that wait for a pipeline, and those that are `taken`
        self.taken = 0  # HTTP requests, from their first bytes to their last
        self.draining = False  # it takes no new request
        self.stopped = False
        self.tries: set[_Try] = set()
        self.delivered_tokens: Counter[str] = Counter()  # by deployment; the meter empties it

    @contextlib.contextmanager
    def holding_up_a_stop(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    @contextlib.contextmanager
    def taking_a_request(self) -> Iterator[None]:
        """From its first bytes. One that came in time is answered, though it finds its model only once it is read."""
        token = _CAME_IN_TIME.set(not self.draining)
        self.taken += 1
        try:
            with self.holding_up_a_stop():
                yield
        finally:
            self.taken -= 1
            _CAME_IN_TIME.reset(token)

    def stop(self) -> None:
        """Fails the requests that it has."""
        self.stopped = True
        for each in list(self.tries):
            each.abort(STOPPING)

    async def run(self) -> None:
        """Moves requests from a replica that has probably died to one that is above suspicion."""
        while True:
            await self.cluster.changes.until(self.suspects)
            suspects, now_s = self.suspects(), time.monotonic()
            for each in [each for each in self.tries if each.may_leave and now_s - each.heard_s > _SUSPECT_SILENCE_S]:
                doubted = suspects.intersection(each.placement.plan.nodes)
                if doubted and can_do_without(
                    suspects, self.listings.replicas(each.placement.cargo.deployment), self.cluster
                ):
                    each.abort(f"Node {self.cluster.name(min(doubted))} has missed its probes.")
            await asyncio.sleep(_RETRY_S)

    def suspects(self) -> set[str]:
        return {node for node, each in self.cluster.membership.members().items() if each.state is State.SUSPECT}

    def deployed(self) -> list["Route"]:
        return [Route(self, replicas) for replicas in self.listings.deployments().values() if not replicas[0].job]


@dataclass
class _Search:
    """A request's search for a pipeline. It goes round the replicas, and pauses only when it has tried them all."""

    since_s: float
    cause: str | None = None  # why the last try ended, if there was one
    prefixes: dict[str, Prefixes] = field(default_factory=dict)  # by adapter, since hashing a long prompt takes time
    tried: set[str] = field(default_factory=set)  # the placements of this round
    refusals: dict[str, Unavailable] = field(default_factory=dict)  # by those of them that will not do


class Route:
    def __init__(self, router: Router, replicas: Sequence[Listing], only: int | None = None) -> None:
        """`only` is the number of the one replica that may answer."""
        self.name = deployment_of(replicas[0].name)
        adapter = replicas[0].adapter or replicas[0].next_adapter
        pipelines = router.listings.replicas(adapter.base) if adapter else replicas
        placements = [listing.placements[0] for listing in pipelines if listing.placements]
        self.created = adapter.created if adapter else next((each.cargo.created for each in placements), 0)
        self.parallel = sum(placement.plan.parallel for placement in placements) or 1
        self._only = only
        self._router = router
        # A request that was taken in time may go on to its further choices and prompts.
        self._is_late = router.draining and not _CAME_IN_TIME.get()
        # The model's content and the adapter that first accepted a request. A route serves one HTTP request.
        self._weights: tuple[str, str] | None = None

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateEvent]:
        if self._is_late:
            raise Unavailable(STOPPING, temporary=True)
        tally = Tally(self.name, time.monotonic())
        try:
            with self._router.holding_up_a_stop():
                async with aclosing(self._recovering(request, tally)) as events:
                    async for event in events:
                        tally.hear(event, time.monotonic())
                        yield event
        except Unavailable as error:
            tally.note_unavailable(str(error))
            raise
        finally:
            # A question for the tokenizer is a step of some other request, or no work to speak of.
            if request.question.WhichOneof("question") in (None, "embed"):
                self._router.cluster.journal.record(tally.finish(time.monotonic()))

    async def _recovering(self, request: GenerateRequest, tally: Tally) -> AsyncGenerator[GenerateEvent]:
        router, fruitless, search = self._router, 0, _Search(time.monotonic())
        passed_on: set[str] = set()  # the kinds of event that a later try sends again
        while True:
            reached_worker = False
            placement, request.adapter = await self._next_placement(request, search)
            # An adapter can be replaced as it runs, and a node that was cut off may have missed an undeploy.
            self._require(weights := (placement.cargo.content, request.adapter))
            router.traffic.loads[placement.id] += 1
            router.tries.add(attempt := _Try(placement, time.monotonic(), may_leave=not fruitless))
            try:
                async with aclosing(generate_at(router.cluster.mesh, placement, request, attempt.streams)) as events:
                    async for event in events:
                        kind = event.WhichOneof("event")
                        reached_worker |= kind == "accepted"
                        if kind == "accepted" and kind in passed_on:
                            tally.recoveries += 1
                            gap_s, tokens = time.monotonic() - search.since_s, len(request.replay.answer)
                            router.cluster.journal.record(
                                RequestRecovered(self.name, search.cause or "", gap_s, tokens)
                            )
                        if kind in passed_on:
                            continue
                        if kind == "accepted":
                            self._require(weights)
                            self._weights = weights
                            request.replay.prompt[:] = event.accepted.prompt
                        elif kind == "delta":
                            fruitless, attempt.heard_s, attempt.may_leave = 0, time.monotonic(), True
                            router.delivered_tokens[self.name] += 1
                            request.replay.answer.append(event.delta.token)
                        if kind in ("accepted", "echo"):
                            passed_on.add(kind)
                        yield event
                return
            except (SliceFailed, AdapterAbsent) as failure:
                temporary = isinstance(failure, AdapterAbsent)
                search.refusals[placement.id] = Unavailable(
                    f"{self.name} cannot answer. {failure}", temporary=temporary
                )
            except Interrupted as interruption:
                search.cause = str(interruption) or search.cause or ""
                reached_worker |= isinstance(interruption, CutOff)
            finally:
                router.tries.discard(attempt)
                router.traffic.loads -= Counter([placement.id])
            router.traffic.forget(placement.id)
            if reached_worker:
                fruitless, search = fruitless + 1, _Search(time.monotonic(), search.cause)
                if fruitless == MOST_FRUITLESS_TRIES:
                    words = f"The request was cut off {fruitless} times in a row. {search.cause}"
                    raise Unavailable(words, temporary=False)
            search.tried.add(placement.id)

    async def _next_placement(self, request: GenerateRequest, search: _Search) -> tuple[Placement, str]:
        """One that is worth trying, and the adapter's id."""
        router = self._router
        while True:
            if router.stopped:
                raise Unavailable(STOPPING, temporary=True)
            replicas, adapter = self._replicas()
            refusals = {each.name: refusal for each in replicas if (refusal := self._refusal(each, search))}
            if len(refusals) == len(replicas):
                raise max(refusals.values(), key=lambda refusal: refusal.temporary)
            size_bytes = max((p.plan.total.weights_bytes for each in replicas for p in each.placements), default=0)
            if (waited_s := time.monotonic() - search.since_s) > _PATIENCE_S + size_bytes / _SLOW_BYTES_PER_S:
                words = f"{self.name} has not answered for {waited_s:.0f} s. {search.cause or ''}"
                raise Unavailable(words, temporary=True)
            whole = (each.current for each in replicas if is_whole(each, router.cluster))
            if untried := [each for each in whole if each and each.id not in search.tried]:
                if len(replicas) == 1:
                    return untried[0], adapter
                if adapter not in search.prefixes:
                    search.prefixes[adapter] = Prefixes.of(request, adapter)
                return self._choose(untried, search.prefixes[adapter], adapter), adapter
            search.tried, search.refusals = set(), {}
            await asyncio.sleep(_RETRY_S)

    def _refusal(self, listing: Listing, search: _Search) -> Unavailable | None:
        """Why there is no use in waiting for this replica."""
        cluster, placement = self._router.cluster, listing.current.id if listing.current else ""
        # Trouble can outlast its cause while the coordinator is down, so a whole pipeline is tried all the same.
        if (trouble := obstacle(listing, cluster)) and (placement in search.tried or not is_whole(listing, cluster)):
            found = Unavailable(f"{self.name} cannot answer. {trouble.reason}", temporary=trouble.temporary)
            return search.refusals.get(placement, found)
        return search.refusals.get(placement)

    def _choose(self, placements: list[Placement], prefixes: Prefixes, adapter: str) -> Placement:
        router, suspects = self._router, self._router.suspects()
        # A deploy of other weights reaches a member one replica at a time.
        same = [each for each in placements if (each.cargo.content, adapter) == self._weights] or placements
        replicas = {
            Replica(each.cargo.name, each.id, each.plan.parallel, not suspects.isdisjoint(each.plan.nodes)): each
            for each in same
        }
        router.traffic.keep_only(router.listings.placements())
        return replicas[router.traffic.choose(list(replicas), prefixes)]

    def _replicas(self) -> tuple[list[Listing], str]:
        """Those that have answered once, and the adapter's id."""
        replicas = self._serving(self.name)
        if adapter := replicas[0].adapter:
            replicas = self._serving(adapter.base)
        if not (replicas := [each for each in replicas if self._only in (None, number_of(each.name))]):
            raise Unavailable(f"{self.name} has no replica {self._only}.", temporary=False)
        return replicas, adapter.content if adapter else ""

    def _serving(self, name: str) -> list[Listing]:
        if not (listed := [each for each in self._router.listings.replicas(name) if not each.job]):
            raise Unavailable(f"{name} was undeployed.", temporary=False)
        if not (serving := [each for each in listed if each.has_answered]):
            raise Unavailable(f"{name} is still loading.", temporary=True)
        return serving

    def _require(self, weights: tuple[str, str]) -> None:
        if self._weights not in (None, weights):
            raise Unavailable(f"{self.name} was replaced by another model in mid-answer.", temporary=False)
