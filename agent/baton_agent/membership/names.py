"""The table of names: signed, versioned entries, and their form on the wire and on disk."""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from baton_agent.errors import BatonError

MAX_KEY_BYTES = 1024
MAX_ENTRY_BYTES = 1 << 20

_ENTRY = struct.Struct("!Q?HI")  # version, deleted, bytes of the key, bytes of the value
_SUMMARY = struct.Struct("!QQI")  # then the key
_LENGTH = struct.Struct("!I")
_FILE_HEADER = b"baton names 1\n"


class Summary(NamedTuple):
    """Enough of an entry to decide whether to fetch it."""

    version: int
    fingerprint: int
    size_bytes: int
    key: str


@dataclass(frozen=True)
class Entry:
    """A `value` of None is a deletion. It stays in the table, so that an older value cannot come back."""

    key: str
    version: int
    value: bytes | None
    signature: bytes = b""

    def __post_init__(self) -> None:
        if not 0 <= self.version < 2**64:
            raise ValueError(f"A name's version is an unsigned 64-bit number, not {self.version}.")
        if len(self.key.encode()) > MAX_KEY_BYTES or len(self.value or b"") + len(self.signature) > MAX_ENTRY_BYTES:
            raise ValueError(f"A name holds at most {MAX_ENTRY_BYTES} bytes, and its key {MAX_KEY_BYTES}.")

    def signed_bytes(self) -> bytes:
        """What the signature covers. No other entry, and no other kind of signed message, has the same bytes."""
        return b"baton name 1\0" + self._content()

    def _content(self) -> bytes:
        key, value = self.key.encode(), self.value or b""
        return _ENTRY.pack(self.version, self.value is None, len(key), len(value)) + key + value

    def encode(self) -> bytes:
        return self._content() + self.signature

    @cached_property
    def summary(self) -> Summary:
        encoded = self.encode()
        return Summary(self.version, fingerprint(encoded), len(encoded), self.key)


class Table:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries: dict[str, Entry] = {}
        self.digest = 0
        for entry in entries:
            self.put(entry)

    def lacks(self, summary: Summary) -> bool:
        """The highest version wins. The fingerprint breaks a tie, so tables agree even if two writers do not."""
        known = self.entries.get(summary.key)
        return known is None or summary[:2] > known.summary[:2]

    def put(self, entry: Entry) -> None:
        if replaced := self.entries.get(entry.key):
            self.digest ^= replaced.summary.fingerprint
        self.entries[entry.key] = entry
        self.digest ^= entry.summary.fingerprint

    def remove(self, key: str) -> None:
        self.digest ^= self.entries.pop(key).summary.fingerprint


def fingerprint(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def _join(records: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(record)) + record for record in records)


def _split(data: bytes) -> list[bytes]:
    records, end = [], 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        if end > len(data):
            raise ValueError("a record is cut short")
        records.append(data[start:end])
    return records


def encode_summaries(summaries: Iterable[Summary]) -> bytes:
    return _join(_SUMMARY.pack(*summary[:3]) + summary.key.encode() for summary in summaries)


def decode_summaries(data: bytes) -> list[Summary]:
    return [Summary._make((*_SUMMARY.unpack_from(record), record[_SUMMARY.size :].decode())) for record in _split(data)]


def encode_entries(entries: Iterable[Entry]) -> bytes:
    return _join(entry.encode() for entry in entries)


def decode_entries(data: bytes) -> list[Entry]:
    entries = []
    for record in _split(data):
        version, deleted, key_bytes, value_bytes = _ENTRY.unpack_from(record)
        key, value, signature = struct.unpack(
            f"{key_bytes}s{value_bytes}s{len(record) - _ENTRY.size - key_bytes - value_bytes}s", record[_ENTRY.size :]
        )
        entries.append(Entry(key.decode(), version, None if deleted else value, signature))
    return entries


def save_names(entries: Iterable[Entry]) -> bytes:
    body = encode_entries(entries)
    return _FILE_HEADER + hashlib.sha256(body).digest() + body


def restore_names(saved: bytes) -> list[Entry]:
    start = len(_FILE_HEADER) + hashlib.sha256().digest_size
    if saved[:start] != _FILE_HEADER + hashlib.sha256(saved[start:]).digest():
        raise BatonError(
            "The saved table of names is damaged, or was written by another release of Baton. "
            "Remove it, and this node will fetch the table from the others."
        )
    return decode_entries(saved[start:])
