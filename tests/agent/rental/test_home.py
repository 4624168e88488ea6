"""`baton rent` as a process, with a real node and a real relay."""

import re
import socket
import subprocess

import pytest

from baton_agent.coordinator import orders
from baton_agent.coordinator.orders import Order
from baton_agent.errors import BatonError
from baton_agent.mesh import credentials
from baton_agent.mesh.invites import Invite
from baton_agent.mesh.keys import Key
from baton_agent.mesh.roster import Role
from baton_agent.node.folder import StateFolder
from baton_agent.rental.home import Home
from tests.agent.coordinator.conftest import anyio_backend, cluster, rigs  # noqa: F401
from tests.agent.coordinator.rig import HALF, Rig
from tests.agent.rental.conftest import write_package
from tests.agent.rental.test_start import clock  # noqa: F401
from tests.harness import Node, serving, wait_for

# ruff: noqa: F811


def test_without_a_relay_nothing_is_rented_and_what_a_killed_up_made_is_found(provider, tmp_path):
    up = ("rent", "up", "--max-price", 1, "--hours", 1, "--package", write_package(tmp_path / "baton.tar"), "--yes")
    with serving("--mesh", "127.0.0.1:0", "--run", "trial") as node:
        state = StateFolder(node.state)
        with pytest.raises(BatonError, match=r"relay, and it has none\. Nothing was rented"):
            Home(state).doorway()
        with socket.socket(type=socket.SOCK_DGRAM) as free:
            free.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{free.getsockname()[1]}"
        line = node.run("invite", "--relay", address).stdout.strip()
        with Node(tmp_path / "relay").start("relay", "--listen", address, "--join", line) as relay:
            try:
                assert relay.stdout.readline().startswith("Relaying at ")
                # It dies after it has sent the create, and before the answer.
                provider.before["create"] = lambda: (renting.kill(), renting.wait())
                renting = node.start(*up, stderr=subprocess.STDOUT)
                assert "private address" in renting.communicate()[0]
            finally:
                relay.kill()
        (rental,) = wait_for(lambda: provider.ours)
        settings = dict(re.findall(r"export (\w+)=(.*)", rental.settings))
        invite = Invite.parse(settings.pop("BATON_JOIN"))
        assert invite.role is Role.COMPUTE
        assert settings == {"BATON_RELAY": address, "BATON_RUN": "trial", "BATON_NAME": rental.name}
        listed = node.run("rent", "list")
        assert str(rental.id) in listed.stdout
        assert "an `up` that was killed" in listed.stderr
        node.run("rent", "down")
        assert not provider.ours
        assert credentials.load(state.mesh).authority.tickets[Key(invite.seed).id].used_by == ""


@pytest.mark.anyio
async def test_withdrawing_an_invite_ends_it_or_revokes_whoever_used_it(cluster, rigs, tmp_path):
    (a,) = await cluster(HALF)
    used, unused = await a.invite(Role.COMPUTE), await a.invite(Role.COMPUTE)
    rigs.append(b := Rig(tmp_path / "b", models=[]))
    await b.boot(HALF, invite=used)
    await b.stop()
    assert len(a.agent.cluster.mesh.roster.nodes) == 2
    for invite in (used, unused, used):
        await a.order(orders.WITHDRAW, Order(Key(Invite.parse(invite).seed).id))
    assert [each.node.name for each in a.agent.cluster.mesh.roster.revoked] == ["b"]
    with pytest.raises(BatonError, match="already used"):
        await Rig(tmp_path / "c", models=[]).boot(HALF, invite=unused)
