"""A document's name, which a client chose, as it stands in a prompt, a message or a header. Pure."""

import json
import re
from urllib.parse import quote

LONGEST_NAME_CHARACTERS = 255


def quoted(name: str) -> str:
    """One line between quotation marks, which nothing in it can close."""
    text = json.dumps(name[:LONGEST_NAME_CHARACTERS], ensure_ascii=False)
    return "".join(each if each.isprintable() and each not in "<>" else f"\\u{ord(each):04x}" for each in text)


def framed(name: str, text: str) -> str:
    """What a model reads. The document cannot close its own frame."""
    text = re.sub(r"<(?=/document\s*>)", r"<\\", text, flags=re.IGNORECASE)
    return f"<document{f' name={quoted(name)}' if name else ''}>\n{text}\n</document>"


def disposition(name: str) -> str:
    """The Content-Disposition of a download, by RFC 6266."""
    return f"attachment; filename*=UTF-8''{quote(name, safe='')}"
