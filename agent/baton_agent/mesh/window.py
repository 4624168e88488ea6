"""How much may be in flight to a peer, and how long to wait for a receipt. Pure.

QUIC below us already backs off on loss, but it fills every queue on the way. So once per round trip the window is set
to what the path delivered in its shortest round trip, plus an allowance: enough to find more room, too little to hold
up a probe.
"""

import math
import statistics
from dataclasses import dataclass, field

FIRST_BYTES = 64 << 10
MOST_BYTES = 5 << 20
# One Zenoh batch holds 65,535 bytes with its headers, and a message that spans two can block its sender.
LARGEST_CHUNK_BYTES = 63 << 10
_SMALLEST_CHUNK_BYTES = 4 << 10
_SHORTEST_ROUND_S = 0.02
_LEAST_QUEUE_S = 0.015
_MOST_QUEUE_S = 0.15


@dataclass(slots=True)
class _Round:
    start_s: float
    delivered_bytes: int = 0
    trips_s: list[float] = field(default_factory=list)
    was_full: bool = False
    was_idle: bool = False


class Window:
    """Shared by all streams of one priority to one peer."""

    def __init__(self, least_bytes: int) -> None:
        self._least_bytes = least_bytes
        self.size_bytes = max(least_bytes, FIRST_BYTES)
        self.flying_bytes = 0
        self._shortest_s = math.inf
        self._mean_s = 0.15
        self._deviation_s = 0.1
        self._receipt_s = -math.inf
        self._round = _Round(0.0)

    @property
    def chunk_bytes(self) -> int:
        return max(_SMALLEST_CHUNK_BYTES, min(self.size_bytes // 8, LARGEST_CHUNK_BYTES))

    @property
    def timeout_s(self) -> float:
        """Generous, since QUIC repairs ordinary loss and a copy would only queue behind the original."""
        return max(0.2, 2 * self._mean_s + 4 * self._deviation_s)

    def has_room(self) -> bool:
        """To be asked only with something to send."""
        full = self.flying_bytes >= self.size_bytes
        self._round.was_full |= full
        return not full

    def take(self, size_bytes: int, now_s: float) -> None:
        self._round.was_idle |= not self.flying_bytes and now_s - self._receipt_s > _SHORTEST_ROUND_S
        self.flying_bytes += size_bytes

    def release(self, size_bytes: int) -> None:
        self.flying_bytes -= size_bytes

    def record(self, size_bytes: int, sent_s: float, now_s: float) -> None:
        """Learns from one receipt."""
        trip_s = now_s - sent_s
        if self._shortest_s == math.inf:
            self._mean_s, self._deviation_s = trip_s, trip_s / 2
        self._deviation_s += (abs(trip_s - self._mean_s) - self._deviation_s) / 4
        self._mean_s += (trip_s - self._mean_s) / 8
        self._shortest_s = min(self._shortest_s, trip_s)
        self._round.trips_s.append(trip_s)
        self._round.delivered_bytes += size_bytes
        self._receipt_s = now_s
        if sent_s >= self._round.start_s and now_s - self._round.start_s >= _SHORTEST_ROUND_S:
            if self._round.was_full and not self._round.was_idle:
                self._resize(self._round.delivered_bytes / (now_s - self._round.start_s))
            self._round = _Round(now_s)

    def forget_path(self) -> None:
        """After an outage, the next path may be nothing like the last."""
        self.size_bytes = max(self._least_bytes, FIRST_BYTES)
        self._shortest_s = math.inf

    def _resize(self, bytes_per_s: float) -> None:
        if self.size_bytes == self._least_bytes:
            # We are queueing as little as we can, so a longer trip means a longer path.
            self._shortest_s = min(self._round.trips_s)
        allowance_s = _LEAST_QUEUE_S + min(self._shortest_s / 2, _MOST_QUEUE_S)
        wanted = bytes_per_s * (self._shortest_s + allowance_s)
        queue_s = statistics.fmean(self._round.trips_s) - self._shortest_s
        if queue_s < allowance_s / 2:
            # The path has more room. The rate is a round old, and following it alone would halve the growth.
            wanted = max(wanted, 1.5 * self.size_bytes)
        gradual = min(max(wanted, 0.75 * self.size_bytes), 2 * self.size_bytes)
        self.size_bytes = max(self._least_bytes, min(int(gradual), MOST_BYTES))
