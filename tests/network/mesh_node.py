"""A bare mesh node for a host of the harness. Each line of input is a JSON call, and each line of output its result."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from baton_agent.mesh.addresses import Address
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.settings import Settings
from baton_agent.mesh.streams import Priority
from tests.agent.mesh.cluster import echo, until


class Remote:
    """Starts a node on a host. Its methods are those of `Calls`."""

    def __init__(self, host, folder, invite=None):
        command = [sys.executable, "-m", __name__, folder, *([invite] if invite else [])]
        self.process = host.start(command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __getattr__(self, method):
        def call(*arguments):
            print(json.dumps([method, *arguments]), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())

        return call


class Calls:
    def __init__(self, mesh):
        self.mesh = mesh
        self.trips_s = []
        mesh.serve("echo", echo)
        mesh.serve("sink", self._sink)
        mesh.on_datagram(self._bounce)

    async def invite(self, relay=None):
        return await self.mesh.invite(relay=relay and Address.parse(relay))

    async def endpoints(self, name):
        return [str(endpoint) for endpoint in self.mesh.roster.named(name).endpoints]

    async def path(self, name):
        return self.mesh.path(await self._id(name))

    async def echoes(self, name, size_bytes):
        message = os.urandom(size_bytes)
        async with self.mesh.open(await self._id(name), "echo") as stream:
            await stream.send(message)
            return await stream.receive() == message

    async def flood(self, name, seconds):
        """Sends in bulk while probing. Gives the megabits that arrived in each second, and the probes' round trips."""
        peer, self.trips_s = await self._id(name), []
        async with self.mesh.open(peer, "sink", Priority.BULK) as stream:
            tasks = [asyncio.create_task(work) for work in (self._pour(stream), self._probe(peer))]
            megabits = [float(await stream.receive()) for _ in range(seconds)]
            for task in tasks:
                task.cancel()
            stream.abort("measured")
        return {"megabits": megabits, "trips_s": self.trips_s}

    async def _id(self, name):
        await until(lambda: self.mesh.roster.named(name))
        return self.mesh.roster.named(name).id

    async def _pour(self, stream):
        while True:
            await stream.send(bytes(8 << 10))

    async def _probe(self, peer):
        while True:
            self.mesh.send(peer, b"?" + str(time.monotonic()).encode())
            await asyncio.sleep(0.1)

    async def _sink(self, stream):
        started_s, size_bytes = time.monotonic(), 0
        async for message in stream:
            size_bytes += len(message)
            if (elapsed_s := time.monotonic() - started_s) >= 1:
                await stream.send(f"{size_bytes * 8e-6 / elapsed_s:.2f}".encode())
                started_s, size_bytes = started_s + elapsed_s, 0

    def _bounce(self, sender, datagram):
        if datagram.startswith(b"?"):
            self.mesh.send(sender.id, datagram[1:])
        else:
            self.trips_s.append(time.monotonic() - float(datagram))


async def main(folder, invite=None):
    async with await Mesh.load(Path(folder), Settings(invite=invite)) as mesh:
        calls = Calls(mesh)
        while line := await asyncio.to_thread(sys.stdin.readline):
            method, *arguments = json.loads(line)
            print(json.dumps(await asyncio.wait_for(getattr(calls, method)(*arguments), 90)), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
