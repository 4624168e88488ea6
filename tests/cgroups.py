"""Memory limits that the kernel enforces: cgroups under our own, of either version."""

import contextlib
import itertools
import os
import re
import threading
from pathlib import Path

import psutil
import pytest

_numbers = itertools.count()


class MemoryGroup:
    """The limit covers all its processes together, and the files that they have read or written. It has no swap."""

    def __init__(self, folder, is_first_version):
        self._folder = folder
        self._is_first_version = is_first_version

    def limit(self, size_bytes):
        self._file("memory.limit_in_bytes", "memory.max").write_text(str(size_bytes))

    def confine(self, pid):
        """What the process already holds does not count."""
        (self._folder / "cgroup.procs").write_text(str(pid))

    def command(self, words):
        """Runs inside from its first instruction."""
        return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(self._folder / "cgroup.procs"), *words]

    def private_bytes(self):
        """What the kernel cannot take back without a kill."""
        return self._count(self._folder / "memory.stat", "rss" if self._is_first_version else "anon")

    def kills(self):
        return self._count(self._file("memory.oom_control", "memory.events"), "oom_kill")

    def times_full(self):
        if self._is_first_version:
            return int((self._folder / "memory.failcnt").read_text())
        return self._count(self._folder / "memory.events", "max")

    @contextlib.contextmanager
    def sampled(self):
        """Gives a list that gains `private_bytes` twenty times a second."""
        samples, done = [self.private_bytes()], threading.Event()

        def sample():
            while not done.wait(0.05):
                samples.append(self.private_bytes())

        (thread := threading.Thread(target=sample)).start()
        try:
            yield samples
        finally:
            done.set()
            thread.join()

    def _file(self, first_name, second_name):
        return self._folder / (first_name if self._is_first_version else second_name)

    def _count(self, path, name):
        return int(re.search(rf"^{name} (\d+)$", path.read_text(), re.MULTILINE)[1])

    def _remove(self):
        """A killed process takes a moment to give its memory back."""
        for pid in (self._folder / "cgroup.procs").read_text().split():
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                psutil.Process(int(pid)).wait(10)
        self._folder.rmdir()


@contextlib.contextmanager
def memory_group(limit_bytes):
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    is_first_version = "memory" in groups
    own = f"/sys/fs/cgroup/memory{groups['memory']}" if is_first_version else f"/sys/fs/cgroup{groups.get('', '')}"
    folder = Path(own) / f"baton-test-{os.getpid()}-{next(_numbers)}"
    group = MemoryGroup(folder, is_first_version)
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir()
            stack.callback(group._remove)
            group.limit(limit_bytes)
            group._file("memory.swappiness", "memory.swap.max").write_text("0")
        except OSError as error:
            pytest.skip(f"a memory cgroup cannot be made here: {error}")
        yield group
