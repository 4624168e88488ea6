"""The record of every machine that was asked for. An instance is ours only if its label is here."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from enum import StrEnum
from pathlib import Path

from baton_agent.durable import read_versioned, replace_file
from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.roster import Record

FORMAT = 1
NAME_PREFIX = "vast-"
# A machine that has ended is watched for this long, in case the provider shows it again.
KEPT_S = 30 * 86400.0


class Busy(BatonError):
    """Another command is changing the record."""


class Phase(StrEnum):
    STARTING = "starting"
    """An `up` is seeing to it, unless that was killed."""
    READY = "ready"
    DOOMED = "doomed"
    """Every command tries to destroy it."""
    ENDED = "ended"


class Machine(Record):
    label: str
    name: str
    """As a node."""
    account: str
    """Which key last saw it. Its absence under another proves nothing."""
    ticket: str | None
    """The id of its invite, until that is withdrawn."""
    gpu: str
    price: float
    """Dollars an hour."""
    asked_s: float
    deadline_s: float
    phase: Phase = Phase.STARTING
    instance: int | None = None
    status: str | None = None
    """The provider's last word on it, or `DESTROYED`."""
    ssh: tuple[Address, ...] = ()
    reason: str = ""
    """Why it is doomed, or ended."""
    ended_s: float | None = None

    def cost(self, now_s: float) -> float:
        """Without traffic, which the provider alone counts."""
        return 0 if self.instance is None else self.price * max(0, (self.ended_s or now_s) - self.asked_s) / 3600


class _Stored(Record):
    format: int = FORMAT
    machines: tuple[Machine, ...]


class Ledger:
    """Anyone may read it. Only the holder of the lock may change it."""

    def __init__(self, folder: Path, warn: Callable[[str], None] = lambda _: None) -> None:
        self.folder = folder
        self._path = folder / "record.json"
        self._warn = warn
        self.machines = self._read()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Raises `Busy`. The kernel drops the lock however this process ends."""
        self.folder.mkdir(0o700, exist_ok=True)
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Busy(
                    "Another `baton rent` is at work in this state folder. Wait for it, or end it with Ctrl-C."
                ) from None
            self.machines = self._read()
            yield
        finally:
            os.close(descriptor)

    def open(self) -> list[Machine]:
        return [machine for machine in self.machines.values() if machine.phase is not Phase.ENDED]

    def add(self, machine: Machine) -> None:
        """On disk when it returns. If it raises, nothing may be rented."""
        kept = [each for each in self.machines.values() if not _is_forgotten(each, machine.asked_s)]
        self._write(machines := {each.label: each for each in (*kept, machine)})
        self.machines = machines

    def amend(self, label: str, **changes: object) -> None:
        self.put(self.machines[label].but(**changes))

    def put(self, machine: Machine) -> None:
        """Its label is on disk already, so a full disk need not keep it from being destroyed."""
        if machine != self.machines[machine.label]:
            self.machines[machine.label] = machine
            try:
                self._write(self.machines)
            except OSError as error:
                self._warn(f"Could not update {self._path}: {error.strerror}.")

    def _write(self, machines: dict[str, Machine]) -> None:
        replace_file(self._path, _Stored(machines=tuple(machines.values())).encode())

    def _read(self) -> dict[str, Machine]:
        try:
            stored = _Stored.model_validate_json(read_versioned(self._path, FORMAT))
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError):
            raise BatonError(
                f"{self._path} is damaged, so Baton cannot tell which machines are its own. In vast.ai's console, "
                "destroy this cluster's, whose labels start with baton-. Then delete the file."
            ) from None
        return {machine.label: machine for machine in stored.machines}


def find_machine(folder: Path, name: str) -> Machine | None:
    if not name.lower().startswith(NAME_PREFIX):  # so that a damaged record bars the way to no other node
        return None
    return next((each for each in Ledger(folder).machines.values() if each.name == name.lower()), None)


def _is_forgotten(machine: Machine, now_s: float) -> bool:
    return machine.phase is Phase.ENDED and machine.ticket is None and now_s > machine.deadline_s + KEPT_S
