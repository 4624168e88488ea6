"""The time between a node's being told to stop and its stopping, in which its clients and its peers turn away."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Sequence

from baton_agent.api.recovery import Router
from baton_agent.coordinator.health import can_do_without
from baton_agent.coordinator.listings import Placement
from baton_agent.mesh.roster import Role
from baton_agent.node.entries import Entries
from baton_agent.node.ring import Ring
from baton_agent.node.slices import Slices

log = logging.getLogger(__name__)

# The least for a load balancer to notice. HAProxy's defaults take 6 s.
NOTICE_S = 10.0
# For the answers that other members took, which can go on elsewhere, and for requests that wait for a pipeline.
HANDOVER_S = 20.0
# For the answers that this node took, which end with it. The service's TimeoutStopSec is longer.
LONGEST_S = 900.0
# Two checks of /health within this time are taken for a load balancer's.
_WATCHED_S = 70.0
# A balancer may let this many checks fail before it turns away.
_FAILED_CHECKS = 3
_POLL_S = 0.2
_PULSE_S = 2.0


def notice_s(checks_s: Sequence[float], now_s: float) -> float:
    """How long whatever last asked for /health at these times needs to turn away. With no balancer, nothing."""
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(checks_s)]
    is_regular = len(gaps_s) >= _FAILED_CHECKS and max(gaps_s) < min(1.25 * min(gaps_s), _WATCHED_S)
    if is_regular and now_s < checks_s[-1] + 2 * max(gaps_s):
        return max(NOTICE_S, (_FAILED_CHECKS + 0.5) * max(gaps_s))
    return NOTICE_S if gaps_s and now_s < checks_s[-2] + _WATCHED_S else 0.0


class Drain:
    def __init__(self, router: Router, entries: Entries, ring: Ring, slices: Slices) -> None:
        self.router = router
        self._cluster, self._entries, self._ring, self._slices = router.cluster, entries, ring, slices
        self._checks_s = deque[float](maxlen=_FAILED_CHECKS + 1)
        entries.turns_away = self._has_stand_in

    @property
    def has_begun(self) -> bool:
        return self._ring.is_stopping

    def note_health_check(self) -> None:
        self._checks_s.append(time.monotonic())

    async def run(self) -> None:
        """Returns when stopping would fail no request, or when they have had their time."""
        self._ring.is_stopping = True
        self._cluster.changes.notify()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_S):
                if self._has_company() and (pause_s := notice_s(self._checks_s, time.monotonic())):
                    log.info("/health now answers 503. New requests are taken for %.0f s more.", pause_s)
                    await asyncio.sleep(pause_s)
                self.router.draining = True
                self._cluster.changes.notify()
                await self._finish()

    async def _finish(self) -> None:
        began_s = worked_s = time.monotonic()
        earlier = set(self.router.tries)
        while True:
            now_s = time.monotonic()
            # A try that lasts is being worked on. One at a ring that is down ends at once.
            # If no request wants a pipeline, they are being uploaded, or their documents read.
            if earlier & self.router.tries or self.router.in_flight == self.router.taken:
                worked_s = now_s
            earlier = set(self.router.tries)
            has_own = self.router.in_flight and now_s < worked_s + HANDOVER_S
            if not has_own and not (now_s < began_s + HANDOVER_S and await self._is_computing()):
                return
            await asyncio.sleep(_POLL_S)

    def _has_company(self) -> bool:
        """Whether a balancer could send this node's requests to another."""
        members = {node.id for node in self._cluster.nodes if node.role is Role.MEMBER}
        return self._cluster.id in members and len(members.intersection(self._cluster.present())) > 1

    def _has_stand_in(self, placement: Placement) -> bool:
        """Whether another replica can take its new requests, which would only hold up the stop of one of its nodes."""
        if not (stopping := self._entries.pipelines[placement.id].stopping):
            return False
        return can_do_without(stopping, self.router.listings.replicas(placement.cargo.deployment), self._cluster)

    async def _is_computing(self) -> bool:
        """A worker whose ring has broken still holds its sequences, but none of them can finish."""
        workers = [part.worker for part in self._slices.live() if part.worker and part.is_linked]
        return any(pulse and pulse.sequences for pulse in await asyncio.gather(*(w.pulse(_PULSE_S) for w in workers)))
