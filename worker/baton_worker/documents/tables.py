"""Writes lines that are read across: paragraphs, and tables, with a bar between cells. Pure. Distances are in ems."""

from itertools import pairwise
from statistics import median_low

from baton_worker.documents.geometry import Piece
from baton_worker.documents.lines import Gutter, Line, drawn_together, letters_in, reads_leftwards

TALLEST_ROW_LINES = 15
_TOUCHING, _CELL_GAP = 0.1, 2.0
_PARAGRAPH_PITCHES, _PARAGRAPH_GAP = 1.4, 3.0


def write(lines: list[Line], gutters: list[Gutter]) -> str:
    walls: list[list[Gutter]] = [[] for _ in lines]
    for gutter in gutters:
        if _is_wall(gutter, lines):
            for number in range(gutter.start, gutter.end):
                walls[number].append(gutter)
    pitches = [above[0].baseline - below[0].baseline for above, below in pairwise(lines)]
    usual_pitch = median_low(pitches or [0])
    runs = drawn_together(lines) if any(walls) else [[line] for line in lines]
    text, number = [], 0
    for run in runs:
        is_row = len(runs) > 1 and _is_wrapped_row(run, walls[number : number + len(run)], lines)
        for row in [run] if is_row else [[line] for line in run]:
            if number and pitches[number - 1] > min(_PARAGRAPH_PITCHES * usual_pitch, _PARAGRAPH_GAP * row[0][0].size):
                text.append("")
            text.append(_row(row, walls[number]))
            number += len(row)
    return "\n".join(text)


def _is_wall(gutter: Gutter, lines: list[Line]) -> bool:
    """The wide spaces of justified text fall in line by chance, but not for long."""
    parted = sum(map(gutter.parts, lines[gutter.start : gutter.end]))
    return parted >= 3 or (parted == 2 and gutter.right - gutter.left > _CELL_GAP * gutter.least_width)


def _column(piece: Piece, walls: list[Gutter]) -> int:
    return sum(wall.is_before(piece) for wall in walls)


def _cells(row: list[Line], walls: list[Gutter]) -> list[list[Line]]:
    cells: list[list[Line]] = [[] for _ in range(len(walls) + 1)]
    for line in row:
        parts: dict[int, Line] = {}
        for piece in line:
            parts.setdefault(_column(piece, walls), []).append(piece)
        for column, part in parts.items():
            cells[column].append(part)
    return cells


def _is_wrapped_row(run: list[Line], walls: list[list[Gutter]], lines: list[Line]) -> bool:
    """One row whose cells take several lines, and not a small table that was drawn a column at a time."""
    if not 1 < len(run) <= TALLEST_ROW_LINES or not walls[0] or any(each != walls[0] for each in walls):
        return False
    drawn = sorted((piece for line in run for piece in line), key=lambda piece: piece.order)
    if any(one > other for one, other in pairwise(_column(piece, walls[0]) for piece in drawn)):
        return False
    cells = [[_join(part) for part in cell] for cell in _cells(run, walls[0])]
    if any(
        len(cell) > 1 and not all(letters_in(part) and not part.endswith(":") for part in cell[:-1]) for cell in cells
    ):
        return False
    wall = walls[0][0]
    other_rows = sum(map(wall.parts, lines[wall.start : wall.end])) - sum(map(wall.parts, run))
    return other_rows >= (2 if len({len(cell) for cell in cells}) == 1 else 1)


def _row(row: list[Line], walls: list[Gutter]) -> str:
    """An empty cell is kept, so that the others stay under their headings."""
    cells = [" ".join(map(_join, cell)) for cell in _cells(row, walls)]
    if sum(map(bool, cells)) == 1:
        return "".join(cells)
    if reads_leftwards([piece for line in row for piece in line]):
        cells.reverse()
    return "|".join(f" {cell} " if cell else " " for cell in cells).strip()


def _join(line: Line) -> str:
    parts = [line[0].text]
    for before, piece in pairwise(line):
        gap = (piece.left - before.right) / piece.size
        parts += ["" if abs(gap) < _TOUCHING else " " if gap < _CELL_GAP else " | ", piece.text]
    return "".join(reversed(parts) if len(line) > 1 and reads_leftwards(line) else parts)
