"""What a node keeps on disk. It is one file, so that a crash leaves all of a change or none."""

from functools import cached_property
from pathlib import Path
from typing import Self

from baton_agent.durable import read_versioned, replace_file
from baton_agent.errors import BatonError
from baton_agent.mesh import forks
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.keys import Key
from baton_agent.mesh.notices import Claim, Grant
from baton_agent.mesh.rollover import ApiAuthority
from baton_agent.mesh.roster import Node, Record, Reign, Role, Roster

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
    """What a coordinator needs besides its own key. Nothing here can sign a roster or a listing."""

    link_seed: bytes
    api: ApiAuthority
    tickets: dict[str, Ticket] = {}  # noqa: RUF012 (pydantic copies it)
    """By the id of the invite's key."""

    def without_open_invites(self) -> Self:
        """For a copy. An invite that was open when it was made may have been used since, and each works once."""
        return self.but(tickets={key: each.but(used_by=each.used_by or "") for key, each in self.tickets.items()})


class Heritage(Record):
    """A member's copy of the coordinator's `Authority`."""

    authority: Authority
    reign: Reign
    made_s: float
    """By that coordinator's clock."""

    @property
    def recency(self) -> tuple[Reign, float]:
        return self.reign, self.made_s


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
    heritage: Heritage | None = None
    """Only the other members have it."""
    unmerged: tuple[bytes, ...] = ()
    """Signed rosters with joins or revocations that the coordinator has yet to take up. They hold here meanwhile."""

    @cached_property
    def key(self) -> Key:
        return Key(self.seed)

    @property
    def rosters(self) -> tuple[bytes, ...]:
        return self.grant.roster, *self.unmerged

    @cached_property
    def roster(self) -> Roster:
        return forks.union(*map(Roster.read, self.rosters))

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
    """For a restored node."""
    held = load(folder)
    assert held is not None
    if held.authority:
        held = held.but(authority=held.authority.without_open_invites())
        save(folder, held)
    return held
