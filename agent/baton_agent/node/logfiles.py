"""Workers' log files. A thread writes them, so a disk that hangs or fills costs lines of a log, and never the node."""

import atexit
import contextlib
import threading
import time
from collections import Counter, deque
from pathlib import Path

from baton_agent.node.folder import PRIVATE
from baton_agent.retention import Bound, keep_within
from baton_agent.state.contents import SLICE_LOGS

LOG_BYTES = 4 * 2**20
# Of all slices together. Each new cut of each model has a log of its own.
ALL_LOGS = Bound(count=200, size_bytes=64 * 2**20)
WAITING_BYTES = 4 * 2**20
_LAST_WORDS_S = 2.0


class LogWriter:
    def __init__(self) -> None:
        self._lock = threading.Condition()
        self._waiting: deque[tuple[Path, bytes]] = deque()
        self._waiting_bytes = 0
        self._dropped_bytes: Counter[Path] = Counter()

    def append(self, log: Path, data: bytes) -> None:
        """Never waits for the disk."""
        with self._lock:
            if self._waiting_bytes + len(data) > WAITING_BYTES:
                self._dropped_bytes[log] += len(data)
                return
            if lost := self._dropped_bytes.pop(log, 0):
                data = f"\n--- {lost:,} bytes are missing here, since the disk did not keep up.\n".encode() + data
            if not self._waiting:
                threading.Thread(target=self._write_all, name="logs", daemon=True).start()
            self._waiting.append((log, data))
            self._waiting_bytes += len(data)

    def flush(self, timeout_s: float) -> bool:
        """Whether all was written in time."""
        with self._lock:
            return self._lock.wait_for(lambda: not self._waiting, timeout_s)

    def _write_all(self) -> None:
        """An entry stays in the queue while it is written, so there is a thread just when the queue is not empty."""
        with self._lock:
            log, data = self._waiting[0]
        while True:
            with contextlib.suppress(OSError):
                _write(log, data)
            with self._lock:
                self._waiting.popleft()
                self._waiting_bytes -= len(data)
                if not self._waiting:
                    self._lock.notify_all()
                    return
                log, data = self._waiting[0]


def _write(log: Path, data: bytes) -> None:
    log.parent.mkdir(PRIVATE, exist_ok=True)
    with log.open("ab") as file:
        file.write(data)
        size_bytes = file.tell()
    if size_bytes >= LOG_BYTES:
        log.replace(log.with_name(f"{log.name}.old"))
    if size_bytes == len(data):
        keep_within(ALL_LOGS, (path for pattern in SLICE_LOGS for path in log.parent.glob(pattern)), time.time())


writer = LogWriter()
atexit.register(writer.flush, _LAST_WORDS_S)
