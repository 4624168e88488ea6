"""Fills a copy from this node's own disk: from a damaged store, or from a copy that an upgrade has left behind."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence

from google.protobuf.message import DecodeError

from baton_agent.models.copies import Copies, Copy
from baton_agent.models.files import read_range
from baton_agent.models.stored import Stored
from baton_contract import HOLES_FILE
from baton_contract.worker_pb2 import Part


async def salvage(
    copies: Copies, copy: Copy, missing: Collection[int], kin: Sequence[Stored | Copy]
) -> AsyncIterator[int]:
    """Gives each piece's number once it is written. Its checksum alone decides whether the bytes are the same.

    `kin` have the same digest. Any other copy may be the same files, cut into other pieces.
    """
    left = set(missing)
    for own in kin:
        await asyncio.to_thread(copy.prepare, left)
        for number in sorted(left & await asyncio.to_thread(own.held)):
            if await asyncio.to_thread(_take_over, own, copy, number):
                left.remove(number)
                yield number
    for donor in (await asyncio.to_thread(copies.all)).values():
        if donor is copy or donor.contents.sizes != copy.contents.sizes:
            continue
        if numbers := await asyncio.to_thread(_outside_holes, donor, copy, left):
            await asyncio.to_thread(copy.prepare, numbers)
        for number in numbers:
            if not await asyncio.to_thread(_take_over, donor, copy, number):
                break  # it is probably another model of the same shape
            left.remove(number)
            yield number


def _outside_holes(donor: Copy, copy: Copy, numbers: Collection[int]) -> list[int]:
    try:
        extents = Part.FromString((donor.files / HOLES_FILE).read_bytes()).extents
    except (OSError, DecodeError):
        return []
    holes = [(each.file, each.start, each.end) for each in extents]
    pieces = {number: copy.contents.pieces[number] for number in sorted(numbers)}
    return [
        number
        for number, piece in pieces.items()
        if not any(file == piece.file and start < piece.end and piece.start < end for file, start, end in holes)
    ]


def _take_over(donor: Stored | Copy, copy: Copy, number: int) -> bool:
    piece = copy.contents.pieces[number]
    content = read_range(donor.files / piece.file, piece.start, piece.end)
    return content is not None and copy.write(number, content)
