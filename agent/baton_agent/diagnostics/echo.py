"""A UDP echo, to tell whether the kind of traffic that the mesh needs can pass at all.

An answer is exactly as long as its question, and is no question itself. So a forged sender gains nothing by it, and two
echoes cannot be set talking to each other.
"""

import asyncio
import contextlib
import secrets
import socket
import time
from typing import Any, cast

from baton_agent.diagnostics.standalone.access import Access
from baton_agent.mesh.addresses import Address

QUESTION, ANSWER = b"baton?", b"baton!"
LARGEST_BYTES = 1400
_TRIES = 3
_WAIT_S = 0.7


class Echo(asyncio.DatagramProtocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(Any, transport)  # its declared type leaves out the size of its buffer

    def datagram_received(self, data: bytes, addr: tuple[str | Any, int]) -> None:
        if data.startswith(QUESTION) and len(data) <= LARGEST_BYTES and not self._transport.get_write_buffer_size():
            self._transport.sendto(ANSWER + data.removeprefix(QUESTION), addr)


def ping(collector: str | Address) -> float | None:
    """The round trip to a collector, by either of its addresses or its host and port. None if it does not answer."""
    address = Access.parse(collector).address if isinstance(collector, str) else collector
    for _ in range(_TRIES):
        nonce = secrets.token_bytes(16)
        with contextlib.suppress(OSError), connected(address) as line:
            line.settimeout(_WAIT_S)
            began_s = time.monotonic()
            line.send(QUESTION + nonce)
            if line.recv(LARGEST_BYTES) == ANSWER + nonce:
                return time.monotonic() - began_s
    return None


def connected(address: Address) -> socket.socket:
    """A name with both kinds of address gets IPv4, as it does where a collector listens."""
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(found, key=lambda entry: entry[0])
    line = socket.socket(family, kind)
    try:
        line.connect(target)
    except OSError:
        line.close()
        raise
    return line
