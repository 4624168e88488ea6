"""Amounts of memory and disk, as operators type and read them."""

import re
from fractions import Fraction

from baton_agent.errors import BatonError

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?)\s*(?:([kmgt])(i?)b?|b)", re.IGNORECASE | re.ASCII)


def parse_bytes(text: str) -> int:
    """Reads "8GB" or "8G" (powers of 1000) and "512MiB" (powers of 1024). A bare number could mean either."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise BatonError(f"{text!r} is not a size. Give a number and a unit, such as 8GB, 1.5GB or 512MiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if binary else 1000) ** power)


def format_bytes(count: int, *, round_up: bool = False) -> str:
    """Three figures in powers of 1000. An amount that is needed is rounded up, so that what it says is enough."""
    step = 10 ** max(0, len(str(count)) - 3)
    rounded = (-(-count // step) if round_up else count // step) * step
    power = min(4, (len(str(rounded)) - 1) // 3)
    return f"{rounded / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
