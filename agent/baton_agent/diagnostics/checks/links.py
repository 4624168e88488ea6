"""Measures the link from one node to another, and judges it."""

import asyncio
import os
import statistics
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from baton_agent.diagnostics.checks.outcome import Level, Outcome
from baton_agent.errors import BatonError
from baton_agent.mesh.authority import CLOCK_TOLERANCE_S
from baton_agent.mesh.calls import WORKING_NODES
from baton_agent.mesh.mesh import Mesh, Route
from baton_agent.mesh.roster import Node
from baton_agent.mesh.streams import Priority, Stream
from baton_agent.waiting import race

_ECHO = "doctor/echo"
_RECEIPT = struct.Struct("!dI")  # the receiver's clock, and the CRC-32 of the message
# Enough that the median outvotes a few lost packets, each of which costs a long link seconds.
_PINGS = 9
_PINGING_S = 10.0
_BLOCK_BYTES = 64 << 10
_MOST_BLOCKS = 256
# A long link takes several round trips to reach its speed.
_SENDING_S, _SENDING_ROUND_TRIPS, _LONGEST_SENDING_S = 0.5, 20, 5.0

_SLOW_ROUND_TRIP_S = 0.3
_HELD_ROUND_TRIP_S = 2.0
_SLOW_BYTES_PER_S = 1.25e6
_NOTABLE_OFFSET_S = 2.0


@dataclass(frozen=True)
class Reading:
    """As far as the measuring got."""

    path: Route
    round_trip_s: float | None = None  # the median
    clock_ahead_s: float | None = None  # the receiver's, to within half a round trip
    bytes_per_s: float | None = None
    failure: str | None = None


class Gauge:
    """This node's end of every link."""

    def __init__(self, mesh: Mesh, clock: Callable[[], float], patience_s: float) -> None:
        self._mesh = mesh
        self._clock = clock
        self._patience_s = patience_s
        # Each answer is due within the patience, and each half of the work stops after the answer that overruns it.
        self.longest_s = _PINGING_S + _LONGEST_SENDING_S + 2 * patience_s
        mesh.serve(_ECHO, self._echo, WORKING_NODES)

    async def measure(self, peer: str) -> Reading:
        reading = Reading(self._mesh.path(peer))
        try:
            round_trip_s, ahead_s = await self._ping(peer)
            reading = Reading(self._mesh.path(peer), round_trip_s, ahead_s)
            sending_s = min(max(_SENDING_S, _SENDING_ROUND_TRIPS * round_trip_s), _LONGEST_SENDING_S)
            return replace(reading, bytes_per_s=await self._pour(peer, sending_s))
        except TimeoutError:
            return replace(reading, failure=f"nothing came back for {self._patience_s:g} s")
        except BatonError as error:
            return replace(reading, failure=str(error).rstrip("."))

    async def _echo(self, stream: Stream) -> None:
        async for message in stream:
            await stream.send(_RECEIPT.pack(self._clock(), zlib.crc32(message)))

    async def _receipt(self, stream: Stream, message: bytes) -> float:
        """The receiver's clock."""
        async with asyncio.timeout(self._patience_s):
            receipt = await stream.receive() or b""
        if len(receipt) != _RECEIPT.size or _RECEIPT.unpack(receipt)[1] != zlib.crc32(message):
            raise BatonError("what arrived was not what was sent")
        return float(_RECEIPT.unpack(receipt)[0])

    async def _ping(self, peer: str) -> tuple[float, float]:
        """The clocks are compared in the quickest round trip, which leaves the least doubt."""
        samples: list[tuple[float, float]] = []
        stream, until_s = self._mesh.open(peer, _ECHO, Priority.INTERACTIVE), time.monotonic() + _PINGING_S
        try:
            while len(samples) < _PINGS and time.monotonic() < until_s:
                sent_s = time.monotonic()
                await stream.send(b"ping")
                theirs_s = await self._receipt(stream, b"ping")
                round_trip_s = time.monotonic() - sent_s
                samples.append((round_trip_s, theirs_s - (self._clock() - round_trip_s / 2)))
        finally:
            stream.abort("the check is over")
        return statistics.median(round_trip_s for round_trip_s, _ in samples), min(samples)[1]

    async def _pour(self, peer: str, sending_s: float) -> float:
        """At the priority of files, so that answers in progress go first."""
        stream, block, began_s = self._mesh.open(peer, _ECHO, Priority.BULK), os.urandom(_BLOCK_BYTES), time.monotonic()

        async def send() -> float:
            for _ in range(_MOST_BLOCKS):
                await stream.send(block)
            return await asyncio.Future[float]()

        async def count() -> float:
            arrivals_s = [began_s]
            while len(arrivals_s) <= _MOST_BLOCKS and arrivals_s[-1] < began_s + sending_s:
                await self._receipt(stream, block)
                arrivals_s.append(time.monotonic())
            return (len(arrivals_s) - 1) * _BLOCK_BYTES / (arrivals_s[-1] - began_s)

        try:
            return await race(send(), count())
        finally:
            stream.abort("the check is over")


def rounds[T](nodes: Sequence[T]) -> Iterator[list[tuple[T, T]]]:
    """Every ordered pair once. In a round each node sends to one other and receives from one other."""
    for step in range(1, len(nodes)):
        yield [(node, nodes[(index + step) % len(nodes)]) for index, node in enumerate(nodes)]


def firewall_remedy(node: Node) -> str:
    return (
        f"Let UDP through to {', '.join(map(str, node.endpoints)) or node.name}. If neither side can be dialled, "
        "add a relay with `baton invite --relay HOST:PORT`."
    )


def judge(sender: Node, receiver: Node, reading: Reading) -> Outcome:
    measured = {
        "path": reading.path.value,
        "round_trip_s": reading.round_trip_s,
        "bytes_per_s": reading.bytes_per_s and round(reading.bytes_per_s),
        "clock_ahead_s": reading.clock_ahead_s,
    }
    figures = {name: value for name, value in measured.items() if value is not None}
    return Outcome("link", (sender.name, receiver.name), *_verdict(sender, receiver, reading), figures)


def _verdict(sender: Node, receiver: Node, reading: Reading) -> tuple[Level, str, str | None]:
    link = f"from {sender.name} to {receiver.name}"
    between = "the relay and its links" if reading.path is Route.RELAYED else "the network between them"
    if reading.round_trip_s is None or reading.clock_ahead_s is None:
        if reading.path is Route.NONE:
            return Level.FAULT, f"There is no path {link}: {reading.failure}.", firewall_remedy(receiver)
        cause = f"The {reading.path} path {link} is open, but carries nothing: {reading.failure}."
        return Level.FAULT, cause, f"Check {between}, and that {receiver.name}'s process is not suspended."
    if reading.bytes_per_s is None:
        cause = f"Small messages pass {link}, but large ones do not: {reading.failure}."
        return Level.FAULT, cause, f"Check {between} for heavy loss, and any tunnel or VPN for too small an MTU."

    round_trip, speed = f"{1000 * reading.round_trip_s:,.1f} ms", f"{reading.bytes_per_s * 8e-6:,.1f} Mbit/s"
    if reading.round_trip_s > _HELD_ROUND_TRIP_S:
        cause = f"Messages {link} are held up: a round trip takes {round_trip}, so nodes take each other for dead."
        return Level.FAULT, cause, f"Check {between} for overload, and both hosts for swapping."
    if abs(reading.clock_ahead_s) > _NOTABLE_OFFSET_S + reading.round_trip_s / 2:
        gap = f"{abs(reading.clock_ahead_s):,.0f} s {'ahead of' if reading.clock_ahead_s > 0 else 'behind'}"
        is_far = abs(reading.clock_ahead_s) > CLOCK_TOLERANCE_S
        effect = "clients may reject the API's certificate" if is_far else "times in their logs disagree"
        cause = f"The clock of {receiver.name} is {gap} that of {sender.name}, so {effect}."
        return Level.FAULT if is_far else Level.WARNING, cause, "Set the wrong one, and keep both right with chrony."
    measured = f"{reading.path.capitalize()}, {round_trip}, {speed}, clock {reading.clock_ahead_s:+z.3f} s."
    costs = [" Each token pays half of that round trip."] * (reading.round_trip_s > _SLOW_ROUND_TRIP_S)
    costs += [" Prompts and copies of models are slow at that rate."] * (reading.bytes_per_s < _SLOW_BYTES_PER_S)
    if costs:
        remedy = f"Check {between} for loss, or keep a model's slices on nodes that are near each other."
        return Level.WARNING, "".join([measured, *costs]), remedy
    return Level.OK, measured, None
