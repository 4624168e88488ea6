"""Who belongs to the cluster, as the authority last signed it."""

import re
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.keys import Key, is_signed, node_id

SIGNATURE_BYTES = 64
NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"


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


class Revocation(Record):
    node: Node
    proof: bytes
    """The authority's signature, which convinces the node without showing it the roster."""


class Roster(Record):
    version: int
    coordinator: str
    """The coordinator's id."""
    nodes: tuple[Node, ...]
    revoked: tuple[Revocation, ...] = ()
    relays: tuple[Address, ...] = ()
    """Includes relays that were invited and have yet to join: they can only wait to be dialled."""

    def get(self, identifier: str) -> Node | None:
        return next((node for node in self.nodes if node.id == identifier), None)

    def named(self, name: str) -> Node | None:
        return next((node for node in self.nodes if node.name.lower() == name.lower()), None)

    def revocation(self, identifier: str) -> Revocation | None:
        return next((entry for entry in self.revoked if entry.node.id == identifier), None)

    def signed(self, authority: Key) -> bytes:
        text = self.encode()
        return authority.sign("roster", text) + text

    @classmethod
    def verified(cls, signed: bytes, authority: bytes) -> Self | None:
        signature, text = signed[:SIGNATURE_BYTES], signed[SIGNATURE_BYTES:]
        return cls.model_validate_json(text) if is_signed(authority, "roster", text, signature) else None


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise BatonError(
            f"{name!r} cannot be a node's name. Use up to 63 ASCII letters, digits, dots, hyphens and underscores, "
            "starting with a letter or a digit."
        )
    return name
