"""Tells a piece that is wrong on disk from one that cannot be read for a moment."""

import logging
import time
from pathlib import Path

from baton_agent.models.catalogue import Piece
from baton_agent.models.files import UnreadableFile, read_exactly

log = logging.getLogger(__name__)

UNREADABLE_S = 60.0
"""There is no hurry: bytes that cannot be read stop a worker, and never make it answer wrongly."""


class Checker:
    """For one model's files. It blocks."""

    def __init__(self) -> None:
        self._unread_s: dict[Piece, float] = {}  # since when

    def is_right(self, files: Path, piece: Piece) -> bool | None:
        """None if it has to be read again later."""
        try:
            is_right = piece.matches(read_exactly(files / piece.file, piece.start, piece.end))
        except UnreadableFile as error:
            if not self._unread_s:
                log.warning("%s It counts as damaged if that lasts for %g s.", error, UNREADABLE_S)
            now_s = time.monotonic()
            if now_s < self._unread_s.setdefault(piece, now_s) + UNREADABLE_S:
                return None
            is_right = False
        self._unread_s.pop(piece, None)
        return is_right
