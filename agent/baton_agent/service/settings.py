"""Reads settings from a file and from the environment. Which keys exist is the caller's to say."""

import difflib
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from baton_agent.errors import BatonError

PREFIX = "BATON_"
LARGEST_FILE_BYTES = 1 << 20

# The limit on a key's length keeps an invite, which is a secret, out of every message.
_LINE = re.compile(r"(?:export\s+)?(?:--)?(?P<key>\w[\w-]{0,39})\s*=\s*(?P<value>.*)")
_QUOTED = re.compile(r"""(?:["“”]([^"“”]*)["“”]|['‘’]([^'‘’]*)['‘’])\s*(?:#.*)?""")
_COMMENT = re.compile(r"(?:^|\s)#")
# Typing slips score above this. Other programs' variables, such as BATON_API_KEY or BATON_PORT, score below.
_SLIP = 0.72

_HEADING = """\
# Baton's settings. An upgrade leaves this file as it is; `baton serve --print-settings` lists today's keys.
#
# To set a key, remove its # and give it a value. Then run `systemctl restart baton`.
# A flag of `baton serve` comes before a variable of the same name as a key, which comes before this file.
"""


@dataclass(frozen=True)
class Setting:
    value: str = field(repr=False)
    origin: str
    """Where the operator will find it."""


@dataclass(frozen=True)
class Key:
    name: str
    meaning: str
    example: str


def key_for(word: str) -> str:
    """BATON_TLS_CERT, for that or for tls-cert."""
    return PREFIX + word.upper().replace("-", "_").removeprefix(PREFIX)


def read(path: Path, keys: Collection[str]) -> dict[str, Setting]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise BatonError(f"Cannot read the settings in {path}: {error.strerror}.") from error
    if len(content) > LARGEST_FILE_BYTES:
        raise BatonError(f"{path} is too large to be a settings file.")
    # A comment in another encoding does no harm, so bytes that are not UTF-8 are refused line by line.
    return parse(content.decode("utf-8-sig", "replace"), str(path), keys)


def parse(text: str, file: str, keys: Collection[str]) -> dict[str, Setting]:
    found: dict[str, Setting] = {}
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
        if not line or line.startswith(("#", ";")):
            continue
        place = f"{file}, line {number}"
        key, value = _parse_line(line, place, keys)
        if key in found and found[key].value != value:
            raise BatonError(f"{place}: {key} is set twice. The first is {found[key].origin}. Remove one.")
        found[key] = Setting(value, place)
    return found


def _parse_line(line: str, place: str, keys: Collection[str]) -> tuple[str, str]:
    if re.search("[\0\ufffd]", _COMMENT.split(line)[0]):
        raise BatonError(f"{place} is not UTF-8 text. Save the file as UTF-8.")
    if not (match := _LINE.fullmatch(line)):
        raise BatonError(f"{place} is not KEY=VALUE. Keep each setting on one line, and start a comment with #.")
    typed, value = match["key"], match["value"]
    key = typed.upper() if typed.upper() in keys else key_for(typed)
    if key == "BATON_STATE":
        raise BatonError(f"{place}: the state folder cannot be set here. For a larger disk, use `baton store DIR`.")
    if key not in keys:
        raise BatonError(f"{place}: there is no setting {typed}. The nearest is {_nearest(key, keys, 0)}.")
    if quoted := _QUOTED.fullmatch(value):
        return key, quoted[1] or quoted[2] or ""
    if value.startswith(tuple("\"“”'‘’")):
        raise BatonError(f"{place}: the value of {key} must end with the quotation mark that it starts with.")
    return key, _COMMENT.split(value)[0].strip()


def from_environment(environment: Mapping[str, str], keys: Collection[str]) -> dict[str, Setting]:
    """An empty variable counts as unset. One that is a slip away from a key is an error."""
    for name in strays(environment, keys):
        if nearest := _nearest(key_for(name), keys, _SLIP):
            raise BatonError(f"The environment sets {name}, which is no setting. Did you mean {nearest}?")
    return {key: Setting(environment[key], "in the environment") for key in keys if environment.get(key)}


def strays(environment: Mapping[str, str], keys: Collection[str]) -> list[str]:
    """Variables that look like Baton's and are not. A client's script, or Kubernetes, may have set them."""
    return sorted(name for name in environment if name.upper().startswith(PREFIX) and name not in keys)


def _nearest(key: str, keys: Collection[str], cutoff: float) -> str | None:
    """The prefix is left out, since it would make all keys alike."""
    bare = {each.removeprefix(PREFIX): each for each in keys}
    matches = difflib.get_close_matches(key.removeprefix(PREFIX), bare, 1, cutoff)
    return bare[matches[0]] if matches else None


def template(keys: Iterable[Key]) -> str:
    """A file that sets nothing."""
    entries = (
        textwrap.fill(key.meaning, 116, initial_indent="# ", subsequent_indent="# ") + f"\n#{key.name}={key.example}\n"
        for key in keys
    )
    return "\n".join([_HEADING, *entries])
