"""Typed questions and answers over streams. A node asks itself in the same way as any other."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from pydantic import TypeAdapter

from baton_agent.errors import BatonError
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.roster import Node, Role
from baton_agent.mesh.streams import Stream, StreamError
from baton_agent.waiting import race

log = logging.getLogger(__name__)

MEMBERS = (Role.MEMBER,)
WORKING_NODES = (Role.MEMBER, Role.COMPUTE)

_ANSWER, _REFUSAL = b"+", b"-"


@dataclass(frozen=True)
class Call[Question, Answer]:
    """A handler's `BatonError` is raised in the asker in the same words. A `StreamError` means that no answer came."""

    name: str
    question_type: Any
    answer_type: Any
    askers: Collection[Role] = MEMBERS

    @cached_property
    def _question(self) -> TypeAdapter[Question]:
        return TypeAdapter(self.question_type)

    @cached_property
    def _answer(self) -> TypeAdapter[Answer]:
        return TypeAdapter(self.answer_type)

    def serve(self, mesh: Mesh, handler: Callable[[Question], Awaitable[Answer]]) -> None:
        self.serve_with_asker(mesh, lambda question, _: handler(question))

    def serve_with_asker(self, mesh: Mesh, handler: Callable[[Question, Node], Awaitable[Answer]]) -> None:
        async def once(question: Question, asker: Node) -> AsyncGenerator[Answer]:
            yield await handler(question, asker)

        self._serve(mesh, once)

    def serve_many(self, mesh: Mesh, handler: Callable[[Question], AsyncGenerator[Answer]]) -> None:
        self._serve(mesh, lambda question, _: handler(question))

    def _serve(self, mesh: Mesh, handler: Callable[[Question, Node], AsyncGenerator[Answer]]) -> None:
        """The handler is cancelled if its asker goes."""

        async def answer(stream: Stream) -> None:
            try:
                question = self._question.validate_json(await stream.receive() or b"")
                async with aclosing(handler(question, stream.peer)) as answers:
                    async for each in answers:
                        await stream.send(_ANSWER + self._answer.dump_json(each))
            except (BatonError, OSError) as error:
                await stream.send(_REFUSAL + str(error).encode(errors="backslashreplace"))

        mesh.serve(self.name, lambda stream: race(answer(stream), stream.broken()), self.askers)

    async def ask(self, mesh: Mesh, node: str, question: Question) -> Answer:
        (answer,) = [each async for each in self.ask_many(mesh, node, question)]
        return answer

    async def ask_many(self, mesh: Mesh, node: str, question: Question) -> AsyncGenerator[Answer]:
        async with mesh.open(node, self.name) as stream:
            await stream.send(self._question.dump_json(question))
            async for message in stream:
                if message.startswith(_REFUSAL):
                    raise BatonError(message[1:].decode())
                yield self._answer.validate_json(message[1:])

    async def poll(
        self, mesh: Mesh, nodes: Iterable[str], question: Question, timeout_s: float, *, strict: bool = False
    ) -> dict[str, Answer]:
        """The answers of those that answer in time. This node's own is always waited for.

        Another node's refusal is only logged, unless `strict`, so that one broken node cannot stop the rest.
        """
        answers = {}

        async def one(node: str) -> None:
            try:
                async with asyncio.timeout(None if node == mesh.node.id else timeout_s):
                    answers[node] = await self.ask(mesh, node, question)
            except (TimeoutError, StreamError):
                pass
            except (BatonError, ValueError) as error:
                if node == mesh.node.id:
                    raise
                cause = error if isinstance(error, BatonError) else "Install the same release of Baton on every node."
                words = f"{known.name if (known := mesh.roster.get(node)) else node} could not answer {self.name!r}: "
                if strict:
                    raise BatonError(f"{words}{cause}") from None
                _warn_once(f"{words}{cause}")

        await asyncio.gather(*map(one, nodes))
        return answers


@lru_cache(maxsize=64)
def _warn_once(words: str) -> None:
    log.warning("%s", words)
