import subprocess
import sys

from tests.harness import wait_for
from tests.network.harness import WAN, Network
from tests.network.mesh_node import Remote

RELAY = [sys.executable, "-c", "import typer, baton_agent.cli.relay as command; typer.run(command.relay)"]


def start_relay(host, folder, *arguments):
    process = host.start([*RELAY, *arguments], env={"BATON_STATE": str(folder)}, stdout=subprocess.PIPE)
    assert process.stdout.readline() == f"Relaying at {host.address}:7500 as relay.\n"
    return process


def test_two_nodes_behind_nat_join_and_stream_through_a_relay_that_then_restarts(tmp_path):
    with Network() as network:
        public = network.host("public")
        home, office = network.host("home", nat=True, shape=WAN), network.host("office", nat=True, shape=WAN)
        home.shell("ip link add docker0 type bridge", "ip address add 172.17.0.1/16 dev docker0")
        home.shell("ip link add type veth", "ip link set veth0 master docker0 up", "ip link set veth1 up")
        home.shell("ip link set docker0 up")
        first = Remote(home, tmp_path / "home")
        invite = first.invite(f"{public.address}:7500")
        relay = start_relay(public, tmp_path / "relay", "--listen", "0.0.0.0:7500", "--join", invite)
        second = Remote(office, tmp_path / "office", first.invite())
        assert second.echoes("home", 20_000)
        assert second.endpoints("home") == [f"{home.address}:7447"]
        assert (second.path("home"), second.path("relay")) == ("relayed", "direct")
        relay.terminate()
        assert relay.wait(30) == 0
        start_relay(public, tmp_path / "relay")
        assert first.echoes("office", 100)


def test_a_cut_direct_path_gives_way_to_the_relay_and_returns_when_healed(tmp_path):
    with Network() as network:
        public, left, right = (network.host(name) for name in ("public", "left", "right"))
        first = Remote(left, tmp_path / "left")
        start_relay(public, tmp_path / "relay", "--join", first.invite(f"{public.address}:7500"))
        second = Remote(right, tmp_path / "right", first.invite())
        wait_for(lambda: second.path("left") == "direct", 60, every_s=0.1)
        network.cut(left, right)
        assert second.echoes("left", 1_000_000)
        assert second.path("left") == "relayed"
        network.heal(left, right)
        wait_for(lambda: second.path("left") == "direct", 60, every_s=0.1)


def test_a_node_whose_address_changes_is_advertised_at_the_new_one(tmp_path):
    with Network() as network:
        left, right = network.host("left"), network.host("right", nat=True)
        first = Remote(left, tmp_path / "left")
        second = Remote(right, tmp_path / "right", first.invite())
        assert second.echoes("left", 1)
        right.shell("ip address flush dev eth0", "ip address add 192.168.2.9/24 dev eth0")
        right.shell("ip route replace default via 192.168.2.1")
        wait_for(lambda: first.endpoints("right") == ["192.168.2.9:7447"], 60, every_s=0.1)
        assert first.echoes("right", 1)
