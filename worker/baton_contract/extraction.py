"""The `extract` job. Its request is a document's bytes, and its result is an `Outcome` as JSON."""

from dataclasses import dataclass, field
from enum import StrEnum

# The job's one argument, if the document's name says that it is a PDF.
CLAIMS_PDF = "pdf"

MAX_DOCUMENT_BYTES = 64_000_000
MAX_PAGES = 5_000
MAX_TEXT_BYTES = 8_000_000
MEMORY_LIMIT_BYTES = 1_000_000_000
PROCESSOR_LIMIT_S = 60


class Fault(StrEnum):
    """Why a document is refused. Each is the `code` of an API error."""

    MALFORMED = "document_malformed"
    ENCRYPTED = "document_encrypted"
    NO_TEXT = "document_has_no_text"
    GARBLED = "document_garbled"
    ENCODING = "document_encoding"
    UNSUPPORTED = "document_unsupported"
    TOO_LARGE = "document_too_large"
    CRASHED = "extraction_crashed"
    TIMED_OUT = "extraction_timed_out"


@dataclass(frozen=True)
class Outcome:
    text: str = ""
    # A sentence for each thing that could not be read. The text holds them too, in brackets.
    gaps: list[str] = field(default_factory=list)
    fault: Fault | None = None
    cause: str = ""  # With a fault: what follows the document's name in a sentence, and then the remedy.
