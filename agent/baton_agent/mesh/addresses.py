"""Addresses: reading them, finding this host's, and choosing a port."""

import errno
import ipaddress
import re
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import psutil

from baton_agent.errors import BatonError

DEFAULT_PORT = 7447
MOST_ENDPOINTS = 8
LOOPBACK = "127.0.0.1"
WILDCARD = "0.0.0.0"

# These lead only to this host's own containers and virtual machines, and every such host has the same addresses there.
_INTERNAL = re.compile(r"docker|br-[0-9a-f]{12}|veth|virbr|vmnet|vboxnet|cni|flannel|cali|kube|podman|lx[cd]br|incusbr")
_HOST_NAME = re.compile(r"(?=.{1,253}\Z)([a-z0-9_-]{1,63}\.)*(?![0-9]+\Z)[a-z0-9_-]{1,63}")


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_host(text: str) -> bool:
    return "%" not in text and bool(as_ip(text) or _HOST_NAME.fullmatch(text))


@dataclass(frozen=True, order=True)
class Address:
    host: str
    port: int

    def __post_init__(self) -> None:
        # Zenoh reads options out of an address, and addresses come from other nodes.
        if not is_host(self.host) or not 0 <= self.port < 1 << 16:
            raise ValueError("not an address")

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.strip().lower().rpartition(":")
        try:
            return cls(host[1:-1] if host[:1] + host[-1:] == "[]" else host, int(port))
        except ValueError:
            raise BatonError(f"{text!r} is not an address. Write HOST:PORT, as in 10.0.0.5:{DEFAULT_PORT}.") from None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        ip = as_ip(self.host)
        return ip is not None and ip.is_unspecified

    @property
    def is_loopback(self) -> bool:
        ip = as_ip(self.host)
        return ip.is_loopback if ip else self.host == "localhost"


def reachable(interfaces: Mapping[str, Iterable[str]]) -> list[str]:
    """Those of the interfaces' addresses that another machine could use, IPv4 first."""
    found = {
        ip
        for name, hosts in interfaces.items()
        for ip in map(ipaddress.ip_address, hosts)
        if not (_INTERNAL.match(name) or ip.is_loopback or ip.is_link_local)
    }
    return [str(ip) for ip in sorted(found, key=lambda ip: (ip.version, int(ip)))]


def local_hosts() -> list[str]:
    """Read from the interfaces: the host's name often resolves to loopback."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    families = (socket.AF_INET, socket.AF_INET6)
    return reachable(
        {
            name: [entry.address for entry in entries if entry.family in families]
            for name, entries in psutil.net_if_addrs().items()
            if name in up
        }
    )


def advertised(listen: Address, hosts: Iterable[str]) -> tuple[Address, ...]:
    """Where others should dial a node that listens on `listen`, on a machine with these addresses."""
    if not listen.is_wildcard:
        return (listen,)
    usable = [host for host in hosts if ":" in listen.host or ":" not in host] or [LOOPBACK]
    return tuple(Address(host, listen.port) for host in usable[:MOST_ENDPOINTS])


def bindable(address: Address, *, or_any_port: bool = False) -> Address:
    """The address, with a free port in place of 0, once it is known that it can be listened on."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as trial:
            trial.bind(target)
            host, port = trial.getsockname()[:2]
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise BatonError(
                f"Cannot listen on {address}: {error.strerror}. Give an address of this machine, or {WILDCARD} for all."
            ) from error
        if or_any_port:
            return bindable(Address(address.host, 0))
        raise BatonError(
            f"Cannot listen on {address}: UDP port {address.port} is in use. Stop what holds it, or give another port."
        ) from error
    if Address(host, port).is_loopback and not address.is_loopback:
        # Debian maps a host's own name to 127.0.1.1. Whoever gave that name meant other machines to reach it.
        return bindable(Address(WILDCARD, address.port), or_any_port=or_any_port)
    return Address(address.host, port)
