"""What kind of file a document is, by its first bytes. Pure."""

import re

from baton_contract.extraction import Fault
from baton_worker.documents.refusal import Refusal

# Readers accept this much of anything before a PDF's header.
_HEAD_BYTES = 1024
_PDF = re.compile(rb"(?:\xef\xbb\xbf)?[\s\0]*%PDF-")
_EXPORT = "Save it as a PDF or as plain text."
_RECOGNISE = "Baton does no text recognition. Turn it into a PDF with a text layer, with ocrmypdf for instance."
_UNPACK = "Send the documents in it one by one."
_SIGNATURES = (
    (rb"\x89PNG", "a PNG image", _RECOGNISE),
    (rb"\xff\xd8\xff", "a JPEG image", _RECOGNISE),
    (rb"GIF8[79]a", "a GIF image", _RECOGNISE),
    (rb"II\*\0|MM\0\*", "a TIFF image", _RECOGNISE),
    (rb"RIFF....WEBP", "a WebP image", _RECOGNISE),
    (rb"BM....\0\0\0\0", "a BMP image", _RECOGNISE),
    (rb"\0...ftyp(?:hei|mif|avif)", "a HEIF image", _RECOGNISE),
    (rb"\0...ftyp|RIFF....(?:WAVE|AVI )|ID3[\2-\4]|OggS\0|fLaC[\0\x80]", "sound or video", "Send a transcript."),
    (rb"\xd0\xcf\x11\xe0", "an old or password-protected Office file (.doc, .xls, .ppt)", _EXPORT),
    (rb"\{\\rtf", "an RTF document", _EXPORT),
    (rb"%!PS", "a PostScript document", _EXPORT),
    (rb"\x1f\x8b|7z\xbc\xaf|Rar!\x1a|\xfd7zXZ|\x28\xb5\x2f\xfd", "a compressed archive", _UNPACK),
)
# A ZIP file holds its entries' names uncompressed.
_ZIPPED = {
    b"word/document": "a Word document (.docx)",
    b"xl/workbook": "an Excel workbook (.xlsx)",
    b"ppt/presentation": "a PowerPoint presentation (.pptx)",
    b"mimetypeapplication/vnd.oasis": "an OpenDocument file",
    b"mimetypeapplication/epub": "an EPUB book",
}


def is_pdf(document: bytes, *, claims_pdf: bool) -> bool:
    """Otherwise it may be text. Raises `Refusal` for what is known to be neither."""
    head = document[:_HEAD_BYTES]
    if not head:
        raise Refusal(Fault.NO_TEXT, "is empty.")
    if other := _other_kind(document):
        kind, remedy = other
        raise Refusal(Fault.UNSUPPORTED, f"is {kind}, and only PDFs and plain text can be read. {remedy}")
    if _PDF.match(head) or (claims_pdf and b"%PDF-" in head):
        return True
    if claims_pdf:
        raise Refusal(Fault.MALFORMED, "is called a PDF, but does not begin like one. Fetch or export it again.")
    return False


def _other_kind(document: bytes) -> tuple[str, str] | None:
    if document.startswith(b"PK\3\4"):
        return next(((kind, _EXPORT) for mark, kind in _ZIPPED.items() if mark in document), ("a ZIP archive", _UNPACK))
    return next(((kind, remedy) for mark, kind, remedy in _SIGNATURES if re.match(mark, document, re.DOTALL)), None)
