"""How a member reads the whole cluster's records: the collector's, and then whatever living nodes hold beyond those."""

import asyncio
import contextlib
import time
import weakref
import zlib
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing

from baton_agent.diagnostics.delivery import LARGEST_BATCH_BYTES
from baton_agent.diagnostics.keeper import Keeper
from baton_agent.diagnostics.pages import PAGE, QUESTION, Page, Question, in_thread, paginate, written_by
from baton_agent.diagnostics.query import Marks, Query, are_sound
from baton_agent.diagnostics.store import OWN_LIMITS, Store, admitted
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.mesh import Mesh, Route
from baton_agent.mesh.roster import Node, Role
from baton_agent.mesh.streams import Stream
from baton_agent.waiting import cancel_all

_COLLECTED, _OWN = "journal/collected", "journal/own"
_ANSWER_S = 3.0  # for the sign that a node has heard the question
_PAGE_S = 30.0
_WHOLE_S = 60.0  # for all the pages of a node that is no member
# JSON may spell a byte with two.
_LARGEST_PAGE_BYTES = 4 * LARGEST_BATCH_BYTES
_LARGEST_JOURNAL_BYTES = 2 * OWN_LIMITS.file_bytes * OWN_LIMITS.files

type _Reader = Callable[[Question], Iterator[Page]]

# A node reads its own files without the mesh, which would take most of a large bundle's time.
_READERS: weakref.WeakKeyDictionary[Mesh, dict[str, _Reader]] = weakref.WeakKeyDictionary()


def serve(mesh: Mesh, keeper: Keeper, store: Store | None) -> None:
    """Only members may read. `store` is the collector's."""
    node = mesh.node.id

    def own(question: Question) -> Iterator[Page]:
        marks, lines = keeper.read(question.after.get(node, {}), question.query)
        yield from paginate(node, marks, written_by(node, lines))

    readers: dict[str, _Reader] = {_OWN: own}
    if store:
        readers[_COLLECTED] = lambda question: store.pages(question.query, question.after)
    _READERS[mesh] = readers
    for service, reader in readers.items():
        mesh.serve(service, lambda stream, reader=reader: _answer(stream, reader))  # type: ignore[misc]


async def pages(cluster: Cluster, question: Question) -> AsyncGenerator[Page]:
    """Each node's lines come in order, and once."""
    mesh, query = cluster.mesh, question.query
    after = {node: dict(marks) for node, marks in question.after.items()}
    collector = mesh.roster.get(cluster.coordinator)
    assert collector
    failure = cluster.absence(collector.id)
    if not failure:
        try:
            async with aclosing(_ask(mesh, collector, _COLLECTED, question)) as answer:
                async for page in answer:
                    page.note(after)
                    yield page
        except BatonError as error:
            failure = str(error)
    if failure:
        yield Page(gap=f"The collector, {collector.name}, could not be read ({failure}). Only living nodes are shown.")
    living = [node for node in mesh.roster.nodes if query.wants_node(node.id, node.name) and _is_living(cluster, node)]
    async with aclosing(_merged([_beyond(mesh, node, query, after.get(node.id, {})) for node in living])) as merged:
        async for page in merged:
            yield page


def _is_living(cluster: Cluster, node: Node) -> bool:
    if node.role is Role.RELAY:
        return cluster.mesh.path(node.id) is not Route.NONE
    return not cluster.absence(node.id)


async def _answer(stream: Stream, reader: _Reader) -> None:
    question = QUESTION.validate_json(await stream.receive() or b"")
    await stream.send(_packed(Page()))
    async for message in in_thread(map(_packed, reader(question))):
        await stream.send(message)


def _packed(page: Page) -> bytes:
    return zlib.compress(page.line(), 1)


async def _ask(mesh: Mesh, node: Node, service: str, question: Question) -> AsyncGenerator[Page]:
    try:
        if node.id == mesh.node.id:
            async for page in in_thread(_READERS[mesh][service](question)):
                yield page
            return
        async with mesh.open(node.id, service) as stream:
            await stream.send(QUESTION.dump_json(question))
            await asyncio.wait_for(stream.receive(), _ANSWER_S)
            while message := await asyncio.wait_for(stream.receive(), _PAGE_S):
                yield PAGE.validate_json(zlib.decompressobj().decompress(message, _LARGEST_PAGE_BYTES))
    except TimeoutError:
        raise BatonError("it did not answer") from None
    except OSError as error:
        raise BatonError(error.strerror) from None
    except (ValueError, zlib.error):
        raise BatonError("its answer could not be understood") from None


async def _beyond(mesh: Mesh, node: Node, query: Query, marks: Marks) -> AsyncGenerator[Page]:
    """A node speaks only for itself, and one that is no member is held to that."""
    size_bytes, deadline_s = 0, time.monotonic() + _WHOLE_S
    try:
        async with aclosing(_ask(mesh, node, _OWN, Question(query, {node.id: marks}))) as answer:
            async for page in answer:
                if node.role is Role.MEMBER:
                    yield page
                    continue
                size_bytes += max(len(page.lines), 1 << 16)
                if size_bytes > _LARGEST_JOURNAL_BYTES or not are_sound(page.marks):
                    raise BatonError("it sent more than a journal holds")
                if time.monotonic() >= deadline_s:
                    raise BatonError("it took too long")
                lines = await asyncio.to_thread(admitted, page.lines, node.id, node.name)
                yield Page(node.id, b"".join(lines), page.marks)
    except BatonError as error:
        yield Page(gap=f"The latest records of {node.name} could not be read: {error}.")


async def _merged(sources: list[AsyncGenerator[Page]]) -> AsyncGenerator[Page]:
    """All are asked at once, so that nodes which do not answer cost one wait."""

    async def drain(source: AsyncGenerator[Page]) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(arrived.put_nowait, None)
            async with aclosing(source):
                async for page in source:
                    await room.acquire()
                    arrived.put_nowait(page)

    arrived: asyncio.Queue[Page | None] = asyncio.Queue()
    room = asyncio.Semaphore(4)
    tasks = [asyncio.create_task(drain(source)) for source in sources]
    try:
        for _ in tasks:
            while page := await arrived.get():
                room.release()
                yield page
        await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)
