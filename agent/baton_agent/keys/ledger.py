"""Which API keys exist, and which were revoked. Nothing here does I/O, or holds a key itself.

A key leaves the ledger only by being revoked, and stays revoked, so any two ledgers have a union that loses nothing.
That is why any member can change it, and why a copy from an old backup can do no harm.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Self

from pydantic import ConfigDict

from baton_agent.errors import BatonError
from baton_agent.keys.limits import CLUSTER_KEY_IN_FLIGHT, MAX_KEYS
from baton_agent.mesh.roster import NAME, Record


def digest_of(secret: bytes) -> str:
    """Baton's keys hold 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret).hexdigest()


class Confidential(Record):
    model_config = ConfigDict(hide_input_in_errors=True)  # which may be logged


class Key(Confidential):
    id: str
    """Random, since it travels where the digest must not."""
    name: str | None
    """None for the cluster's own key."""
    created_ns: int
    max_in_flight: int


def _new_key(name: str | None, created_ns: int, max_in_flight: int) -> Key:
    return Key(id=f"key-{secrets.token_hex(8)}", name=name, created_ns=created_ns, max_in_flight=max_in_flight)


def _age(entry: tuple[str, Key]) -> tuple[int, str]:
    return entry[1].created_ns, entry[1].id


class Ledger(Confidential):
    keys: dict[str, Key] = {}  # noqa: RUF012 (pydantic copies it)
    """By digest."""
    revoked: dict[str, str] = {}  # noqa: RUF012
    """Ids by digest."""

    @cached_property
    def named(self) -> dict[str, Key]:
        """Oldest first."""
        return {digest: key for digest, key in sorted(self.keys.items(), key=_age) if key.name}

    @cached_property
    def cluster_digest(self) -> str | None:
        """If members that could not reach each other have each replaced the cluster's key, the later one holds."""
        newest = max((entry for entry in self.keys.items() if entry[1].name is None), key=_age, default=None)
        return newest[0] if newest else None

    @cached_property
    def revoked_ids(self) -> frozenset[str]:
        return frozenset(self.revoked.values())

    def accepted(self, digest: str) -> Key | None:
        key = self.keys.get(digest)
        return key if key and (key.name or digest == self.cluster_digest) else None

    def merged(self, other: "Ledger") -> Self:
        """Equal ledgers come out in one order, and so are encoded alike."""
        revoked = dict(sorted((*self.revoked.items(), *other.revoked.items())))
        entries = sorted((*self.keys.items(), *other.keys.items()), key=_age)
        keys = {digest: key for digest, key in entries if digest not in revoked}
        return type(self)(keys=dict(sorted(keys.items())), revoked=revoked)

    def with_key(self, name: str, digest: str, max_in_flight: int, now_ns: int) -> Self:
        if not re.fullmatch(NAME, name):
            raise BatonError(
                f"{name!r} cannot be a key's name. Use up to 63 ASCII letters, digits, dots, hyphens and underscores, "
                "starting with a letter or a digit."
            )
        if self._called(name):
            raise BatonError(f"A key named {name} exists. Choose another name, or run `baton key revoke {name}` first.")
        if len(self.named) >= MAX_KEYS:
            raise BatonError(f"The cluster has {MAX_KEYS:,} named keys, which is its limit. Revoke one first.")
        return self.merged(Ledger(keys={digest: _new_key(name, now_ns, max_in_flight)}))

    def without(self, name: str) -> Self:
        """Members that could not reach each other may each have made a key of this name. They all go."""
        if not (digests := self._called(name)):
            # Not repeated, since it may be a key that was pasted in place of its name.
            raise BatonError("No key has that name. `baton key list` shows the names.")
        return self._revoking(digests)

    def with_cluster_key(self, digest: str, now_ns: int) -> Self:
        """It is later than those that it replaces, whatever the clocks say."""
        former = {each: key for each, key in self.keys.items() if key.name is None}
        created_ns = max([now_ns, *(key.created_ns + 1 for key in former.values())])
        arrival = Ledger(keys={digest: _new_key(None, created_ns, CLUSTER_KEY_IN_FLIGHT)})
        return self._revoking(former.keys() - {digest}).merged(arrival)

    def _called(self, name: str) -> list[str]:
        return [digest for digest, key in self.keys.items() if key.name and key.name.lower() == name.lower()]

    def _revoking(self, digests: Iterable[str]) -> Self:
        return self.merged(Ledger(revoked={digest: self.keys[digest].id for digest in digests}))
