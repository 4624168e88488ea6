"""Lines of pieces, and the gutters that run down between them. Pure. Distances are in ems."""

import re
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from baton_worker.documents.geometry import Piece

_SAME_LINE, _BESIDE = 0.45, 1.05
_NARROWEST_GUTTER = 0.75
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")

# From left to right.
type Line = list[Piece]


@dataclass(slots=True)
class Gutter:
    """An empty strip, with text on both sides of some of its lines."""

    left: float
    right: float
    least_width: float
    start: int
    end: int = 0

    def narrow(self, line: Line) -> bool:
        """Shrinks to the widest room that the line leaves in it, if that is enough."""
        rooms, edge = [], self.left
        for piece in line:
            if piece.right > edge and piece.left < self.right:
                rooms.append((piece.left - edge, edge))
                edge = piece.right
        width, left = max([*rooms, (self.right - edge, edge)])
        if is_open := width >= self.least_width:
            self.left, self.right = left, left + width
        return is_open

    def is_before(self, piece: Piece) -> bool:
        return piece.left > self.left

    def parts(self, line: Line) -> bool:
        return self.is_before(line[-1]) and not self.is_before(line[0])


def lines_of(pieces: list[Piece]) -> list[Line]:
    """From top to bottom."""
    lines: list[Line] = []
    for piece in sorted(pieces, key=attrgetter("baseline"), reverse=True):
        first = lines[-1][0] if lines else None
        if first and first.baseline - piece.baseline < _SAME_LINE * min(max(first.size, piece.size), 1.5 * piece.size):
            lines[-1].append(piece)
        else:
            lines.append([piece])
    return [sorted(line, key=attrgetter("left")) for line in lines]


def gutters_of(lines: list[Line]) -> list[Gutter]:
    """Each reaches as far up and down as it can. The longest come first."""
    found: list[Gutter] = []
    running: list[Gutter] = []
    for number, line in enumerate(lines):
        running = [gutter for gutter in running if gutter.narrow(line)]
        # The lines of two columns need not be level, so one that starts beside this one counts with it.
        is_beside = number > 0 and lines[number - 1][0].baseline - line[0].baseline < _BESIDE * line[0].size
        level = sorted(lines[number - 1] + line, key=attrgetter("left")) if is_beside else line
        for before, after in pairwise(level):
            least = _NARROWEST_GUTTER * min(before.size, after.size)
            if after.left - before.right >= least and not any(
                before.right <= (gutter.left + gutter.right) / 2 <= after.left for gutter in running
            ):
                gutter = Gutter(before.right, after.left, least, number)
                if gutter.narrow(level):
                    found.append(gutter)
                    running.append(gutter)
        for gutter in running:
            gutter.end = number + 1
    for gutter in found:
        while gutter.start and gutter.narrow(lines[gutter.start - 1]):
            gutter.start -= 1
    return sorted(found, key=lambda gutter: gutter.start - gutter.end)


def drawn_together(lines: list[Line]) -> list[list[Line]]:
    """The shortest runs of lines that were each finished before anything below them was drawn."""
    earliest_below, earliest = [], float("inf")
    for line in reversed(lines):
        earliest_below.append(earliest)
        earliest = min(earliest, *(piece.order for piece in line))
    runs: list[list[Line]] = []
    run: list[Line] = []
    latest = -1
    for line, below in zip(lines, reversed(earliest_below), strict=True):
        run.append(line)
        latest = max(latest, *(piece.order for piece in line))
        if latest < below:
            runs.append(run)
            run = []
    return [*runs, run] if run else runs


def letters_in(text: str) -> int:
    return sum(map(str.isalpha, text))


def reads_leftwards(pieces: list[Piece]) -> bool:
    text = "".join(piece.text for piece in pieces)
    return bool(_RIGHT_TO_LEFT.search(text)) and 2 * len(_RIGHT_TO_LEFT.findall(text)) > letters_in(text)
