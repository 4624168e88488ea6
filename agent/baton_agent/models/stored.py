"""A model of the store as pieces, the way that `Copy` has a copy. Everything here blocks."""

import mmap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from baton_agent.models.catalogue import Contents
from baton_agent.models.checking import Checker
from baton_agent.models.editions import editions
from baton_agent.models.files import mark_as_changed, read_range, stamp
from baton_agent.models.record import read_record
from baton_agent.models.store import FILES


@dataclass(frozen=True)
class Stored:
    name: str
    files: Path
    contents: Contents
    mtimes_ns: dict[str, int]
    # By piece: how its file looked when it was hashed, and whether it was right, if it could be read.
    _checked: dict[int, tuple[tuple[int, ...], bool | None]] = field(default_factory=dict)
    _checker: Checker = field(default_factory=Checker)

    @classmethod
    def at(cls, folder: Path) -> list[Self]:
        """One for each digest that the model has had."""
        record = read_record(folder)
        mtimes_ns = {file: facts.mtime_ns for file, facts in record.files.items()}
        catalogues = {record.catalogue.serialise(), *editions(folder)}
        return [cls(folder.name, folder / FILES, Contents(each), mtimes_ns) for each in catalogues]

    def survey(self) -> tuple[set[int], set[int]]:
        """The pieces that are held, and those among them that are in doubt. It reads no file."""
        verdicts = self._verdicts()
        held = {number for number, is_right in verdicts.items() if is_right is not False}
        return held, {number for number in held if verdicts[number] is None}

    def held(self) -> set[int]:
        return self.survey()[0]

    def unsound(self) -> set[int]:
        """Not those of a file that has gone, since a worker keeps what it has opened."""
        return {number for number, is_right in self._verdicts().items() if is_right is False}

    def check(self, number: int) -> bool:
        """Hashes a piece. False if it is wrong. One that cannot be read for now is left in doubt."""
        piece = self.contents.pieces[number]
        path = self.files / piece.file
        found, is_right = stamp(path), self._checker.is_right(self.files, piece)
        if is_right is False and found[1:2] == (self.mtimes_ns[piece.file],):
            mark_as_changed(path)
            found = stamp(path)
        self._checked[number] = (found, is_right)
        return is_right is not False

    def read(self, number: int) -> mmap.mmap | None:
        """Unhashed, since whoever receives a piece checks it."""
        piece = self.contents.pieces[number]
        return read_range(self.files / piece.file, piece.start, piece.end)

    def _verdicts(self) -> dict[int, bool | None]:
        """Whether each piece is right, of the files that have their size. None if that is not known."""
        verdicts: dict[int, bool | None] = {}
        for file, numbers in self.contents.numbers.items():
            found = stamp(self.files / file)
            if found[:1] == (self.contents.sizes[file],):
                presumed = found[1] == self.mtimes_ns[file] or None
                for number in numbers:
                    looked, is_right = self._checked.get(number, ((), False))
                    verdicts[number] = is_right if looked == found else presumed
        return verdicts
