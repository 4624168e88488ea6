"""An invite, and the one line that it is written as."""

import base64
import re
import zlib
from typing import Self

from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.roster import Record, Role

_PREFIX = "baton1_"
_LONGEST_BYTES = 1 << 14
# What shells, mail and chat put into and around a long line.
_WRAPPING = re.compile(r"""[\s"'`<>\\\u00ad\u200b\u2018\u2019\u201c\u201d\ufeff]""")


class Invite(Record):
    authority: bytes
    """The link authority's certificate."""
    cluster: str
    """Its id."""
    coordinator: bytes
    """The coordinator's public key."""
    seed: bytes
    """The secret: it is the key of `certificate`, and the coordinator knows the invite by it."""
    certificate: bytes
    role: Role
    expires_s: int
    """By the coordinator's clock, which alone decides."""
    endpoints: tuple[Address, ...]
    """Nodes and relays that lead to the coordinator."""
    relay: Address | None = None
    """In a relay's invite, where the members will dial it."""

    def line(self) -> str:
        packed = zlib.compress(self.encode(), 9, -zlib.MAX_WBITS)
        return _PREFIX + base64.urlsafe_b64encode(zlib.crc32(packed).to_bytes(4) + packed).decode().rstrip("=")

    @classmethod
    def parse(cls, line: str) -> Self:
        """No error repeats the line, since it is a secret."""
        text = _WRAPPING.sub("", line)
        if not re.match(r"baton\d+_", text):
            raise BatonError(f"That is not an invite. Run `baton invite` on a member: its line starts with {_PREFIX}.")
        if not text.startswith(_PREFIX):
            raise BatonError("The invite is from another release of Baton. Install the same release on both machines.")
        try:
            body = text.removeprefix(_PREFIX)
            raw = base64.b64decode(body + "=" * (-len(body) % 4), b"-_", validate=True)
            if zlib.crc32(raw[4:]).to_bytes(4) != raw[:4]:
                raise ValueError("wrong checksum")
            return cls.model_validate_json(zlib.decompressobj(-zlib.MAX_WBITS).decompress(raw[4:], _LONGEST_BYTES))
        except (ValueError, zlib.error):
            raise BatonError("The invite is damaged: part is missing or changed. Copy the whole line again.") from None
