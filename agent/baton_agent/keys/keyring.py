"""A member's copy of the ledger and of the cluster's own key, in memory and on disk."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from pydantic import Field

from baton_agent.durable import read_versioned, replace_file
from baton_agent.errors import BatonError
from baton_agent.keys.ledger import Confidential, Ledger, digest_of
from baton_agent.node.folder import StateFolder, new_secret

log = logging.getLogger(__name__)

FORMAT = 1


class Knowledge(Confidential):
    """What members tell each other."""

    ledger: Ledger
    cluster_key: str | None = Field(default=None, repr=False)
    """The one key that is kept as it is, since `baton key` shows it again."""

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.encode())

    def merged(self, other: "Knowledge") -> "Knowledge":
        ledger = self.ledger.merged(other.ledger)
        known = filter(None, (self.cluster_key, other.cluster_key))
        current = next((key for key in known if digest_of(key.encode()) == ledger.cluster_digest), None)
        return Knowledge(ledger=ledger, cluster_key=current)

    def with_cluster_key(self, key: str, now_ns: int) -> "Knowledge":
        return Knowledge(ledger=self.ledger.with_cluster_key(digest_of(key.encode()), now_ns), cluster_key=key)


class _Stored(Confidential):
    format: int = FORMAT
    node: str
    """A node gets a new id when it joins a cluster, and must not bring its former keys along."""
    ledger: Ledger


class Keyring:
    def __init__(self, state: StateFolder, node: str, *, is_coordinator: bool) -> None:
        """For the process that has claimed `state`."""
        self._state, self._node = state, node
        self._saving = threading.Lock()
        self.watchers: list[Callable[[], None]] = []
        ledger = _stored_ledger(state.key_ledger, node)
        self._on_file = on_file = state.key() if is_coordinator or state.key_file.exists() else None
        self.known = self._saved = Knowledge(ledger=ledger).merged(Knowledge(ledger=ledger, cluster_key=on_file))
        if is_coordinator and on_file and not self.known.cluster_key:
            self._follow_key_file(on_file)

    @property
    def is_saved(self) -> bool:
        return self._saved is self.known

    def learn(self, news: Knowledge) -> None:
        """It holds from now on, even if it cannot be saved."""
        before, after = self.known, self.known.merged(news)
        if after.fingerprint != before.fingerprint:
            self.known = after
            _log_changes(before.ledger, after.ledger)
            for watcher in self.watchers:
                watcher()

    def save(self) -> None:
        """For any thread. The key goes first, so a power cut cannot leave a ledger whose key nobody has."""
        with self._saving:
            if (known := self.known) is self._saved:
                return
            if known.cluster_key is None:
                self._state.key_file.unlink(missing_ok=True)
            elif known.cluster_key != self._on_file:  # else the file may be the operator's, and read-only
                replace_file(self._state.key_file, f"{known.cluster_key}\n".encode())
            self._on_file = known.cluster_key
            replace_file(self._state.key_ledger, _Stored(node=self._node, ledger=known.ledger).encode())
            self._saved = known

    def _follow_key_file(self, key: str) -> None:
        """The coordinator's file holds the cluster's first key, or one that the operator has put there."""
        ledger = self.known.ledger
        if digest_of(key.encode()) in ledger.revoked:
            log.warning("%s held a key that was revoked, so it now holds a new one.", self._state.key_file)
            key = new_secret()
        # A coordinator that has lost its ledger must not overrule the members.
        self.known = self.known.with_cluster_key(key, time.time_ns() if ledger.keys or ledger.revoked else 0)
        with contextlib.suppress(OSError):  # it is tried again, and logged then
            self.save()


def recall(state: StateFolder, former: StateFolder, node: str) -> None:
    """For a node that was restored over itself: keeps what it had learnt of keys since the backup."""
    with contextlib.suppress(BatonError):  # damage is a reason to restore
        keyring = Keyring(state, node, is_coordinator=False)
        keyring.learn(Keyring(former, node, is_coordinator=False).known)
        keyring.save()


def _stored_ledger(path: Path, node: str) -> Ledger:
    if not path.exists():
        return Ledger()
    try:
        stored = _Stored.model_validate_json(read_versioned(path, FORMAT))
    except (ValueError, KeyError, TypeError):
        raise BatonError(
            f"{path} is damaged. Restore a backup with `baton restore --replace`, or delete that file: "
            "other members send their named keys again, and a lone node has none left."
        ) from None
    return stored.ledger if stored.node == node else Ledger()


def _log_changes(before: Ledger, after: Ledger) -> None:
    for digest, key in after.named.items():
        if digest not in before.keys:
            log.info("The API key named %s is now accepted.", key.name)
    for digest, key in before.named.items():
        if digest not in after.keys:
            log.info("The API key named %s is revoked.", key.name)
    if before.cluster_digest not in (None, after.cluster_digest):
        log.info("The cluster's API key was replaced.")
