"""The cluster's uploaded files. Each stays on the member that took it, which its id names, and the others ask there."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from baton_agent.documents.extraction import Busy, Extractor
from baton_agent.documents.shelf import DiskFailed, Shelf, Upload
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.calls import Call
from baton_agent.mesh.roster import Record, Role
from baton_agent.mesh.streams import Priority, Stream
from baton_agent.node.folder import StateFolder
from baton_contract.extraction import Outcome
from baton_contract.tracebacks import MayQuote

log = logging.getLogger(__name__)

_ID = re.compile("file-(?P<stem>[0-9a-f]{28})(?P<node>[0-9a-f]{16})")
_CONTENT = "files/content"
_PIECE_BYTES = 1 << 18
_LIST_S = 5.0
_TIDY_S = 60.0


class NoSuchFile(BatonError, MayQuote):
    """Also for another key's file, whose existence is no business of the asker's."""


class HolderAway(BatonError):
    pass


@dataclass(frozen=True)
class File:
    id: str
    upload: Upload


class _Wanted(Record):
    owner: str
    stem: str


class _Page(Record):
    owner: str
    purpose: str | None
    after: str | None
    newest_first: bool
    limit: int


_LIST: Call[_Page, list[File]] = Call("files/list", _Page, list[File])
_DESCRIBE: Call[_Wanted, Upload | None] = Call("files/describe", _Wanted, Upload | None)
_DELETE: Call[_Wanted, Upload | None] = Call("files/delete", _Wanted, Upload | None)
# The file's name and its text, or why it must wait.
_EXTRACT: Call[_Wanted, tuple[str, Outcome] | str | None] = Call(
    "files/extract", _Wanted, tuple[str, Outcome] | str | None
)


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


class Files:
    """For members only, and only members may ask it. It lives as long as the event loop."""

    def __init__(self, cluster: Cluster, state: StateFolder, is_revoked: Callable[[str], bool]) -> None:
        self._cluster, self._mesh, self._is_revoked = cluster, cluster.mesh, is_revoked
        self.shelf, self.extractor = Shelf(state.uploads), Extractor(state)
        _LIST.serve(self._mesh, self._list_here)
        _DESCRIBE.serve(self._mesh, self._describe_here)
        _DELETE.serve(self._mesh, self._delete_here)
        _EXTRACT.serve(self._mesh, self._extract_here)
        self._mesh.serve(_CONTENT, self._send_content)
        self._tidying = asyncio.create_task(self._tidy())

    def held_here(self, upload: Upload) -> File:
        return File(f"file-{upload.stem}{self._cluster.id}", upload)

    async def page(
        self, owner: str, purpose: str | None, after: str | None, limit: int, *, newest_first: bool
    ) -> tuple[list[File], list[str]]:
        """The files, and the names of the members whose files are missing from them."""
        cluster = self._cluster
        members = [node.id for node in cluster.nodes if node.role is Role.MEMBER]
        question = _Page(owner=owner, purpose=purpose, after=after, newest_first=newest_first, limit=limit)
        answers = await _LIST.poll(
            self._mesh, (node for node in members if not cluster.absence(node)), question, _LIST_S
        )
        files = _cut([file for files in answers.values() for file in files], question)
        return files, [cluster.name(node) for node in members if node not in answers]

    async def describe(self, owner: str, file_id: str) -> File:
        return File(file_id, await self._ask(_DESCRIBE, owner, file_id))

    async def delete(self, owner: str, file_id: str) -> None:
        await self._ask(_DELETE, owner, file_id)

    async def extract(self, owner: str, file_id: str) -> tuple[str, Outcome]:
        """Its name and its text. Its own node extracts it, so only the text travels."""
        answer = await self._ask(_EXTRACT, owner, file_id)
        if isinstance(answer, str):
            raise Busy(answer)
        return answer

    async def content(self, owner: str, file_id: str) -> AsyncGenerator[bytes]:
        with self._holder(owner, file_id) as (node, wanted):
            async with self._mesh.open(node, _CONTENT, Priority.BULK) as stream:
                await stream.send(wanted.encode())
                async for piece in stream:
                    yield piece

    async def _tidy(self) -> NoReturn:
        """Deletes files as they expire, and those of revoked keys, which nobody else could delete."""
        while True:
            for upload in self.shelf.unwanted(self._is_revoked):
                with contextlib.suppress(DiskFailed):
                    await self._discard(upload)
            await asyncio.sleep(_TIDY_S)

    async def _ask[Answer](self, call: Call[_Wanted, Answer | None], owner: str, file_id: str) -> Answer:
        with self._holder(owner, file_id) as (node, wanted):
            answer = await call.ask(self._mesh, node, wanted)
        if answer is None:
            raise _no_such_file(file_id)
        return answer

    @contextlib.contextmanager
    def _holder(self, owner: str, file_id: str) -> Iterator[tuple[str, _Wanted]]:
        cluster, parts = self._cluster, _ID.fullmatch(file_id)
        if parts and self._mesh.roster.revocation(parts["node"]):
            raise NoSuchFile(f"{file_id} was on {cluster.name(parts['node'])}, which was revoked. Upload it again.")
        node = parts and self._mesh.roster.get(parts["node"])
        if not parts or not node or node.role is not Role.MEMBER:
            raise _no_such_file(file_id)
        try:
            if absence := cluster.absence(node.id):
                raise BatonError(absence)
            yield node.id, _Wanted(owner=owner, stem=parts["stem"])
        except BatonError as error:
            raise HolderAway(
                f"{file_id} is kept on {node.name}, which cannot serve it now ({error}). "
                "Try again when that node is back, or upload the file again."
            ) from error

    async def _list_here(self, page: _Page) -> list[File]:
        uploads = (upload for upload in self.shelf.all(page.owner) if page.purpose in (None, upload.purpose))
        return _cut(list(map(self.held_here, uploads)), page)

    async def _describe_here(self, wanted: _Wanted) -> Upload | None:
        return self.shelf.get(wanted.owner, wanted.stem)

    async def _delete_here(self, wanted: _Wanted) -> Upload | None:
        if upload := self.shelf.get(wanted.owner, wanted.stem):
            await self._discard(upload)
        return upload

    async def _discard(self, upload: Upload) -> None:
        self.extractor.forget(upload.owner, upload.sha256)
        await self.shelf.delete(upload)

    async def _extract_here(self, wanted: _Wanted) -> tuple[str, Outcome] | str | None:
        if (upload := self.shelf.get(wanted.owner, wanted.stem)) is None:
            return None
        try:
            path = self.shelf.path(upload.stem)
            return upload.filename, await self.extractor.extract(upload.owner, upload.sha256, path, upload.filename)
        except Busy as busy:
            return str(busy)
        except FileNotFoundError:
            if self.shelf.get(wanted.owner, wanted.stem):
                raise
            return None  # it was deleted while it waited

    async def _send_content(self, stream: Stream) -> None:
        wanted = _Wanted.model_validate_json(await stream.receive() or b"")
        if (upload := self.shelf.get(wanted.owner, wanted.stem)) is None:
            raise BatonError("the file was deleted")
        try:
            with self.shelf.path(upload.stem).open("rb") as file:
                while piece := await asyncio.to_thread(file.read, _PIECE_BYTES):
                    await stream.send(piece)
        except OSError as error:
            log.warning("Cannot read an uploaded file: %s", error)
            raise BatonError(f"the file cannot be read: {error.strerror}") from error


def _cut(files: list[File], page: _Page) -> list[File]:
    """Ids sort by time, so `after` still marks a place once its file has been deleted."""
    if page.after:
        files = [file for file in files if (file.id < page.after if page.newest_first else file.id > page.after)]
    return sorted(files, key=lambda file: file.id, reverse=page.newest_first)[: page.limit]


def _no_such_file(file_id: str) -> NoSuchFile:
    return NoSuchFile(f"This key has no file with the id {file_id[:100]!r}. GET /v1/files lists those that it has.")
