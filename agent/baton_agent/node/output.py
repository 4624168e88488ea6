"""What a worker writes: all of it in a log of bounded size, and the end of it in memory."""

import contextlib
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from baton_agent.node.folder import PRIVATE

LOG_BYTES = 4 * 2**20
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
        self._append(data)
        *lines, rest = (self._open_line + data).split(b"\n")
        self._open_line = rest[:LINE_BYTES]
        for line in filter(bytes.strip, lines):
            self._on_line(line[:LINE_BYTES].decode(errors="replace").rstrip())

    def note(self, remark: str) -> None:
        """Puts a line of the agent's own in the log."""
        self._append(f"--- {timestamp()} {remark}\n".encode(errors="replace"))
        self._on_line(f"--- {remark}")

    def last_lines(self) -> list[str]:
        lines = self._tail.decode(errors="replace").splitlines()
        return [line[:LINE_CHARACTERS] for line in lines if line.strip()][-TAIL_LINES:]

    def _append(self, data: bytes) -> None:
        # A full disk costs the log, never the service.
        with contextlib.suppress(OSError):
            self._log.parent.mkdir(PRIVATE, exist_ok=True)
            with self._log.open("ab") as log:
                log.write(data)
                size_bytes = log.tell()
            if size_bytes >= LOG_BYTES:
                self._log.replace(self._log.with_name(f"{self._log.name}.old"))


def timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")
