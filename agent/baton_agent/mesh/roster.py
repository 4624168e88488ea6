"""Who belongs to the cluster, as its coordinator last signed it."""

import hashlib
import json
import re
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.keys import Key, is_signed, node_id

SIGNATURE_BYTES = 64
NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"

type Reign = tuple[int, int, str]
"""One coordinator's time in that role. Of two, the greater prevails."""
type Rank = tuple[Reign, int]


class Record(BaseModel):
    """Anything stored or sent as JSON. Unknown fields are ignored, so that a later release can add some."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64", defer_build=True)

    def but(self, **changes: Any) -> Self:
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class Role(StrEnum):
    MEMBER = "member"
    COMPUTE = "compute"
    RELAY = "relay"


class Node(Record):
    key: bytes
    name: str
    role: Role
    endpoints: tuple[Address, ...]

    @cached_property
    def id(self) -> str:
        return node_id(self.key)


class Deed(Record):
    """A join or a revocation. It is signed once, and nobody signs it again: `deeds` says which count."""

    node: Node
    """As it was then."""
    revokes: bool
    upholds: tuple[str, ...]
    """In a revocation, the digests of that node's deeds which still count: those that the signer knew."""
    signer: bytes
    """The key of the coordinator that made it."""
    asker: str
    """The id of the member that gave the order."""
    signature: bytes = b""

    @cached_property
    def authors(self) -> frozenset[str]:
        return frozenset((node_id(self.signer), self.asker))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._text() + self.signature).hexdigest()[:32]

    def signed(self, coordinator: Key) -> Self:
        return self.but(signature=coordinator.sign("deed", self._text()))

    def is_authentic(self) -> bool:
        return is_signed(self.signer, "deed", self._text(), self.signature)

    def _text(self) -> bytes:
        """Not `encode`, which changes when a release adds a field."""
        node = [self.node.key.hex(), self.node.name, self.node.role, [*map(str, self.node.endpoints)]]
        return json.dumps([node, self.revokes, self.upholds, self.signer.hex(), self.asker]).encode()


class Roster(Record):
    cluster: str
    """The first coordinator's id."""
    version: int
    term: int = 1
    """Each promotion adds one."""
    followers: int = 1
    """How many nodes the coordinator could reach when it was promoted."""
    coordinator: str
    """The coordinator's id."""
    nodes: tuple[Node, ...]
    deeds: tuple[Deed, ...]
    """The first is the founder's own join."""
    relays: tuple[Address, ...] = ()
    """Includes relays that were invited and have yet to join: they can only wait to be dialled."""
    api_authority: str = ""
    """The id of its key. A member renews its certificate when this changes."""

    @property
    def reign(self) -> Reign:
        return self.term, self.followers, self.coordinator

    @property
    def rank(self) -> Rank:
        return self.reign, self.version

    @cached_property
    def _revocations(self) -> dict[str, Deed]:
        """By the node's id."""
        return {deed.node.id: deed for deed in self.deeds if deed.revokes}

    def get(self, identifier: str) -> Node | None:
        return next((node for node in self.nodes if node.id == identifier), None)

    def named(self, name: str) -> Node | None:
        return next((node for node in self.nodes if node.name.lower() == name.lower()), None)

    @property
    def revoked(self) -> list[Deed]:
        return list(self._revocations.values())

    def revocation(self, identifier: str) -> Deed | None:
        return self._revocations.get(identifier)

    def signed(self, coordinator: Key) -> bytes:
        text = self.encode()
        return coordinator.sign("roster", text) + text

    @staticmethod
    @lru_cache(maxsize=16)
    def read(signed: bytes) -> "Roster":
        """Raises ValueError unless the coordinator that it names has signed it. Anyone can name themselves."""
        signature, text = signed[:SIGNATURE_BYTES], signed[SIGNATURE_BYTES:]
        roster = Roster.model_validate_json(text)
        coordinator = roster.get(roster.coordinator)
        if not (coordinator and is_signed(coordinator.key, "roster", text, signature)):
            raise ValueError("the roster's signature is wrong")
        return roster


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise BatonError(
            f"{name!r} cannot be a node's name. Use up to 63 ASCII letters, digits, dots, hyphens and underscores, "
            "starting with a letter or a digit."
        )
    return name
