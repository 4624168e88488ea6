import pytest

from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import Address, advertised, reachable
from baton_agent.mesh.settings import Settings


@pytest.mark.parametrize("text", ["10.0.0.5:7447", "[fd00::2]:1", "relay.example:65535"])
def test_an_address_reads_back_as_written(text):
    assert str(Address.parse(f" {text.upper()}\r")) == text


@pytest.mark.parametrize("text", ["", "7447", "host", ":1", "a:b", "a:65536", "a#iface=lo:1", "10.0.0.256:1", "é:1"])
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(BatonError, match="Write HOST:PORT"):
        Address.parse(text)


def test_a_wildcard_advertises_neither_bridges_nor_loopback():
    hosts = reachable(
        {
            "lo": ["127.0.0.1", "::1"],
            "docker0": ["172.17.0.1"],
            "br-0123456789ab": ["172.18.0.1"],
            "br0": ["fe80::1%br0", "fd00::2", "192.168.1.5"],
        }
    )
    assert advertised(Address("0.0.0.0", 1), hosts) == (Address("192.168.1.5", 1),)
    assert advertised(Address("::", 1), hosts) == (Address("192.168.1.5", 1), Address("fd00::2", 1))
    assert advertised(Address("0.0.0.0", 1), []) == (Address("127.0.0.1", 1),)


def test_baton_relay_names_relays(monkeypatch):
    monkeypatch.setenv("BATON_RELAY", "a:1, b:2")
    assert Settings().relays == (Address("a", 1), Address("b", 2))
    monkeypatch.setenv("BATON_RELAY", "0.0.0.0:1")
    with pytest.raises(BatonError, match="BATON_RELAY: Nobody can dial"):
        Settings()
