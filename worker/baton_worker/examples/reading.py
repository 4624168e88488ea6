"""Finds the records in a file of JSON or CSV, and the line on which each begins."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any, TextIO

from baton_worker.examples.records import Fault, has_example, plain_name

MAX_RECORD_CHARACTERS = 4_000_000
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # files that were joined have marks in the middle
_SPREADSHEET_ERROR = re.compile(r"#(NAME\?|REF!|VALUE!|DIV/0!|NUM!|ERROR!|SPILL!)|Err:5\d\d")

type Records = Iterator[tuple[int, Any]]


def read(file: TextIO) -> tuple[str, Records]:
    """The kind of file, and its records. One that is at fault is a Fault, which is raised if nothing can follow it."""
    start = file.read(4096)
    file.seek(0)
    if start.startswith(("PK\3\4", "PAR1", "\x1f\udc8b")):
        raise Fault("it is a workbook, an archive or Parquet. Unpack it, or save it as JSONL or as CSV UTF-8.", 1)
    if "\0" in start:
        raise Fault("it is UTF-16, or no text at all. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).", 1)
    if re.match(r"\s*(\{|\[\s*(\W|$))", start):
        return "JSON", _Json(file).records()
    if re.match(r"\s*(```|#|//).*\n\s*[{\[]", start):
        raise Fault("it is a comment or a Markdown fence, which JSON does not allow. Delete it.", 1)
    return "CSV", _rows(file)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise Fault(f"it has {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} twice. Keep one.")
    return fields


class _Json:
    """Objects, one after another or in arrays, however they are spread over lines."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
        self._text, self._at, self._line, self._has_all = "", 0, 1, False

    def records(self) -> Records:
        opened_on = None
        while character := self._next():
            if character == "[" and opened_on is None:
                opened_on = self._line
            elif character == "]" and opened_on is not None:
                opened_on = None
            elif character != ",":
                yield self._line, self._value()
                continue
            self._at += 1
        if opened_on is not None:
            raise Fault(f"the array of line {opened_on} has no end. The file may have been cut short.", self._line)

    def _next(self) -> str:
        """The next character but white space. The longest record would be in the text after it."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._move_to(space.end())
            if self._has_all or len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                return self._text[self._at : self._at + 1]
            more = self._file.read(MAX_RECORD_CHARACTERS)
            self._text, self._at, self._has_all = self._text[self._at :] + more, 0, not more

    def _move_to(self, at: int) -> None:
        self._line += self._text.count("\n", self._at, at)
        self._at = at

    def _value(self) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            raise self._explained(error) from None
        except Fault as fault:
            raise Fault(fault.cause, self._line) from None
        except (RecursionError, ValueError):
            raise Fault("it is nested too deeply, or holds a number of thousands of digits.", self._line) from None
        self._move_to(end)
        return value

    def _explained(self, error: json.JSONDecodeError) -> Fault:
        met_end = error.msg.startswith("Unterminated") or error.pos > len(self._text) - len("\\u0000")
        if met_end and not self._has_all:
            return Fault(f"it has more than {MAX_RECORD_CHARACTERS:,} characters, which is the limit.", self._line)
        later = self._text.count("\n", self._at, error.pos)
        place = f"line {self._line + later}" if later else f"character {error.pos - self._at + 1}"
        cause = re.sub("( starting)? at$", "", error.msg.replace("control character", "line end or tab in a string"))
        return Fault(f"it is not valid JSON ({cause}, at {place}).", self._line)


def _rows(file: TextIO) -> Records:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    separator, skipped, header = _find_header(file)
    names = [plain_name(cell) for cell in header]
    if repeated := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise Fault(f"two columns are named {repeated[0]!r}. Rename one.", skipped)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = skipped + reader.line_num + 1
        try:
            # Space that begins a cell in quotes is meant, as in code. The reader has skipped that of any other.
            cells = [cell.strip("\ufeff\x1a").rstrip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise Fault(f'a cell in quotes is broken ({error}). Inside one, write each " twice.', line) from None
        if any(cells) and list(map(plain_name, cells)) != names:
            yield line, _record(names, cells, separator)


def _record(names: list[str], cells: list[str], separator: str) -> dict[str, str] | Fault:
    last_named = max(column for column, name in enumerate(names) if name)
    if any(cells[last_named + 1 :]):
        return Fault(f"it has more cells than there are columns. Put a text that holds {separator!r} in quotes.")
    if error := next(filter(_SPREADSHEET_ERROR.fullmatch, cells), None):
        return Fault(f"a cell holds {error}, since the spreadsheet took its text for a formula. Type it again.")
    columns = enumerate(zip_longest(names, cells, fillvalue=""), 1)
    return {name or f"column {number}": cell for number, (name, cell) in columns}


def _find_header(file: TextIO) -> tuple[str, int, list[str]]:
    """The separator is the one by which a row names the columns. Rows before that are a title."""
    lines = iter(lambda: file.readline(MAX_RECORD_CHARACTERS), "")
    written = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for number, line in islice(written, _TITLE_ROWS):
        for separator in _SEPARATORS:
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if has_example(map(plain_name, header)):
                return separator, number, header
    raise Fault(
        "it is not JSON, and no row names its columns. "
        "A CSV file needs a header such as prompt,completion or instruction,input,output.",
        1,
    )
