"""Places on a page, in points, with y upwards."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float


@dataclass(slots=True)
class Piece:
    """Words that stand close together on one line, on a page that is turned so that they are upright."""

    text: str
    left: float
    right: float
    baseline: float
    size: float
    order: int  # In which it was drawn.


def turned(box: Box, degrees: int) -> Box:
    """Where the box is, once text that runs at this angle, anticlockwise, has been made to run to the right."""
    if not degrees:
        return box
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    corners = [(x, y) for x in (box.left, box.right) for y in (box.bottom, box.top)]
    xs, ys = [x * cosine + y * sine for x, y in corners], [y * cosine - x * sine for x, y in corners]
    return Box(min(xs), min(ys), max(xs), max(ys))
