"""One other node: the greeting that gives a channel to it, and the traffic on that channel."""

import asyncio
import logging
import math
import secrets
import struct
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from nacl.public import PrivateKey

from baton_agent.mesh import notices
from baton_agent.mesh.channel import Channel
from baton_agent.mesh.handshake import Adopt, Answer, Effect, Expel, Handshake
from baton_agent.mesh.keys import Key
from baton_agent.mesh.notices import Duplicate, Hello, NewRoster, News, Notice
from baton_agent.mesh.roster import Node, Rank
from baton_agent.mesh.streams import STREAM, Priority, Stream, StreamError, Streams
from baton_agent.mesh.transport import URGENT, Transport

log = logging.getLogger(__name__)

_DATAGRAM = b"D"
_SOONEST_GREETING_S = 0.1
_LATEST_GREETING_S = 2.0
_ROSTER_EVERY_S = 0.5
_HELD_S = 1.0


@dataclass(frozen=True)
class Run:
    """This run of this node, as its peers need it."""

    key: Key
    place: bytes
    clock: Callable[[], float]
    transport: Transport
    roster: Callable[[], tuple[Rank, News]]
    on_datagram: Callable[[Node, bytes], None]
    on_stream: Callable[[Stream, str], None]
    boot: PrivateKey = field(default_factory=PrivateKey.generate)
    started_s: float = field(default_factory=time.monotonic)

    @property
    def boot_key(self) -> bytes:
        return bytes(self.boot.public_key)


@dataclass(slots=True)
class Traffic:
    """Sealed packets, since this node started."""

    sent_messages: int = 0
    sent_bytes: int = 0
    received_messages: int = 0
    received_bytes: int = 0
    largest_message_bytes: int = 0


class Peer:
    def __init__(self, run: Run, node: Node) -> None:
        self._run = run
        self._loop = asyncio.get_running_loop()
        self._handshake = Handshake(lambda: secrets.token_bytes(16))
        self._channels: dict[bytes, Channel] = {}
        self._channel: Channel | None = None
        self._held: deque[tuple[float, bytes]] = deque(maxlen=4)
        self._roster_rank: Rank = ((0, 0, ""), 0)
        self._roster_sent_s = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._pause_s = _SOONEST_GREETING_S
        self.streams = Streams(node, self._seal, run.on_stream)
        self.mismatch: str | None = None
        self.misled_rank: Rank | None = None
        """That of the last roster that it showed, if a revoked member has had a hand in that."""
        self.clock_ahead_s = 0.0
        self.traffic = Traffic()

    @property
    def node(self) -> Node:
        return self.streams.node

    @property
    def problem(self) -> str | None:
        if self.misled_rank == self._roster_rank:
            return (
                f"{self.node.name} follows a revoked member. If that lasts, the member has told it that others are "
                f"revoked: run `baton revoke {self.node.name}`, delete its mesh/ folder, and invite it again."
            )
        return self.mismatch

    def send(self, datagram: bytes) -> None:
        if self._channel is None:
            self._held.append((self._loop.time(), datagram))
        self._seal(URGENT, _DATAGRAM + datagram)

    def open(self, service: str, priority: Priority) -> Stream:
        if self.mismatch:
            raise StreamError(self.node, self.mismatch, there=False)
        return self.streams.open(service, priority)

    def receive(self, packet: bytes) -> None:
        self.traffic.received_messages += 1
        self.traffic.received_bytes += len(packet)
        self.traffic.largest_message_bytes = max(self.traffic.largest_message_bytes, len(packet))
        if self._channel is None or not self._channel.owns(packet):
            # One of us has restarted, or has not finished the greeting.
            self.greet()
        elif (plain := self._channel.unseal(packet)) is None:
            return
        elif plain.startswith(_DATAGRAM):
            self._run.on_datagram(self.node, plain[len(_DATAGRAM) :])
        elif plain.startswith(STREAM):
            try:
                self.streams.receive(plain, self._channel.streams)
            except (ValueError, struct.error) as error:
                log.warning("%s sent a malformed frame: %s", self.node.name, error)

    def hear(self, hello: Hello) -> None:
        self._apply(self._handshake.hear(hello, self._loop.time()))
        if self._handshake.is_current(hello.boot):
            self._roster_rank = hello.roster_rank
            if hello.echo:
                self.clock_ahead_s = hello.clock_s - self._run.clock()
            if hello.roster_rank < self._run.roster()[0] and not self.mismatch:
                self.show_roster()
        if self._is_unsettled:
            self.greet()

    def speaks_for(self, boot: bytes) -> bool:
        """False for a copy of the peer, whose rosters must not spread."""
        return self._handshake.current is None or self._handshake.is_current(boot)

    def show_roster(self) -> None:
        if self._loop.time() >= self._roster_sent_s + _ROSTER_EVERY_S:
            self._roster_sent_s = self._loop.time()
            self.show()

    def show(self) -> None:
        self.tell(NewRoster(boot=self._run.boot_key, news=self._run.roster()[1]))

    def greet(self) -> None:
        """Soon, and again until there is a channel and the peer has our roster."""
        self._pause_s = _SOONEST_GREETING_S
        if self._timer is None or self._timer.when() > self._loop.time() + _SOONEST_GREETING_S:
            self._schedule(_SOONEST_GREETING_S / 2, insist=True)

    def tell(self, notice: Notice) -> None:
        self._run.transport.send(self.node.id, URGENT, notices.seal(notice, self._run.key, self.node.key))

    def close(self, reason: str) -> None:
        self.streams.fail(reason, tell=True)
        self.streams.fail(reason, tell=False)
        if self._timer:
            self._timer.cancel()

    @property
    def _is_unsettled(self) -> bool:
        return not self._handshake.is_settled or (self._roster_rank < self._run.roster()[0] and not self.mismatch)

    def _schedule(self, delay_s: float, *, insist: bool) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay_s, self._greet_now, insist)

    def _greet_now(self, insist: bool) -> None:
        self._timer = None
        self._apply(self._handshake.tick(self._loop.time()))
        if insist or self._is_unsettled:
            if self._run.transport.reaches(self.node.id):
                self._say_hello(Answer(b"", asks=True))
            self._schedule(self._pause_s, insist=False)
            self._pause_s = min(self._pause_s * 1.3, _LATEST_GREETING_S)

    def _say_hello(self, answer: Answer) -> None:
        hello = Hello(
            protocol=notices.PROTOCOL,
            boot=self._run.boot_key,
            place=self._run.place,
            uptime_s=time.monotonic() - self._run.started_s,
            clock_s=self._run.clock(),
            roster_rank=self._run.roster()[0],
            challenge=self._handshake.challenge,
            echo=answer.echo,
            asks=answer.asks,
        )
        self.tell(hello)

    def _apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Answer():
                    self._say_hello(effect)
                case Adopt():
                    self._adopt(effect.hello)
                case Expel():
                    log.warning("A second machine is running as %s, from a copy of its state folder.", self.node.name)
                    self.tell(Duplicate(boot=effect.boot))

    def _adopt(self, hello: Hello) -> None:
        had_channel, self._channel = self._channel is not None, None
        if hello.protocol != notices.PROTOCOL:
            self.mismatch = notices.mismatch(self.node.name, hello.protocol, "this node", notices.PROTOCOL)
            log.warning("%s", self.mismatch)
            self.streams.fail(self.mismatch, tell=False)
            return
        self.mismatch = None
        if had_channel:
            self.streams.fail("that node restarted", tell=False)
        if hello.boot not in self._channels:
            self._channels[hello.boot] = Channel(self._run.key, self._run.boot, self.node.key, hello.boot)
        self._channel = self._channels[hello.boot]
        # A restored coordinator's may have the same rank, and yet differ. A replaced one must hear of that first.
        self.show_roster()
        while self._held:
            held_s, datagram = self._held.popleft()
            if self._loop.time() < held_s + _HELD_S:
                self.send(datagram)
        self.streams.resend()

    def _seal(self, lane: int, plain: bytes) -> None:
        if self._channel:
            self._run.transport.send(self.node.id, lane, packet := self._channel.seal(plain))
            self.traffic.sent_messages += 1
            self.traffic.sent_bytes += len(packet)
            self.traffic.largest_message_bytes = max(self.traffic.largest_message_bytes, len(packet))
        else:
            self.greet()
