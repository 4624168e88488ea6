import asyncio
import json
import random
import shutil
import socket
import textwrap

import psutil
import pytest

from baton_agent.errors import BatonError
from baton_agent.mesh import joining, notices, transport
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.invites import Invite
from baton_agent.mesh.keys import Key
from baton_agent.mesh.mesh import Route
from baton_agent.mesh.roster import Role
from tests.agent.mesh.cluster import ANY_PORT, Clock, ask, free_address, in_cluster, until

YEAR_S = 365 * 86400


@in_cluster
async def test_an_invite_admits_one_node_in_its_role(cluster):
    a = await cluster.start("a")
    invite = await a.invite(Role.COMPUTE)
    b = await cluster.start("b", invite=invite)
    assert [(node.name, node.role) for node in b.roster.nodes] == [("a", Role.MEMBER), ("b", Role.COMPUTE)]
    assert len(bytes.fromhex(b.node.id)) == 8
    assert await ask(b, a) == b"hello"
    assert a.path(b.node.id) == Route.DIRECT
    with pytest.raises(BatonError, match="already used"):
        await cluster.start("c", invite=invite)
    with pytest.raises(BatonError, match="Only the coordinator, a,"):
        await b.invite()
    assert {path.stat().st_mode & 0o777 for path in cluster.root.glob("*/*")} == {0o600}


@in_cluster
async def test_an_invite_survives_pasting_and_damage_is_noticed(cluster):
    line = await (await cluster.start("a")).invite()
    wrapped = textwrap.wrap(line, 70)
    for pasted in (f"{line}\r", f'"{line}"', f"“{line}”", "\r\n> ".join(wrapped), " \\\n".join(wrapped)):
        assert Invite.parse(pasted) == Invite.parse(line)
    for index in random.Random(0).sample(range(7, len(line) - 1), 100):
        swapped = line[:index] + ("A" if line[index] != "A" else "B") + line[index + 1 :]
        for damaged in (line[:index], line[:index] + line[index + 1 :], swapped, line[:index] + "é"):
            with pytest.raises(BatonError, match="damaged"):
                Invite.parse(damaged)
    with pytest.raises(BatonError, match="not an invite"):
        Invite.parse("")
    with pytest.raises(BatonError, match="another release"):
        Invite.parse(line.replace("baton1", "baton2"))


@in_cluster
async def test_a_join_whose_reply_was_lost_can_be_repeated_by_that_node(cluster, monkeypatch):
    a = await cluster.start("a")
    invite = await a.invite()
    with monkeypatch.context() as patch:
        patch.setattr(joining._Petition, "_hear", lambda *_: None)
        attempt = asyncio.create_task(cluster.start("b", invite=invite))
        await until(lambda: a.roster.named("b"))
        attempt.cancel()
        await asyncio.wait([attempt])
    b = await cluster.start("b", invite=invite)
    assert [node.id for node in a.roster.nodes] == [a.node.id, b.node.id]


@in_cluster
async def test_only_the_coordinators_clock_expires_an_invite_and_a_disagreement_is_named(cluster):
    clock = Clock()
    a = await cluster.start("a", clock)
    invite = await a.invite(lifetime_s=60)
    clock.ahead_s = 120
    with pytest.raises(BatonError, match=r"invite expired at \S+ \S+ UTC\. Run"):
        await cluster.start("b", invite=invite)
    clock.ahead_s = 3 * YEAR_S
    with pytest.raises(BatonError, match=r"expired.*coordinator's clock reads.*one is wrong"):
        await cluster.start("b", invite=invite)


@pytest.mark.parametrize(("ahead_s", "words"), [(-50 * YEAR_S, "18,250 days behind"), (7200, "2.0 hours ahead")])
@in_cluster
async def test_a_wrong_clock_stops_nothing_and_is_named(cluster, ahead_s, words):
    a = await cluster.start("a")
    b = await cluster.add(a, "b", clock=Clock(ahead_s))
    assert await ask(a, b) == b"hello"
    await until(b.problems)
    assert words in b.problems()[0]


@in_cluster
async def test_a_stranger_is_told_apart_from_silence(cluster, monkeypatch):
    monkeypatch.setattr(transport, "KNOCK_S", 1.0)
    a, b = await cluster.pair()
    invite, address = await a.invite(), a.node.endpoints[0]
    await asyncio.gather(cluster.stop(a), cluster.stop(b))
    with pytest.raises(BatonError, match=f"Could not reach the cluster: {address} did not answer"):
        await cluster.start("c", invite=invite)
    other = await cluster.start("other", listen=address)
    with pytest.raises(BatonError, match=f"{address} belongs to another cluster"):
        await cluster.start("c", invite=invite)
    b = await cluster.start("b")
    assert await b.diagnose() == [f"{address} belongs to another cluster"]
    assert b.path(a.node.id) == Route.NONE and len(other.roster.nodes) == 1


@in_cluster
async def test_a_certificate_without_its_invite_admits_nobody(cluster):
    a = await cluster.start("a")
    invite = Invite.parse(await a.invite())
    state = a._board.state
    a._board.commit(state.but(authority=state.authority.but(tickets={})))
    with pytest.raises(BatonError, match="did not make that invite"):
        await cluster.start("b", invite=invite.line())


@in_cluster
async def test_names_are_unique_and_a_clash_does_not_use_the_invite(cluster):
    a = await cluster.start("a", name=None)
    invite = await a.invite()
    with pytest.raises(BatonError, match="already has a node named"):
        await cluster.start("b", name=a.node.name.upper(), invite=invite)
    b = await cluster.start("b", name=None, invite=invite)
    assert b.node.name == f"{a.node.name}-2"


@in_cluster
async def test_a_folder_keeps_its_cluster_unless_it_was_alone(cluster):
    a, other = await cluster.start("a"), await cluster.start("other")
    await cluster.stop(await cluster.start("b"))
    invite = await a.invite()
    b = await cluster.start("b", invite=invite)
    await cluster.stop(b)
    with pytest.raises(BatonError, match="invite is for another cluster"):
        await cluster.add(other, "b")
    assert (await cluster.start("b", invite=invite)).node == b.node


@in_cluster
async def test_a_revoked_node_is_told_whether_running_or_returning_and_needs_a_new_invite(cluster):
    a, b = await cluster.pair()
    used = await a.invite()
    await cluster.stop(await cluster.start("c", invite=used))
    stream = a.open(b.node.id, "echo")
    await ask(a, b)
    a.revoke("b")
    a.revoke("C")
    with pytest.raises(BatonError, match="b was revoked"):
        await stream.receive()
    for node in (b, await cluster.start("c")):
        with pytest.raises(BatonError, match="This node was revoked"):
            await node.ended()
        await cluster.stop(node)
    with pytest.raises(BatonError, match="This node was revoked"):
        await cluster.start("c")
    with pytest.raises(BatonError, match="already used"):
        await cluster.start("c", invite=used)
    assert await ask(await cluster.add(a, "c"), a) == b"hello"
    for name, words in (("a", "cannot revoke itself"), ("b", "The nodes are a, c")):
        with pytest.raises(BatonError, match=words):
            a.revoke(name)


@pytest.mark.parametrize("copied", ["a", "b"])
@in_cluster
async def test_a_copied_folder_is_refused_and_the_original_goes_on(cluster, copied):
    a, b = await cluster.pair()
    async with a.open(b.node.id, "echo") as stream:
        await stream.send(b"before")
        assert await stream.receive() == b"before"
        shutil.copytree(cluster.root / copied, cluster.root / "copy")
        copy = await cluster.start("copy", name=None, listen=ANY_PORT)
        with pytest.raises(BatonError, match=f"Duplicate identity: {copied} .*Delete .*copy here"):
            await copy.ended()
        await stream.send(b"after")
        assert await stream.receive() == b"after"
    assert a.roster == b.roster and a.roster.version == 2


@in_cluster
async def test_another_protocol_version_is_named_at_the_door_and_between_members(cluster, monkeypatch):
    a, b = await cluster.pair()
    await ask(a, b)
    await cluster.stop(b)
    seal = notices.seal

    def seal_as_a_later_release(notice, sender, recipient):
        later = sender.id != a.node.id and hasattr(notice, "protocol")
        return seal(notice.but(protocol=2) if later else notice, sender, recipient)

    monkeypatch.setattr(notices, "seal", seal_as_a_later_release)
    with pytest.raises(BatonError, match="This machine speaks mesh protocol 2, and the cluster speaks 1"):
        await cluster.add(a, "c")
    await cluster.start("b")
    with pytest.raises(BatonError, match="b speaks mesh protocol 2, and this node speaks 1"):
        await ask(a, b)
    assert "b speaks mesh protocol 2" in a.problems()[0]


@in_cluster
async def test_a_lone_node_opens_no_port(cluster):
    before = set(psutil.Process().net_connections("inet"))
    a = await cluster.start("a", listen=None)
    assert a.node.endpoints == () and set(psutil.Process().net_connections("inet")) <= before


@in_cluster
async def test_a_busy_port_is_a_clear_error_that_keeps_the_invite(cluster):
    invite, address = await (await cluster.start("a")).invite(), free_address()
    with socket.socket(type=socket.SOCK_DGRAM) as holder:
        holder.bind((address.host, address.port))
        with pytest.raises(BatonError, match=f"UDP port {address.port} is in use"):
            await cluster.start("b", invite=invite, listen=address)
    assert (await cluster.start("c", invite=invite, listen=address)).node.endpoints == (address,)


@in_cluster
async def test_a_node_at_a_new_address_is_certified_for_it(cluster):
    a, b = await cluster.pair()
    await cluster.stop(b)
    b = await cluster.start("b", listen=Address("127.0.0.9", 0), name="renamed")
    await until(lambda: b.node.endpoints[0].host == "127.0.0.9")
    assert a.roster.named("renamed") == b.node
    while await a.diagnose() != [f"{b.node.endpoints[0]} answered"]:  # noqa: ASYNC110
        await asyncio.sleep(0.1)


@in_cluster
async def test_a_node_that_missed_a_join_hears_the_newcomer_without_the_coordinator(cluster):
    a, b = await cluster.pair()
    await cluster.stop(b)
    c = await cluster.add(a, "c")
    await cluster.stop(a)
    b = await cluster.start("b")
    seen = []
    b.on_roster(seen.append)
    assert await ask(c, b) == b"hello"
    assert seen == [c.roster]


@in_cluster
async def test_only_newer_authentic_rosters_are_adopted_and_signatures_keep_their_purpose(cluster):
    a, b = await cluster.pair()
    old = a.news
    await cluster.stop(b)
    await cluster.add(a, "c")
    assert not any(b.offer(notices.News(signed=each)) for each in (a.roster.signed(Key.generate()), b""))
    b = await cluster.start("b")
    assert [b.offer(a.news), b.offer(a.news), b.offer(old)] == [True, False, False]
    forged = a.roster.but(version=99).encode()
    assert b.verify(forged, a.sign(forged)) and not b.verify(b"other", a.sign(forged)) and not b.verify(forged, b"")
    assert not b.offer(notices.News(signed=a.sign(forged) + forged))


@in_cluster
async def test_stored_credentials_that_cannot_be_used_are_named_and_kept(cluster):
    await cluster.stop(await cluster.start("a"))
    path = cluster.root / "a" / "credentials.json"
    stored = json.loads(path.read_text())
    for content, words in ((json.dumps(stored | {"format": 2}), "is in format 2"), ("{", "damaged"), ("[]", "damaged")):
        path.write_text(content)
        with pytest.raises(BatonError, match=words):
            await cluster.start("a")
        assert path.read_text() == content
