"""All that touches Zenoh: a session that carries packets to node ids, and may lose them."""

import asyncio
import base64
import contextlib
import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import zenoh

from baton_agent.errors import BatonError
from baton_agent.mesh import certificates
from baton_agent.mesh.addresses import Address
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
KNOCK_S = 6.0
_MOST_WAITING_PACKETS = 4096
_PORT_RELEASE_TRIES = 50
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


class Stranger(BatonError):
    """What answered at an address cannot be trusted."""


def _endpoints(addresses: Iterable[Address]) -> list[str]:
    return [f"quic/{address}?multistream=1" for address in addresses]


def _configuration(tls: Pass, mode: str, listen: Address | None, connect: dict[str, Any]) -> zenoh.Config:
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
        "listen": {"endpoints": _endpoints([listen] if listen else [])},
        "connect": connect,
        "scouting": {"delay": 0, "multicast": {"enabled": False}, "gossip": {"enabled": False}},
        "timestamping": {"enabled": False},
        "transport": {
            "shared_memory": {"enabled": False},
            "unicast": {"max_links": 1, "open_timeout": int(KNOCK_S * 1000)},
            "link": link,
        },
    }
    return zenoh.Config.from_json5(json.dumps(settings))


async def _open(configuration: zenoh.Config) -> zenoh.Session:
    """Opening cannot be interrupted. So it has a thread that nobody waits for, and a late session is closed."""
    os.environ.setdefault("ZENOH_RUNTIME", _THREADS)
    opened: Future[zenoh.Session] = Future()

    def work() -> None:
        try:
            opened.set_result(zenoh.open(configuration))
        except zenoh.ZError as error:
            opened.set_exception(error)

    opened.set_running_or_notify_cancel()
    threading.Thread(target=work, daemon=True).start()
    try:
        return await asyncio.wrap_future(opened)
    except asyncio.CancelledError:
        opened.add_done_callback(lambda _: None if opened.exception() else _close(opened.result()))
        raise


def _close(session: zenoh.Session) -> None:
    # Zenoh reports a dead link that would not take its goodbye; the session is closed all the same.
    with contextlib.suppress(zenoh.ZError):
        session.close()  # type: ignore[no-untyped-call]


class Transport:
    """Its callbacks run on the event loop. With no session open, packets are dropped."""

    def __init__(self, own_id: str, on_packet: Callable[[bytes], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._own_id = own_id
        self._on_packet = on_packet
        self._session: zenoh.Session | None = None
        self._publishers: dict[tuple[str, int], zenoh.Publisher] = {}
        self._arrived: deque[bytes] = deque(maxlen=_MOST_WAITING_PACKETS)
        self._drain_is_due = False

    async def open(self, tls: Pass, listen: Address | None, dial: Iterable[Address]) -> None:
        """Becomes a router that keeps dialling. Zenoh cannot change a session, so this replaces the last one."""
        await self.close()
        retry = {"period_init_ms": 200, "period_max_ms": 3000, "period_increase_factor": 1.5}
        connect = {"endpoints": _endpoints(dial), "timeout_ms": -1, "exit_on_failure": False, "retry": retry}
        for tries_left in reversed(range(_PORT_RELEASE_TRIES)):
            try:
                self._adopt(await _open(_configuration(tls, "router", listen, connect)))
                return
            except zenoh.ZError as error:
                # QUIC holds the last session's port until its connections have drained.
                if not tries_left:
                    raise BatonError(f"Cannot listen on {listen}: {error}") from error
                await asyncio.sleep(0.1)

    async def knock(self, tls: Pass, address: Address) -> None:
        """Dials one address once, and forwards for nobody. Raises `Unanswered` or `Stranger`."""
        connect = {"endpoints": _endpoints([address]), "timeout_ms": 0, "exit_on_failure": True}
        try:
            self._adopt(await _open(_configuration(tls, "peer", None, connect)))
        except zenoh.ZError as error:
            if "not valid for name" in str(error):
                raise Stranger(f"{address} is a node of this cluster, but not certified for that address") from error
            if "certificate" in str(error):
                raise Stranger(f"{address} belongs to another cluster") from error
            cause = "does not resolve" if "lookup" in str(error) else "did not answer"
            raise Unanswered(f"{address} {cause}") from error

    async def close(self) -> None:
        session, self._session = self._session, None
        self._publishers.clear()
        if session:
            await asyncio.to_thread(_close, session)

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

    def _adopt(self, session: zenoh.Session) -> None:
        session.declare_subscriber(f"baton/{self._own_id}", zenoh.handlers.Callback(self._arrive, indirect=False))
        self._session = session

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
