"""Sends files over a stream, each as its pieces, an empty message and its SHA-256. No name comes from the sender."""

import asyncio
import hashlib
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.mesh.streams import Stream
from baton_agent.models.files import read_chunks, writing_to


async def pieces_of(path: Path) -> AsyncIterator[bytes]:
    chunks = read_chunks(path)
    while piece := await asyncio.to_thread(next, chunks, b""):
        yield piece


async def send_file(stream: Stream, pieces: AsyncIterable[bytes]) -> str:
    """Returns its checksum."""
    digest = hashlib.sha256()
    async for piece in pieces:
        if piece:
            digest.update(piece)
            await stream.send(piece)
    await stream.send(b"")
    await stream.send(digest.digest())
    return digest.hexdigest()


async def receive_file(stream: Stream, path: Path, most_bytes: int) -> str:
    """Returns its checksum, once that is the sender's too."""
    digest = hashlib.sha256()
    with writing_to(path.parent), path.open("xb") as file:
        while piece := await stream.receive():
            if file.tell() + len(piece) > most_bytes:
                raise BatonError(f"{stream.peer.name} sent more of {path.name} than the {most_bytes:,} bytes expected.")
            digest.update(piece)
            await asyncio.to_thread(file.write, piece)
    if await stream.receive() != digest.digest():
        raise BatonError(f"{path.name} did not arrive whole from {stream.peer.name}.")
    return digest.hexdigest()
