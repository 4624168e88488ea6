"""Libraries on real meshes. Run as a program, it is one more node: see `main`."""

import asyncio
import sys
from pathlib import Path

from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.roster import Role
from baton_agent.mesh.settings import Settings
from baton_agent.models.library import SERVICE, Library
from baton_agent.models.store import Store
from baton_agent.node.folder import StateFolder
from tests.agent.mesh.cluster import ANY_PORT


class Shelf:
    """One node's store and library. `received` has the size of each message that has come from another's."""

    def __init__(self, mesh, root, slices=None):
        self.mesh, self.id, self.state = mesh, mesh.node.id, StateFolder(root)
        self.store, self.copies = Store(self.state.models), root / "copies"
        self.slices, self.received, self.reports = slices, [], []
        self.restart()

    def restart(self):
        self.library = Library(self.store, self.copies, self._open, lambda peer, digest: self.slices)
        self.mesh.serve(SERVICE, self.library.serve, tuple(Role))

    async def obtain(self, model, layers, *sources, progress=None):
        progress = progress or (lambda *report: self.reports.append(report))
        return await self.library.obtain(model.digest, layers, lambda: [source.id for source in sources], progress)

    def _open(self, *arguments):
        stream = self.mesh.open(*arguments)
        receive = stream.receive

        async def counted():
            message = await receive()
            self.received.append(len(message or b""))
            return message

        stream.receive = counted
        return stream


async def shelves(cluster, names):
    first = await cluster.start(names[0])
    meshes = [first, *[await cluster.add(first, name) for name in names[1:]]]
    while any(len(mesh.roster.nodes) < len(meshes) for mesh in meshes):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return [Shelf(mesh, cluster.root / f"{name}-state") for mesh, name in zip(meshes, names, strict=True)]


async def another_process(root, invite, digest, layer_count):
    arguments = ["-m", __name__, root, invite, digest, layer_count]
    return await asyncio.create_subprocess_exec(
        sys.executable, *map(str, arguments), stdout=asyncio.subprocess.PIPE, cwd=Path(__file__).parents[3]
    )


async def main(root, invite, digest, layer_count):
    """Joins, copies a whole model from the coordinator, and prints the bytes done as it goes."""
    mesh = await Mesh.load(Path(root, "mesh"), Settings(name="other", listen=ANY_PORT, invite=invite, relays=()))
    async with mesh:
        await Shelf(mesh, Path(root)).library.obtain(
            digest, range(int(layer_count)), lambda: [mesh.roster.coordinator], lambda done, _: print(done, flush=True)
        )
        print("done", flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
