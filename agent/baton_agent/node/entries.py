"""Keeps a pipeline for each placement that starts on this node, and lets any member send it requests."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from baton_agent.coordinator.listings import Listings, Placement
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.streams import Priority, Stream, StreamError
from baton_agent.node.pipeline import LAST_EVENTS, AdapterAbsent, Interrupted, Pipeline, SliceFailed
from baton_agent.node.slices import Slices
from baton_agent.waiting import race
from baton_contract.worker_pb2 import GenerateEvent, GenerateRequest

# The asker sends a placement's id, perhaps with an epoch, and then a request.
_GENERATE = "generate"
# Each message back starts with one of these.
_EVENT = b"+"
_ENDINGS = {b"-": Interrupted, b"!": SliceFailed, b"?": AdapterAbsent}


async def generate_at(
    mesh: Mesh, placement: Placement, request: GenerateRequest, streams: set[Stream], epoch: int | None = None
) -> AsyncGenerator[GenerateEvent]:
    """The events of one try, through to the last; or one of `_ENDINGS`. `Interrupted` may have no words.

    Its stream is in `streams` meanwhile, for whoever must cut it short.
    """
    stream = None
    try:
        streams.add(stream := mesh.open(placement.entry, _GENERATE, Priority.INTERACTIVE))
        await stream.send(f"{placement.id} {'' if epoch is None else epoch}".encode())
        await stream.send(request.SerializeToString())
        while (message := await stream.receive() or b"").startswith(_EVENT):
            yield (event := GenerateEvent.FromString(message[1:]))
            if event.WhichOneof("event") in LAST_EVENTS:
                return
        raise _ENDINGS.get(message[:1], Interrupted)(message[1:].decode())
    except StreamError as error:
        raise Interrupted(str(error)) from None
    finally:
        if stream:
            streams.discard(stream)
            stream.abort("the request is over")


class Entries:
    def __init__(self, cluster: Cluster, slices: Slices) -> None:
        self.pipelines: dict[str, Pipeline] = {}  # by placement
        self.turns_away: Callable[[Placement], bool] = lambda _: False  # while the node is stopping
        self._cluster = cluster
        self._slices = slices
        cluster.mesh.serve(_GENERATE, lambda stream: race(self._serve(stream), stream.broken()))

    async def run(self) -> None:
        listings = Listings(self._cluster)

        def wanted() -> dict[str, Callable[[], Awaitable[None]]]:
            self.pipelines = {
                key: self.pipelines.get(key) or Pipeline(each, self._cluster, self._slices)
                for key, each in listings.placements().items()
                if each.entry == self._cluster.id
            }
            return {key: pipeline.run for key, pipeline in self.pipelines.items()}

        await self._cluster.changes.keep_running(wanted)

    async def _serve(self, stream: Stream) -> None:
        placement, _, epoch = (await stream.receive() or b"").decode().partition(" ")
        request = GenerateRequest.FromString(await stream.receive() or b"")
        try:
            if placement not in self.pipelines:
                raise Interrupted
            if self.turns_away(self.pipelines[placement].placement):
                raise Interrupted(f"Node {self._cluster.mesh.node.name} is stopping.")
            async with aclosing(self.pipelines[placement].generate(request, int(epoch) if epoch else None)) as events:
                async for event in events:
                    await stream.send(_EVENT + event.SerializeToString())
        except (Interrupted, SliceFailed, AdapterAbsent) as error:
            kind = next(mark for mark, ending in _ENDINGS.items() if isinstance(error, ending))
            await stream.send(kind + str(error).encode(errors="backslashreplace"))
