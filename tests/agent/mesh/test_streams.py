import asyncio
import random

import pytest

from baton_agent.errors import BatonError
from baton_agent.mesh import transport
from baton_agent.mesh.flow import BUFFER_BYTES, LARGEST_MESSAGE_BYTES
from baton_agent.mesh.invites import Invite
from baton_agent.mesh.mesh import Route
from baton_agent.mesh.roster import Role
from baton_agent.mesh.streams import MOST_STREAMS, Priority, StreamError
from tests.agent.mesh.cluster import ANY_PORT, ask, free_address, in_cluster, tapped, until


async def exchange(mesh, peer, messages, priority):
    async with mesh.open(peer.node.id, "echo", priority) as stream:

        async def write():
            for message in messages:
                await stream.send(message)
            stream.end()

        writing = asyncio.create_task(write())
        echoed = [message async for message in stream]
        await writing
    return echoed


@in_cluster
async def test_streams_of_every_priority_carry_any_size_at_once_and_leave_nothing_behind(cluster):
    a, b = await cluster.pair()
    messages = [random.Random(size).randbytes(size) for size in (0, 1, 8192, 65536, 2 << 20)] + [b"x"] * 100
    echoes = await asyncio.gather(*(exchange(a, b, messages, priority) for priority in [*Priority] * 2))
    assert echoes == [messages] * 6
    await until(lambda: not any(peer.streams._streams for mesh in (a, b) for peer in mesh._board.peers.values()))
    async with a.open(b.node.id, "echo") as stream:
        with pytest.raises(BatonError, match="over the limit"):
            await stream.send(bytes(LARGEST_MESSAGE_BYTES + 1))


@in_cluster
async def test_a_handler_knows_its_peer_and_other_roles_are_refused_in_words(cluster):
    a, b = await cluster.pair()
    c = await cluster.add(a, "c", Role.COMPUTE)

    async def who(stream):
        await stream.send(stream.peer.name.encode())

    a.serve("who", who)
    assert await ask(b, a, service="who") == b"b"
    with pytest.raises(StreamError, match="a: c is a compute node, which may not use 'who'"):
        async with c.open(a.node.id, "who") as stream:
            await stream.send(b"with no reply expected")
    with pytest.raises(StreamError, match="no service named 'what'"):
        await ask(b, a, service="what")


@in_cluster
async def test_a_failure_or_a_cancellation_reaches_the_other_end_in_words(cluster):
    a, b = await cluster.pair()
    started, reasons = asyncio.Event(), asyncio.Queue()

    async def fail(stream):
        raise BatonError("The disk is full.")

    async def wait(stream):
        started.set()
        try:
            await stream.broken()
        except StreamError as error:
            reasons.put_nowait(error.reason)

    b.serve("fail", fail)
    b.serve("wait", wait)
    with pytest.raises(StreamError, match=r"^b: The disk is full\.$"):
        await ask(a, b, service="fail")
    asking = asyncio.create_task(ask(a, b, service="wait"))
    await started.wait()
    asking.cancel()
    assert await reasons.get() == "the work was cancelled"
    started.clear()
    asking = asyncio.create_task(ask(a, b, service="wait"))
    await started.wait()
    a.drop(b.node.id, "b was declared dead")
    with pytest.raises(StreamError, match="b was declared dead"):
        await asking
    assert await reasons.get() == "b was declared dead"
    assert await ask(a, b) == b"hello"


@in_cluster
async def test_a_sender_waits_for_a_slow_reader(cluster):
    a, b = await cluster.pair()
    b.serve("deaf", lambda stream: stream.broken())
    stream, sent_bytes = a.open(b.node.id, "deaf", Priority.BULK), 0
    with pytest.raises(TimeoutError):
        while sent_bytes < 2 * BUFFER_BYTES:
            await asyncio.wait_for(stream.send(bytes(1 << 20)), 0.5 if sent_bytes > BUFFER_BYTES else 30)
            sent_bytes += 1 << 20
    assert sent_bytes > BUFFER_BYTES


@in_cluster
async def test_too_many_streams_are_refused(cluster):
    a, b = await cluster.pair()
    await ask(a, b)
    for _ in range(MOST_STREAMS // 16):
        await asyncio.gather(*(a.open(b.node.id, "echo").flush() for _ in range(16)))
    with pytest.raises(StreamError, match="streams are open at once"):
        while True:
            await ask(a, b)


@in_cluster
async def test_a_stream_outlives_a_reopened_session(cluster):
    a, b = await cluster.pair()
    messages = [random.Random(seed).randbytes(100_000) for seed in range(60)]
    await ask(a, b)
    copying = asyncio.create_task(exchange(a, b, messages, Priority.BULK))
    await asyncio.sleep(0.01)
    session = a._board.transport._session
    await a.invite(relay=free_address())
    assert a._board.transport._session is not session and not copying.done()
    assert await copying == messages


@in_cluster
async def test_a_restart_fails_open_streams_and_makes_recorded_packets_worthless(cluster):
    a, b = await cluster.pair()
    heard = []
    b.on_datagram(lambda sender, datagram: heard.append((sender.name, datagram)))
    with tapped(b) as packets:
        stream = a.open(b.node.id, "echo")
        await stream.flush()
        a.send(b.node.id, b"once")
        await until(lambda: heard and any(len(packet) == 46 for packet in packets))

    async def replay():
        for packet in packets:
            a._board.transport.send(b.node.id, 0, packet)
            await asyncio.sleep(0.002)
        a.send(b.node.id, b"done")
        await until(lambda: ("a", b"done") in heard)

    await replay()
    assert heard == [("a", b"once"), ("a", b"done")]
    # As in a crash, nobody is told.
    await b._board.transport.close()
    await cluster.stop(b)
    b = await cluster.start("b")
    heard.clear()
    b.on_datagram(lambda sender, datagram: heard.append((sender.name, datagram)))
    with pytest.raises(StreamError, match="restarted"):
        await stream.receive()
    await ask(a, b)
    await replay()
    assert heard == [("a", b"done")]


@in_cluster
async def test_a_relay_carries_what_it_cannot_read(cluster, monkeypatch):
    # Long enough that no dial is abandoned at the relay's port, which it would then hold for 30 s.
    monkeypatch.setattr(transport, "DIAL_S", 2.5)
    nowhere, address = free_address(), free_address()
    a = await cluster.start("a", advertise=nowhere)
    invite = await a.invite(relay=address)
    with pytest.raises(BatonError, match="invite is for a relay"):
        await cluster.start("relay", invite=invite)
    relay = await cluster.start("relay", invite=invite, listen=address, is_relay=True)
    b = await cluster.add(a, "b", advertise=nowhere, listen=ANY_PORT)
    heard = []
    a.on_datagram(lambda sender, datagram: heard.append(datagram))
    with tapped(relay) as packets:
        assert await ask(b, a, b"secret" * 100) == b"secret" * 100
        b.send(a.node.id, b"secret" * 200)
        await until(lambda: heard and any(1200 <= len(packet) <= 1250 for packet in packets))
    assert not any(b"secret" in packet or b"echo" in packet for packet in packets)
    assert (b.path(a.node.id), b.path(relay.node.id)) == (Route.RELAYED, Route.DIRECT)
    a.revoke("relay")
    assert a.roster.relays == ()
    with pytest.raises(BatonError, match="revoked"):
        await relay.ended()


@in_cluster
async def test_a_relay_that_the_operator_names_is_dialled_and_goes_into_invites(cluster):
    address = (await cluster.start("other")).node.endpoints[0]
    a = await cluster.start("a", relays=(address,))
    assert await a.diagnose() == [f"{address} belongs to another cluster"]
    assert address in Invite.parse(await a.invite()).endpoints
