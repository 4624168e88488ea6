"""Reads a text file. Only a byte-order mark can say that it is not UTF-8: nothing is guessed. Pure."""

import codecs

from baton_contract.extraction import Fault, Outcome
from baton_worker.documents.refusal import Refusal

# Looked up now, since a codec is a module and the job cannot import one later. UTF-32's mark begins with UTF-16's.
_MARKED = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), codecs.lookup("utf-32")),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), codecs.lookup("utf-16")),
)
_UTF_8 = codecs.lookup("utf-8")
_REMEDY = "If it is text, save it as UTF-8."


def read(document: bytes) -> Outcome:
    codec = next((codec for marks, codec in _MARKED if document.startswith(marks)), _UTF_8)
    try:
        text, _ = codec.decode(document)
    except UnicodeDecodeError as error:
        line = codec.decode(document[: error.start])[0].count("\n") + 1
        place = f"line {line} has the byte 0x{document[error.start]:02X}"
        raise Refusal(Fault.ENCODING, f"is neither a PDF nor {codec.name.upper()} text: {place}. {_REMEDY}") from None
    if "\0" in text:
        raise Refusal(
            Fault.ENCODING, f"holds zero bytes, so it is binary, or UTF-16 with no byte-order mark. {_REMEDY}"
        )
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a").rstrip("\n")
    if not text.strip():
        raise Refusal(Fault.NO_TEXT, "holds only blank lines.")
    return Outcome(text)
