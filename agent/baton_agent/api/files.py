"""`/v1/files`, and the text of the files that are parts of messages."""

import asyncio
import contextlib
import functools
import hashlib
import logging
from collections.abc import AsyncGenerator, Iterator
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request, Response
from starlette.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from baton_agent.api.attachments import Attachment
from baton_agent.api.bodies import Json
from baton_agent.api.caller import caller_of
from baton_agent.api.errors import DO_NOT_RETRY, ApiError
from baton_agent.documents.extraction import Busy
from baton_agent.documents.files import File, Files, HolderAway, NoSuchFile, is_id
from baton_agent.documents.form import FILE_FIELD, MAX_OVERHEAD_BYTES, BadForm, Form, read_form
from baton_agent.documents.naming import LONGEST_NAME_CHARACTERS, disposition, framed, quoted
from baton_agent.documents.shelf import DiskFailed, OverQuota, TooLarge
from baton_contract.extraction import Fault

log = logging.getLogger(__name__)

MAX_PAGE_FILES = 10_000
SHORTEST_LIFETIME_S, LONGEST_LIFETIME_S = 3_600, 2_592_000

Purpose = Literal["user_data", "fine-tune", "assistants", "batch", "evals", "vision"]
_ANCHOR, _SECONDS = "expires_after[anchor]", "expires_after[seconds]"
_FORM = {
    "type": "object",
    "required": [FILE_FIELD, "purpose"],
    "additionalProperties": False,
    "properties": {
        FILE_FIELD: {"type": "string", "format": "binary"},
        "purpose": {"type": "string", "enum": list(get_args(Purpose))},
        _ANCHOR: {"type": "string", "enum": ["created_at"]},
        _SECONDS: {"type": "integer", "minimum": SHORTEST_LIFETIME_S, "maximum": LONGEST_LIFETIME_S},
    },
}
_TAKES_FORM = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}}
_BYTES = "application/octet-stream"

_FAULT_STATUSES = {Fault.TOO_LARGE: 413, Fault.UNSUPPORTED: 415, Fault.CRASHED: 422, Fault.TIMED_OUT: 422}
_FAILURES: dict[type[Exception], tuple[int, str, dict[str, str] | None]] = {
    BadForm: (400, "invalid_form", None),
    NoSuchFile: (404, "file_not_found", None),
    TooLarge: (413, "file_too_large", None),
    OverQuota: (413, "file_quota_exceeded", None),
    Busy: (429, "too_many_documents", {"Retry-After": "2"}),
    HolderAway: (503, "file_unavailable", None),
    DiskFailed: (507, "disk_full", DO_NOT_RETRY),
}


class FileApi:
    def __init__(self, files: Files) -> None:
        self._files = files

    def routes(self) -> APIRouter:
        router = APIRouter(prefix="/v1/files")
        router.post("", openapi_extra=_TAKES_FORM)(self.create_file)
        router.get("")(self.list_files)
        router.get("/{file_id}")(self.retrieve_file)
        router.delete("/{file_id}")(self.delete_file)
        downloads = router.get(
            "/{file_id}/content", response_class=Response, responses={200: {"content": {_BYTES: {}}}}
        )
        downloads(self.download_file)
        return router

    async def text(self, attachment: Attachment, caller: str) -> str:
        with as_api_errors(attachment.param):
            if attachment.data is None:
                name, outcome = await self._files.extract(caller, attachment.file_id or "")
            else:
                name, sha256 = attachment.filename, await asyncio.to_thread(hashlib.sha256, attachment.data)
                outcome = await self._files.extractor.extract(caller, sha256.hexdigest(), attachment.data, name)
        if fault := outcome.fault:
            message = f"{quoted(name) if name else f'The file at {attachment.param}'} {outcome.cause}"
            raise ApiError(_FAULT_STATUSES.get(fault, 400), message, param=attachment.param, code=fault)
        return framed(name, outcome.text)

    async def create_file(self, http: Request) -> Json:
        shelf, owner = self._files.shelf, caller_of(http)
        with as_api_errors(FILE_FIELD), shelf.drafting(owner) as draft:
            least_bytes = max(0, int(http.headers.get("content-length", 0)) - MAX_OVERHEAD_BYTES)
            shelf.check_room(owner, least_bytes, least_bytes)
            write = functools.partial(shelf.append, draft)
            form = await read_form(http.headers.get("content-type", ""), http.stream(), write)
            filename, purpose, lifetime_s = _settings(form)
            if not draft.size_bytes:
                raise ApiError(400, "The file is empty.", param=FILE_FIELD)
            return _describe(self._files.held_here(await shelf.keep(draft, filename, purpose, lifetime_s)))

    async def list_files(
        self,
        http: Request,
        purpose: str | None = None,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE_FILES)] = MAX_PAGE_FILES,
        order: Literal["asc", "desc"] = "desc",
    ) -> JSONResponse:
        if after and not is_id(after):
            raise ApiError(400, "after: it must be the id of a file.", param="after")
        owner = caller_of(http)
        files, away = await self._files.page(owner, purpose or None, after, limit + 1, newest_first=order == "desc")
        data = list(map(_describe, files[:limit]))
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return JSONResponse(
            {"object": "list", "data": data, "has_more": len(files) > limit, **ends, "nodes_away": away}
        )

    async def retrieve_file(self, http: Request, file_id: str) -> Json:
        with as_api_errors("file_id"):
            return _describe(await self._files.describe(caller_of(http), file_id))

    async def delete_file(self, http: Request, file_id: str) -> Json:
        with as_api_errors("file_id"):
            await self._files.delete(caller_of(http), file_id)
        return {"id": file_id, "object": "file", "deleted": True}

    async def download_file(self, http: Request, file_id: str) -> Response:
        with as_api_errors("file_id"):
            file = await self._files.describe(caller_of(http), file_id)
            pieces = self._files.content(file.upload.owner, file_id)
            return _Download(file, await anext(pieces, b""), pieces)


class _Download(StreamingResponse):
    """Its length is given, so that a client notices if the file's node goes away half way."""

    def __init__(self, file: File, first: bytes, rest: AsyncGenerator[bytes]) -> None:
        async def pieces() -> AsyncGenerator[bytes]:
            yield first
            async for piece in rest:
                yield piece

        headers = {
            "Content-Length": str(file.upload.size_bytes),
            "Content-Disposition": disposition(file.upload.filename),
            "X-Content-Type-Options": "nosniff",
        }
        super().__init__(pieces(), headers=headers, media_type=_BYTES)
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with contextlib.aclosing(self._rest):
                await super().__call__(scope, receive, send)
        except HolderAway as error:
            log.warning("A download broke off: %s", error)


def _settings(form: Form) -> tuple[str, str, int | None]:
    """The file's name, its purpose and its lifetime."""
    fields = dict(form.fields)
    purpose, anchor, seconds = (fields.pop(name, None) for name in ("purpose", _ANCHOR, _SECONDS))
    for name in fields:
        raise ApiError(400, f"{name[:100]}: Baton does not implement this field.", param=name[:100])
    if form.filename is None:
        raise ApiError(400, "The form has no field named `file`.", param=FILE_FIELD)
    if len(form.filename) > LONGEST_NAME_CHARACTERS:
        raise ApiError(400, f"The file's name is over {LONGEST_NAME_CHARACTERS} characters long.", param=FILE_FIELD)
    if purpose is None or purpose not in get_args(Purpose):
        raise ApiError(400, f"purpose: it must be one of {', '.join(get_args(Purpose))}.", param="purpose")
    if anchor is None and seconds is None:
        return form.filename, purpose, None
    lifetime_s = int(seconds) if seconds and seconds.isdecimal() and len(seconds) < 10 else 0
    if anchor != "created_at" or not SHORTEST_LIFETIME_S <= lifetime_s <= LONGEST_LIFETIME_S:
        needs = f"the anchor `created_at`, and from {SHORTEST_LIFETIME_S:,} to {LONGEST_LIFETIME_S:,} seconds"
        raise ApiError(400, f"expires_after: it needs {needs}.", param="expires_after")
    return form.filename, purpose, lifetime_s


def _describe(file: File) -> Json:
    upload = file.upload
    return {
        "id": file.id,
        "object": "file",
        "bytes": upload.size_bytes,
        "created_at": upload.created_s,
        "expires_at": upload.expires_s,
        "filename": upload.filename,
        "purpose": upload.purpose,
        "status": "processed",
    }


@contextlib.contextmanager
def as_api_errors(param: str) -> Iterator[None]:
    try:
        yield
    except tuple(_FAILURES) as error:
        status, code, headers = _FAILURES[type(error)]
        raise ApiError(status, str(error), param=param, code=code, headers=headers) from error
