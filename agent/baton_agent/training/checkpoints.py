"""Moves a checkpoint's files between the coordinator and the workers of a ring."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal

from baton_agent.coordinator.listings import Placement
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.roster import Record
from baton_agent.mesh.streams import Priority, Stream
from baton_agent.models.files import SPARE_DISK_BYTES, writing_to
from baton_agent.node.folder import PRIVATE, StateFolder
from baton_agent.node.ring import Seat
from baton_agent.node.worker import Worker, WorkerEnded
from baton_agent.sizes import format_bytes
from baton_agent.training.record import JobError
from baton_agent.training.scratch import scratch, sweep
from baton_agent.training.transfer import pieces_of, receive_file, send_file
from baton_agent.waiting import race, together
from baton_contract import worker_pb2
from baton_contract.training import checkpoint_files

SERVICE = "training/checkpoint"
_DONE = b"done"
# A weight and the optimiser's two moments, in float32.
_BYTES_PER_VALUE = 12
_HEADER_BYTES = 1 << 20


class _Errand(Record):
    """The node first answers with why its disk has no room, or with an empty message."""

    act: Literal["save", "restore", "reset"] = "save"
    seat: Seat
    files: dict[str, int]  # the most bytes of each
    disk_bytes: int  # that a checkpoint takes on that node, for all of its slices


def file_bytes(manifest: worker_pb2.Manifest, rank: int) -> dict[str, int]:
    """The most that each of a checkpoint's files takes."""
    sizes = manifest.training
    values = [rank * each for each in sizes.layer_values_per_rank] if rank else list(sizes.layer_values)
    if not rank:
        values[0] += sizes.embedding_values
        values[-1] += sizes.head_values
    names = checkpoint_files(range(len(values)), len(values))
    return {name: _BYTES_PER_VALUE * count + _HEADER_BYTES for name, count in zip(names, values, strict=True)}


def require_disk(state: StateFolder, node: str, needed_bytes: int, purpose: str) -> None:
    with writing_to(state.training):
        state.training.mkdir(PRIVATE, exist_ok=True)
    if (free_bytes := shutil.disk_usage(state.training).free) < needed_bytes + SPARE_DISK_BYTES:
        raise JobError(
            "disk_full",
            f"{node} needs {format_bytes(needed_bytes + SPARE_DISK_BYTES, round_up=True)} in {state.training} for "
            f"{purpose}, and has {format_bytes(free_bytes)} free. Free some space, or train with a lower --rank.",
        )


class Mover:
    """The coordinator's side, for one epoch of a ring."""

    def __init__(self, mesh: Mesh, placement: Placement, seats: Iterable[Seat], sizes: Mapping[str, int]) -> None:
        self._mesh = mesh
        self._errands: list[tuple[str, _Errand]] = []
        for part, seat in zip(placement.plan.slices, seats, strict=True):
            files = {name: sizes[name] for name in checkpoint_files(part.layers, len(sizes))}
            held = [name for each in placement.plan.on(part.node) for name in checkpoint_files(each.layers, len(sizes))]
            arriving = list(sizes) if part.node == mesh.node.id else []
            disk_bytes = sum(sizes[name] for name in held + arriving)
            self._errands.append((part.node, _Errand(seat=seat, files=files, disk_bytes=disk_bytes)))

    async def save(self, folder: Path) -> dict[str, str]:
        """Fills an empty folder with every slice's files, and returns their checksums."""
        checksums = {}

        async def fetch(node: str, errand: _Errand) -> None:
            async with self._sent(node, errand) as stream:
                for name, most_bytes in errand.files.items():
                    checksums[name] = await receive_file(stream, folder / name, most_bytes)

        await together(fetch(node, errand) for node, errand in self._errands)
        return checksums

    async def restore(self, folder: Path | None, checksums: Mapping[str, str]) -> None:
        """With no folder, every slice returns to its first weights."""

        async def give(node: str, errand: _Errand) -> None:
            async with self._sent(node, errand.but(act="restore" if folder else "reset")) as stream:
                for path in [folder / name for name in errand.files] if folder else []:
                    require_intact(path, path.is_file() and await send_file(stream, pieces_of(path)), checksums)
                stream.end()
                if await stream.receive() != _DONE:
                    raise BatonError(f"{stream.peer.name} did not restore its slice.")

        await together(give(node, errand) for node, errand in self._errands)

    @contextlib.asynccontextmanager
    async def _sent(self, node: str, errand: _Errand) -> AsyncIterator[Stream]:
        async with self._mesh.open(node, SERVICE, Priority.BULK) as stream:
            await stream.send(errand.encode())
            if shortage := await stream.receive():
                raise JobError("disk_full", shortage.decode(errors="replace"))
            yield stream


def require_intact(path: Path, checksum: object, checksums: Mapping[str, str]) -> None:
    if checksum != checksums[path.name]:
        message = f"The checkpoint is damaged: {path} has changed or gone. Check that disk, and start the job anew."
        raise JobError("damaged", message, final=True)


class SliceKeeper:
    """Any node's side. `worker_at` gives the very worker of a seat's epoch, so a restarted one is never saved."""

    def __init__(self, cluster: Cluster, state: StateFolder, worker_at: Callable[[Seat], Worker]) -> None:
        self._cluster, self._state, self._worker_at = cluster, state, worker_at
        self._latest: dict[int, asyncio.Task[None]] = {}  # by the slice's place in the ring
        sweep(state.training)
        cluster.mesh.serve(SERVICE, self._serve)

    async def _serve(self, stream: Stream) -> None:
        if stream.peer.id != self._cluster.coordinator:
            raise BatonError("Only the coordinator moves checkpoints.")
        errand = _Errand.model_validate_json(await stream.receive() or b"")
        index = errand.seat.index
        task = self._latest[index] = asyncio.create_task(self._carry_out(stream, errand, self._latest.get(index)))
        await race(task, stream.broken())

    async def _carry_out(self, stream: Stream, errand: _Errand, earlier: asyncio.Task[None] | None) -> None:
        # The coordinator has given that one up. If it went on, it could set a slice back in the middle of later steps.
        if earlier:
            earlier.cancel()
            await asyncio.wait([earlier])
        worker, state = self._worker_at(errand.seat), self._state
        try:
            require_disk(state, self._cluster.mesh.node.name, errand.disk_bytes, "its part of a checkpoint")
        except BatonError as shortage:
            await stream.send(str(shortage).encode(errors="replace"))
            return
        await stream.send(b"")
        with writing_to(state.training), scratch(state.training) as folder:
            paths = {folder / Path(name).name: most_bytes for name, most_bytes in errand.files.items()}
            try:
                if errand.act == "save":
                    await worker.ask("save a checkpoint", worker.stub.Save(worker_pb2.Checkpoint(path=str(folder))))
                    for file in paths:
                        await send_file(stream, pieces_of(file))
                else:
                    for file in () if errand.act == "reset" else paths:
                        await receive_file(stream, file, paths[file])
                    # The coordinator ends its side only if what it read from its disk was what it had written.
                    await stream.receive()
                    request = worker_pb2.Checkpoint(path="" if errand.act == "reset" else str(folder))
                    await worker.ask("restore a checkpoint", worker.stub.Restore(request))
                    await stream.send(_DONE)
            except WorkerEnded as ending:
                raise BatonError(str(ending)) from None
