"""Makes one text of a PDF's pages, and decides what to say about those that cannot be read. Pure.

Whatever is left out is named where it stood. A document of which most is unreadable is refused, since an answer from
the rest would pass for an answer about all of it.
"""

import codecs
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

from baton_contract.extraction import Fault, Outcome
from baton_worker.documents.refusal import Refusal

# With less text than this, a page that is mostly an image is taken for a picture or a scan.
CAPTION_CHARACTERS = 200
_GARBLED_SHARE, _GAPPY_SHARE, _GAPPY_CHARACTERS = 0.3, 0.02, 10
_PAGES_NAMED = 10

_UTF_16 = codecs.lookup("utf-16-le")
# Ligatures, and the joined forms of Arabic letters. NFKC on everything would also turn 10² into 102.
_PRESENTATION_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]+")
# A row of dots in a table of contents, or of unknown characters, would take many tokens to say nothing.
_FILLER = re.compile("(\\.)(?: ?\\.){5,}|(\ufffd){4,}")
_BROKEN_WORD = re.compile(r"[-\u2010\xad](?<=[^\W_].)\n(?=[^\W_])")
_WORD = re.compile(r"[\w-]+")
_LONGEST_WORD = 40
_RECOGNISE = "Baton does no text recognition. Add a text layer, with `ocrmypdf{}` for instance."


@dataclass(frozen=True)
class Page:
    text: str
    characters: int  # In its text layer.
    unknown: int  # Those of them that map to no Unicode character.
    has_marks: bool
    is_picture: bool

    @property
    def is_garbled(self) -> bool:
        return self.unknown > max(_GARBLED_SHARE * self.characters, min(_GAPPY_CHARACTERS, self.characters - 1), 0)


def assemble(pages: list[Page], attachments: int) -> Outcome:
    # A scanner's stamp or a page number, on every page, is no text layer.
    captions = Counter(_letters(page) for page in pages if page.is_picture)
    scans = {
        number
        for number, page in enumerate(pages, 1)
        if (page.has_marks and not page.characters)
        or (page.is_picture and not page.unknown and (not _letters(page) or captions[_letters(page)] > 1))
    }
    _refuse_if_mostly_unreadable(pages, scans)
    parts, gaps = [], []
    for number, page in enumerate(pages, 1):
        if gap := _gap(page, is_scan=number in scans):
            gaps.append(f"Page {number} {gap}.")
        heading = gaps[-1] if gap else f"Page {number}" + ("" if page.text else " is blank, or damaged.")
        is_alone = len(pages) == 1 and not gap
        parts.append(page.text if is_alone else f"[{heading}]\n{page.text}".rstrip())
    if attachments:
        gaps.append(f"Files are attached to this PDF ({attachments}), and were not read.")
        parts.append(f"[{gaps[-1]}]")
    return Outcome(_mend_words(_normalise("\n\n".join(parts))), gaps)


def _letters(page: Page) -> str:
    return "".join(filter(str.isalpha, page.text))


def _refuse_if_mostly_unreadable(pages: list[Page], scans: set[int]) -> None:
    garbled = {number for number, page in enumerate(pages, 1) if page.is_garbled}
    used = sum(page.has_marks or bool(page.text) for page in pages)
    if not used:
        raise Refusal(Fault.NO_TEXT, "has no text: its pages are blank, or damaged.")
    if 2 * len(scans | garbled) <= used:
        return
    numbers = sorted(garbled if len(garbled) > len(scans) else scans)
    named = ", ".join(map(str, numbers[:_PAGES_NAMED])) + (" and more" if len(numbers) > _PAGES_NAMED else "")
    where = "" if len(numbers) == used else f" on {len(numbers)} of its {len(pages)} pages ({named})"
    if len(garbled) > len(scans):
        cause = f"has an unreadable text layer{where}: its fonts do not say which letters they draw."
        raise Refusal(Fault.GARBLED, f"{cause} {_RECOGNISE.format(' --force-ocr')}")
    raise Refusal(Fault.NO_TEXT, f"has no text layer{where}, as with a scan. {_RECOGNISE.format(' --redo-ocr')}")


def _gap(page: Page, *, is_scan: bool) -> str:
    if is_scan:
        return "is a scan or a picture with no text layer, and was not read"
    if page.is_garbled or page.unknown > max(_GAPPY_SHARE * page.characters, _GAPPY_CHARACTERS):
        return f"has {page.unknown:,} characters that could not be read, since their font does not say what they are"
    return "is mostly a scan or a picture, which was not read" if page.is_picture else ""


def _normalise(text: str) -> str:
    # pdfium gives a character beyond the basic plane as two surrogates.
    text, _ = _UTF_16.decode(_UTF_16.encode(text, "surrogatepass")[0], "replace")
    text = _PRESENTATION_FORMS.sub(lambda forms: unicodedata.normalize("NFKC", forms[0]), text)
    return unicodedata.normalize("NFC", _FILLER.sub(lambda filler: (filler[1] or filler[2]) * 3, text))


def _mend_words(text: str) -> str:
    """Joins words that a line's end broke. The hyphen stays where the word or the rest of the document shows one."""
    if _BROKEN_WORD.search(text):
        known = set(_WORD.findall(text.lower()))

        def joint(found: re.Match[str]) -> str:
            line_start, line_end = text.rfind("\n", 0, found.start()) + 1, text.find("\n", found.end())
            if " | " in text[line_start : len(text) if line_end < 0 else line_end]:
                return found[0]  # a table's rows stay apart
            before = _WORD.findall(text, max(0, found.start() - _LONGEST_WORD), found.start())[-1]
            after = _WORD.findall(text, found.end(), found.end() + _LONGEST_WORD)[0]
            if found[0][0] == "\xad" or f"{before}{after}".lower() in known:
                return ""
            is_one_word = (before + after).isalpha() and len(before) > 1 and after[0].isupper() == before[-1].isupper()
            return "" if is_one_word and f"{before}-{after}".lower() not in known else "-"

        text = _BROKEN_WORD.sub(joint, text)
    # Many fonts map their only hyphen to the soft one, and in a PDF a character that is there was drawn.
    return text.replace("\xad", "-")
