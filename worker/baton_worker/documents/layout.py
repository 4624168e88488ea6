"""Puts a page's pieces in reading order. Pure. Distances are in ems.

A gutter parts either columns, which are read one after the other, or a table's cells, which are read across. What
stands on its two sides decides which. The order of drawing is only evidence, since many programs draw in no order.
"""

from collections.abc import Callable
from itertools import pairwise
from statistics import median, median_low

from baton_worker.documents import tables
from baton_worker.documents.geometry import Box, Piece
from baton_worker.documents.lines import (
    Gutter,
    Line,
    drawn_together,
    gutters_of,
    letters_in,
    lines_of,
    reads_leftwards,
)

# The boxes of the page's lines and shapes. Few pages need them.
type Shapes = Callable[[], list[Box]]

_PHRASE_GAP = 1.5
# In bytes of UTF-8, which count a Chinese character at about its worth.
_PROSE_BYTES, _PROSE_BYTES_IF_DRAWN_APART = 18, 11
_LIST_LINES, _LIST_WIDTH = 6, 14
_HEADER_GAP, _HEADER_LINES = 2.2, 2
# These bound the time that a chart or a map can take.
_GUTTERS_TRIED, _DEEPEST = 12, 30


def arrange(pieces: list[Piece], shapes: Shapes, depth: int = 0) -> str:
    lines = lines_of(pieces)
    gutters = gutters_of(lines)
    for gutter in gutters[: _GUTTERS_TRIED if depth < _DEEPEST else 0]:
        start, end = _without_header_and_footer(lines, gutter)
        band = lines[start:end]
        left = [piece for line in band for piece in line if not gutter.is_before(piece)]
        right = [piece for line in band for piece in line if gutter.is_before(piece)]
        if left and right and _are_columns(band, gutter, left, right, shapes):
            above, below = ([piece for line in part for piece in line] for part in (lines[:start], lines[end:]))
            columns = (right, left) if reads_leftwards(left + right) else (left, right)
            texts = [arrange(part, shapes, depth + 1) for part in (above, *columns, below) if part]
            # A word that is broken at the foot of a column goes on at the head of the next.
            return "".join(text + ("\n" if text.endswith("-") else "\n\n") for text in texts).rstrip("\n")
    return tables.write(lines, gutters)


def _without_header_and_footer(lines: list[Line], gutter: Gutter) -> tuple[int, int]:
    """A line or two that stand apart at either end belong to neither column, though they leave the gutter free."""

    def apart(numbers: range) -> list[int]:
        def gap(number: int) -> float:
            above, below = lines[number - 1][0], lines[number][0]
            return (above.baseline - below.baseline) / min(above.size, below.size)

        usual = median(map(gap, range(gutter.start + 1, gutter.end)))
        return [number for number in numbers if gap(number) > max(_HEADER_GAP, 1.8 * usual)]

    if gutter.end - gutter.start <= 2 * _HEADER_LINES:
        return gutter.start, gutter.end
    # The headings of two columns stand apart too, but each is flush with its column.
    margin = min(piece.left for line in lines[gutter.start : gutter.end] for piece in line if gutter.is_before(piece))
    heads = [
        number
        for number in apart(range(gutter.start + 1, gutter.start + 1 + _HEADER_LINES))
        if not any(abs(piece.left - margin) < piece.size for piece in lines[number - 1])
    ]
    return max(heads, default=gutter.start), min(
        apart(range(gutter.end - _HEADER_LINES, gutter.end)), default=gutter.end
    )


def _are_columns(band: list[Line], gutter: Gutter, left: list[Piece], right: list[Piece], shapes: Shapes) -> bool:
    sides = lines_of(left), lines_of(right)
    fewer, more = sorted(map(len, sides))
    shared = sum(map(gutter.parts, band))
    is_aligned = shared >= 0.8 * fewer
    drawn = [gutter.is_before(piece) for piece in sorted(left + right, key=lambda piece: piece.order)]
    is_drawn_apart = sum(one != other for one, other in pairwise(drawn)) <= 2
    # The wide spaces of justified text can fall in line for a few lines.
    if more < 2 or (more < 5 and gutter.right - gutter.left < _PHRASE_GAP * left[0].size):
        return False
    if is_drawn_apart and not is_aligned and fewer >= 3:
        return True
    is_prose = [_is_prose(side, is_drawn_apart=is_drawn_apart) for side in sides]
    if not all(is_prose):
        # A table, a chart or code in one column, beside prose in the other, shares its lines only by chance.
        return is_drawn_apart and any(is_prose) and fewer >= 3 and shared < 0.9 * fewer
    if not is_aligned:
        return is_drawn_apart or fewer >= 3
    if not is_drawn_apart:
        rows = [run for run in drawn_together(band) if 1 < len(run) <= tables.TALLEST_ROW_LINES]
        if fewer < 3 or len(rows) >= 2 or not _is_filled(sides[0]):
            return False
    return not _is_ruled(band, gutter, shapes)


def _is_prose(lines: list[Line], *, is_drawn_apart: bool) -> bool:
    """Less will do for a side that was drawn in one go, which may also be a list, such as an index."""
    phrases = []
    for line in lines:
        phrases.append(line[0].text)
        for before, piece in pairwise(line):
            if piece.left - before.right < _PHRASE_GAP * piece.size:
                phrases[-1] += f" {piece.text}"
            else:
                phrases.append(piece.text)
    text = "".join(phrases)
    if letters_in(text) <= sum(map(str.isdigit, text)) or 2 * sum(each.endswith(":") for each in phrases) > len(
        phrases
    ):
        return False
    if is_drawn_apart and len(lines) >= max(_LIST_LINES, 0.8 * len(phrases)):
        width = max(line[-1].right for line in lines) - min(line[0].left for line in lines)
        if width > _LIST_WIDTH * lines[0][0].size:
            return True
    least_bytes = _PROSE_BYTES_IF_DRAWN_APART if is_drawn_apart else _PROSE_BYTES
    is_long = median_low(len(phrase.encode(errors="replace")) for phrase in phrases) >= least_bytes
    has_words = 2 * sum(" " in phrase or not phrase.isascii() for phrase in phrases) > len(phrases)
    runs_on = 2 * sum(phrase[0].islower() and phrase.count(" ") >= 2 for phrase in phrases) > len(phrases)
    return (is_long and has_words) or runs_on


def _is_filled(lines: list[Line]) -> bool:
    """Running text is broken where it meets the margin."""
    widths = [line[-1].right - line[0].left for line in lines]
    return median(widths) >= 0.7 * max(widths)


def _is_ruled(band: list[Line], gutter: Gutter, shapes: Shapes) -> bool:
    """Whether the edges of shapes reach the gutter between many of the lines, as a table's rules and stripes do."""
    edges = {
        edge
        for box in shapes()
        if box.left < gutter.right and box.right > gutter.left and box.right - box.left > gutter.least_width
        for edge in (box.bottom, box.top)
    }
    ruled = sum(any(below[0].baseline < edge < above[0].baseline for edge in edges) for above, below in pairwise(band))
    return ruled >= max(min(2, len(band) - 1), len(band) / 4)
