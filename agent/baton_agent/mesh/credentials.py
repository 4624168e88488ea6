"""What a node keeps on disk. It is one file, so that a crash leaves all of a change or none."""

from functools import cached_property
from pathlib import Path
from typing import Self

from baton_agent.durable import read_versioned, replace_file
from baton_agent.errors import BatonError
from baton_agent.mesh import forks
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.keys import Key
from baton_agent.mesh.notices import Claim, Grant, News
from baton_agent.mesh.rollover import ApiAuthority
from baton_agent.mesh.roster import Deed, Node, Record, Reign, Role, Roster

FORMAT = 1
_FILE = "credentials.json"


class Ticket(Record):
    """The coordinator's note of an invite."""

    role: Role
    expires_s: int
    relay: Address | None
    asker: str
    """The id of the member that asked for it."""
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
    deployments: int = 0
    """How many came with it. They are in another file, which can be lost without this one."""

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
    deeds: tuple[Deed, ...]
    """Those that count here. The coordinator may have yet to hear of some."""
    listener: Listener | None
    advertise: Address | None
    revoked: bool = False
    authority: Authority | None = None
    """Only the coordinator has it."""
    heritage: Heritage | None = None
    """Only the other members have it."""
    restored_s: float | None = None
    """The time of the backup that a coordinator came from, until it has asked the members what it missed."""

    @cached_property
    def key(self) -> Key:
        return Key(self.seed)

    @cached_property
    def news(self) -> News:
        listed = {deed.digest for deed in Roster.read(self.grant.roster).deeds}
        return News(signed=self.grant.roster, deeds=tuple(deed for deed in self.deeds if deed.digest not in listed))

    @cached_property
    def roster(self) -> Roster:
        return forks.amended(Roster.read(self.grant.roster), self.deeds)

    @cached_property
    def node(self) -> Node:
        node = self.roster.get(self.key.id)
        if node is None:
            raise ValueError("the roster does not list this node")
        return node

    def signing(self, roster: Roster) -> Self:
        """For the coordinator."""
        return self.but(grant=self.grant.but(roster=roster.signed(self.key)), deeds=roster.deeds)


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


def note_restored(folder: Path, made_s: float) -> Credentials:
    """`made_s` is the time of the backup."""
    held = load(folder)
    assert held is not None
    if held.authority:
        has_company = sum(node.role is Role.MEMBER for node in held.roster.nodes) > 1
        held = held.but(authority=held.authority.without_open_invites(), restored_s=made_s if has_company else None)
        save(folder, held)
    return held


def note_caught_up(folder: Path) -> None:
    if (held := load(folder)) and held.restored_s is not None:
        save(folder, held.but(restored_s=None))
