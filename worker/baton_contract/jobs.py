"""How a short-lived job talks to its agent.

It is started as `PROGRAM JOB --parent PID [ARGUMENT...]`, reads its request from standard input, and writes its result
to standard output. It reports progress in marked lines of standard error, where all else is its log.
"""

import json
from collections.abc import Callable

# With this exit status, standard output holds a message for the operator in place of a result.
REFUSED_STATUS = 65
_MARK = b"\x1eprogress "

# What is being done, how much is done, and how much there is in all: zero where that is not known.
type Progress = Callable[[str, int, int], None]


def progress_line(label: str, done: int, total: int) -> bytes:
    """It starts with a line end, since a library may have left its own line open."""
    return b"\n" + _MARK + json.dumps([label, int(done), int(total)]).encode() + b"\n"


def read_progress(line: bytes) -> tuple[str, int, int] | None:
    """None for a line of the log."""
    if not line.startswith(_MARK):
        return None
    label, done, total = json.loads(line.removeprefix(_MARK))
    return label, done, total
