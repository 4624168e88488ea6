"""Puts every byte of a model together from the nodes' stores and copies, so that it can enter a store again."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.models.catalogue import Contents, layers_in_words
from baton_agent.models.copies import Copies, Copy
from baton_agent.models.fetching import Fetch, Peers
from baton_agent.models.stored import Stored
from baton_agent.models.transfer import Offer, PeerFailure, Request
from baton_agent.sizes import format_bytes

_ELSEWHERE = "Bring back a node that has it, or import the model from its files."


async def gather(
    digest: str, copies: Copies, own: Sequence[Stored | Copy], peers: Peers, progress: Callable[[int, int], None]
) -> Path:
    """Fills a copy in `copies`, which nothing else may use. It writes nothing unless every piece is on offer."""
    offers: dict[str, Offer] = {}
    failures: list[str] = []

    async def ask(peer: str) -> None:
        try:
            async with peers.ask(peer, Request(wants="offer", digest=digest)) as reply:
                offers[peer] = await reply.offer()
        except PeerFailure as failure:
            failures.append(f"{str(failure).rstrip('.')}. ")

    await asyncio.gather(*map(ask, peers.alive()))
    contents = own[0].contents if own else None
    for peer in (peer for peer, offer in offers.items() if offer.runs):
        contents = contents or await peers.catalogue(peer, digest)
    if contents is None:
        raise BatonError(f"No node that is up holds any of the model. {''.join(failures)}{_ELSEWHERE}")

    unheld = contents.needed(None)
    for source in (*own, await asyncio.to_thread(copies.begin, contents)):
        unheld -= await asyncio.to_thread(source.held)
    for offer in offers.values():
        unheld -= offer.among(unheld)
    if unheld:
        raise BatonError(f"No node that is up holds {_in_words(contents, unheld)}. {''.join(failures)}{_ELSEWHERE}")

    fetch = Fetch(copies, digest, range(contents.layer_count), peers, set(), progress, is_whole=True)
    fetch.kin = own
    with contextlib.closing(fetch):
        return await fetch.without_waiting()


def _in_words(contents: Contents, numbers: set[int]) -> str:
    if layers := contents.lacking(numbers):
        return f"{layers_in_words(layers)} of the model"
    files = ", ".join(sorted({contents.pieces[number].file for number in numbers}))
    return f"{format_bytes(contents.size_bytes(numbers))} of {files} that no slice reads, and that only a store keeps"
