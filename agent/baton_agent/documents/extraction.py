"""Has a short-lived job extract a document's text, since an agent never parses one itself."""

import asyncio
import logging
import threading
from collections import Counter, OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import TypeAdapter

from baton_agent.documents.naming import quoted
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from baton_agent.node.jobs import Job, JobFailed, JobRefused, Limit, run_job
from baton_agent.sizes import format_bytes
from baton_contract.extraction import (
    CLAIMS_PDF,
    MAX_DOCUMENT_BYTES,
    MAX_TEXT_BYTES,
    MEMORY_LIMIT_BYTES,
    Fault,
    Outcome,
)

log = logging.getLogger(__name__)

PAGE_LIMIT_S = 30.0
TIME_LIMIT_S = 300.0
AT_ONCE = 2
MAX_WAITING = 64
REMEMBERED_CHARACTERS = 16_000_000
REMEMBERED_DOCUMENTS = 1_000
# JSON spells a control character in six bytes.
_OUTPUT_LIMIT_BYTES = 7 * MAX_TEXT_BYTES

_OUTCOME = TypeAdapter(Outcome)
_REWRITE = "Split it, or print it to a new PDF."
_FAILURES = {
    Limit.TIME: (Fault.TIMED_OUT, "takes too long to read"),
    Limit.MEMORY: (Fault.TOO_LARGE, "takes too much memory to read"),
    Limit.OUTPUT: (Fault.TOO_LARGE, "has too much text"),
    None: (Fault.CRASHED, "crashed the extractor"),
}


class Busy(BatonError):
    """Too many documents are waiting."""


def extract_text(
    state: StateFolder, document: bytes | Path, name: str, unwanted: threading.Event | None = None
) -> Outcome:
    """Blocks until the job has ended. Whatever a document does to it is an outcome, not an exception."""
    if (len(document) if isinstance(document, bytes) else document.stat().st_size) > MAX_DOCUMENT_BYTES:
        cause = f"is over the limit of {format_bytes(MAX_DOCUMENT_BYTES)} for a document. Split it."
        return Outcome(fault=Fault.TOO_LARGE, cause=cause)
    job = Job(
        ["extract", *([CLAIMS_PDF] if _claims_pdf(name) else [])],
        f"extracts {quoted(name)}",
        MEMORY_LIMIT_BYTES,
        PAGE_LIMIT_S,
        document,
        time_limit_s=TIME_LIMIT_S,
        output_limit_bytes=_OUTPUT_LIMIT_BYTES,
    )
    try:
        try:
            return _OUTCOME.validate_json(run_job(state, job, unwanted=unwanted))
        except (JobRefused, ValueError, TypeError):
            raise job.failure("wrote something other than a result") from None
    except JobFailed as failure:
        if not (unwanted and unwanted.is_set()):
            log.warning("The job that extracts a document %s.", failure.ending)
        fault, words = _FAILURES[failure.limit]
        return Outcome(fault=fault, cause=f"{words}: its job {failure.ending}. {_REWRITE}")


def _claims_pdf(name: str) -> bool:
    return name.lower().endswith(".pdf")


class Extractor:
    """Runs a few extractions at once, and remembers the latest texts, since a chat sends its documents every turn."""

    def __init__(self, state: StateFolder) -> None:
        self._state = state
        self._threads = ThreadPoolExecutor(AT_ONCE, "extract")
        self._waiting: Counter[str] = Counter()
        self._turns: dict[str, asyncio.Lock] = {}
        self._remembered: OrderedDict[tuple[str, str, bool], Outcome] = OrderedDict()

    async def extract(self, owner: str, sha256: str, document: bytes | Path, name: str) -> Outcome:
        """Cancelling it ends the job.

        An owner has one job at a time, so that none can hold up the rest, and is given only its own texts again, so
        that a quick answer tells nothing of what others have sent.
        """
        key = (owner, sha256, _claims_pdf(name))
        if outcome := self._recall(key):
            return outcome
        if self._waiting[owner] >= MAX_WAITING:
            raise Busy(
                f"This key has {MAX_WAITING} documents waiting to be read, which is its limit. Try again shortly."
            )
        self._waiting[owner] += 1
        try:
            async with self._turns.setdefault(owner, asyncio.Lock()):
                outcome = self._recall(key) or await self._run(document, name)
                if not outcome.fault:
                    self._remember(key, outcome)
                return outcome
        finally:
            self._waiting[owner] -= 1
            if not self._waiting[owner]:
                del self._waiting[owner], self._turns[owner]

    def forget(self, owner: str, sha256: str) -> None:
        for claims_pdf in (False, True):
            self._remembered.pop((owner, sha256, claims_pdf), None)

    async def _run(self, document: bytes | Path, name: str) -> Outcome:
        unwanted, loop = threading.Event(), asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._threads, extract_text, self._state, document, name, unwanted)
        finally:
            unwanted.set()

    def _recall(self, key: tuple[str, str, bool]) -> Outcome | None:
        if key in self._remembered:
            self._remembered.move_to_end(key)
        return self._remembered.get(key)

    def _remember(self, key: tuple[str, str, bool], outcome: Outcome) -> None:
        texts = self._remembered
        texts[key] = outcome
        while (
            len(texts) > REMEMBERED_DOCUMENTS or sum(len(each.text) for each in texts.values()) > REMEMBERED_CHARACTERS
        ):
            texts.popitem(last=False)
