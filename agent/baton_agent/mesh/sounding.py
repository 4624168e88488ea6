"""Whether a QUIC server listens at an address, and how far away it is.

A server answers a packet of a version that it does not know with a list of those that it does, and keeps nothing of it
(RFC 9000, sections 5.2.2, 15 and 17.2.1). Zenoh's own dial says neither, and cannot be interrupted.
"""

import contextlib
import secrets
import select
import socket
import time

from baton_agent.mesh.addresses import Address

_HEADER = bytes.fromhex("c0 1a2a3a4a")  # the long form, and a version that is reserved for this
_LEAST_BYTES = 1200
_ID_BYTES = 8
_ECHOED_ID = slice(len(_HEADER) + 1, len(_HEADER) + 1 + _ID_BYTES)
_FIRST_PAUSE_S = 0.5


def round_trip_s(address: Address, patience_s: float) -> float | None:
    """Blocks. None if nothing answers. Raises `socket.gaierror` if the name does not resolve."""
    family, kind, _, _, place = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_DGRAM)[0]
    sent_s: dict[bytes, float] = {}
    due_s = time.monotonic()
    ends_s = due_s + patience_s
    with contextlib.suppress(OSError), socket.socket(family, kind) as line:
        line.setblocking(False)
        poll = select.poll()
        poll.register(line, select.POLLIN)
        while (now_s := time.monotonic()) < ends_s:
            if now_s >= due_s:
                sent_s[identifier := secrets.token_bytes(_ID_BYTES)] = now_s
                due_s = now_s + _FIRST_PAUSE_S * len(sent_s)
                # It is the id of both ends.
                line.sendto((_HEADER + 2 * (bytes([_ID_BYTES]) + identifier)).ljust(_LEAST_BYTES, b"\0"), place)
            if (
                poll.poll(1000 * (min(due_s, ends_s) - now_s))
                and (echo := line.recv(_LEAST_BYTES)[_ECHOED_ID]) in sent_s
            ):
                return time.monotonic() - sent_s[echo]
    return None
