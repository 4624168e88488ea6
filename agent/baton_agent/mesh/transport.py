"""All that touches Zenoh: a session that carries packets to node ids, and may lose them."""

import asyncio
import base64
import contextlib
import json
import os
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zenoh

from baton_agent.errors import BatonError
from baton_agent.mesh import certificates, sounding
from baton_agent.mesh.addresses import Address, bindable
from baton_agent.mesh.keys import Key

LANES = (
    zenoh.Priority.REAL_TIME,
    zenoh.Priority.INTERACTIVE_HIGH,
    zenoh.Priority.INTERACTIVE_LOW,
    zenoh.Priority.DATA_HIGH,
    zenoh.Priority.DATA,
    zenoh.Priority.DATA_LOW,
    zenoh.Priority.BACKGROUND,
)
"""Most urgent first. Each is a QUIC stream of its own, so a loss or a backlog in one does not hold up the others."""
URGENT = 0
KNOCK_S = 8.0
DIAL_S = 4.0
"""One attempt of a session that keeps dialling. Closing the session waits for it, so it is longer only if need be."""
DIAL_ROUND_TRIPS = 6
"""A dial takes three or four, if nothing is lost."""
_PORT_HELD_S = 35.0
_PORT_CHECK_S = 0.25
_MOST_WAITING_PACKETS = 4096
_RECEIVE_BUFFER_BYTES = 4 << 20
# With Zenoh's default threads, one dead node can stall the traffic between the others.
_THREADS = "(rx:(worker_threads:8),net:(worker_threads:4),tx:(worker_threads:2),acc:(worker_threads:2))"


@dataclass(frozen=True)
class Pass:
    """What mutual TLS needs."""

    authority: bytes
    certificate: bytes
    key: Key


class Unanswered(BatonError):
    """Nothing answered at an address."""


class Unresolved(Unanswered):
    """An address's name could not be looked up."""


class Stranger(BatonError):
    """What answered at an address cannot be trusted."""


def _endpoints(addresses: Iterable[Address], *, retry_ms: int | None = None) -> dict[str, Any]:
    endpoints = [f"quic/{address}?multistream=1" for address in addresses]
    if retry_ms is None:
        return {"endpoints": endpoints, "timeout_ms": 0, "exit_on_failure": True}
    retry = {"period_init_ms": 100, "period_max_ms": retry_ms, "period_increase_factor": 1.4}
    return {"endpoints": endpoints, "timeout_ms": -1, "exit_on_failure": False, "retry": retry}


def _configuration(
    tls: Pass, mode: str, listen: dict[str, Any], connect: dict[str, Any], open_s: float
) -> zenoh.Config:
    authority, certificate, key = (
        base64.b64encode(pem).decode()
        for pem in (
            certificates.certificate_pem(tls.authority),
            certificates.certificate_pem(tls.certificate),
            certificates.key_pem(certificates.link_key(tls.key)),
        )
    )
    queue = {
        "size": {str(lane).rpartition(".")[2].lower(): 16 for lane in LANES},
        # A full queue holds its sender up once, for this many microseconds, and then drops until it has room.
        "congestion_control": {"drop": {"wait_before_drop": 5000}, "block": {"wait_before_close": 1_000_000}},
    }
    link = {
        "protocols": ["quic"],
        # Four keep-alives in a row must go missing, each in spite of QUIC's repairs, before a link is given up.
        "tx": {"lease": 5000, "keep_alive": 5, "queue": queue},
        "tls": {
            "root_ca_certificate_base64": authority,
            "enable_mtls": True,
            # Zenoh also trusts the public authorities when it dials: without this, any web site's certificate passes.
            "verify_name_on_connect": True,
            "listen_certificate_base64": certificate,
            "listen_private_key_base64": key,
            "connect_certificate_base64": certificate,
            "connect_private_key_base64": key,
        },
    }
    settings = {
        "mode": mode,
        "listen": listen,
        "connect": connect,
        "scouting": {"delay": 0, "multicast": {"enabled": False}, "gossip": {"enabled": False}},
        "timestamping": {"enabled": False},
        "transport": {
            "shared_memory": {"enabled": False},
            "unicast": {"max_links": 1, "open_timeout": int(open_s * 1000)},
            "link": link,
        },
    }
    return zenoh.Config.from_json5(json.dumps(settings))


def _in_thread[Result](work: Callable[[], Result], *, daemon: bool) -> Future[Result]:
    """For work that cannot be interrupted. The process waits for it at its end, unless `daemon`."""
    done: Future[Result] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    done.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=daemon).start()
    return done


async def _open(configuration: zenoh.Config) -> zenoh.Session:
    """A session that comes too late is closed. If Zenoh returned while Python shut down, the process would abort."""
    os.environ.setdefault("ZENOH_RUNTIME", _THREADS)
    opened = _in_thread(lambda: zenoh.open(configuration), daemon=False)
    try:
        return await asyncio.wrap_future(opened)
    except asyncio.CancelledError:
        opened.add_done_callback(lambda _: None if opened.exception() else _close(opened.result()))
        raise


def _close(session: zenoh.Session) -> None:
    # Zenoh reports a dead link that would not take its goodbye; the session is closed all the same.
    with contextlib.suppress(zenoh.ZError):
        session.close()  # type: ignore[no-untyped-call]


async def until_free(address: Address) -> None:
    """A closed session holds its port for 30 s if a member's dial was left half done."""
    for _ in range(int(_PORT_HELD_S / _PORT_CHECK_S)):
        with contextlib.suppress(BatonError):
            bindable(address)
            return
        await asyncio.sleep(_PORT_CHECK_S)


def _widen_receive_buffers(_: zenoh.LinkEvent) -> None:
    """Zenoh has no setting for QUIC's sockets, so this finds them among the process's own.

    The usual 208 KB overflows when a busy host pauses for 10 ms, and QUIC takes that for congestion: a long link then
    runs at two thirds of its rate. The kernel grants no more than net.core.rmem_max.
    """
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            borrowed = socket.socket(fileno=int(entry.name))
            try:
                if borrowed.proto == socket.IPPROTO_UDP:
                    borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
            finally:
                borrowed.detach()


class Transport:
    """Its callbacks run on the event loop. With no session open, packets are dropped."""

    def __init__(self, own_id: str, on_packet: Callable[[bytes], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._spellings = (f"baton/{own_id}", f"baton/{own_id}/**")
        self._on_packet = on_packet
        self._session: zenoh.Session | None = None
        self._subscriber: zenoh.Subscriber[None] | None = None
        self._closings: list[asyncio.Future[None]] = []
        self._publishers: dict[tuple[str, int], zenoh.Publisher] = {}
        self._arrived: deque[bytes] = deque(maxlen=_MOST_WAITING_PACKETS)
        self._drain_is_due = False
        self._dial_s = DIAL_S

    async def open(self, tls: Pass, listen: Address | None, dial: Iterable[Address], trip_s: float = 0.0) -> None:
        """Becomes a router that keeps dialling. Zenoh cannot change a session, so this replaces the last one.

        `trip_s` is the longest round trip to an address that it dials.
        """
        # The last session holds the port until its dials have ended, or for 30 s if a handshake was left half done.
        # This one dials meanwhile, and listens when it can.
        self._retire()
        if self._closings:
            # Keeps the old router's leaving and the new one's coming apart: see `announce`.
            await asyncio.sleep(0.15)
        ports = _endpoints([listen] if listen else [], retry_ms=200)
        if not self._closings:
            ports |= {"timeout_ms": 5000, "exit_on_failure": True}
        dial_s = max(DIAL_S, DIAL_ROUND_TRIPS * trip_s)
        try:
            self._adopt(await _open(_configuration(tls, "router", ports, _endpoints(dial, retry_ms=3000), dial_s)))
            self._dial_s = dial_s
        except zenoh.ZError as error:
            raise BatonError(f"Cannot listen on {listen}: something else has just taken the port.") from error

    def has_patience_for(self, trip_s: float) -> bool:
        """With one round trip to spare, so that a wavering one does not keep reopening the session."""
        return (DIAL_ROUND_TRIPS - 1) * trip_s <= self._dial_s

    async def knock(self, tls: Pass, address: Address) -> None:
        """Dials one address once, and forwards for nobody. Raises `Unanswered` or `Stranger`."""
        # Zenoh is given only an address that answers, since a process cannot end in the middle of its dial.
        try:
            trip_s = await asyncio.wrap_future(_in_thread(lambda: sounding.round_trip_s(address, KNOCK_S), daemon=True))
        except socket.gaierror as error:
            raise Unresolved(f"{address} does not resolve") from error
        if trip_s is None:
            raise Unanswered(f"{address} did not answer")
        dial_s = max(KNOCK_S, DIAL_ROUND_TRIPS * trip_s)
        try:
            self._adopt(await _open(_configuration(tls, "peer", _endpoints([]), _endpoints([address]), dial_s)))
        except zenoh.ZError as error:
            if "not valid for name" in str(error):
                raise Stranger(f"{address} is a node of this cluster, but not certified for that address") from error
            if "certificate" in str(error):
                raise Stranger(f"{address} belongs to another cluster") from error
            raise Unanswered(f"{address} did not answer") from error

    async def close(self) -> None:
        self._retire()
        if self._closings:
            await asyncio.wait(self._closings)

    def announce(self) -> None:
        """Tells every router afresh where this node is.

        When one router leaves and another comes within Zenoh's 100 ms between route computations, the newcomer may
        never be told of existing subscriptions. Zenoh spreads only a changed one, so two spellings take turns, and
        they overlap so that no packet falls between them.
        """
        if self._session:
            last, self._spellings = self._subscriber, self._spellings[::-1]
            on_sample = zenoh.handlers.Callback(self._arrive, indirect=False)
            self._subscriber = self._session.declare_subscriber(self._spellings[0], on_sample)
            if last:
                last.undeclare()  # type: ignore[no-untyped-call]

    def send(self, recipient: str, lane: int, packet: bytes) -> None:
        if self._session:
            self._publisher(self._session, recipient, lane).put(packet)

    def reply(self, recipient: str, packet: bytes) -> None:
        """Like `send`, but keeps nothing for the recipient, who may be anyone."""
        if self._session:
            self._session.put(f"baton/{recipient}", packet, priority=LANES[URGENT], express=True)

    def reaches(self, recipient: str) -> bool:
        if not self._session:
            return False
        status: Any = self._publisher(self._session, recipient, URGENT).matching_status
        return bool(status.matching)

    def neighbours(self) -> set[str | None]:
        """The ids in the certificates at the other ends of this node's own links."""
        return {link.auth_identifier for link in self._session.info.links()} if self._session else set()

    def _publisher(self, session: zenoh.Session, recipient: str, lane: int) -> zenoh.Publisher:
        if (recipient, lane) not in self._publishers:
            self._publishers[recipient, lane] = session.declare_publisher(
                f"baton/{recipient}",
                priority=LANES[lane],
                express=True,
                congestion_control=zenoh.CongestionControl.DROP,
            )
        return self._publishers[recipient, lane]

    def _retire(self) -> None:
        session, self._session = self._session, None
        self._publishers.clear()
        if session and self._subscriber:
            # A closing session keeps its links for a while, and must not attract packets.
            self._subscriber.undeclare()  # type: ignore[no-untyped-call]
            self._closings = [closing for closing in self._closings if not closing.done()]
            self._closings.append(self._loop.run_in_executor(None, _close, session))

    def _adopt(self, session: zenoh.Session) -> None:
        on_link = zenoh.handlers.Callback(_widen_receive_buffers, indirect=False)
        session.info.declare_link_events_listener(on_link, history=True)
        self._session, self._subscriber = session, None
        self.announce()

    def _arrive(self, sample: zenoh.Sample) -> None:
        """Runs on Zenoh's threads."""
        self._arrived.append(sample.payload.to_bytes())
        if not self._drain_is_due:
            self._drain_is_due = True
            self._loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        self._drain_is_due = False
        for _ in range(len(self._arrived)):
            self._on_packet(self._arrived.popleft())
