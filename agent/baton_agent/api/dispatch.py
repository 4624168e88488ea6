"""Finds a request's model, holds its place in that model's queue, and turns the model's failures into errors."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from baton_agent.api.caller import caller_of
from baton_agent.api.errors import DO_NOT_RETRY, ApiError
from baton_agent.api.serving import Model, Models, Unavailable
from baton_agent.waiting import race, together
from baton_contract.worker_pb2 import GenerateEvent, GenerateRequest, Question, Response

MAX_WAITING = 128  # for each model, besides the requests that are running
# For a client that names no model when it asks for the tokenizer.
UNDER_MODEL = "/models/{named_in_path:path}"

type Listener = Callable[[int, GenerateEvent], Awaitable[None]]


def has_room(held: Counter[str], caller: str, places: int, limit: int) -> bool:
    """A caller has its equal share of a queue even when others have filled it, since those cannot be turned out.

    The shares shrink as callers come, so with k of them the queue is at most 1 + 1/2 + ... + 1/k times the limit.
    """
    return held.total() + places <= limit or held[caller] + places <= limit // len({*held, caller})


class Dispatcher:
    def __init__(self, models: Models) -> None:
        self.models = models
        self._held: dict[str, Counter[str]] = defaultdict(Counter)  # by model, and then by caller

    def find(self, name: str | None) -> Model:
        """With no name, the only model."""
        deployed = {model.name: model for model in self.models.deployed()}
        if name is None and len(deployed) == 1:
            (name,) = deployed
        if name in deployed:
            return deployed[name]
        choices = f"Deployed: {', '.join(deployed) or 'none'}."
        if name is None:
            raise ApiError(400, f"The request must name a model. {choices}", param="model")
        raise ApiError(404, f"No model named {name!r} is deployed. {choices}", param="model", code="model_not_found")

    def find_for(self, http: Request, name: str | None) -> Model:
        """For a route that is also `UNDER_MODEL`."""
        in_path = http.path_params.get("named_in_path", name)
        if name not in (None, in_path):
            raise ApiError(400, f"The request names the model {name!r}, but its path {in_path!r}.", param="model")
        return self.find(in_path)

    async def generate(
        self, model: Model, caller: str, choices: Iterator[GenerateRequest], count: int, listener: Listener
    ) -> None:
        """Gives the listener each event with its choice's number, until all have finished or one has failed.

        Only as many are sent as the model runs at once. So a later request waits for one of them, and not for all.
        """
        numbered = enumerate(choices)

        async def lane() -> None:
            for choice, request in numbered:
                try:
                    async with aclosing(_events(model, request)) as events:
                        async for event in events:
                            await listener(choice, event)
                except ApiError as error:
                    error.choice = choice
                    raise

        with self._admitted(model, caller, places := min(count, model.parallel)):
            await together(lane() for _ in range(places))

    @contextlib.contextmanager
    def _admitted(self, model: Model, caller: str, places: int) -> Iterator[None]:
        """A request gets all its places or none, so two can never wait for each other."""
        held = self._held[model.name]
        if not has_room(held, caller, places, model.parallel + MAX_WAITING):
            message = (
                f"{model.name} already holds {held.total()} requests, and has no room for this. Try again shortly."
            )
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "2"})
        held[caller] += places
        try:
            yield
        finally:
            held[caller] -= places
            if not held[caller]:
                del held[caller]

    async def ask(self, http: Request, name: str | None, question: Question) -> Response:
        """For a request whose body has been read. The question is withdrawn if its client hangs up."""
        model = self.find(name)
        request = GenerateRequest(question=question, cache_scope=caller_of(http))

        async def response() -> Response:
            return [event async for event in _events(model, request)][-1].response

        with self._admitted(model, request.cache_scope, 1):
            return await while_connected(http.receive, response())


async def _events(model: Model, request: GenerateRequest) -> AsyncGenerator[GenerateEvent]:
    """Never ends quietly, because the SDK takes a stream that merely stops for a complete answer."""
    try:
        async with aclosing(model.generate(request)) as events:
            async for event in events:
                kind = event.WhichOneof("event")
                if kind == "refusal":
                    raise ApiError(400, event.refusal.message, param=event.refusal.param, code=event.refusal.code)
                if kind == "failure":
                    raise ApiError(500, event.failure, headers=DO_NOT_RETRY)
                yield event
                if kind in ("finished", "response"):
                    return
    except Unavailable as error:
        headers = {"Retry-After": "5"} if error.temporary else DO_NOT_RETRY
        raise ApiError(503, str(error), code="model_unavailable", headers=headers) from None
    raise ApiError(500, "The worker ended its reply before the answer was finished.")


async def while_connected[T](receive: Receive, work: Awaitable[T]) -> T:
    """Starlette notices a client that has left only when it next writes, which can be minutes later."""

    async def hang_up() -> T:
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    return await race(work, hang_up())
