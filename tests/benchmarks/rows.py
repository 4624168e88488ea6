"""Runs rows in order. A system starts when a row first needs it, and stops after the last in its group that does."""

import contextlib
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from tests.benchmarks.report import Figure
from tests.harness import BATON
from tests.models import SMOL


@dataclass(frozen=True)
class Options:
    baton: tuple = BATON
    rounds: int | None = None
    quick: bool = False
    """The smallest model and a fraction of the work. It tries the harness, and its figures mean nothing."""

    def model(self, repository):
        return SMOL if self.quick else repository

    def count(self, full):
        return max(full // 8, 4) if self.quick else full

    def each_round(self, usual):
        return range(self.rounds or (1 if self.quick else usual))


@dataclass(frozen=True)
class Row:
    name: str
    """GROUP/ROW"""
    measure: Callable
    """Given the options, and a function from a system to its running server, it yields figures."""
    systems: tuple = ()
    """Each is hashable, and has a context manager `running(options)`."""
    optional: bool = False
    """It runs only if it is named."""

    @property
    def group(self):
        return self.name.partition("/")[0]


def select(rows, names):
    """A group's name stands for its rows, less the optional ones unless it has no others."""
    if not names:
        return [row for row in rows if not row.optional]
    if unknown := set(names) - {name for row in rows for name in (row.name, row.group)}:
        raise ValueError(f"There is no group or row named {', '.join(sorted(unknown))}. --list shows them.")
    usual = {row.group for row in rows if not row.optional}
    return [
        row for row in rows if row.name in names or (row.group in names and not (row.optional and row.group in usual))
    ]


def run(rows, options):
    """Yields each row with its figures and its seconds. An error ends only its own row, as one more figure."""
    with contextlib.closing(_Stage(options)) as stage:
        for index, row in enumerate(rows):
            began_s, figures = time.monotonic(), []
            try:
                figures.extend(row.measure(options, stage.server))
            except Exception as error:
                traceback.print_exc()
                figures.append(Figure.failed(row.name, error))
            yield row, figures, time.monotonic() - began_s
            stage.close(
                but={system for later in rows[index + 1 :] if later.group == row.group for system in later.systems}
            )


class _Stage:
    def __init__(self, options):
        self._options = options
        self._servers, self._stacks = {}, {}

    def server(self, system):
        if system not in self._servers:
            stack = contextlib.ExitStack()
            self._servers[system] = stack.enter_context(system.running(self._options))
            self._stacks[system] = stack
        return self._servers[system]

    def close(self, but=()):
        for system in self._servers.keys() - but:
            del self._servers[system]
            try:
                self._stacks.pop(system).close()
            except Exception:
                traceback.print_exc()
