"""What a worker writes: all of it in a log of bounded size, and the end of it in memory."""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from baton_agent.node.logfiles import writer

TAIL_BYTES = 2**14
TAIL_LINES = 30  # a native crash prints its innermost frame first
LINE_CHARACTERS = 300
LINE_BYTES = 2000  # of one that is passed on


class Output:
    def __init__(self, log: Path, on_line: Callable[[str], None] = lambda _: None) -> None:
        self._on_line = on_line
        self._open_line = b""
        self._log = log
        self._tail = b""

    def write(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-TAIL_BYTES:]
        writer.append(self._log, data)
        *lines, rest = (self._open_line + data).split(b"\n")
        self._open_line = rest[:LINE_BYTES]
        for line in filter(bytes.strip, lines):
            self._on_line(line[:LINE_BYTES].decode(errors="replace").rstrip())

    def note(self, remark: str) -> None:
        """Puts a line of the agent's own in the log."""
        writer.append(self._log, f"--- {timestamp()} {remark}\n".encode(errors="replace"))
        self._on_line(f"--- {remark}")

    def last_lines(self) -> list[str]:
        lines = self._tail.decode(errors="replace").splitlines()
        return [line[:LINE_CHARACTERS] for line in lines if line.strip()][-TAIL_LINES:]


def timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")
