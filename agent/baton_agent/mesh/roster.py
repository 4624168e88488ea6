"""Who belongs to the cluster, as its coordinator last signed it."""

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


class Revocation(Record):
    node: Node
    proof: bytes = b""
    """The coordinator's signature, which convinces the node without showing it the roster."""


class Voucher(Record):
    """A coordinator's word that a key is a member's."""

    sponsor: bytes
    signature: bytes


class Lineage(Record):
    """A coordinator's key, and the way from it back to the first, for a node that was off when it joined."""

    key: bytes
    vouchers: tuple[Voucher, ...]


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
    revoked: tuple[Revocation, ...] = ()
    relays: tuple[Address, ...] = ()
    """Includes relays that were invited and have yet to join: they can only wait to be dialled."""
    vouchers: dict[str, Voucher] = {}
    """By the member's id."""
    api_authority: str = ""
    """The id of its key. A member renews its certificate when this changes."""

    @property
    def reign(self) -> Reign:
        return self.term, self.followers, self.coordinator

    @property
    def rank(self) -> Rank:
        return self.reign, self.version

    @cached_property
    def lineage(self) -> Lineage:
        if (coordinator := self.get(self.coordinator)) is None:
            raise ValueError("the roster does not list its coordinator")
        return Lineage(key=coordinator.key, vouchers=tuple(self._forebears().values()))

    def trusts(self, lineage: Lineage) -> bool:
        """Whether the first key in it that this roster has heard of is a member's, and is not revoked."""
        key = lineage.key
        for voucher in lineage.vouchers:
            if self.get(node_id(key)) or self.revocation(node_id(key)):
                break
            if not is_signed(voucher.sponsor, "member", key, voucher.signature):
                return False
            key = voucher.sponsor
        node = self.get(node_id(key))
        return node is not None and node.key == key and node.role is Role.MEMBER

    def get(self, identifier: str) -> Node | None:
        return next((node for node in self.nodes if node.id == identifier), None)

    def named(self, name: str) -> Node | None:
        return next((node for node in self.nodes if node.name.lower() == name.lower()), None)

    def revocation(self, identifier: str) -> Revocation | None:
        return next((entry for entry in self.revoked if entry.node.id == identifier), None)

    def signed(self, coordinator: Key) -> bytes:
        """It vouches for every member and proves every revocation itself, since an earlier one may be revoked."""
        members = (node for node in self.nodes if node.role is Role.MEMBER and node.id != self.cluster)
        vouchers = {
            node.id: Voucher(sponsor=coordinator.public, signature=coordinator.sign("member", node.key))
            for node in members
        }
        revoked = tuple(each.but(proof=coordinator.sign("revoked", each.node.key)) for each in self.revoked)
        text = self.but(vouchers=vouchers | self._forebears(), revoked=revoked).encode()
        return coordinator.sign("roster", text) + text

    @staticmethod
    @lru_cache(maxsize=16)
    def read(signed: bytes) -> "Roster":
        """Raises ValueError unless the coordinator that it names has signed it. Anyone can name themselves."""
        signature, text = signed[:SIGNATURE_BYTES], signed[SIGNATURE_BYTES:]
        roster = Roster.model_validate_json(text)
        if not is_signed(roster.lineage.key, "roster", text, signature):
            raise ValueError("the roster's signature is wrong")
        return roster

    def _forebears(self) -> dict[str, Voucher]:
        found: dict[str, Voucher] = {}
        member = self.coordinator
        while member in self.vouchers and member not in found:
            found[member] = self.vouchers[member]
            member = node_id(found[member].sponsor)
        return found


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise BatonError(
            f"{name!r} cannot be a node's name. Use up to 63 ASCII letters, digits, dots, hyphens and underscores, "
            "starting with a letter or a digit."
        )
    return name
