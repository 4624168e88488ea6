"""Tells systemd that the node is up, so that `systemctl start` returns only then, or with the failure."""

import contextlib
import os
import socket


def ready() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        # The variable may be left over from whatever started the operator's shell.
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
