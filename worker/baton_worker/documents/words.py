"""Turns pdfium's characters into pieces of text, each with its place and its direction.

A call into pdfium costs as much as all else that is done for a character, so places are asked for a word at a time.
"""

import ctypes
import math
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from pypdfium2 import raw

from baton_worker.documents.geometry import Box, Piece, turned

UNKNOWN = "\ufffd"
# Distances are in ems.
_LETTER_GAP, _WORD_GAP, _MARKER_GAP, _STRETCHED_GAP = 0.15, 0.7, 3.0, 7.0
_WIDEST_LETTER, _RAISED, _SAME_LINE, _HIGHEST = 1.2, 0.2, 0.45, 0.6
_SLANT_DEGREES = 5

# pdfium puts this in place of a hyphen that ends a line, and no line end after it.
_HYPHEN = "\x02"
# Holds the place of a character that was taken out, and has its word looked at letter by letter.
_GONE = "\x01"
_WORD = re.compile(f"[^\\s{_HYPHEN}]+{_HYPHEN}?|{_HYPHEN}")
_MEANINGLESS = re.compile("[\0-\x08\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff\U000f0000-\U0010ffff]")
_MARKER = re.compile(rf"[-–*•◦▪■●‣·{UNKNOWN}]|\(?(?:\d{{1,3}}|[a-z]|[ivx]{{2,4}})[.)]|\[\d+\]")
# TeX, among others, draws an accent as a character of its own over the letter.
_COMBINING = dict(
    zip(
        "`´ˆ^˜~¯˘˙¨˚˝ˇ¸˛",
        "\u0300\u0301\u0302\u0302\u0303\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
)
_ACCENT = re.compile(f"[{re.escape(''.join(_COMBINING))}]")
_DOTTED = {"ı": "i", "ȷ": "j"}


def _unchecked(function: Any) -> Any:
    """The same function without ctypes' conversion of its arguments, which takes longer than the call."""
    return ctypes.PYFUNCTYPE(ctypes.c_int)(ctypes.cast(function, ctypes.c_void_p).value or 0)


_get_code, _is_unmapped = _unchecked(raw.FPDFText_GetUnicode), _unchecked(raw.FPDFText_HasUnicodeMapError)
_get_box, _get_matrix = _unchecked(raw.FPDFText_GetLooseCharBox), _unchecked(raw.FPDFText_GetMatrix)
_get_origin = _unchecked(raw.FPDFText_GetCharOrigin)


@dataclass(frozen=True)
class TextLayer:
    # By the angle at which they run, from the angle with the most text to that with the least.
    pieces: dict[int, list[Piece]]
    characters: int
    unknown: int  # Characters that their font does not map to Unicode.
    is_vertical: bool


def read_text(page: Any) -> TextLayer:
    text_page = page.get_textpage()
    layer = _Reader(text_page.raw).read()
    text_page.close()
    return layer


class _Reader:
    def __init__(self, text_page: Any) -> None:
        self._page = text_page
        self._handle = ctypes.byref(text_page.contents)
        self._rectangle, self._matrix = (ctypes.c_float * 4)(), (ctypes.c_float * 6)()
        self._x, self._y = ctypes.c_double(), ctypes.c_double()
        self._origin = (ctypes.byref(self._x), ctypes.byref(self._y))
        self._accents: dict[int, str] = {}
        self._pieces: defaultdict[int, list[Piece]] = defaultdict(list)
        self._end = -1
        self._is_vertical = self._was_raised = False
        self._text = self._characters()

    def read(self) -> TextLayer:
        self._lift_accents()
        for word in _WORD.finditer(self._text):
            self._add_word(*word.span())
        sizes = {degrees: sum(len(piece.text) for piece in pieces) for degrees, pieces in self._pieces.items()}
        pieces = {degrees: self._pieces[degrees] for degrees in sorted(sizes, key=lambda degrees: -sizes[degrees])}
        characters = sum(map(len, self._text.split()))
        return TextLayer(pieces, characters, self._text.count(UNKNOWN), self._is_vertical)

    def _characters(self) -> str:
        """One for each of pdfium's, so that the indices agree."""
        indices = range(raw.FPDFText_CountChars(self._page))
        codes = list(map(_get_code, repeat(self._handle), indices))
        if any(unmapped := list(map(_is_unmapped, repeat(self._handle), indices))):
            codes = [ord(UNKNOWN) if bad and code != 32 else code for code, bad in zip(codes, unmapped, strict=True)]
        if codes and not 0 <= min(codes) <= max(codes) <= 0x10FFFF:
            codes = [code if 0 <= code <= 0x10FFFF else ord(UNKNOWN) for code in codes]
        return _MEANINGLESS.sub(
            lambda found: _HYPHEN if raw.FPDFText_IsHyphen(self._page, found.start()) == 1 else UNKNOWN,
            "".join(map(chr, codes)),
        )

    def _lift_accents(self) -> None:
        """Gives each accent to the letter that it is drawn over, and takes out the spaces that pdfium made up there."""
        text, gone = self._text, set()
        for index in (found.start() for found in _ACCENT.finditer(text)):
            near = [range(index + 1, min(index + 4, len(text))), range(index - 1, max(index - 4, -1), -1)]
            neighbours = [next((place for place in side if not text[place].isspace()), index) for side in near]
            degrees, size = self._direction(index)
            accent = self._box(index, degrees)
            for place in neighbours:
                letter = self._box(place, degrees)
                is_over = letter.left < (accent.left + accent.right) / 2 < letter.right
                if (
                    is_over
                    and place != index
                    and text[place].isalpha()
                    and abs(letter.bottom - accent.bottom) < size / 2
                ):
                    self._accents[place] = self._accents.get(place, "") + _COMBINING[text[index]]
                    around = range(max(0, min(neighbours) - 1), min(len(text), max(neighbours) + 2))
                    gone |= {index, *(each for each in around if raw.FPDFText_IsGenerated(self._page, each) == 1)}
                    break
        if gone:
            self._text = "".join(_GONE if index in gone else character for index, character in enumerate(text))

    def _direction(self, index: int) -> tuple[int, float]:
        """A character's angle, and the size of its font on the page."""
        _get_matrix(self._handle, index, self._matrix)
        a, b, c, d = self._matrix[:4]
        font_size = raw.FPDFText_GetFontSize(self._page, index)
        size = abs(font_size * (a * d - b * c)) / (math.hypot(a, b) or 1)
        if not 0.01 < size < 1e6:
            return 0, 1.0
        if b == 0 and a * font_size > 0:
            return 0, size
        degrees = math.degrees(math.atan2(b * font_size, a * font_size))
        quarter = 90 * round(degrees / 90)
        return (quarter if abs(degrees - quarter) < _SLANT_DEGREES else round(degrees)) % 360, size

    def _box(self, index: int, degrees: int) -> Box:
        _get_box(self._handle, index, self._rectangle)
        left, top, right, bottom = self._rectangle[:]
        return turned(Box(left, bottom, right, top), degrees)

    def _baseline(self, index: int, degrees: int) -> float:
        _get_origin(self._handle, index, *self._origin)
        x, y = self._x.value, self._y.value
        return turned(Box(x, y, x, y), degrees).top if degrees else y

    def _add_word(self, start: int, end: int) -> None:
        word = self._text[start:end]
        if _GONE in word:
            return self._add_letters(start, end)
        degrees, size = self._direction(start)
        first, last = self._box(start, degrees), self._box(end - 1, degrees)
        left, right = min(first.left, last.left), max(first.right, last.right)
        # An exponent or a footnote's number may stand just before a stop.
        inner = self._box(end - 2, degrees) if word[-1] in ".,;:)" and word[-2:-1].isdigit() else last
        is_level = max(abs(first.bottom - last.bottom), abs(first.bottom - inner.bottom)) < _RAISED * size
        if not is_level or right - left > _WIDEST_LETTER * size * len(word):
            is_downwards = abs(first.left - last.left) < size / 2 and first.bottom - last.bottom > size / 2
            if not (is_downwards and unicodedata.east_asian_width(word[0]) == "W"):
                return self._add_letters(start, end)
            # Vertical Chinese or Japanese reads as lines that are turned clockwise.
            self._is_vertical, degrees = True, (degrees - 90) % 360
            first, last = self._box(start, degrees), self._box(end - 1, degrees)
            return self._add(Piece(word, first.left, last.right, first.bottom, size, start), degrees, end)
        return self._add(Piece(word, left, right, self._baseline(start, degrees), size, start), degrees, end)

    def _add_letters(self, start: int, end: int) -> None:
        """For a word that may be several, or lie on several lines."""
        for index in range(start, end):
            if (letter := self._text[index]) == _GONE:
                self._end += self._end == index
                continue
            if accents := self._accents.get(index):
                letter = _DOTTED.get(letter, letter) + accents
            degrees, size = self._direction(index)
            box = self._box(index, degrees)
            piece = Piece(letter, box.left, box.right, self._baseline(index, degrees), size, index)
            self._add(piece, degrees, index + 1)

    def _follows_one_space(self, index: int, last_end: int) -> bool:
        """Justification stretches a space within a string. Cells and columns are strings of their own."""
        if index != last_end + 1 or raw.FPDFText_IsGenerated(self._page, last_end):
            return False
        before, after = (raw.FPDFText_GetTextObject(self._page, place) for place in (last_end - 1, index))
        return bytes(before) == bytes(after)

    def _add(self, piece: Piece, degrees: int, end: int) -> None:
        pieces, last_end, self._end = self._pieces[degrees], self._end, end
        piece.text = piece.text.replace(_HYPHEN, "-")
        if not math.isfinite(piece.left + piece.right + piece.baseline):
            piece.left = piece.right = piece.baseline = 0
        if pieces:
            last = pieces[-1]
            size = max(last.size, piece.size)
            gap = max(piece.left - last.right, last.left - piece.right) / size
            is_near = (
                gap < _WORD_GAP
                or (gap < _MARKER_GAP and _MARKER.fullmatch(last.text))
                or (gap < _STRETCHED_GAP and self._follows_one_space(piece.order, last_end))
            )
            rise = (piece.baseline - last.baseline) / size
            is_raised = piece.size <= last.size and _RAISED < rise < _HIGHEST
            if is_near and (abs(rise) < _SAME_LINE or is_raised):
                if piece.order != last_end or gap >= _LETTER_GAP:
                    last.text += " "
                elif is_raised and not self._was_raised and last.text[-1].isdigit() and not piece.text[0].isalpha():
                    last.text += "^"  # or ten squared would read as 102
                last.text, self._was_raised = last.text + piece.text, is_raised
                last.left, last.right = min(last.left, piece.left), max(last.right, piece.right)
                if piece.size > last.size:
                    last.baseline, last.size = piece.baseline, piece.size
                return
        self._was_raised = False
        pieces.append(piece)
