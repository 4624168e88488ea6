"""The releases under a prefix.

    PREFIX/bin/baton -> ../lib/baton/NAME/agent/baton
    PREFIX/lib/baton/NAME/            a release: VERSION-FLAVOUR-BUILD, with +2 if a folder has that name already
    PREFIX/lib/baton/.notes/NAME      what it replaced, and the format of state that it reads
    PREFIX/lib/baton/.work/           a release on its way in or out

A release's folder never changes once it has its name, and its note comes before it. So the link alone says which
release is current and which is previous, and moving the link is the whole of an upgrade or a rollback.
"""

import contextlib
import fcntl
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import psutil

from baton_agent.durable import replace_file, sync
from baton_agent.errors import BatonError

AGENT = "agent/baton"
_RELEASES = ("lib", "baton")


@dataclass(frozen=True)
class Note:
    previous: str | None
    state_format: int


@dataclass(frozen=True)
class Prefix:
    root: Path

    @classmethod
    def holding(cls, release: Path) -> Self | None:
        return cls(release.parents[2]) if release.parent.parts[-2:] == _RELEASES else None

    @property
    def releases(self) -> Path:
        return self.root.joinpath(*_RELEASES)

    @property
    def command(self) -> Path:
        return self.root / "bin/baton"

    @property
    def work(self) -> Path:
        return self.releases / ".work"

    @property
    def _notes(self) -> Path:
        return self.releases / ".notes"

    def current(self) -> Path | None:
        """None too if the command is somebody else's."""
        target = self.command.resolve()
        return self.releases / target.parts[-3] if target.parent.parent.parent == self.releases.resolve() else None

    def previous(self) -> Path | None:
        note = self.note(current) if (current := self.current()) else None
        return self.releases / note.previous if note and note.previous in self._names() else None

    def all(self) -> list[Path]:
        return [self.releases / name for name in self._names()]

    def note(self, release: Path) -> Note | None:
        try:
            fields = json.loads((self._notes / release.name).read_bytes())
            return Note(fields["previous"], fields["state_format"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Be the only one to change this prefix. It writes nothing, and clears what a killed command left."""
        with _locked(self.releases) as is_free:
            if not is_free:
                raise BatonError(f"Another `baton install` is changing {self.releases}. Wait for it to finish.")
            shutil.rmtree(self.work, ignore_errors=True)
            try:
                yield
            finally:
                shutil.rmtree(self.work, ignore_errors=True)

    def admit(self, name: str, note: Note) -> Path:
        """Turns the work folder into a release."""
        names = itertools.chain([name], (f"{name}+{number}" for number in itertools.count(2)))
        release = next(self.releases / each for each in names if not os.path.lexists(self.releases / each))
        self._notes.mkdir(exist_ok=True)
        replace_file(self._notes / release.name, json.dumps(asdict(note)).encode())
        (self._notes / release.name).chmod(0o644)
        self.work.rename(release)
        sync(self.releases)
        return release

    def point_to(self, release: Path) -> None:
        """The link is relative, so that the prefix can be moved, and takes the place of the old one in one step."""
        self._pending_link.unlink(missing_ok=True)
        self._pending_link.symlink_to(os.path.relpath(release.resolve() / AGENT, self.command.parent.resolve()))
        self._pending_link.replace(self.command)
        sync(self.command.parent)

    def prune(self) -> None:
        """Deletes each release that is neither current, previous nor in use. What it cannot, a later call will."""
        for release in set(self.all()) - {self.current(), self.previous()}:
            with contextlib.suppress(OSError):
                self.delete(release)
        for note in self._notes.glob("*"):
            if not (self.releases / note.name).exists():
                note.unlink()

    def delete(self, release: Path) -> None:
        """Leaves a release that is in use."""
        if not is_in_use(release):
            release.rename(self.work)
            shutil.rmtree(self.work)

    def dissolve(self) -> None:
        """Removes what is left once the releases have gone."""
        self._pending_link.unlink(missing_ok=True)
        if self.current():
            self.command.unlink()
        shutil.rmtree(self._notes, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.releases.rmdir()

    @property
    def _pending_link(self) -> Path:
        return self.command.with_name(".baton.new")

    def _names(self) -> list[str]:
        return sorted(note.name for note in self._notes.glob("*") if (self.releases / note.name).is_dir())


def release_name(release: Path) -> str:
    return re.sub(r"\+[0-9]+$", "", release.name)


def is_in_use(release: Path) -> bool:
    with _locked(release) as is_free:
        return not is_free or bool(processes_of(release))


def processes_of(release: Path) -> list[str]:
    """The other processes that run its agent, as far as we may see them. Their options may hold an invite.

    An agent locks its release, which shows it whoever runs it. This also finds one that has not got that far.
    """
    agent = str(release.resolve() / AGENT)
    return [
        f"process {process.pid} (baton {' '.join((process.info['cmdline'] or [])[1:2])})"
        for process in psutil.process_iter(["exe", "cmdline"])
        if process.info["exe"] == agent and process.pid != os.getpid()
    ]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True
    finally:
        os.close(descriptor)
