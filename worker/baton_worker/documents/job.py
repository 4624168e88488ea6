"""Extracts one document, in a process that can do nothing but compute and write to its pipes."""

import contextlib
import dataclasses
import json
import os
import resource
import sys
from pathlib import Path
from typing import NoReturn

from baton_contract.extraction import CLAIMS_PDF, MEMORY_LIMIT_BYTES, PROCESSOR_LIMIT_S, Fault, Outcome
from baton_contract.jobs import Progress
from baton_worker import sandbox
from baton_worker.documents import kinds, pdf, plain
from baton_worker.documents.refusal import Refusal, check_length

# It gets a tenth of a contended core. At 19 it would get a seventieth, and time out whenever the node is busy.
_NICENESS = 10
_READ_BYTES = 1 << 20


def extract(arguments: list[str], progress: Progress) -> NoReturn:
    confine()
    try:
        document = b"".join(iter(lambda: os.read(0, _READ_BYTES), b""))
        is_pdf = kinds.is_pdf(document, claims_pdf=CLAIMS_PDF in arguments)
        outcome = pdf.read(document, progress) if is_pdf else plain.read(document)
        check_length(len(outcome.text.encode()))
    except Refusal as refusal:
        outcome = Outcome(fault=refusal.fault, cause=str(refusal))
    except MemoryError:
        outcome = Outcome(fault=Fault.TOO_LARGE, cause="needs more memory than the extractor may use. Split it.")
    unsent = memoryview(json.dumps(dataclasses.asdict(outcome), ensure_ascii=False).encode())
    while unsent:
        unsent = unsent[os.write(sys.stdout.fileno(), unsent) :]
    os._exit(0)


def confine() -> None:
    """Nothing can be imported after this. pdfium has its CMaps and standard fonts built in, and needs no others."""
    os.setpriority(os.PRIO_PROCESS, 0, max(_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # before any worker, if the machine runs out
    # The agent watches memory too, and can name that as the cause. This limit is for what grows between its looks.
    limits = {
        resource.RLIMIT_AS: 2 * MEMORY_LIMIT_BYTES,
        resource.RLIMIT_CPU: PROCESSOR_LIMIT_S,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        _, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
    sandbox.deny_all_but_computing()
