"""The deployments that the operator asked for, kept in SQLite. On other members than the coordinator, a copy."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.plan import Wishes
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from baton_agent.replica_names import belongs_to, deployment_of

VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
-- There is a row for each replica.
-- `desire` is JSON. It is null during a first deploy, which holds the model but is not resumed after a restart.
CREATE TABLE IF NOT EXISTS deployments (name TEXT PRIMARY KEY COLLATE NOCASE, desire TEXT);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class DesiredState:
    """Any process may read it. Only the one that has claimed the state folder writes."""

    def __init__(self, state: StateFolder) -> None:
        self._path = state.database

    def holds(self, name: str) -> bool:
        """Whether this model is deployed, or is being deployed."""
        return bool(self._rows_of(name))

    def require(self, name: str) -> None:
        if not self.holds(name):
            names = dict.fromkeys(deployment_of(held) for held, desire in self.all().items() if not desire.training)
            raise BatonError(f"{name} is not deployed. Deployed: {', '.join(names) or 'nothing'}.")

    def all(self) -> dict[str, Desire]:
        """Every replica that has answered once, oldest first."""
        rows = self._run("SELECT name, desire FROM deployments WHERE desire IS NOT NULL ORDER BY rowid")
        return {name: Desire.model_validate_json(desire) for name, desire in rows}

    def get(self, name: str) -> Desire | None:
        return next((desire for held, desire in self.all().items() if held.lower() == name.lower()), None)

    def replicas(self, deployment: str) -> list[Desire]:
        return [desire for held, desire in self.all().items() if belongs_to(held, deployment)]

    def wishes(self, deployment: str) -> Wishes | None:
        """Of a deployed model. An adapter runs with its base's."""
        return next((each.wishes for each in self.replicas(deployment) if not each.model.base), None)

    def begin(self, name: str) -> None:
        self._run("INSERT OR IGNORE INTO deployments (name) VALUES (?)", name)

    def confirm(self, *desires: Desire) -> None:
        """All or none, or a crash could leave two models under one name."""
        rows = [(desire.name, desire.model_dump_json(), desire.name) for desire in desires]
        with self._in_words(), self._connect() as connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.executemany("UPDATE deployments SET name = ?, desire = ? WHERE name = ?", rows)
            connection.execute("COMMIT")

    def replace_all(self, desires: Iterable[Desire]) -> None:
        rows = [(desire.name, desire.model_dump_json()) for desire in desires]
        if rows != self._run("SELECT name, desire FROM deployments ORDER BY rowid"):
            with self._in_words(), self._connect() as connection:
                connection.execute("BEGIN IMMEDIATE")
                connection.execute("DELETE FROM deployments")
                connection.executemany("INSERT INTO deployments VALUES (?, ?)", rows)
                connection.execute("COMMIT")

    def forget(self, deployment: str) -> None:
        self.forget_replicas(*self._rows_of(deployment))

    def forget_replicas(self, *names: str) -> None:
        self._run(f"DELETE FROM deployments WHERE name IN ({', '.join('?' * len(names))})", *names)

    def forget_unconfirmed(self) -> None:
        """On a full disk the rows stay, but they are never resumed."""
        with contextlib.suppress(BatonError):
            self._run("DELETE FROM deployments WHERE desire IS NULL")

    def snapshot(self) -> bytes:
        """The whole file as of one moment, even while a node writes to it."""
        with self._in_words(), self._connect() as connection:
            connection.execute("BEGIN")
            connection.execute("SELECT count(*) FROM deployments").fetchall()  # takes the lock
            return connection.serialize()

    def _rows_of(self, deployment: str) -> list[str]:
        return [name for (name,) in self._run("SELECT name FROM deployments") if belongs_to(name, deployment)]

    def _run(self, statement: str, *values: str) -> list[Any]:
        with self._in_words(), self._connect() as connection:
            return connection.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def _in_words(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise BatonError(f"Cannot use {self._path}: {error}. Check that its disk has space.") from error
        except sqlite3.DatabaseError as error:
            raise BatonError(
                f"{self._path} is damaged: {error}. Restore a backup, or delete it and deploy your models again."
            ) from error

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        with contextlib.closing(sqlite3.connect(self._path, autocommit=True)) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise BatonError(
                    f"{self._path} was written by a newer Baton (format {version}; this one reads {VERSION}). "
                    "Upgrade Baton, or set BATON_STATE to another folder."
                )
            if version == 0:
                connection.executescript(_SCHEMA)
            yield connection
