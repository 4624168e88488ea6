"""Messages that need no channel: each is boxed between two nodes' lasting keys.

Anyone on the path can replay a notice, so each is either harmless to repeat or tied to a fresh random value. The
envelope and `Hello` stay readable across protocol versions: that is how a node learns that its version differs.
"""

import functools
from typing import Annotated, Literal

from nacl.exceptions import CryptoError
from pydantic import AfterValidator, Field, TypeAdapter

from baton_agent.mesh import certificates
from baton_agent.mesh.addresses import MOST_ENDPOINTS, Address, is_host
from baton_agent.mesh.keys import KEY_BYTES, Key
from baton_agent.mesh.roster import NAME, Deed, Rank, Record

PROTOCOL = 1
NOTICE = b"\0"
MOST_HOSTS = 64


def _host(text: str) -> str:
    if not is_host(text):
        raise ValueError("not a host")
    return text


def _point(data: bytes) -> bytes:
    certificates.api_public_key(data)
    return data


Clock = Annotated[float, Field(ge=0, lt=2e11)]


class Claim(Record):
    """What a node asks the authority to certify."""

    name: str = Field(pattern=f"^{NAME}$")
    endpoints: tuple[Address, ...] = Field(max_length=MOST_ENDPOINTS)
    hosts: tuple[Annotated[str, AfterValidator(_host)], ...] = Field(max_length=MOST_HOSTS)
    api_point: Annotated[bytes, AfterValidator(_point)]


class Renewal(Record):
    claim: Claim
    clock_s: Clock


class Grant(Record):
    roster: bytes
    link_certificate: bytes
    api_authority: bytes
    api_certificate: bytes | None
    """Only a member has one."""
    api_chain: tuple[bytes, ...]
    """Leads from its issuer to the earlier authorities."""


class News(Record):
    """All that a node knows of who belongs."""

    signed: bytes
    """The roster that it follows."""
    deeds: tuple[Deed, ...] = ()
    """Those that the roster lacks."""


class Hello(Record):
    kind: Literal["hello"] = "hello"
    protocol: int
    boot: bytes = Field(min_length=KEY_BYTES, max_length=KEY_BYTES)
    """A public key that lasts for one run of the process."""
    place: bytes
    """Equal for two runs only if they used the very same folder, which they cannot have done at once."""
    uptime_s: float
    clock_s: Clock
    roster_rank: Rank
    challenge: bytes
    echo: bytes
    asks: bool


class Unknown(Record):
    """You are not on my roster: show me yours."""

    kind: Literal["unknown"] = "unknown"


class NewRoster(Record):
    kind: Literal["roster"] = "roster"
    boot: bytes
    news: News


class Revoked(Record):
    """It convinces a node without showing it the roster."""

    kind: Literal["revoked"] = "revoked"
    proof: tuple[Deed, ...]


class Duplicate(Record):
    """The run with this boot key shares its identity with an older run that still answers."""

    kind: Literal["duplicate"] = "duplicate"
    boot: bytes


class Join(Renewal):
    kind: Literal["join"] = "join"
    protocol: int
    attempt: bytes
    seed: bytes = Field(min_length=KEY_BYTES, max_length=KEY_BYTES)
    any_name: bool
    """The operator chose no name, so a taken one may be numbered."""


class Verdict(Record):
    kind: Literal["verdict"] = "verdict"
    attempt: bytes
    grant: Grant | None = None
    refusal: str = ""


type Notice = Hello | Unknown | NewRoster | Revoked | Duplicate | Join | Verdict


@functools.cache
def _reader() -> TypeAdapter[Notice]:
    return TypeAdapter(Annotated[Notice, Field(discriminator="kind")])


def seal(notice: Notice, sender: Key, recipient: bytes) -> bytes:
    # A box opens from either end. Naming the recipient inside stops a notice being bounced back at its sender.
    return NOTICE + sender.public + sender.box(recipient).encrypt(recipient + notice.encode())


def unseal(packet: bytes, recipient: Key) -> tuple[bytes, Notice] | None:
    """The sender's public key and the notice, if the packet is an authentic one."""
    sender = packet[1 : 1 + KEY_BYTES]
    try:
        plain = recipient.box(sender).decrypt(packet[1 + KEY_BYTES :])
        return (sender, _reader().validate_json(plain[KEY_BYTES:])) if plain.startswith(recipient.public) else None
    except (CryptoError, ValueError):
        return None


def mismatch(who: str, theirs: int, other: str, ours: int) -> str:
    return f"{who} speaks mesh protocol {theirs}, and {other} speaks {ours}. Install the same release of Baton on both."
