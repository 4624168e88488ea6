"""Brings a node whose state a rollback has put back up to date from the other members, before it acts on that state.

A coordinator would otherwise undo every deploy and undeploy since the upgrade. What members send each other is the
same whatever the format of their state, so any of them can tell it.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace

from baton_agent.coordinator.copies import Copies, Copy
from baton_agent.coordinator.state import DesiredState
from baton_agent.durable import replace_file
from baton_agent.membership.driver import Cluster, saved_names
from baton_agent.membership.names import Table, decode_entries, encode_entries, save_names
from baton_agent.mesh import credentials
from baton_agent.mesh.calls import Call
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.roster import Record, Role
from baton_agent.mesh.settings import Settings
from baton_agent.node.folder import StateFolder
from baton_agent.state import formats

log = logging.getLogger(__name__)

_ANSWER_S = 10.0


class Recollection(Record):
    rosters: tuple[bytes, ...]
    names: bytes
    copy_held: Copy | None


_RECOLLECT: Call[None, Recollection] = Call("coordinator/recollect", None, Recollection)


def serve_recollections(cluster: Cluster, copies: Copies) -> None:
    async def recollect(_: None) -> Recollection:
        names = encode_entries(cluster.names.values())
        return Recollection(rosters=cluster.mesh.signed_rosters, names=names, copy_held=copies.held())

    _RECOLLECT.serve(cluster.mesh, recollect)


async def catch_up(state: StateFolder, settings: Settings) -> None:
    """It opens the mesh for itself and changes only files, so that the node then starts as after any other stop."""
    if (kept_s := formats.behind_since_s(state.root)) is None:
        return
    held = credentials.load(state.mesh)
    if held and not held.revoked and held.node.role is Role.MEMBER and len(held.roster.nodes) > 1:
        heard = await _ask_members(state, settings)
        _take_names(state, heard)
        _take_office(state, (each.copy_held for each in heard if each.copy_held), kept_s)
    formats.note_caught_up(state.root)


async def _ask_members(state: StateFolder, settings: Settings) -> list[Recollection]:
    log.info("This node's state was rolled back, so it asks the other members what has changed since the upgrade.")
    async with await Mesh.load(state.mesh, replace(settings, invite=None)) as mesh:
        others = [node.id for node in mesh.roster.nodes if node.role is Role.MEMBER and node.id != mesh.node.id]
        heard = await _RECOLLECT.poll(mesh, others, None, _ANSWER_S)
        for signed in (signed for each in heard.values() for signed in each.rosters):
            mesh.offer_roster(signed)
        # The rosters may have told of a revocation.
        return [each for node, each in heard.items() if mesh.roster.get(node)]


def _take_names(state: StateFolder, heard: Iterable[Recollection]) -> None:
    """Their signatures are checked when the table is loaded."""
    table = Table(saved_names(state.names))
    for entry in (entry for each in heard for entry in decode_entries(each.names)):
        if table.lacks(entry.summary):
            table.put(entry)
    replace_file(state.names, save_names(table.entries.values()))


def _take_office(state: StateFolder, copies: Iterable[Copy], kept_s: float) -> None:
    """For the coordinator, by whose clock a copy of its reign is dated. Any other member is sent a copy anyway."""
    held = credentials.load(state.mesh)
    if held is None or held.authority is None:
        return
    copy = max(copies, key=lambda each: each.heritage.recency, default=None)
    if copy is None or copy.heritage.recency < (held.roster.reign, kept_s):
        log.warning("No member that answered has a later copy, so the deployments are as they were at the upgrade.")
        return
    DesiredState(state).replace_all(copy.desires)
    credentials.save(state.mesh, held.but(authority=copy.heritage.authority.without_open_invites()))
    log.info("The deployments are as they were before the rollback. Invites that were open are withdrawn.")
