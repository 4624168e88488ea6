"""`make acceptance`: a link whose round trip is longer than a dial on any ordinary network."""

import pytest

from tests.harness import wait_for
from tests.network import agents
from tests.network.agents import Machine, joined
from tests.network.harness import Network
from tests.network.wire import Shape


@pytest.fixture(autouse=True)
def installed(baton, monkeypatch):
    monkeypatch.setattr(agents, "BATON", baton)


def test_nodes_join_and_meet_again_through_a_relay_that_is_1200_ms_away(tmp_path):
    with Network() as network:
        relay = Machine(tmp_path, "relay", network.host("relay"))
        a, b = (Machine(tmp_path, name, network.host(name, nat=True)) for name in "ab")
        with joined([a], relay=relay):
            relay.host.cut()
            wait_for(lambda: "no link to any other" in a.output)
            relay.host.reshape(Shape(delay_ms=1200))
            with b.running("--name", "b", "--join", a.run("invite").stdout.strip()):
                wait_for(lambda: a.states() == b.states() == {"a": "alive", "b": "alive"}, 120, 2)
                # The keys follow the news that a member is alive, by several round trips.
                assert wait_for(lambda: b.run("key", check=False).stdout, 60, 1) == a.run("key").stdout
