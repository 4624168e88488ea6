"""One generation over HTTP, from the worker's first event to the client's last byte, or to its hanging up."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from baton_agent.api.errors import ApiError
from baton_agent.api.replies import Json, Reply
from baton_contract.worker_pb2 import Delta, GenerateEvent

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class Exchange(Response):
    """Starlette's own responses notice a client that has left only when they next write, which can be minutes later."""

    def __init__(self, events: AsyncGenerator[GenerateEvent], reply: Reply, *, keep_alive_s: float | None) -> None:
        """Streams, unless `keep_alive_s` is None."""
        super().__init__()
        self._events = events
        self._reply = reply
        self._keep_alive_s = keep_alive_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            # The server says this both when the client hangs up and when the response is complete.
            while (await receive())["type"] != "http.disconnect":
                pass
            answering.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events) as events:
            try:
                prompt_tokens = len((await anext(events)).accepted.prompt)
                if self._keep_alive_s is not None:
                    await self._stream(events, prompt_tokens, send, self._keep_alive_s)
                    return
                response = await self._gather(events, prompt_tokens)
            except ApiError as error:
                response = error.response()
        await response(scope, receive, send)

    async def _gather(self, events: AsyncIterator[GenerateEvent], prompt_tokens: int) -> Response:
        deltas = []
        while (event := await anext(events)).HasField("delta"):
            deltas.append(event.delta)
        answer = Delta(text="".join(d.text for d in deltas), tokens=[token for d in deltas for token in d.tokens])
        return JSONResponse(self._reply.whole(answer, prompt_tokens, event.finished))

    async def _stream(
        self, events: AsyncIterator[GenerateEvent], prompt_tokens: int, send: Send, keep_alive_s: float
    ) -> None:
        async def write(body: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(keep_alive_s)
                await write(b": keep-alive\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        keeping_alive = asyncio.create_task(keep_alive())
        try:
            await write(_data(self._reply.first_chunks()))
            while (event := await anext(events)).HasField("delta"):
                if event.delta.text or event.delta.tokens:
                    await write(_data([self._reply.chunk(event.delta)]))
            ending = _data(self._reply.last_chunks(prompt_tokens, event.finished)) + b"data: [DONE]\n\n"
        except ApiError as error:
            ending = _data([error.body])
        finally:
            keeping_alive.cancel()
        await write(ending, more=False)


def _data(objects: Iterable[Json]) -> bytes:
    return b"".join(b"data: " + to_json(item) + b"\n\n" for item in objects)
