"""Brings a node whose state a rollback or a restore has put back up to date from the other members, before it acts.

A coordinator would otherwise undo every deploy and undeploy since that time. What members send each other is the same
whatever the format of their state, so any of them can tell it.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace

from baton_agent.coordinator.copies import Copies, Copy, newest
from baton_agent.coordinator.state import DesiredState
from baton_agent.durable import replace_file
from baton_agent.membership.driver import Cluster, saved_names
from baton_agent.membership.names import Table, decode_entries, encode_entries, save_names
from baton_agent.mesh import credentials
from baton_agent.mesh.calls import Call
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.notices import News
from baton_agent.mesh.roster import Record, Role
from baton_agent.mesh.settings import Settings
from baton_agent.mesh.transport import until_free
from baton_agent.node.folder import StateFolder
from baton_agent.state import formats

log = logging.getLogger(__name__)

_ANSWER_S = 10.0


class Recollection(Record):
    news: News
    names: bytes
    copy_held: Copy | None


_RECOLLECT: Call[None, Recollection] = Call("coordinator/recollect", None, Recollection)


def serve_recollections(cluster: Cluster, copies: Copies) -> None:
    async def recollect(_: None) -> Recollection:
        names = encode_entries(cluster.names.values())
        return Recollection(news=cluster.mesh.news, names=names, copy_held=copies.held())

    _RECOLLECT.serve(cluster.mesh, recollect)


async def catch_up(state: StateFolder, settings: Settings) -> None:
    """It opens the mesh for itself and changes only files, so that the node then starts as after any other stop."""
    held = credentials.load(state.mesh)
    if (kept_s := (held and held.restored_s) or formats.behind_since_s(state.root)) is None:
        return
    if held and not held.revoked and held.node.role is Role.MEMBER and len(held.roster.nodes) > 1:
        heard = await _ask_members(state, settings)
        _take_names(state, heard)
        _take_office(state, (each.copy_held for each in heard if each.copy_held), kept_s)
    formats.note_caught_up(state.root)
    credentials.note_caught_up(state.mesh)


async def _ask_members(state: StateFolder, settings: Settings) -> list[Recollection]:
    log.info("This node's state was put back to an earlier time, so it asks the other members what has changed.")
    async with await Mesh.load(state.mesh, replace(settings, invite=None)) as mesh:
        others = [node.id for node in mesh.roster.nodes if node.role is Role.MEMBER and node.id != mesh.node.id]
        heard = await _RECOLLECT.poll(mesh, others, None, _ANSWER_S)
        for recollection in heard.values():
            mesh.offer(recollection.news)
        # The news may have told of a revocation.
        recollections = [each for node, each in heard.items() if mesh.roster.get(node)]
    if (held := credentials.load(state.mesh)) and held.listener:
        await until_free(held.listener.address)  # or else the node would take another port, or refuse to start
    return recollections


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
    copy = newest(copies, held.roster)
    if copy is None or not copy.is_whole or copy.heritage.recency < (held.roster.reign, kept_s):
        log.warning("No member that answered has a later copy, so the deployments are as they were at that time.")
        return
    DesiredState(state).replace_all(copy.desires)
    credentials.save(state.mesh, held.but(authority=copy.heritage.authority.without_open_invites()))
    log.info("The deployments are those of the members' later copy. Invites that were open are withdrawn.")
