"""Keeps a pipeline for each placement that starts on this node, and lets any member send it requests."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from baton_agent.coordinator.listings import Listings, Placement
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.streams import Priority, Stream, StreamError
from baton_agent.node.pipeline import LAST_EVENTS, AdapterAbsent, CutOff, Interrupted, Pipeline, SliceFailed
from baton_agent.node.ring import foreign_contract
from baton_agent.node.slices import Slices
from baton_agent.waiting import race
from baton_contract.worker_pb2 import CONTRACT_VERSION, GenerateEvent, GenerateRequest

# The asker sends a placement's id, its version of the worker contract and perhaps an epoch, and then a request.
_GENERATE = "generate"
# Each message back starts with one of these.
_EVENT = b"+"
_ENDINGS = {b"/": CutOff, b"-": Interrupted, b"!": SliceFailed, b"?": AdapterAbsent}


async def generate_at(
    mesh: Mesh, placement: Placement, request: GenerateRequest, streams: set[Stream], epoch: int | None = None
) -> AsyncGenerator[GenerateEvent]:
    """The events of one try, through to the last; or one of `_ENDINGS`. `Interrupted` may have no words.

    Its stream is in `streams` meanwhile, for whoever must cut it short.
    """
    stream = None
    try:
        streams.add(stream := mesh.open(placement.entry, _GENERATE, Priority.INTERACTIVE))
        await stream.send(f"{placement.id} {CONTRACT_VERSION} {'' if epoch is None else epoch}".encode())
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
        self.turns_away: Callable[[Placement], bool] = lambda _: False  # while one of its nodes is stopping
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
        placement, version, epoch = (await stream.receive() or b"  ").decode().split(" ")
        serialised = await stream.receive() or b""
        try:
            if (pipeline := self.pipelines.get(placement)) is None:
                raise Interrupted
            if int(version) != CONTRACT_VERSION:
                raise Interrupted(foreign_contract(self._cluster.mesh.node.name, stream.peer.name, int(version)))
            if self.turns_away(pipeline.placement):
                names = map(self._cluster.name, pipeline.stopping)
                raise Interrupted(" ".join(f"Node {name} is stopping." for name in names))
            request = GenerateRequest.FromString(serialised)
            async with aclosing(pipeline.generate(request, int(epoch) if epoch else None)) as events:
                async for event in events:
                    await stream.send(_EVENT + event.SerializeToString())
        except (Interrupted, SliceFailed, AdapterAbsent) as error:
            kind = next(mark for mark, ending in _ENDINGS.items() if isinstance(error, ending))
            await stream.send(kind + str(error).encode(errors="backslashreplace"))
