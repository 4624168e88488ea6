"""The first slice's node keeps a placement's ring linked, one epoch after another, and runs its requests."""

import asyncio
import contextlib
import enum
import logging
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import grpc

from baton_agent.coordinator.listings import Placement
from baton_agent.diagnostics.events import RingChanged
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.streams import Priority, Stream
from baton_agent.node.adapting import AdapterState, state_on_ring
from baton_agent.node.ring import LINK, Interrupted, LinkNews, Seat
from baton_agent.node.slices import Slices
from baton_agent.node.worker import EXIT_NEWS_S, Worker, failure_in_words
from baton_agent.waiting import race
from baton_contract import tracebacks
from baton_contract.worker_pb2 import GenerateEvent, GenerateRequest, Question, TokenIds, Train

__all__ = ["LAST_EVENTS", "AdapterAbsent", "CutOff", "Interrupted", "Phase", "Pipeline", "SliceFailed"]

log = logging.getLogger(__name__)

type _Call = grpc.aio.UnaryStreamCall[GenerateRequest, GenerateEvent]

LAST_EVENTS = ("refusal", "finished", "failure", "response")
_PROBE = GenerateRequest(token_ids=TokenIds(ids=[0]), max_tokens=1)
_TRAINING_PROBE = GenerateRequest(question=Question(train=Train(evaluate=True)))
_RELINK_PAUSE_S = 0.1
_FAILED_PAUSE_S = 2.0


class Phase(enum.StrEnum):
    LOADING = "loading"
    READY = "ready"
    RESTARTING = "restarting"
    WAITING = "waiting"  # for a node or for memory; only a deployment is, and never a pipeline
    FAILED = "failed"


class SliceFailed(BatonError):
    """A slice's node has given up on it."""


class AdapterAbsent(BatonError):
    """A slice's node cannot get an adapter's files for now."""


class CutOff(Interrupted):
    """A worker had been given the request, so the request may be the cause, even if it was never heard to accept it."""


class _Foreign(Interrupted):
    """A slice's node has another version of the worker contract, as in the middle of an upgrade."""


async def _read(call: _Call) -> object:
    """The next event. If the caller is cancelled, the read goes on until the call is cancelled too.

    gRPC never frees a message that arrives for a read that was cancelled, nor the 64 KiB buffer that it lies in.
    """
    reading = asyncio.ensure_future(call.read())
    reading.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio logs it as lost
    return await asyncio.shield(reading)


class Epoch:
    """The requests on one ring of workers."""

    def __init__(self, number: int, entry: Worker) -> None:
        self.number = number
        self.entry = entry
        self._calls: dict[_Call, str] = {}  # with their adapters
        self._closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def close(self, reason: str) -> None:
        """Interrupts every request in flight, at once."""
        if not self._closed.done():
            self._closed.set_result(reason)
            for call in self._calls:
                call.cancel()

    def cut_off(self, is_lost: Callable[[str], bool]) -> None:
        """Interrupts the requests for some adapters."""
        for call in [call for call, adapter in self._calls.items() if adapter and is_lost(adapter)]:
            del self._calls[call]
            call.cancel()

    @property
    def is_open(self) -> bool:
        return not self._closed.done()

    @property
    def requests(self) -> int:
        return len(self._calls)

    async def ending(self) -> None:
        raise Interrupted(await asyncio.shield(self._closed))

    async def train(self, request: GenerateRequest) -> AsyncGenerator[GenerateEvent]:
        """A step that is given up may still be going round, so it takes the epoch with it."""
        is_settled = False
        try:
            async with aclosing(self.generate(request)) as events:
                async for event in events:
                    is_settled = event.WhichOneof("event") in LAST_EVENTS
                    yield event
        finally:
            if not is_settled:
                self.close("A training step was given up.")

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateEvent]:
        symptom, call = "it stopped before the end", None
        try:
            self._calls[call := self.entry.stub.Generate(request)] = request.adapter
            while isinstance(event := await _read(call), GenerateEvent):
                yield event
                if event.WhichOneof("event") in LAST_EVENTS:
                    return
        except grpc.aio.UsageError:
            pass  # the worker has just ended, and its channel is closed
        except grpc.aio.AioRpcError as error:
            symptom = failure_in_words(error)
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too, which is how `close` wakes us.
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            if call not in self._calls:
                raise Interrupted("Its adapter was withdrawn.") from None
        finally:
            if call:
                self._calls.pop(call, None)
                call.cancel()
        await asyncio.wait([self._closed], timeout=2 * EXIT_NEWS_S)
        raise CutOff(
            self._closed.result() if self._closed.done() else f"{self.entry.title} could not answer: {symptom}"
        )


class Pipeline:
    def __init__(self, placement: Placement, cluster: Cluster, slices: Slices) -> None:
        self.phase = Phase.LOADING
        self.reason: str | None = None
        self.placement = placement
        self.stopping: set[str] = set()  # the nodes that have said so in this epoch
        self._cluster = cluster
        self._slices = slices
        self._epoch: Epoch | None = None
        self._last_break = "The ring was linked anew."
        self._adapters: list[dict[str, AdapterState]] = []  # what each slice has said in this epoch

    @property
    def epoch(self) -> Epoch | None:
        """The one that takes requests."""
        return self._epoch if self.phase is Phase.READY and self._epoch and self._epoch.is_open else None

    @property
    def requests(self) -> int:
        """Those at the first slice now, running or waiting."""
        return self._epoch.requests if self._epoch else 0

    def generate(self, request: GenerateRequest, in_epoch: int | None) -> AsyncGenerator[GenerateEvent]:
        """A ring that trains has state, so its asker must name the epoch whose state it knows."""
        if self.phase is Phase.FAILED:
            raise SliceFailed(self.reason)
        if (epoch := self.epoch) is None:
            raise Interrupted(self.reason or "")
        if request.adapter and (state := state_on_ring(request.adapter, self._adapters)).phase != "ready":
            ending = {"failed": SliceFailed, "waiting": AdapterAbsent, "loading": Interrupted}[state.phase]
            raise ending(state.reason or "")
        if not self.placement.cargo.training:
            return epoch.generate(request)
        if in_epoch != epoch.number:
            raise Interrupted(self._last_break)
        return epoch.train(request)

    async def run(self) -> None:
        """Runs until it is cancelled, since even a slice that has failed starts afresh when its node restarts."""
        try:
            while True:
                pause_s = _RELINK_PAUSE_S
                try:
                    await self._run_epoch()
                except SliceFailed as failure:
                    self._enter(Phase.FAILED, str(failure))
                except BatonError as ending:
                    self._enter(Phase.LOADING if self.phase is Phase.LOADING else Phase.RESTARTING, str(ending))
                    pause_s = _FAILED_PAUSE_S if isinstance(ending, _Foreign) else pause_s
                except Exception as fault:
                    name = self.placement.cargo.name
                    reason = f"This is a fault in Baton, in linking {name}: {tracebacks.summary(fault)}"
                    if reason != self.reason:
                        log.exception("%s", reason)
                    self._enter(Phase.FAILED, reason)
                await asyncio.sleep(_FAILED_PAUSE_S if self.phase is Phase.FAILED else pause_s)
        finally:
            if self._epoch:
                self._epoch.close("Its slices were withdrawn.")

    def _enter(self, phase: Phase, reason: str | None) -> None:
        if self._epoch and reason:
            self._epoch.close(reason)
        if (phase, reason) != (self.phase, self.reason):
            name, self._last_break = self.placement.cargo.name, reason or self._last_break
            self._cluster.journal.record(RingChanged(name, self.placement.id, phase is Phase.READY, reason or ""))
            self.phase, self.reason = phase, reason
            self._cluster.changes.notify()

    async def _run_epoch(self) -> None:
        """Ends only by raising why the ring broke."""
        nodes = [part.node for part in self.placement.plan.slices]
        await self._cluster.changes.until(lambda: not any(map(self._cluster.absence, nodes)))
        self._adapters, self.stopping = [{} for _ in nodes], set()
        epoch, linked = secrets.randbits(63), asyncio.Semaphore(0)
        with contextlib.ExitStack() as stack:
            streams = []
            for node in nodes:
                streams.append(stream := self._cluster.mesh.open(node, LINK, Priority.INTERACTIVE))
                stack.callback(stream.abort, "the epoch is over")
            seats = [Seat(placement=self.placement.id, index=index, epoch=epoch) for index in range(len(nodes))]
            holders = [self._hold(stream, seat, linked) for stream, seat in zip(streams, seats, strict=True)]
            await race(*holders, self._open(epoch, streams, linked))

    async def _hold(self, stream: Stream, seat: Seat, linked: asyncio.Semaphore) -> None:
        await stream.send(seat.encode())
        async for message in stream:
            news = LinkNews.model_validate_json(message)
            if news.kind == "linked":
                linked.release()
            elif news.kind == "adapters":
                self._adapters[seat.index] = news.adapters
                if self._epoch:
                    self._epoch.cut_off(lambda adapter: state_on_ring(adapter, self._adapters).phase != "ready")
            elif news.kind == "stopping":
                self.stopping.add(stream.peer.id)
            else:
                raise {"failed": SliceFailed, "foreign": _Foreign, "ended": Interrupted}[news.kind](news.reason)
        raise Interrupted(f"{stream.peer.name} left the ring.")

    async def _open(self, number: int, streams: list[Stream], linked: asyncio.Semaphore) -> None:
        for _ in streams:
            await linked.acquire()
        first = self._slices.get(self.placement.tasks[0])
        if first and first.worker:  # or else it has just ended, and its link is about to say why
            self._epoch = Epoch(number, first.worker)
            if await self._answers(self._epoch):
                for stream in streams:
                    await stream.send(b"")
                if self.phase is not Phase.LOADING:
                    log.info("%s answers again.", self.placement.cargo.name)
                self._enter(Phase.READY, None)
                await self._epoch.ending()
        await asyncio.Future()

    async def _answers(self, epoch: Epoch) -> bool:
        """Some faults, such as an instruction that the processor lacks, show only in the first step."""
        try:
            async for _ in epoch.generate(_TRAINING_PROBE if self.placement.cargo.training else _PROBE):
                pass
        except Interrupted as error:
            epoch.entry.end(f"failed its first request. {error}")
            return False
        return True
