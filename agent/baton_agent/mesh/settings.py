"""What the operator asked for, and what follows from it on this machine."""

import hashlib
import os
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.mesh import addresses, certificates
from baton_agent.mesh.addresses import DEFAULT_PORT, LOOPBACK, WILDCARD, Address
from baton_agent.mesh.credentials import Listener
from baton_agent.mesh.keys import Key
from baton_agent.mesh.notices import MOST_HOSTS, Claim
from baton_agent.mesh.roster import checked_name


def _named_relays() -> tuple[Address, ...]:
    try:
        return tuple(dialable(Address.parse(text)) for text in os.getenv("BATON_RELAY", "").replace(",", " ").split())
    except BatonError as error:
        raise BatonError(f"BATON_RELAY: {error}") from None


def dialable(address: Address) -> Address:
    if address.is_wildcard or not address.port:
        raise BatonError(f"Nobody can dial {address}. Give the host and the port by which other machines reach it.")
    return address


@dataclass(frozen=True)
class Settings:
    """`name`, `listen` and `advertise` are remembered: None keeps the last."""

    name: str | None = None
    listen: Address | None = None
    advertise: Address | None = None
    """Where others reach this node, if that is none of its own addresses: a forwarded port, or a cloud's public one."""
    invite: str | None = None
    relays: tuple[Address, ...] = field(default_factory=_named_relays)
    api_hosts: tuple[str, ...] = ()
    """More names for the API's certificate."""
    is_relay: bool = False

    def __post_init__(self) -> None:
        if self.name is not None:
            checked_name(self.name)
        if self.advertise:
            dialable(self.advertise)


def default_name() -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "", socket.gethostname().partition(".")[0]).lstrip("_-")[:63] or "node"


def default_listener(peers: Iterable[Address] = ()) -> Listener:
    """A cluster that lives on loopback stays there, where its nodes would only race for the usual port."""
    is_local = {peer.is_loopback for peer in peers} == {True}
    address = Address(LOOPBACK, 0) if is_local else Address(WILDCARD, DEFAULT_PORT)
    return Listener(address=addresses.bindable(address, or_any_port=True), chosen=False)


def listener(asked: Address | None, stored: Listener | None) -> Listener | None:
    if asked:
        return Listener(address=addresses.bindable(asked), chosen=asked.port != 0)
    try:
        return stored and stored.but(address=addresses.bindable(stored.address, or_any_port=not stored.chosen))
    except BatonError as error:
        raise BatonError(
            f"{error} That address is remembered from the last run, and --mesh (on a relay, --listen) gives another. "
            "If this state folder is a copy of another node's, it would be a duplicate identity: delete it, then join "
            "with a new invite."
        ) from error


def claim(key: Key, name: str, listening: Listener | None, advertise: Address | None, extra: Iterable[str]) -> Claim:
    local = addresses.local_hosts()
    endpoints = (advertise,) if advertise else addresses.advertised(listening.address, local) if listening else ()
    hosts = [*(endpoint.host for endpoint in endpoints), *extra, socket.gethostname(), "localhost", LOOPBACK, "::1"]
    usable = dict.fromkeys(filter(addresses.is_host, map(str.lower, hosts + local)))
    return Claim(
        name=name, endpoints=endpoints, hosts=tuple(usable)[:MOST_HOSTS], api_point=certificates.api_point(key)
    )


def place(folder: Path) -> bytes:
    """Names this very folder on this boot of this machine. A copy differs, even on a clone of the machine."""
    status = folder.stat()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot} {status.st_dev} {status.st_ino}".encode()).digest()[:16]
