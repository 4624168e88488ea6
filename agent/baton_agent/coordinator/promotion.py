"""`baton promote`: makes sure that the coordinator is gone, gathers what the others know, and takes its place."""

import asyncio
import contextlib

from baton_agent.coordinator.copies import Copies, Copy, left_out, newest
from baton_agent.coordinator.listings import Listings
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.authority import moment
from baton_agent.mesh.calls import Call
from baton_agent.mesh.notices import News
from baton_agent.mesh.roster import Record, Reign, Role
from baton_agent.replica_names import deployment_of

_ANSWER_S = 10.0
# Longer than membership takes to give a node up, even one that it has never heard.
_VERDICT_S = 20.0
_SPREAD_S = 10.0


class Testimony(Record):
    news: News
    copy_held: Copy | None


class Prospect(Record):
    """What a promotion would do, by nodes' and deployments' names."""

    node: str
    lost: str
    reached: list[str]
    unreached: list[str]
    copied_at: str
    deployments: list[str]
    stopped: list[str]
    jobs: list[str]


_TESTIFY: Call[None, Testimony] = Call("coordinator/testify", None, Testimony)
_REIGN: Call[None, Reign] = Call("coordinator/reign", None, Reign)


class Promotion:
    """Every working node answers its questions. A compute node has no `copies`."""

    def __init__(self, cluster: Cluster, copies: Copies | None) -> None:
        self._cluster, self._mesh, self._copies = cluster, cluster.mesh, copies
        _TESTIFY.serve(self._mesh, self._testify)
        _REIGN.serve(self._mesh, self._reign)

    async def consider(self) -> Prospect:
        """Brings this member's copy up to date, and changes nothing else. Raises if it may not be promoted."""
        cluster, mesh, reign = self._cluster, self._mesh, self._mesh.roster.reign
        if self._copies is None:
            raise BatonError(f"{mesh.node.name} is a {mesh.node.role} node, and only a member can be the coordinator.")
        if mesh.is_coordinator:
            raise BatonError(f"{mesh.node.name} is the coordinator already.")
        await self._wait_for_verdict(lost := cluster.coordinator)
        heard = await _TESTIFY.poll(mesh, cluster.present(), None, _ANSWER_S)
        for testimony in heard.values():
            mesh.offer(testimony.news)
        if mesh.roster.reign != reign:
            raise BatonError(f"Nothing was changed, because {cluster.name(cluster.coordinator)} has been promoted.")
        if not cluster.absence(lost):
            raise self._alive(lost)
        members = {node.id for node in mesh.roster.nodes if node.role is Role.MEMBER}
        held = [each.copy_held for node, each in heard.items() if each.copy_held and node in members]
        if (copy := newest(held, mesh.roster)) is None:
            raise BatonError(
                f"{mesh.node.name} has had no copy of the coordinator's state, and reaches no member that has one. "
                "Promote another member, or restore a backup of the coordinator."
            )
        self._copies.keep(copy)
        listings = Listings(cluster).all().values()
        return Prospect(
            node=mesh.node.name,
            lost=cluster.name(lost),
            reached=[node.name for node in cluster.nodes if node.id in heard],
            unreached=[node.name for node in cluster.nodes if node.id not in (*heard, lost)],
            copied_at=moment(copy.heritage.made_s),
            deployments=list(dict.fromkeys(deployment_of(desire.name) for desire in copy.desires)),
            stopped=left_out((each.name for each in listings if not each.job), copy),
            jobs=[each.job for each in listings if each.job],
        )

    async def promote(self) -> Prospect:
        """Returns once the nodes that it reaches follow it, or have had time to."""
        cluster, mesh = self._cluster, self._mesh
        prospect = await self.consider()
        mesh.promote(len(prospect.reached))
        reign = mesh.roster.reign
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SPREAD_S):
                async for _ in cluster.changes.watch(0.1):
                    reigns = await _REIGN.poll(mesh, cluster.present(), None, _ANSWER_S)
                    if mesh.roster.reign != reign or set(reigns.values()) == {reign}:
                        break
        if mesh.roster.reign != reign:
            raise BatonError(f"{cluster.name(cluster.coordinator)} was promoted too, and is the coordinator.")
        return prospect

    async def _wait_for_verdict(self, coordinator: str) -> None:
        """One that has only just died is still listed as alive."""
        cluster = self._cluster
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_VERDICT_S):
                while not cluster.absence(coordinator):
                    if await _REIGN.poll(self._mesh, [coordinator], None, 1.0):
                        break
                    await asyncio.sleep(0.05)
        if not cluster.absence(coordinator):
            raise self._alive(coordinator)

    def _alive(self, coordinator: str) -> BatonError:
        return BatonError(
            f"Nothing was changed, because the coordinator, {self._cluster.name(coordinator)}, is alive. To move its "
            "role, stop it, run `baton promote` here, and start it again: it goes on as a member."
        )

    async def _testify(self, _: None) -> Testimony:
        return Testimony(news=self._mesh.news, copy_held=self._copies.held() if self._copies else None)

    async def _reign(self, _: None) -> Reign:
        return self._cluster.reign
