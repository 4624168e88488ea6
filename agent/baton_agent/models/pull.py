"""Fetches a model from Hugging Face into the store. Importing this is slow, so only `baton pull` does.

The hub library names files, and supplies tokens, mirrors, proxies and certificates. The transfer is ours, because
the library's starts a file afresh after an interruption, and keeps a copy in its cache.
"""

import contextlib
import hashlib
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from baton_agent.errors import BatonError
from baton_agent.models import names, selection
from baton_agent.models.files import Meter, Progress, quietly, require_space, sha256_of, writing_to
from baton_agent.models.importing import Arrival
from baton_agent.models.inspection import ModelRefused
from baton_agent.models.store import FILES, Store, StoredModel

# The hub refuses to send more than 50 GB in one response.
RANGE_BYTES = 10_000_000_000
# The pause before each further try of a transfer that has stopped gaining bytes.
RETRY_PAUSES_S = (0.0, 1.0, 4.0)
TIMEOUT_S = max(30, constants.HF_HUB_DOWNLOAD_TIMEOUT)


class _Unreachable(BatonError):
    """The hub gave no answer."""


@dataclass(frozen=True)
class _Remote:
    url: str
    path: Path  # Where it is gathered.
    size_bytes: int
    sha256: str | None  # The hub gives it for large files only.

    @property
    def partial(self) -> Path:
        return self.path.with_name(f"{self.path.name}.partial")

    @property
    def fetched_bytes(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0


def pull_model(
    store: Store, repository: str, name: str | None = None, gguf: str | None = None, progress: Progress = quietly
) -> StoredModel:
    """Blocks until the model is in the store. One that was pulled before and is intact needs no network."""
    repository = repository.removeprefix("https://huggingface.co/").strip("/")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repository, re.ASCII):
        raise BatonError(
            f"{repository!r} is not a repository. Give OWNER/NAME, such as HuggingFaceTB/SmolLM2-360M-Instruct. "
            "For files on this machine, use `baton import`."
        )
    name = names.made_valid(repository.rpartition("/")[2]) if name is None else names.checked(name)
    source = f"huggingface {repository} {gguf or ''}".strip()
    with store.changing(name, progress) as staging:
        arrival = Arrival(store, store.find(name) or name, staging, progress)
        held = arrival.held()
        if not (held and held.source == source and arrival.is_intact(held)):
            _pull(arrival, repository, gguf, source)
        shutil.rmtree(store.downloads(name), ignore_errors=True)
    return store.get(name, progress)


def _pull(arrival: Arrival, repository: str, gguf: str | None, source: str) -> None:
    downloads = arrival.store.downloads(arrival.name)
    commit, files = _look_up(repository, gguf, arrival.progress)
    wanted = selection.select(repository, files, gguf)
    # Parts of two revisions must never be joined.
    folder = downloads / hashlib.sha256(f"{repository} {commit}".encode()).hexdigest()[:16]
    with writing_to(arrival.store.folder), _hub_errors(repository):
        for stale in set(downloads.glob("*")) - {folder}:
            shutil.rmtree(stale)
        if selection.INDEX in wanted:
            _gather(arrival, repository, commit, [selection.INDEX], folder)
            wanted += selection.shards(repository, files, (folder / selection.INDEX).read_bytes())
        _gather(arrival, repository, commit, wanted, folder)
    try:
        arrival.take(folder if selection.CONFIG in wanted else folder / wanted[0], origin=source)
    except ModelRefused as refusal:
        shutil.rmtree(downloads)
        raise ModelRefused(str(refusal).replace(str(folder), repository)) from refusal


def _look_up(repository: str, gguf: str | None, progress: Progress) -> tuple[str, list[str]]:
    """The latest commit and its files. With no hub to ask, those of a whole copy in the Hugging Face cache."""
    progress(f"Looking up {repository}", 0, 0)
    try:
        with _hub_errors(repository):
            listing = hub.HfApi().model_info(repository, timeout=TIMEOUT_S)
        return listing.sha or "main", [file.rfilename for file in listing.siblings or ()]
    except _Unreachable:
        with contextlib.suppress(errors.LocalEntryNotFoundError, BatonError):
            # The library refuses a snapshot that it knows to lack any of these.
            required = [] if gguf else [*selection.BESIDE_THE_WEIGHTS, "model*.safetensors"]
            snapshot = Path(hub.snapshot_download(repository, local_files_only=True, allow_patterns=required))
            files = [str(file.relative_to(snapshot)) for file in snapshot.rglob("*")]
            selection.select(repository, files, gguf)
            progress(f"The hub cannot be reached, so the model comes from {snapshot}", 0, 0)
            return snapshot.name, files
        raise


def _gather(arrival: Arrival, repository: str, commit: str, files: Sequence[str], folder: Path) -> None:
    """Puts each file in `folder`: as a link to a copy that this host has, or else by downloading it."""
    missing = []
    for file in files:
        path = folder / file
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            path.unlink()
        if path.exists():
            continue
        if isinstance(cached := hub.try_to_load_from_cache(repository, file, revision=commit), str):
            path.symlink_to(Path(cached).absolute())
            continue
        url = hub.hf_hub_url(repository, file, revision=commit)
        facts = hub.get_hf_file_metadata(url, timeout=TIMEOUT_S)
        if facts.size is None:
            raise BatonError(f"{constants.ENDPOINT} gives no size for {file}. Check HF_ENDPOINT and any proxy.")
        sha256 = facts.etag if re.fullmatch("[0-9a-f]{64}", facts.etag or "") else None
        missing.append(_Remote(url, path, facts.size, sha256))
    _download_all(arrival, _not_in_store(arrival, missing))


def _not_in_store(arrival: Arrival, remotes: Sequence[_Remote]) -> Sequence[_Remote]:
    """Where the name is taken, links to the stored files that match. Another model is refused before its download."""
    if (held := arrival.held()) is None:
        return remotes
    damage = arrival.store.examine(arrival.name, held, arrival.progress)[1]
    stored = {facts.sha256: file for file, facts in held.files.items()}
    for remote in remotes:
        if remote.sha256 in stored and (file := stored[remote.sha256]) not in damage:
            remote.path.symlink_to(arrival.folder / FILES / file)
        elif remote.sha256 and remote.sha256 not in stored and remote.path.suffix in (".safetensors", ".gguf"):
            raise arrival.conflict(f"{remote.path.name} differs")
    return [remote for remote in remotes if not remote.path.exists()]


def _download_all(arrival: Arrival, remotes: Sequence[_Remote]) -> None:
    total_bytes = sum(remote.size_bytes for remote in remotes)
    fetched_bytes = sum(remote.fetched_bytes for remote in remotes)
    if not remotes:
        return
    require_space(arrival.store.folder, total_bytes - fetched_bytes)
    meter = Meter(arrival.progress, f"Downloading {arrival.name}", total_bytes)
    meter.advance(fetched_bytes)
    for remote in remotes:
        _download(remote, meter)
    meter = Meter(arrival.progress, f"Checking {arrival.name}", sum(r.size_bytes for r in remotes if r.sha256))
    for remote in remotes:
        is_whole = remote.fetched_bytes == remote.size_bytes
        if not is_whole or (remote.sha256 and sha256_of(remote.partial, meter) != remote.sha256):
            remote.partial.unlink()
            raise BatonError(f"{remote.path.name} arrived damaged, and was deleted. Pull again to fetch it afresh.")
        remote.partial.rename(remote.path)


def _download(remote: _Remote, meter: Meter) -> None:
    remote.partial.touch()
    pauses_s = iter(RETRY_PAUSES_S)
    while (start := remote.fetched_bytes) < remote.size_bytes:
        try:
            _download_range(remote, start, meter)
        except httpx.TransportError:
            if remote.fetched_bytes > start:
                pauses_s = iter(RETRY_PAUSES_S)
            if (pause_s := next(pauses_s, None)) is None:
                raise
            time.sleep(pause_s)


def _download_range(remote: _Remote, start: int, meter: Meter) -> None:
    end = min(remote.size_bytes, start + RANGE_BYTES)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    with hub.get_session().stream("GET", remote.url, headers=headers, timeout=TIMEOUT_S) as response:
        hf_raise_for_status(response)
        # A server may ignore the range, and send the file from its beginning.
        resumed = response.status_code == HTTPStatus.PARTIAL_CONTENT
        meter.advance(0 if resumed else -start)
        with remote.partial.open("ab" if resumed else "wb") as file:
            for chunk in response.iter_bytes():
                meter.advance(file.write(chunk))
    if remote.fetched_bytes <= start:
        raise httpx.ReadError(f"the server sent nothing more of {remote.path.name}")


@contextlib.contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise BatonError(
            f"{repository} is gated. Ask for access at {constants.ENDPOINT}/{repository}, then set HF_TOKEN to a "
            "token of that account."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise BatonError(
            f"{constants.ENDPOINT} has no model {repository} that you may read. Check the spelling. If it is "
            "private, set HF_TOKEN."
        ) from error
    except errors.HFValidationError as error:
        raise BatonError(f"{repository!r} is not a repository: {error}") from error
    except errors.HfHubHTTPError as error:
        answer = f"{error.response.status_code} {error.server_message or error.response.reason_phrase}"
        passing = error.response.is_server_error or error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS
        remedy = "Pull again later, and it will resume." if passing else "Check the spelling, and HF_TOKEN."
        raise BatonError(f"{constants.ENDPOINT} answered {answer.rstrip('.')} for {repository}. {remedy}") from error
    except errors.OfflineModeIsEnabled as error:
        raise _Unreachable(
            f"HF_HUB_OFFLINE is set, and the Hugging Face cache lacks {repository}. Unset it, or bring the model's "
            "files here and use `baton import PATH`."
        ) from error
    # The others come from a proxy that is set wrongly, or that answers in the hub's place.
    except (httpx.RequestError, httpx.InvalidURL, ValueError, ImportError) as error:
        raise _Unreachable(
            f"Cannot reach {constants.ENDPOINT}: {str(error).rstrip('.') or type(error).__name__}. Check the network "
            "(and HTTPS_PROXY or SSL_CERT_FILE) and pull again, which resumes. On a host with no network, bring the "
            "model's files and use `baton import PATH`."
        ) from error
