"""Signing keys, and the ids and boxes that derive from them."""

import hashlib
import secrets
from typing import Self

from nacl.exceptions import CryptoError
from nacl.public import Box
from nacl.signing import SigningKey, VerifyKey

KEY_BYTES = 32


def node_id(public: bytes) -> str:
    return hashlib.sha256(public).hexdigest()[:16]


def _labelled(purpose: str, payload: bytes) -> bytes:
    """A signature made for one purpose is good for no other."""
    return b"baton\0" + purpose.encode() + b"\0" + payload


def is_signed(public: bytes, purpose: str, payload: bytes, signature: bytes) -> bool:
    try:
        VerifyKey(public).verify(_labelled(purpose, payload), signature)
    except CryptoError:
        return False
    return True


class Key:
    """An Ed25519 key. Its X25519 form is the box key."""

    def __init__(self, seed: bytes) -> None:
        self.seed = seed
        self._signing = SigningKey(seed)
        self.public = bytes(self._signing.verify_key)
        self.id = node_id(self.public)

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(KEY_BYTES))

    def sign(self, purpose: str, payload: bytes) -> bytes:
        return self._signing.sign(_labelled(purpose, payload)).signature

    def box(self, public: bytes) -> Box:
        return Box(self._signing.to_curve25519_private_key(), VerifyKey(public).to_curve25519_public_key())
