"""Encryption between one run of a node and one run of another, with replays refused."""

import hashlib
import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from nacl.public import Box, PrivateKey, PublicKey

from baton_agent.mesh.keys import Key

# A packet is: SEALED, the sender's id, the channel's tag, a counter, the ciphertext.
SEALED = b"\1"
SENDER = slice(1, 9)
_TAG = slice(9, 17)
_COUNTER = struct.Struct("!Q")
_HEADER_BYTES = _TAG.stop + _COUNTER.size


class Seen:
    """Remembers which numbers of a rising series have passed. Those too far back to remember count as seen."""

    SPAN = 1 << 14
    _MASK = (1 << SPAN) - 1

    def __init__(self) -> None:
        self._highest = 0
        self._bits = 0

    def add(self, number: int) -> bool:
        """Whether the number is new."""
        behind = self._highest - number
        if behind < 0:
            self._bits = (self._bits << min(-behind, self.SPAN) | 1) & self._MASK
            self._highest = number
        elif behind >= self.SPAN or self._bits >> behind & 1:
            return False
        else:
            self._bits |= 1 << behind
        return True


class Channel:
    """Its keys mix the nodes' lasting keys with both runs' boot keys.

    So a packet means nothing to a later run, and a stolen state folder opens no recorded stream. Making a second
    channel from the same boot keys would repeat nonces: keep the first.
    """

    def __init__(self, key: Key, boot: PrivateKey, their_key: bytes, their_boot: bytes) -> None:
        secret = key.box(their_key).shared_key() + Box(boot, PublicKey(their_boot)).shared_key()
        ours, theirs = key.public + bytes(boot.public_key), their_key + their_boot
        outward = hashlib.blake2b(ours + theirs, key=secret).digest()
        inward = hashlib.blake2b(theirs + ours, key=secret).digest()
        self._outward, self._inward = ChaCha20Poly1305(outward[:32]), ChaCha20Poly1305(inward[:32])
        self._prefix = SEALED + bytes.fromhex(key.id) + outward[-8:]
        self._their_tag = inward[-8:]
        self._counter = 0
        self._packets = Seen()
        self.streams = Seen()
        """The numbers of the streams that the other run has opened."""

    def seal(self, plain: bytes) -> bytes:
        self._counter += 1
        header = self._prefix + _COUNTER.pack(self._counter)
        return header + self._outward.encrypt(header[-12:], plain, header)

    def owns(self, packet: bytes) -> bool:
        return packet[_TAG] == self._their_tag

    def unseal(self, packet: bytes) -> bytes | None:
        """None for a forgery or a replay."""
        header = packet[:_HEADER_BYTES]
        try:
            plain = self._inward.decrypt(header[-12:], memoryview(packet)[_HEADER_BYTES:], header)
        except (InvalidTag, ValueError):
            return None
        return plain if self._packets.add(_COUNTER.unpack_from(header, _TAG.stop)[0]) else None
