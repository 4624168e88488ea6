"""Chooses the replica for a request, by load and by where its prompt is cached. Pure.

A prompt is known only by hashes of its bytes, so the agent tokenises nothing and keeps no text. Every member finds the
same **home** for prompts that open alike. Each also remembers what it sent where, since load can send one elsewhere.
"""

import hashlib
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from baton_contract.worker_pb2 import KEPT_SEQUENCES, GenerateRequest

_OPENING_BYTES = 256
# Beyond its opening, a prompt is marked at lengths that grow by this ratio, and at the ends of its last messages.
_MARK_RATIO = 1.25
_MARKED_MESSAGES = 32
# Each this many cached bytes make up for one more request on a replica, up to half of its places.
_BYTES_FOR_A_REQUEST = 512


@dataclass(frozen=True)
class Prefixes:
    """Of one prompt, within its key and its adapter, as the workers' caches are."""

    opening: bytes
    marks: dict[bytes, int]  # the hashes of some of its beginnings, with their lengths in bytes
    familiar_bytes: int  # what was probably sent before, if perhaps to another member: all but a chat's last message

    @classmethod
    def of(cls, request: GenerateRequest, adapter: str) -> Self:
        pieces, marks, size, due = list(_pieces(request)), {}, 0, _OPENING_BYTES
        running = hashlib.sha256(f"{request.cache_scope} {adapter} ".encode())
        opening = hashlib.sha256(running.digest() + pieces[0][:_OPENING_BYTES]).digest()
        for index, piece in enumerate(pieces):
            rest = memoryview(piece)
            while rest:
                running.update(part := rest[: due - size])
                size, rest = size + len(part), rest[len(part) :]
                if size == due or index >= len(pieces) - _MARKED_MESSAGES:
                    marks[running.digest()] = size
                if size == due:
                    due = int(due * _MARK_RATIO)
        return cls(opening, marks, size - len(pieces[-1]))


def _pieces(request: GenerateRequest) -> Iterator[bytes]:
    """At least one. A later turn of a conversation has an earlier one's, and then more."""
    if chat := request.conversation.messages:
        if tools := request.conversation.tools:
            yield b"".join(tool.SerializeToString() for tool in tools)
        yield from (f"{message.role}\0{message.content}\0".encode() for message in chat)
    elif request.HasField("token_ids"):
        yield b"".join(token.to_bytes(4) for token in request.token_ids.ids)
    else:
        yield request.text.encode()


@dataclass(frozen=True)
class Replica:
    name: str
    placement: str
    parallel: int
    is_suspect: bool = False  # a node of it has missed its probes


class Traffic:
    """What this member has sent to each placement."""

    def __init__(self) -> None:
        self.loads: Counter[str] = Counter()  # requests in flight
        self._sent: dict[str, deque[Collection[bytes]]] = {}  # the marks of as many prompts as its cache keeps

    def choose(self, replicas: Sequence[Replica], prefixes: Prefixes) -> Replica:
        def distance(replica: Replica) -> bytes:
            """Rendezvous hashing: a replica's coming or going moves only the prompts whose home it is."""
            return hashlib.sha256(prefixes.opening + replica.name.encode()).digest()

        cached = {replica: self._cached_bytes(replica, prefixes) for replica in replicas}
        if not any(cached.values()):
            cached[min(replicas, key=distance)] = prefixes.familiar_bytes

        def cost(replica: Replica) -> tuple[bool, bool, int, int, bytes]:
            load, missing_bytes = self.loads[replica.placement], max(cached.values()) - cached[replica]
            penalty = min(missing_bytes // _BYTES_FOR_A_REQUEST, replica.parallel // 2)
            return replica.is_suspect, load >= replica.parallel, load + penalty, missing_bytes, distance(replica)

        chosen = min(replicas, key=cost)
        if prefixes.marks:
            kept = self._sent.setdefault(chosen.placement, deque(maxlen=chosen.parallel + KEPT_SEQUENCES))
            # As in the worker's cache, a prompt takes the place of one that it continues.
            for earlier in [each for each in kept if all(mark in prefixes.marks for mark in each)]:
                kept.remove(earlier)
            kept.append(prefixes.marks)
        return chosen

    def forget(self, placement: str) -> None:
        """Its cache has been emptied."""
        self._sent.pop(placement, None)

    def keep_only(self, placements: Collection[str]) -> None:
        for placement in self._sent.keys() - placements:
            self.forget(placement)

    def _cached_bytes(self, replica: Replica, prefixes: Prefixes) -> int:
        sent = self._sent.get(replica.placement, ())
        return max((prefixes.marks.get(mark, 0) for marks in sent for mark in marks), default=0)
