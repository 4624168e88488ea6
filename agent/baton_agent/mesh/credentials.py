"""What a node keeps on disk. It is one file, so that a crash leaves all of a change or none."""

from functools import cached_property
from pathlib import Path

from baton_agent.durable import read_versioned, replace_file
from baton_agent.errors import BatonError
from baton_agent.mesh import certificates
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.keys import Key
from baton_agent.mesh.notices import Claim, Grant
from baton_agent.mesh.roster import Node, Record, Role, Roster

FORMAT = 1
_FILE = "credentials.json"


class Ticket(Record):
    """The coordinator's note of an invite."""

    role: Role
    expires_s: int
    relay: Address | None
    used_by: str | None = None
    """A node's id, or empty if nobody knows whose."""


class Authority(Record):
    seed: bytes
    tickets: dict[str, Ticket] = {}  # noqa: RUF012 (pydantic copies it)
    """By the id of the invite's key."""


class Listener(Record):
    address: Address
    chosen: bool
    """By the operator, so that Baton may not move it to another port."""


class Credentials(Record):
    format: int = FORMAT
    seed: bytes
    link_authority: bytes
    claim: Claim
    grant: Grant
    listener: Listener | None
    advertise: Address | None
    revoked: bool = False
    authority: Authority | None = None
    """Only the coordinator has it."""

    @cached_property
    def key(self) -> Key:
        return Key(self.seed)

    @cached_property
    def authority_key(self) -> bytes:
        return certificates.public_key(self.link_authority)

    @cached_property
    def roster(self) -> Roster:
        roster = Roster.verified(self.grant.roster, self.authority_key)
        if roster is None:
            raise ValueError("the roster's signature is wrong")
        return roster

    @cached_property
    def node(self) -> Node:
        node = self.roster.get(self.key.id)
        if node is None:
            raise ValueError("the roster does not list this node")
        return node

    def with_roster(self, signed: bytes) -> "Credentials":
        return self.but(grant=self.grant.but(roster=signed))


def save(folder: Path, credentials: Credentials) -> None:
    replace_file(folder / _FILE, credentials.encode())


def load(folder: Path) -> Credentials | None:
    path = folder / _FILE
    if not path.exists():
        return None
    try:
        credentials = Credentials.model_validate_json(read_versioned(path, FORMAT))
        _ = credentials.node
    except (ValueError, KeyError, TypeError):
        raise BatonError(
            f"{path} is damaged. Restore a backup with `baton restore --replace`, "
            f"or delete {folder} and join again with a new invite."
        ) from None
    return credentials


def withdraw_invites(folder: Path) -> Credentials:
    """For a restored node. An invite that was open at the backup may have been used since, and each works once."""
    held = load(folder)
    assert held is not None
    if held.authority:
        tickets = {key: each if each.used_by else each.but(used_by="") for key, each in held.authority.tickets.items()}
        held = held.but(authority=held.authority.but(tickets=tickets))
        save(folder, held)
    return held
