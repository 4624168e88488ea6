"""What people add on top of a page: the values of a form's fields, and comments. Neither is in the page's text."""

import codecs
import ctypes
import math
from collections.abc import Callable, Iterator
from typing import Any

from pypdfium2 import raw

from baton_worker.documents.geometry import Box, Piece, turned

_UTF_16 = codecs.lookup("utf-16-le")
_SIZE = 10.0
# They are drawn after the page's own text.
_FIRST_ORDER = 1 << 40
_SILENT = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP)
_TICKED = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_CHOSEN = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)


def read(page: Any, form: Any, degrees: int) -> Iterator[Piece]:
    """Each stands in brackets where it is on the page, and so beside its label."""
    place = raw.FS_RECTF()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        is_hidden = raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN
        if not is_hidden and (words := " ".join(_words(annotation, form).split())):
            raw.FPDFAnnot_GetRect(annotation, place)
            sides = [side if math.isfinite(side) else 0 for side in (place.left, place.bottom, place.right, place.top)]
            box = turned(Box(*sides), degrees)
            left, right = sorted((box.left, box.right))
            baseline = max((box.top + box.bottom - 0.7 * _SIZE) / 2, box.top - 1.5 * _SIZE)
            yield Piece(f"[{words}]", left, right, baseline, _SIZE, _FIRST_ORDER + index)
        raw.FPDFPage_CloseAnnot(annotation)


def _words(annotation: Any, form: Any) -> str:
    kind = raw.FPDFAnnot_GetSubtype(annotation)
    if kind == raw.FPDF_ANNOT_WIDGET:
        name, value = _field(annotation, form) if form else (_entry(annotation, b"T"), _entry(annotation, b"V"))
        return value and f"{name}: {value}"
    contents = "" if kind in _SILENT else _entry(annotation, b"Contents")
    if kind == raw.FPDF_ANNOT_FILEATTACHMENT:
        return f"An attached file, which was not read. {contents}"
    if kind == raw.FPDF_ANNOT_STRIKEOUT:
        return f"Some text here is struck out. {contents}"
    return contents if kind == raw.FPDF_ANNOT_FREETEXT or not contents else f"Comment: {contents}"


def _field(annotation: Any, form: Any) -> tuple[str, str]:
    kind = raw.FPDFAnnot_GetFormFieldType(form, annotation)
    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
    name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, annotation).rpartition(".")[2]
    if kind in _TICKED:
        if kind == raw.FPDF_FORMFIELD_RADIOBUTTON:
            name = f"{name} {_string(raw.FPDFAnnot_GetFormFieldExportValue, form, annotation)}"
        return name, "checked" if raw.FPDFAnnot_IsChecked(form, annotation) else "not checked"
    if kind in _CHOSEN:
        options = range(raw.FPDFAnnot_GetOptionCount(form, annotation))
        if chosen := [option for option in options if raw.FPDFAnnot_IsOptionSelected(form, annotation, option)]:
            return name, ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, annotation, each) for each in chosen)
    return name, _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation) or _entry(annotation, b"V")


def _entry(annotation: Any, key: bytes) -> str:
    return _string(raw.FPDFAnnot_GetStringValue, annotation, key)


def _string(getter: Callable[..., int], *arguments: object) -> str:
    size_bytes = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size_bytes // 2))()
    getter(*arguments, buffer, size_bytes)
    return _UTF_16.decode(bytes(buffer), "replace")[0].replace("\0", "")
