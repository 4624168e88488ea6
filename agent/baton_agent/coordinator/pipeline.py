"""One epoch of a deployment: a fixed set of workers in a ring, and the requests on it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence

import grpc

from baton_agent.api.serving import Unavailable
from baton_agent.node.ring import Link
from baton_agent.node.worker import EXIT_NEWS_S, Worker, WorkerEnded
from baton_contract.worker_pb2 import GenerateEvent, GenerateRequest, TokenIds

type _Call = grpc.aio.UnaryStreamCall[GenerateRequest, GenerateEvent]

_PROBE = GenerateRequest(token_ids=TokenIds(ids=[0]), max_tokens=1)
_LAST_EVENTS = ("refusal", "finished", "failure")


class Pipeline:
    def __init__(self, workers: Sequence[Worker], epoch: int) -> None:
        self._workers = workers
        self._epoch = epoch
        self._calls: set[_Call] = set()
        self._closed: asyncio.Future[Unavailable] = asyncio.get_running_loop().create_future()

    async def run(self, on_answer: Callable[[], None]) -> str:
        """Serves until a worker ends, and returns why. `on_answer` is called once a token has gone right round."""
        with contextlib.ExitStack() as stack:
            links = [stack.enter_context(Link(worker, self._epoch)) for worker in self._workers]
            try:
                await _together(*(link.open() for link in links))
                carriers = map(Link.carry, links, [*links[1:], links[0]])
                await _together(*carriers, self._probe(on_answer))
            except WorkerEnded as ended:
                self.close(str(ended), temporary=True)
        return str(self._closed.result())

    def close(self, reason: str, *, temporary: bool) -> None:
        """Fails every request in flight, at once."""
        if not self._closed.done():
            self._closed.set_result(Unavailable(reason, temporary=temporary))
            for call in self._calls:
                call.cancel()

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateEvent]:
        symptom = "it stopped before the end"
        try:
            with self._call(request) as call:
                while isinstance(event := await call.read(), GenerateEvent):
                    yield event
                    if event.WhichOneof("event") in _LAST_EVENTS:
                        return
        except grpc.aio.UsageError:
            pass  # the worker has just ended, and its channel is closed
        except grpc.aio.AioRpcError as error:
            symptom = error.details() or error.code().name
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too, which is how `close` wakes us.
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
        await asyncio.wait([self._closed], timeout=2 * EXIT_NEWS_S)
        if not self._closed.done():
            raise Unavailable(f"{self._workers[0].title} could not answer: {symptom}", temporary=True)
        reason = self._closed.result()
        raise Unavailable(str(reason), temporary=reason.temporary)

    @contextlib.contextmanager
    def _call(self, request: GenerateRequest) -> Iterator[_Call]:
        call = self._workers[0].stub.Generate(request)
        self._calls.add(call)
        try:
            yield call
        finally:
            self._calls.discard(call)
            call.cancel()

    async def _probe(self, on_answer: Callable[[], None]) -> None:
        """Some faults, such as an instruction that the processor lacks, show only in the first step."""
        try:
            async for _ in self.generate(_PROBE):
                pass
        except Unavailable as error:
            if not self._closed.done():
                self._workers[0].end(f"failed its first request. {error}")
        else:
            on_answer()


async def _together(*work: Awaitable[None]) -> None:
    """Ends all at the first failure.

    A supervisor that gives up cancels us just as its worker's link fails. `gather` and Python 3.12's `TaskGroup` would
    raise that failure and lose the cancellation.
    """
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for task in tasks:
            task.cancel()  # also keeps asyncio from logging a second failure
    for task in done:
        task.result()
