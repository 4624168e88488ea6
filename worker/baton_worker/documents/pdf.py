"""Opens a PDF with pdfium, and gathers what each page holds: its text, its filled-in fields and its comments."""

import ctypes
import functools
import re
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import pypdfium2
from pypdfium2 import raw

from baton_contract.extraction import MAX_PAGES, Fault, Outcome
from baton_contract.jobs import Progress
from baton_worker.documents import annotations, layout, pages
from baton_worker.documents.geometry import Box, turned
from baton_worker.documents.refusal import Refusal, check_length
from baton_worker.documents.words import TextLayer, read_text

_END_BYTES = 2048
_PICTURE_SHARE = 0.5
_HAIRLINE = 0.01
_DAMAGED = "Fetch or export it again."
_PRINT = "Open it in a PDF viewer, and print it to a new PDF."


def read(content: bytes, progress: Progress) -> Outcome:
    document = _open(content)
    # pdfium mends a broken file without a word, and shows what is missing as empty pages.
    is_mended = not raw.FPDF_DocumentHasValidCrossReferenceTable(document)
    if is_mended and not re.search(rb"%%EOF|startxref", content.rstrip(b"\0 \r\n")[-_END_BYTES:]):
        raise Refusal(Fault.MALFORMED, f"is cut short: the end of the PDF is missing. {_DAMAGED}")
    found, characters = [], 0
    for number in range(1, len(document) + 1):
        progress("Reading", number - 1, len(document))
        try:
            page = document[number - 1]
            found.append(_read_page(page, document.formenv))
        except pypdfium2.PdfiumError:
            raise Refusal(Fault.MALFORMED, f"is damaged: page {number} cannot be loaded. {_DAMAGED}") from None
        page.close()
        check_length(characters := characters + len(found[-1].text))
        if is_mended and not (found[-1].text or found[-1].has_marks):
            raise Refusal(Fault.MALFORMED, f"is damaged: nothing can be found on page {number}. {_DAMAGED}")
    return pages.assemble(found, attachments=document.count_attachments())


def _open(content: bytes) -> Any:
    try:
        document = pypdfium2.PdfDocument(content)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Refusal(Fault.ENCRYPTED, "is encrypted. Save a copy with no password, and send that.") from None
        raise Refusal(Fault.MALFORMED, f"is damaged, and cannot be opened as a PDF. {_DAMAGED}") from None
    if len(document) > MAX_PAGES:
        raise Refusal(Fault.TOO_LARGE, f"has {len(document):,} pages, and the limit is {MAX_PAGES:,}. Split it.")
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        raise Refusal(Fault.UNSUPPORTED, f"is a dynamic XFA form, whose content is not on its pages. {_PRINT}")
    document.init_forms()
    return document


def _read_page(page: Any, form: Any) -> pages.Page:
    _keep_glyphless_text(_objects(page))
    layer = _upright_text(page)
    main_degrees = next(iter(layer.pieces), page.get_rotation())
    for piece in annotations.read(page, form, main_degrees):
        layer.pieces.setdefault(main_degrees, []).append(piece)

    def arranged(degrees: int) -> str:
        drawn = functools.cache(lambda: [turned(box, degrees) for box in _boxes(page, raw.FPDF_PAGEOBJ_PATH)])
        return layout.arrange(layer.pieces[degrees], drawn)

    text = "\n\n".join(map(arranged, layer.pieces))
    width, height = page.get_size()
    is_picture = len(text) < pages.CAPTION_CHARACTERS and _PICTURE_SHARE * width * height < sum(
        (box.right - box.left) * (box.top - box.bottom) for box in _boxes(page, raw.FPDF_PAGEOBJ_IMAGE)
    )
    return pages.Page(text, layer.characters, layer.unknown, raw.FPDFPage_CountObjects(page) > 0, is_picture)


def _upright_text(page: Any) -> TextLayer:
    """pdfium sorts a line's letters as the page is shown, so the page is turned until most of its text is upright."""
    layer = read_text(page)
    degrees = next(iter(layer.pieces), 0)
    if degrees % 90 == 0 and degrees != page.get_rotation() and layer.pieces and not layer.is_vertical:
        page.set_rotation(degrees)
        return read_text(page)
    return layer


def _keep_glyphless_text(objects: Iterable[Any]) -> None:
    """pdfium passes over text that has no outline, as a lone letter has none if its font is not in the file.

    A stroke gives it a width, once a transformation has made pdfium measure it again.
    """
    left, right, other = ctypes.c_float(), ctypes.c_float(), ctypes.c_float()
    for drawn in objects:
        kind = raw.FPDFPageObj_GetType(drawn)
        if kind == raw.FPDF_PAGEOBJ_TEXT:
            raw.FPDFPageObj_GetBounds(drawn, left, other, right, other)
            if right.value - left.value < _HAIRLINE:
                raw.FPDFTextObj_SetTextRenderMode(drawn, raw.FPDF_TEXTRENDERMODE_STROKE)
                raw.FPDFPageObj_SetStrokeWidth(drawn, 1)
                raw.FPDFPageObj_Transform(drawn, 1, 0, 0, 1, 0, 0)
        elif kind == raw.FPDF_PAGEOBJ_FORM:
            indices = range(raw.FPDFFormObj_CountObjects(drawn))
            _keep_glyphless_text(raw.FPDFFormObj_GetObject(drawn, index) for index in indices)


def _objects(page: Any) -> Iterator[Any]:
    return map(raw.FPDFPage_GetObject, repeat(page.raw), range(raw.FPDFPage_CountObjects(page)))


def _boxes(page: Any, kind: int) -> Iterator[Box]:
    """Scanners often wrap their image in a form, which is a group of objects."""
    sides = [ctypes.c_float() for _ in range(4)]
    for drawn in _objects(page):
        found = raw.FPDFPageObj_GetType(drawn)
        if found == raw.FPDF_PAGEOBJ_FORM and raw.FPDFFormObj_CountObjects(drawn) == 1:
            found = raw.FPDFPageObj_GetType(raw.FPDFFormObj_GetObject(drawn, 0))
        if found == kind and raw.FPDFPageObj_GetBounds(drawn, *sides):
            yield Box(*(side.value for side in sides))
