"""One generation over HTTP, from the worker's first event to the client's last byte, or to its hanging up."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton_agent.api.bodies import Json
from baton_agent.api.dispatch import Listener, while_connected
from baton_agent.api.errors import ApiError
from baton_agent.api.replies import Reply
from baton_contract.worker_pb2 import GenerateEvent

KEEP_ALIVE_S = 5.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class Exchange(Response):
    def __init__(self, generate: Callable[[Listener], Awaitable[None]], reply: Reply, *, streams: bool) -> None:
        super().__init__()
        self._generate = generate
        self._reply = reply
        self._streams = streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect):
            if response := await while_connected(receive, self._answer(send)):
                await response(scope, receive, send)
            else:
                await send({"type": "http.response.body"})

    async def _answer(self, send: Send) -> Response | None:
        """None if it has been streamed. A stream begins at the first event, so that a refusal can have its status."""
        stream = _Stream(send)

        async def listen(choice: int, event: GenerateEvent) -> None:
            chunks = self._reply.take(choice, event)
            if self._streams:
                await stream.write(_framed(chunks))

        try:
            with contextlib.closing(stream):
                await self._generate(listen)
        except ApiError as error:
            if not stream.has_begun:
                return error.response()
            await stream.write(_framed(self._reply.failure(error)))
            return None
        if not self._streams:
            return Response(to_json(self._reply.whole()), media_type="application/json")
        await stream.write(_framed(self._reply.last_chunks()) + self._reply.farewell)
        return None


class _Stream:
    """Server-sent events. Several choices may write at once."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._turn = asyncio.Lock()
        self._keeping_alive: asyncio.Task[None] | None = None

    @property
    def has_begun(self) -> bool:
        return self._keeping_alive is not None

    async def write(self, body: bytes) -> None:
        async with self._turn:
            if not self.has_begun:
                await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self._keeping_alive = asyncio.create_task(self._keep_alive())
            if body:
                await self._send({"type": "http.response.body", "body": body, "more_body": True})

    def close(self) -> None:
        """Ends the keep-alives."""
        if self._keeping_alive:
            self._keeping_alive.cancel()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            await self.write(b": keep-alive\n\n")


def _framed(chunks: Iterable[Json]) -> bytes:
    def frame(chunk: Json) -> bytes:
        name = f"event: {chunk['type']}\n" if "type" in chunk else ""
        return name.encode() + b"data: " + to_json(chunk) + b"\n\n"

    return b"".join(map(frame, chunks))
