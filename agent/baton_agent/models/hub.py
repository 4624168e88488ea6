"""One model at one commit on Hugging Face. Importing this is slow, so only what needs the hub does.

The hub library names files, and supplies tokens, mirrors, proxies and certificates. The transfer is ours, because
the library's starts a file afresh after an interruption, and keeps a copy in its cache.
"""

import contextlib
import hashlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from baton_agent.errors import BatonError
from baton_agent.models import names, selection
from baton_agent.models.files import Progress, read_chunks
from baton_agent.sizes import format_bytes

# The hub refuses to send more than 50 GB in one response.
RANGE_BYTES = 10_000_000_000
# The pause before each further try of a transfer that has stopped gaining bytes.
RETRY_PAUSES_S = (0.0, 1.0, 4.0)
TIMEOUT_S = max(30, constants.HF_HUB_DOWNLOAD_TIMEOUT)
_LARGEST_INDEX_BYTES = 100_000_000
_LARGEST_CONFIG_BYTES = 10_000_000
_GIVE_TOKEN = "set HF_TOKEN, or the --token of `baton pull`, to a token"

type _Select = Callable[[str, Sequence[str], str | None], list[str]]


class _Unreachable(BatonError):
    """The hub gave no answer."""


@dataclass(frozen=True)
class Wanted:
    repository: str
    revision: str | None = None  # A branch, a tag or a commit.
    gguf: str | None = None
    token: str | None = field(default=None, repr=False)

    @property
    def default_name(self) -> str:
        return names.made_valid(self.repository.rpartition("/")[2])


def want(repository: str, revision: str | None = None, gguf: str | None = None, token: str | None = None) -> Wanted:
    """Checks what the operator typed. With no token given, the library's own is used, if it has one."""
    repository = repository.removeprefix("https://huggingface.co/").strip("/")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repository, re.ASCII):
        raise BatonError(
            f"{repository!r} is not a repository. Give OWNER/NAME, such as HuggingFaceTB/SmolLM2-360M-Instruct. "
            "For files on this machine, use `baton import`."
        )
    token = (token or "").strip().removeprefix("\ufeff") or None
    # An HTTP library would quote such a token in its refusal.
    if not re.fullmatch("[!-~]*", token or hub.get_token() or ""):
        raise BatonError("The token has a space or a character outside ASCII in it. Copy it again.")
    return Wanted(repository, revision or None, gguf, token)


@dataclass(frozen=True)
class Remote:
    file: str  # Its path in the repository.
    size_bytes: int
    sha256: str | None  # The hub gives it for large files only.
    cached: Path | None = None  # A copy in this host's Hugging Face cache.


class Snapshot:
    """The files of the wanted model, and no others, all from the commit that its revision names now."""

    def __init__(self, wanted: Wanted, progress: Progress, select: _Select = selection.select) -> None:
        self.wanted = wanted
        self._index: bytes | None = None
        self.commit, listed = _look_up(wanted, progress)
        self.remotes = [self._remote(file) for file in select(wanted.repository, listed, wanted.gguf)]
        if (first := self.remotes[0]).file == selection.INDEX:
            if first.size_bytes > _LARGEST_INDEX_BYTES:
                raise BatonError(f"{first.file} in {wanted.repository} is too large to be an index.")
            self._index = b"".join(self.read(first, 0, first.size_bytes))
            self.remotes += map(self._remote, selection.shards(wanted.repository, listed, self._index))

    @property
    def entry(self) -> str:
        """What to inspect: the folder, or a GGUF's first part."""
        return first if names.GGUF_ENDING.search(first := self.remotes[0].file) else "."

    def __str__(self) -> str:
        count, size = len(self.remotes), format_bytes(sum(remote.size_bytes for remote in self.remotes))
        kind = "safetensors" if self.entry == "." else self.entry
        return f"{self.wanted.repository} at {self.commit}: {kind}, {size} in {count} file{'s' * (count != 1)}."

    def sha256(self, remote: Remote) -> str:
        """Reads a file for which the hub gives none."""
        if remote.sha256:
            return remote.sha256
        digest = hashlib.sha256()
        for chunk in self.read(remote, 0, remote.size_bytes):
            digest.update(chunk)
        return digest.hexdigest()

    def read(self, remote: Remote, start: int, end: int) -> Iterator[bytes]:
        """Exactly these bytes, over as many connections as it takes."""
        if remote.cached:
            yield from read_chunks(remote.cached, start, end)
        elif self._index is not None and remote.file == selection.INDEX:
            yield self._index[start:end]
        else:
            with _hub_errors(self.wanted):
                yield from self._download(remote, start, end)

    def _remote(self, file: str) -> Remote:
        repository = self.wanted.repository
        with _hub_errors(self.wanted):
            if isinstance(cached := hub.try_to_load_from_cache(repository, file, revision=self.commit), str):
                path = Path(cached).absolute()
                # The cache names a large file after its checksum.
                return Remote(file, path.stat().st_size, _if_sha256(path.resolve().name), path)
            facts = hub.get_hf_file_metadata(self._url(file), token=self.wanted.token, timeout=TIMEOUT_S)
        if facts.size is None:
            raise BatonError(f"{constants.ENDPOINT} gives no size for {file}. Check HF_ENDPOINT and any proxy.")
        return Remote(file, facts.size, _if_sha256(facts.etag))

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.wanted.repository, file, revision=self.commit)

    def _download(self, remote: Remote, position: int, end: int) -> Iterator[bytes]:
        pauses_s = iter(RETRY_PAUSES_S)
        while position < end:
            try:
                for chunk in self._download_range(remote, position, min(end, position + RANGE_BYTES)):
                    position, pauses_s = position + len(chunk), iter(RETRY_PAUSES_S)
                    yield chunk
            except httpx.TransportError:
                if (pause_s := next(pauses_s, None)) is None:
                    raise
                time.sleep(pause_s)

    def _download_range(self, remote: Remote, start: int, end: int) -> Iterator[bytes]:
        headers = build_hf_headers(token=self.wanted.token)
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with hub.get_session().stream("GET", self._url(remote.file), headers=headers, timeout=TIMEOUT_S) as response:
            hf_raise_for_status(response)
            # A server may ignore the range, and send the file from its beginning.
            position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            for chunk in response.iter_bytes():
                if asked := chunk[max(0, start - position) : end - position]:
                    yield asked
                if (position := position + len(chunk)) >= end:
                    return
        raise httpx.ReadError(f"the server sent nothing more of {remote.file}")


def fetch_config(wanted: Wanted, folder: Path, progress: Progress) -> Path:
    snapshot = Snapshot(wanted, progress, selection.config_alone)
    (remote,) = snapshot.remotes
    if remote.size_bytes > _LARGEST_CONFIG_BYTES:
        raise BatonError(f"{remote.file} in {wanted.repository} is too large to be a config.")
    (path := folder / remote.file).write_bytes(b"".join(snapshot.read(remote, 0, remote.size_bytes)))
    return path


def _if_sha256(text: str | None) -> str | None:
    return text if re.fullmatch("[0-9a-f]{64}", text or "") else None


def _look_up(wanted: Wanted, progress: Progress) -> tuple[str, Sequence[str]]:
    """The commit and its files. With no hub to ask, those of a whole copy in the Hugging Face cache."""
    repository, revision = wanted.repository, wanted.revision
    progress(f"Looking up {repository}", 0, 0)
    try:
        with _hub_errors(wanted):
            listing = hub.HfApi().model_info(repository, revision=revision, token=wanted.token, timeout=TIMEOUT_S)
    except _Unreachable:
        with contextlib.suppress(errors.LocalEntryNotFoundError, BatonError):
            # The library refuses a snapshot that it knows to lack any of these.
            required = [] if wanted.gguf else [*selection.BESIDE_THE_WEIGHTS, selection.MODULES, "model*.safetensors"]
            snapshot = Path(
                hub.snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=required)
            )
            files = [str(file.relative_to(snapshot)) for file in snapshot.rglob("*")]
            selection.select(repository, files, wanted.gguf)
            progress(f"The hub cannot be reached, so the model comes from {snapshot}", 0, 0)
            return snapshot.name, files
        raise
    if not listing.sha:
        raise BatonError(f"{constants.ENDPOINT} names no commit of {repository}. Check HF_ENDPOINT and any proxy.")
    return listing.sha, [file.rfilename for file in listing.siblings or ()]


@contextlib.contextmanager
def _hub_errors(wanted: Wanted) -> Iterator[None]:
    repository = wanted.repository

    def quoted(text: object) -> str:
        """A server or a proxy may repeat what it was sent."""
        token = wanted.token or hub.get_token()
        return (str(text).replace(token, "[token]") if token else str(text)).rstrip(".")

    try:
        yield
    except errors.GatedRepoError as error:
        raise BatonError(
            f"{repository} is gated. Ask for access at {constants.ENDPOINT}/{repository}, then {_GIVE_TOKEN} of that "
            "account."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise BatonError(
            f"{repository} has no revision {wanted.revision!r}. Give --revision a branch, a tag or a commit."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise BatonError(
            f"{constants.ENDPOINT} has no model {repository} that you may read. Check the spelling. If it is "
            f"private, {_GIVE_TOKEN}."
        ) from error
    except errors.HFValidationError as error:
        raise BatonError(f"{repository!r} is not a repository: {error}") from error
    except errors.HfHubHTTPError as error:
        answer = quoted(f"{error.response.status_code} {error.server_message or error.response.reason_phrase}")
        passing = error.response.is_server_error or error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS
        remedy = "Pull again later, and it will resume." if passing else "Check the spelling, and the token."
        raise BatonError(f"{constants.ENDPOINT} answered {answer} for {repository}. {remedy}") from error
    except errors.OfflineModeIsEnabled as error:
        raise _Unreachable(
            f"HF_HUB_OFFLINE is set, and the Hugging Face cache lacks {repository}. Unset it, or use "
            "`baton pull REPO -o FILE` on a connected machine and `baton import FILE` here."
        ) from error
    # The others come from a proxy that is set wrongly, or that answers in the hub's place.
    except (httpx.RequestError, httpx.InvalidURL, ValueError, ImportError) as error:
        raise _Unreachable(
            f"Cannot reach {constants.ENDPOINT}: {quoted(error) or type(error).__name__}. Check the network "
            "(and HTTPS_PROXY or SSL_CERT_FILE) and pull again, which resumes. For a host with no network, use "
            "`baton pull REPO -o FILE` on a connected machine and `baton import FILE` here."
        ) from error
