"""What a node and a collector say to each other, whether on the mesh or over HTTP.

A node greets, and is told the marks of what the collector holds. It then sends all that follows, in order. After any
failure it greets again. So neither side keeps an account beside the records themselves, and each record arrives once.
"""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from baton_agent.diagnostics.keeper import Keeper
from baton_agent.diagnostics.pages import PAGE_BYTES, batches
from baton_agent.diagnostics.query import Marks, Query, advance, place
from baton_agent.diagnostics.store import LONGEST_LINE_BYTES, Store, admitted
from baton_agent.errors import BatonError

GREETING = b"\n"
LARGEST_BATCH_BYTES = PAGE_BYTES + LONGEST_LINE_BYTES
LINGER_S = 0.05  # between batches, so that a burst of events is one
PATIENCE_S = 20.0  # for a receipt
RETRY_S = 1.0
# What a collector takes from one connection. Each line is parsed, by a process that may also be carrying frames.
_BYTES_PER_S = 2e6


@dataclass(frozen=True)
class Receipt:
    received_s: float  # by the collector's clock
    answered_s: float
    marks: Marks = field(default_factory=dict)  # only for a greeting


RECEIPT = TypeAdapter(Receipt)


@dataclass(frozen=True)
class ClockSample:
    reference: str
    ahead_s: float  # this node's clock less the reference's
    round_trip_s: float  # below zero only if a clock stepped meanwhile

    @staticmethod
    def of(reference: str, sent_s: float, receipt: Receipt, now_s: float) -> "ClockSample":
        """As NTP reckons it: the time that the collector took is no part of the round trip."""
        out_s, back_s = receipt.received_s - sent_s, now_s - receipt.answered_s
        return ClockSample(reference, (back_s - out_s) / 2, out_s + back_s)


def unsent(keeper: Keeper, marks: Marks) -> Iterator[bytes]:
    """Batches of what follows `marks`, which are moved past each."""
    for batch in batches(line for line in keeper.read(marks, Query())[1] if len(line) <= LONGEST_LINE_BYTES):
        for found in filter(None, map(place, batch.splitlines())):
            advance(marks, *found)
        yield batch


class Intake:
    """A collector's side. Its one thread is its own, so that a disk that hangs holds up nothing else."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._thread = ThreadPoolExecutor(1, "collector")

    async def take(self, batch: bytes, node: str, name: str | None = None) -> bytes:
        """The receipt, for a sender that has proved to be `node`."""
        received_s = time.time()
        if len(batch) > LARGEST_BATCH_BYTES:
            raise BatonError(f"A batch of events may hold {LARGEST_BATCH_BYTES:,} bytes.")
        try:
            marks = await asyncio.get_running_loop().run_in_executor(self._thread, self._store, batch, node, name)
        except OSError as error:
            raise BatonError(f"The collector cannot store events: {error.strerror}.") from error
        await asyncio.sleep(len(batch) / _BYTES_PER_S)
        return RECEIPT.dump_json(Receipt(received_s, time.time(), marks))

    def _store(self, batch: bytes, node: str, name: str | None) -> Marks:
        if batch == GREETING:
            return self.store.marks(node)
        if lines := admitted(batch, node, name):
            self.store.append(node, lines)
        return {}
