"""A node's models, as the rest of the cluster lists, deploys and removes them."""

import asyncio
from typing import Any, Self

from baton_agent.mesh.calls import Call
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.roster import Record
from baton_agent.models.library import Library
from baton_agent.models.record import Base
from baton_agent.models.store import Store, StoredModel
from baton_agent.models.summary import summarise
from baton_agent.node.runtime import has_cuda_torch
from baton_contract.cards import CUDA_TORCH_BYTES
from baton_contract.worker_pb2 import FORMAT_SAFETENSORS, Manifest


class Model(Record):
    """All that is needed to plan a model, wherever its files are."""

    name: str
    digest: str
    content: str
    created: int
    serialised_manifest: bytes
    size_bytes: int = 0  # of all its files
    counts_cuda_torch: bool = False  # whether the node that made the manifest had one
    base: Base | None = None  # an adapter's

    @classmethod
    def of(cls, stored: StoredModel) -> Self:
        return cls(
            name=stored.name,
            digest=stored.digest,
            content=stored.content,
            created=stored.created,
            size_bytes=stored.size_bytes,
            serialised_manifest=stored.manifest.SerializeToString(),
            counts_cuda_torch=has_cuda_torch(),
            base=stored.base,
        )

    def under_cuda_torch(self) -> Self:
        """With the memory that such a build adds to a slice on the CPU. A card's footprint always counts it."""
        manifest = self.manifest
        if self.counts_cuda_torch or manifest.format != FORMAT_SAFETENSORS:
            return self
        manifest.cpu.runtime_bytes += CUDA_TORCH_BYTES
        return self.but(serialised_manifest=manifest.SerializeToString(), counts_cuda_torch=True)

    @property
    def manifest(self) -> Manifest:
        return Manifest.FromString(self.serialised_manifest)


LIST: Call[None, list[dict[str, Any]]] = Call("models/list", None, list[dict[str, Any]])
# By name. It checks the files first, which takes minutes if a large one was touched.
DESCRIBE: Call[str, Model] = Call("models/describe", str, Model)
# A name to delete from the store, and the digests of the copies to delete. The answer is whether it had that name.
DELETE: Call[tuple[str, list[str]], bool] = Call("models/delete", tuple[str, list[str]], bool)


def serve_inventory(mesh: Mesh, store: Store, library: Library) -> None:
    async def list_models(_: None) -> list[dict[str, Any]]:
        return await asyncio.to_thread(summarise, store)

    async def describe(name: str) -> Model:
        return Model.of(await store.get_in_thread(name))

    async def delete(order: tuple[str, list[str]]) -> bool:
        name, digests = order
        for digest in digests:
            await library.discard(digest)
        if held := store.has_any_of(name):
            await asyncio.to_thread(store.remove, name)
        return held

    LIST.serve(mesh, list_models)
    DESCRIBE.serve(mesh, describe)
    DELETE.serve(mesh, delete)
