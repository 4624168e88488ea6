"""Sees a request through to its end, on whichever pipelines that takes.

The node that took a request keeps its seed, its prompt's ids and every token that it has passed on. A later pipeline
is given those, and sends only what follows.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing

from baton_agent.api.serving import Unavailable
from baton_agent.api.tally import Tally
from baton_agent.coordinator.health import obstacle
from baton_agent.coordinator.listings import Listing, Listings, Placement
from baton_agent.diagnostics.events import RequestRecovered
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.streams import Stream
from baton_agent.node.entries import generate_at
from baton_agent.node.pipeline import AdapterAbsent, Interrupted, SliceFailed
from baton_contract.worker_pb2 import GenerateEvent, GenerateRequest

STOPPING = "The node is stopping."
# A request that is cut off this often with no token between may be what is killing the workers.
MOST_FRUITLESS_TRIES = 3
# How long a request waits for a pipeline: this, and the time to copy the model over a slow link.
_PATIENCE_S = 300.0
_SLOW_BYTES_PER_S = 10e6
_RETRY_S = 0.2


class Router:
    """Every deployment of the cluster, as the OpenAI routes see it."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.listings = Listings(cluster)
        self.in_flight = 0
        self.draining = False  # it takes no new request
        self.stopped = False
        self.tries: set[Stream] = set()
        self.delivered_tokens: Counter[str] = Counter()  # by deployment; the meter empties it

    def stop(self) -> None:
        """Fails the requests that it has."""
        self.stopped = True
        for stream in list(self.tries):
            stream.abort(STOPPING)

    def deployed(self) -> list["Route"]:
        return [Route(self, listing) for listing in self.listings.all().values() if not listing.job]


class Route:
    def __init__(self, router: Router, listing: Listing) -> None:
        self.name = listing.name
        adapter = listing.adapter or listing.next_adapter
        placements = ((adapter and router.listings.get(adapter.base)) or listing).placements
        self.created = adapter.created if adapter else next((each.cargo.created for each in placements), 0)
        self.parallel = next((placement.plan.parallel for placement in placements), 1)
        self._router = router
        # The model's digest and the adapter that first accepted a request. A route serves one HTTP request.
        self._weights: tuple[str, str] | None = None

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateEvent]:
        if self._router.draining:
            raise Unavailable(STOPPING, temporary=True)
        self._router.in_flight += 1
        tally = Tally(self.name, time.monotonic())
        try:
            async with aclosing(self._recovering(request, tally)) as events:
                async for event in events:
                    tally.hear(event, time.monotonic())
                    yield event
        except Unavailable as error:
            tally.note_unavailable(str(error))
            raise
        finally:
            self._router.in_flight -= 1
            # A question for the tokenizer is a step of some other request, or no work to speak of.
            if request.question.WhichOneof("question") in (None, "embed"):
                self._router.cluster.journal.record(tally.finish(time.monotonic()))

    async def _recovering(self, request: GenerateRequest, tally: Tally) -> AsyncGenerator[GenerateEvent]:
        router, fruitless, waiting_since_s = self._router, 0, time.monotonic()
        cause: str | None = None
        passed_on: set[str] = set()  # the kinds of event that a later try sends again
        while True:
            accepted = False
            placement, request.adapter = await self._next_placement(cause, waiting_since_s)
            # An adapter can be replaced as it runs, and a node that was cut off may have missed an undeploy.
            self._require(weights := (placement.cargo.digest, request.adapter))
            try:
                async with aclosing(generate_at(router.cluster.mesh, placement, request, router.tries)) as events:
                    async for event in events:
                        kind = event.WhichOneof("event")
                        accepted |= kind == "accepted"
                        if kind == "accepted" and kind in passed_on:
                            tally.recoveries += 1
                            gap_s, tokens = time.monotonic() - waiting_since_s, len(request.replay.answer)
                            router.cluster.journal.record(RequestRecovered(self.name, cause or "", gap_s, tokens))
                        if kind in passed_on:
                            continue
                        if kind == "accepted":
                            self._require(weights)
                            self._weights = weights
                            request.replay.prompt[:] = event.accepted.prompt
                        elif kind == "delta":
                            fruitless = 0
                            router.delivered_tokens[self.name] += 1
                            request.replay.answer.append(event.delta.token)
                        if kind in ("accepted", "echo"):
                            passed_on.add(kind)
                        yield event
                return
            except (SliceFailed, AdapterAbsent) as failure:
                temporary = isinstance(failure, AdapterAbsent)
                raise Unavailable(f"{self.name} cannot answer. {failure}", temporary=temporary) from None
            except Interrupted as interruption:
                cause = str(interruption) or cause or ""
            if accepted:
                fruitless, waiting_since_s = fruitless + 1, time.monotonic()
                if fruitless == MOST_FRUITLESS_TRIES:
                    raise Unavailable(f"The request was cut off {fruitless} times in a row. {cause}", temporary=False)
            await asyncio.sleep(_RETRY_S)

    async def _next_placement(self, cause: str | None, waiting_since_s: float) -> tuple[Placement, str]:
        """One that is worth trying, and the adapter's id. `cause` is why the last try ended, if there was one."""
        router = self._router
        while True:
            if router.stopped:
                raise Unavailable(STOPPING, temporary=True)
            listing = self._serving(self.name)
            if adapter := listing.adapter:
                listing = self._serving(adapter.base)
            placement = listing.current
            is_whole = placement is not None and not any(map(router.cluster.absence, placement.plan.nodes))
            trouble = obstacle(listing, router.cluster)
            # Trouble can outlast its cause while the coordinator is down, so a whole pipeline is tried all the same.
            if trouble and (cause is not None or not is_whole):
                raise Unavailable(f"{self.name} cannot answer. {trouble.reason}", temporary=trouble.temporary)
            size_bytes = max((each.plan.total.weights_bytes for each in listing.placements), default=0)
            if (waited_s := time.monotonic() - waiting_since_s) > _PATIENCE_S + size_bytes / _SLOW_BYTES_PER_S:
                raise Unavailable(f"{self.name} has not answered for {waited_s:.0f} s. {cause or ''}", temporary=True)
            if placement and is_whole:
                return placement, adapter.content if adapter else ""
            await asyncio.sleep(_RETRY_S)

    def _serving(self, name: str) -> Listing:
        if (listing := self._router.listings.get(name)) is None or listing.job:
            raise Unavailable(f"{name} was undeployed.", temporary=False)
        if not listing.has_answered:
            raise Unavailable(f"{name} is still loading.", temporary=True)
        return listing

    def _require(self, weights: tuple[str, str]) -> None:
        if self._weights not in (None, weights):
            raise Unavailable(f"{self.name} was replaced by another model in mid-answer.", temporary=False)
