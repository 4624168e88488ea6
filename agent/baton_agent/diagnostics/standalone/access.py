"""A collector's address: one word that says where it is, proves who it is, and lets its holder send, or else read."""

import hashlib
import hmac
import re
from dataclasses import dataclass, field
from typing import Literal, Self, cast

from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.keys import Key

type Right = Literal["send", "read"]

EVENTS, RECORDS = "/v1/events", "/v1/records"
# A sender's public key, and its signature of the collector's pin. The token alone lets nobody speak for another node.
NODE_HEADER = "Baton-Node"
PURPOSE = "collector"

_FORM = re.compile(r"baton-(send|read)-([0-9a-f]{32})([0-9a-f]{32})@(\S+)")


def pin_of(public: bytes) -> str:
    return hashlib.sha256(public).hexdigest()[:32]


def token_for(collector: Key, right: Right) -> str:
    return hmac.new(collector.seed, f"baton collector {right}".encode(), "sha256").hexdigest()[:32]


@dataclass(frozen=True)
class Access:
    right: Right
    token: str = field(repr=False)
    pin: str
    address: Address

    @classmethod
    def granted(cls, collector: Key, right: Right, address: Address) -> Self:
        return cls(right, token_for(collector, right), pin_of(collector.public), address)

    @classmethod
    def parse(cls, text: str, right: Right | None = None) -> Self:
        """No error repeats the text, since it is a secret."""
        if not (match := _FORM.fullmatch(text.strip(" \t\r\n\"'\ufeff").lower())):
            raise BatonError(
                "That is not a collector's address. Copy the whole word that `baton collector` prints, "
                f"from baton-{right or 'send'}- to the port."
            )
        if right and match[1] != right:
            raise BatonError(
                f"That address of the collector may only {match[1]}. Give the one that starts with baton-{right}-."
            )
        return cls(cast(Right, match[1]), match[2], match[3], Address.parse(match[4]))

    def line(self) -> str:
        return f"baton-{self.right}-{self.token}{self.pin}@{self.address}"
