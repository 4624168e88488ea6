"""Records what no part of a node announces: its paths, the table of names, the roster, and snapshots of them all."""

import asyncio
import contextlib
import dataclasses
import math
import threading
import time
from pathlib import Path
from typing import NoReturn

import psutil

from baton_agent.coordinator.listings import read_listings
from baton_agent.diagnostics import echo, events
from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.events import LinkView, MemberView, MemoryView, NameView
from baton_agent.diagnostics.journal import Journal
from baton_agent.diagnostics.keeper import Condition, disk_condition, free_disk_bytes
from baton_agent.errors import BatonError
from baton_agent.membership.carryover import CARRIED
from baton_agent.membership.driver import Cluster
from baton_agent.membership.names import Entry
from baton_agent.mesh.addresses import Address, local_hosts
from baton_agent.mesh.mesh import Mesh, Route
from baton_agent.mesh.roster import Node, Role, Roster
from baton_agent.state import volume
from baton_agent.waiting import Changes, race

LOOK_S = 1.0
SNAPSHOT_S = 30.0
ROSTER_S = 3600.0
_SOONEST_SNAPSHOT_S = 2.0  # after the last, when something has changed
_KNOCK_S = 1.0
_CHANGES = (events.MemberChanged, events.PathChanged, events.RegisterName, events.Enrolled, events.WorkerLoaded)


class Watcher:
    def __init__(self, mesh: Mesh, cluster: Cluster | None, root: Path) -> None:
        """A relay has no `cluster`."""
        self._mesh = mesh
        self._cluster = cluster
        self._root = root
        self._record = mesh.journal.record
        self._roster: Roster | None = None
        self._roster_due_s = 0.0
        self._paths: dict[str, Route] = {}
        self._seen: dict[str, Route] = {}
        self._names: dict[str, tuple[Entry, NameView]] = {}
        self._workers: set[int] = set()
        self._has_changed = False
        mesh.journal.subscribe(self._follow)
        self._look_at_roster()

    async def run(self) -> NoReturn:
        await race(self._watch_cluster(), watch_store(self._root, self._mesh.journal))

    async def _watch_cluster(self) -> NoReturn:
        snapshot_s = looked_s = -math.inf
        async for _ in (self._cluster.changes if self._cluster else Changes()).watch(LOOK_S):
            self._look_at_roster()
            self._look_at_names()
            if (now_s := time.monotonic()) - looked_s >= LOOK_S / 2:
                looked_s = now_s
                self._look_at_paths()
            if now_s - snapshot_s >= (_SOONEST_SNAPSHOT_S if self._has_changed else SNAPSHOT_S):
                snapshot_s, self._has_changed = now_s, False
                self._record(self._snapshot(*await asyncio.to_thread(_measure, list(self._workers), self._root)))
        raise AssertionError("changes never end")

    def _follow(self, record: Record) -> None:
        self._has_changed |= isinstance(record.event, _CHANGES)
        match record.event:
            case events.WorkerStarted(pid=pid):
                self._workers.add(pid)
            case events.WorkerExited(pid=int(pid)):
                self._workers.discard(pid)
            case events.MemberChanged(peer=peer, state="dead"):
                self._knock(self._mesh.roster.get(peer))
            case events.PathChanged(peer=peer, path="none"):
                if (node := self._mesh.roster.get(peer)) and node.role is Role.RELAY:
                    self._knock(node)

    def _look_at_roster(self) -> None:
        roster, journal = self._mesh.roster, self._mesh.journal
        if roster != self._roster or time.monotonic() >= self._roster_due_s:
            self._roster_due_s = time.monotonic() + ROSTER_S
            self._roster, journal.name = roster, self._mesh.node.name
            revoked = [each.node for each in roster.revoked]
            self._record(
                events.Enrolled(
                    self._mesh.node.role,
                    roster.cluster,
                    roster.coordinator,
                    {node.id: node.name for node in (*roster.nodes, *revoked)},
                    {node.id: node.role for node in (*roster.nodes, *revoked)},
                    tuple(node.id for node in revoked),
                )
            )

    def _look_at_names(self) -> None:
        for key, entry in self._cluster.names.items() if self._cluster else ():
            if key != CARRIED and (key not in self._names or self._names[key][0].version != entry.version):
                view = _view(entry)
                self._names[key] = (entry, view)
                self._record(events.RegisterName(view.name, view.version, view.address, view.node, not entry.value))

    def _look_at_paths(self) -> None:
        last_seen, self._seen = self._seen, self._mesh.paths()
        for peer, path in self._seen.items():
            # A node that is joining comes under its invite's certificate, and looks relayed for that moment.
            is_settled = path is not Route.RELAYED or last_seen.get(peer) is path
            if is_settled and path is not (previous := self._paths.get(peer, Route.NONE)):
                self._paths[peer] = path
                self._record(events.PathChanged(peer, previous.value, path.value))

    def _snapshot(self, memory: MemoryView, disk_free_bytes: int) -> events.Snapshot:
        cluster = self._cluster
        members = cluster.membership.members() if cluster else {}
        return events.Snapshot(
            tuple(
                MemberView(node, cluster.name(node), each.state, each.incarnation, each.probes_succeeding)
                for node, each in members.items()
                if cluster
            ),
            tuple(view for entry, view in self._names.values() if entry.value),
            tuple(
                LinkView(
                    peer,
                    self._paths.get(peer, Route.NONE).value,
                    members[peer].round_trip_s if peer in members else None,
                    **dataclasses.asdict(traffic),
                )
                for peer, traffic in self._mesh.traffic().items()
            ),
            memory,
            disk_free_bytes,
            dataclasses.asdict(cluster.membership.counters) if cluster else {},
        )

    def _knock(self, node: Node | None) -> None:
        def knock(node: Node) -> None:
            # Another machine's private address may be this one's too, and would refuse for it.
            own = set(local_hosts())
            for address in [end for end in node.endpoints if end.host not in own] or node.endpoints:
                self._record(events.Knocked(node.id, str(address), _refuses(address)))

        if node:
            threading.Thread(target=knock, args=(node,), daemon=True).start()


async def watch_store(root: Path, journal: Journal) -> NoReturn:
    """Apart from all else, since that volume may hang. The journal's writer watches the state folder's."""

    def look(before: Condition) -> Condition:
        volume.require(root)
        if (place := volume.place_of(root)).stat().st_dev == root.stat().st_dev:
            return before
        if (now := disk_condition(free_bytes := free_disk_bytes(place), before)) != before:
            journal.record(events.DiskChanged(now, str(place), free_bytes))
        return now

    condition: Condition = "fine"
    while True:
        with contextlib.suppress(BatonError, OSError):
            condition = await asyncio.to_thread(look, condition)
        await asyncio.sleep(SNAPSHOT_S)


def _refuses(address: Address) -> bool:
    """Whether the machine says that nothing listens there, which tells a dead process from a lost link."""
    try:
        with echo.connected(address) as line:
            line.settimeout(_KNOCK_S)
            line.send(b"\0")
            line.recv(1)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _view(entry: Entry) -> NameView:
    listing = next(iter(read_listings([entry]).values()), None)
    placement = listing.current if listing else None
    name = listing.name if listing else entry.key.rpartition("/")[2]
    return NameView(name, entry.version, placement.id if placement else None, placement.entry if placement else None)


def _measure(workers: list[int], root: Path) -> tuple[MemoryView, int]:
    workers_bytes = 0
    for pid in workers:
        with contextlib.suppress(psutil.Error):
            workers_bytes += psutil.Process(pid).memory_info().rss
    machine = psutil.virtual_memory()
    memory = MemoryView(machine.total, machine.available, psutil.Process().memory_info().rss, workers_bytes)
    return memory, free_disk_bytes(root)
