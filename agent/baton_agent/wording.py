"""Lists, as a sentence gives them."""

from collections.abc import Sequence


def in_series(names: Sequence[str], most: int) -> str:
    """As in "a, b and c", or "a, b and 5 more" if there are more than `most`."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
