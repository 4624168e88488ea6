"""The files that were uploaded to this node. Each is its bytes and a record, and exists once the record does."""

import asyncio
import contextlib
import hashlib
import logging
import os
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Literal

from baton_agent.durable import DRAFT_PREFIX, replace_file
from baton_agent.errors import BatonError
from baton_agent.mesh.roster import Record
from baton_agent.node.folder import PRIVATE
from baton_agent.sizes import format_bytes
from baton_agent.state.contents import UPLOAD_STEM

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 512_000_000
MAX_OWNER_BYTES = 10_000_000_000
MAX_OWNER_FILES = 10_000
# Uploads never take the room that the node's own state and logs need.
SPARE_DISK_BYTES = 500_000_000


class TooLarge(BatonError):
    pass


class OverQuota(BatonError):
    pass


class DiskFailed(BatonError):
    pass


class Upload(Record):
    version: Literal[1] = 1
    stem: str  # Sorts by the time of upload.
    owner: str
    filename: str
    purpose: str
    size_bytes: int
    sha256: str
    created_s: int
    expires_s: int | None


class Shelf:
    def __init__(self, folder: Path) -> None:
        """For the process that has claimed the state folder."""
        self._folder = folder
        self._uploads: dict[str, Upload] = {}
        self._drafts: set[Draft] = set()
        self._owner_bytes: Counter[str] = Counter()
        self._owner_files: Counter[str] = Counter()
        for path in folder.glob(f"{UPLOAD_STEM}.json"):
            try:
                self._add(Upload.model_validate_json(path.read_bytes()))
            except (OSError, ValueError):
                log.warning("%s is damaged, or from a later Baton. Its file is kept, but not served.", path)
        unrecorded = (path for path in folder.glob(f"{UPLOAD_STEM}.data") if not path.with_suffix(".json").exists())
        for path in (*unrecorded, *folder.glob(f"{DRAFT_PREFIX}*")):
            with contextlib.suppress(OSError):
                path.unlink()

    def get(self, owner: str, stem: str) -> Upload | None:
        upload = self._uploads.get(stem)
        return upload if upload and upload.owner == owner and not _has_expired(upload) else None

    def all(self, owner: str) -> list[Upload]:
        return [upload for upload in self._uploads.values() if upload.owner == owner and not _has_expired(upload)]

    def unwanted(self, is_revoked: Callable[[str], bool]) -> list[Upload]:
        revoked = set(filter(is_revoked, +self._owner_files))
        return [upload for upload in self._uploads.values() if upload.owner in revoked or _has_expired(upload)]

    def path(self, stem: str) -> Path:
        return self._folder / f"{stem}.data"

    async def delete(self, upload: Upload) -> None:
        path = self.path(upload.stem)
        with _on_disk():
            path.with_suffix(".json").unlink(missing_ok=True)
            if self._uploads.pop(upload.stem, None):
                self._owner_bytes[upload.owner] -= upload.size_bytes
                self._owner_files[upload.owner] -= 1
            await asyncio.to_thread(path.unlink, missing_ok=True)

    @contextlib.contextmanager
    def drafting(self, owner: str) -> Iterator["Draft"]:
        """What is not kept by the end of the block is deleted."""
        if self._owner_files[owner] + sum(draft.owner == owner for draft in self._drafts) >= MAX_OWNER_FILES:
            raise OverQuota(f"This key has {MAX_OWNER_FILES:,} files on this node, which is its limit. Delete some.")
        path = self.path(f"{time.time_ns():016x}{secrets.token_hex(6)}")
        with _on_disk():
            self._folder.mkdir(PRIVATE, exist_ok=True)
            # Unbuffered, so that closing it has nothing to write to a full disk.
            file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", buffering=0)
        self._drafts.add(draft := Draft(owner, path, file))
        try:
            with file:
                yield draft
        finally:
            self._drafts.remove(draft)
            if path.stem not in self._uploads:
                path.with_suffix(".json").unlink(missing_ok=True)
                path.unlink(missing_ok=True)

    def check_room(self, owner: str, file_bytes: int, more_bytes: int) -> None:
        """Whether a file may grow by `more_bytes` to `file_bytes`. Uploads that are under way count."""
        if file_bytes > MAX_FILE_BYTES:
            raise TooLarge(f"The file is over the limit of {format_bytes(MAX_FILE_BYTES)} for an upload.")
        arriving_bytes = sum(draft.size_bytes for draft in self._drafts if draft.owner == owner)
        if self._owner_bytes[owner] + arriving_bytes + more_bytes > MAX_OWNER_BYTES:
            limit = format_bytes(MAX_OWNER_BYTES)
            raise OverQuota(f"The file would take this key over its limit of {limit} on this node. Delete some files.")
        with _on_disk():
            if shutil.disk_usage(self._folder).free - more_bytes < SPARE_DISK_BYTES:
                raise DiskFailed(
                    f"The file would leave under {format_bytes(SPARE_DISK_BYTES)} free on this node's disk. "
                    "Delete some files, or ask the operator to make room."
                )

    async def append(self, draft: "Draft", data: bytes) -> None:
        self.check_room(draft.owner, draft.size_bytes + len(data), len(data))
        draft.size_bytes += len(data)
        with _on_disk():
            await asyncio.to_thread(draft.write, data)

    async def keep(self, draft: "Draft", filename: str, purpose: str, lifetime_s: int | None) -> Upload:
        now_s = int(time.time())
        upload = Upload(
            stem=draft.path.stem,
            owner=draft.owner,
            filename=filename,
            purpose=purpose,
            size_bytes=draft.size_bytes,
            sha256=draft.digest.hexdigest(),
            created_s=now_s,
            expires_s=lifetime_s and now_s + lifetime_s,
        )
        with _on_disk():
            await asyncio.to_thread(os.fsync, draft.file.fileno())
            await asyncio.to_thread(replace_file, draft.path.with_suffix(".json"), upload.encode())
        self._add(upload)
        return upload

    def _add(self, upload: Upload) -> None:
        self._uploads[upload.stem] = upload
        self._owner_bytes[upload.owner] += upload.size_bytes
        self._owner_files[upload.owner] += 1


class Draft:
    """A file on its way in."""

    def __init__(self, owner: str, path: Path, file: IO[bytes]) -> None:
        self.owner, self.path, self.file = owner, path, file
        self.size_bytes = 0
        self.digest = hashlib.sha256()

    def write(self, data: bytes) -> None:
        self.digest.update(data)
        unwritten = memoryview(data)
        while unwritten:
            unwritten = unwritten[self.file.write(unwritten) :]


def _has_expired(upload: Upload) -> bool:
    return upload.expires_s is not None and upload.expires_s <= time.time()


@contextlib.contextmanager
def _on_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning("Cannot write uploaded files: %s", error)
        raise DiskFailed(f"This node cannot write to its disk: {error.strerror}. Tell the operator.") from error
