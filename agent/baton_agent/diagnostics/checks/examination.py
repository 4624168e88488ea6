"""A running node's side of `baton doctor`: the other hosts, then every link, then a ring of stubs across them all."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from baton_agent.diagnostics.checks import links
from baton_agent.diagnostics.checks.host import check_host
from baton_agent.diagnostics.checks.links import Gauge, Reading
from baton_agent.diagnostics.checks.outcome import PATIENCE_S, Level, Outcome
from baton_agent.diagnostics.checks.pipeline import check_ring
from baton_agent.diagnostics.checks.stubs import Stubs
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.membership.effects import State
from baton_agent.mesh.calls import Call
from baton_agent.mesh.mesh import Route
from baton_agent.mesh.roster import Node, Role
from baton_agent.mesh.streams import StreamError
from baton_agent.node.folder import StateFolder

_HOST: Call[None, list[Outcome]] = Call("doctor/host", None, list[Outcome])
# The question is the id of the link's other end.
_MEASURE: Call[str, Reading] = Call("doctor/measure", str, Reading)


class Doctor:
    """Every node has one, to answer the member that examines the cluster."""

    def __init__(
        self,
        cluster: Cluster,
        state: StateFolder,
        program: Sequence[str],
        clock: Callable[[], float] = time.time,
        patience_s: float = PATIENCE_S,
    ) -> None:
        self._cluster = cluster
        self._mesh = mesh = cluster.mesh
        self._state = state
        self._patience_s = patience_s
        self._gauge = Gauge(mesh, clock, patience_s)
        self._stubs = Stubs(mesh, state, program)
        self._examining = asyncio.Lock()  # two at once would measure each other
        _HOST.serve(mesh, self._check_host)
        _MEASURE.serve(mesh, self._gauge.measure)

    async def report(self) -> AsyncGenerator[dict[str, Any]]:
        """`examine`, as JSON."""
        async with self._examining:
            async for outcome in self.examine():
                yield asdict(outcome)

    async def examine(self) -> AsyncGenerator[Outcome]:
        """Each outcome as soon as it is known. No wait is without a limit."""
        own = self._mesh.node
        others = [node for node in self._cluster.nodes if node.id != own.id]
        ring, silent = [own], []
        for node, answer in zip([own, *others], await asyncio.gather(*map(self._ask, [own, *others])), strict=True):
            if isinstance(answer, str):
                silent.append((node, answer))
                continue
            ring += [node] * (node is not own)
            for outcome in answer:
                yield outcome
        for outcome in await self._explain(silent):
            yield outcome
        readings: dict[tuple[str, str], Reading] = {}
        for pairs in links.rounds(ring):
            for pair, reading in zip(pairs, await asyncio.gather(*map(self._measure, pairs)), strict=True):
                readings[pair[0].id, pair[1].id] = reading
                yield links.judge(*pair, reading)
        hops = zip(ring, [*ring[1:], own], strict=True)
        speeds = [readings[one.id, other.id].bytes_per_s for one, other in hops if one is not other]
        yield await check_ring(self._stubs, ring, min(filter(None, speeds), default=None), self._patience_s)

    async def _check_host(self, question: None) -> list[Outcome]:
        name = self._mesh.node.name
        remedy = "The node keeps trying by itself. `baton events` shows when this began."
        problems = [Outcome("mesh", (name,), Level.WARNING, words, remedy) for words in self._mesh.problems()]
        return [*await asyncio.to_thread(check_host, name, self._state), *problems]

    async def _ask(self, node: Node) -> list[Outcome] | str:
        """What a node finds on its host, or else why it has not said."""
        if absence := self._cluster.absence(node.id):
            return absence
        try:
            async with asyncio.timeout(self._patience_s):
                found = await _HOST.ask(self._mesh, node.id, None)
        except TimeoutError:
            if node.id != self._cluster.id:
                return f"{node.name} did not answer within {self._patience_s:g} s"
            cause = f"The checks of {node.name} took over {self._patience_s:g} s: a disk or a card's driver is stuck."
            found = [Outcome("node", (), Level.FAULT, cause, "Check `dmesg` and nvidia-smi.")]
        except StreamError as error:
            return self._cluster.absence(node.id) or f"{node.name} did not answer ({error.reason})"
        except (BatonError, ValueError) as error:
            return f"{node.name} could not be checked ({str(error).rstrip('.')})"
        return [replace(outcome, nodes=(node.name,)) for outcome in found]  # a node speaks only for itself

    async def _explain(self, silent: Sequence[tuple[Node, str]]) -> list[Outcome]:
        """Dials the nodes that were silent, and the relays that are out of reach, to tell why."""
        relays = [node for node in self._mesh.roster.nodes if node.role is Role.RELAY]
        lost = [(node, f"{node.name} is out of reach") for node in relays if self._mesh.path(node.id) is Route.NONE]
        outcomes = [Outcome("relay", (r.name,), Level.OK, "It is connected.") for r in relays if r not in dict(lost)]
        knocks: list[str] | None = None
        for node, clause in [*silent, *lost]:
            check = "relay" if node.role is Role.RELAY else "node"
            if check == "node" and self._cluster.membership.member(node.id).state is State.LEFT:
                remedy = f"Start it again, or run `baton revoke {node.name}` if it is gone for good."
                outcomes.append(Outcome(check, (node.name,), Level.WARNING, f"{clause}: it was stopped.", remedy))
                continue
            knocks = await self._mesh.diagnose() if knocks is None else knocks
            its = [words for words in knocks if words.startswith(tuple(f"{end} " for end in node.endpoints))]
            remedy = f"Check that Baton runs there, and is not suspended. {links.firewall_remedy(node)}"
            if any(words.endswith("does not resolve") for words in its):
                remedy = "Add that name to DNS or to /etc/hosts, or start that node with --advertise and an address."
            outcomes.append(Outcome(check, (node.name,), Level.FAULT, f"{'; '.join([clause, *its])}.", remedy))
        return outcomes

    async def _measure(self, pair: tuple[Node, Node]) -> Reading:
        sender, receiver = pair
        try:
            async with asyncio.timeout(self._gauge.longest_s + self._patience_s):
                return await _MEASURE.ask(self._mesh, sender.id, receiver.id)
        except (TimeoutError, BatonError, ValueError) as error:
            return Reading(Route.NONE, failure=f"{sender.name} was lost during the check. {error}".rstrip(" ."))
