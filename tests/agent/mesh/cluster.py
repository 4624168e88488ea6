"""Real nodes on loopback, in one event loop."""

import asyncio
import contextlib
import functools
import inspect
import time

import pytest

from baton_agent.mesh.addresses import Address, bindable
from baton_agent.mesh.channel import SEALED, SENDER
from baton_agent.mesh.keys import KEY_BYTES, node_id
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.roster import Role
from baton_agent.mesh.settings import Settings

ANY_PORT = Address("127.0.0.1", 0)


class Clock:
    def __init__(self, ahead_s=0):
        self.ahead_s = ahead_s

    def __call__(self):
        return time.time() + self.ahead_s


class Cluster:
    def __init__(self, root):
        self.root = root
        self._running = []

    async def start(self, folder, clock=time.time, **settings):
        """Starts a node, which serves `echo` to everyone. Unless told otherwise, it is named after its folder."""
        defaults = {"name": folder, "listen": None if (self.root / folder).exists() else ANY_PORT, "relays": ()}
        mesh = await Mesh.load(self.root / folder, Settings(**defaults | settings), clock)
        mesh.serve("echo", echo, tuple(Role))
        self._running.append(await mesh.__aenter__())
        return mesh

    async def add(self, coordinator, folder, role=Role.MEMBER, **settings):
        return await self.start(folder, invite=await coordinator.invite(role), **settings)

    async def pair(self):
        a = await self.start("a")
        return a, await self.add(a, "b")

    async def stop(self, mesh):
        self._running.remove(mesh)
        await mesh.__aexit__()

    async def close(self):
        await asyncio.gather(*map(self.stop, list(self._running)))


def in_cluster(test):
    """Runs an async test whose first argument is a `Cluster`. An exception in a callback of the loop fails it."""

    @functools.wraps(test)
    def run(tmp_path, **arguments):
        async def main():
            stray = []
            asyncio.get_running_loop().set_exception_handler(lambda _, context: stray.append(context))
            cluster = Cluster(tmp_path)
            try:
                async with asyncio.timeout(60):
                    await test(cluster, **arguments)
            finally:
                await cluster.close()
            assert not stray

        asyncio.run(main())

    first, *rest = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="tmp_path"), *rest])
    return run


def free_address():
    return bindable(ANY_PORT)


async def echo(stream):
    async for message in stream:
        await stream.send(message)


async def ask(mesh, peer, message=b"hello", service="echo"):
    async with mesh.open(peer.node.id, service) as stream:
        await stream.send(message)
        return await stream.receive()


async def until(condition):
    """The limit only turns a hang into a failure."""
    async with asyncio.timeout(90):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@contextlib.contextmanager
def parted(side, other_side):
    """No node of either side gets a packet from one of the other."""
    with pytest.MonkeyPatch.context() as patch:
        for meshes, strangers in ((side, other_side), (other_side, side)):
            lost = {mesh.node.id for mesh in strangers}
            for mesh in meshes:
                patch.setattr(mesh._board.transport, "_on_packet", functools.partial(_unless_from, lost, mesh))
        yield


def _unless_from(lost, mesh, packet):
    sender = packet[SENDER].hex() if packet.startswith(SEALED) else node_id(packet[1 : 1 + KEY_BYTES])
    if sender not in lost:
        mesh._board._receive(packet)


@contextlib.contextmanager
def tapped(mesh):
    """Collects every packet that reaches a node, as anyone on the path could."""
    packets = []
    session = mesh._board.transport._session
    with session.declare_subscriber("baton/**", lambda sample: packets.append(sample.payload.to_bytes())):
        yield packets
