"""The changes that only the coordinator can make, as any member asks for them."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from baton_agent.coordinator import views
from baton_agent.coordinator.census import no_such_model, stores
from baton_agent.coordinator.coordinator import Coordinator
from baton_agent.coordinator.listings import Listings, refuse_if_relied_on
from baton_agent.coordinator.plan import Wishes
from baton_agent.coordinator.preview import serve_preview
from baton_agent.coordinator.removal import refuse_if_jobs_need
from baton_agent.coordinator.state import DesiredState
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.calls import Call
from baton_agent.mesh.mesh import INVITE_S
from baton_agent.mesh.roster import Node, Role
from baton_agent.mesh.streams import StreamError
from baton_agent.models.summary import refuse_if_needed
from baton_agent.node.folder import StateFolder
from baton_agent.node.inventory import DELETE
from baton_agent.node.stock import as_entry, kept_models, uses

_DELETE_S = 60.0


@dataclass(frozen=True)
class Order:
    name: str
    wishes: Wishes = Wishes()  # noqa: RUF009 (it is frozen)
    # No wish, since no worker is restarted for a change in it. None keeps as many as there are.
    replicas: int | None = None


@dataclass(frozen=True)
class Invitation:
    role: Role = Role.MEMBER
    relay: str | None = None
    lifetime_s: float = INVITE_S


PLAN: Call[Order, views.View] = Call("plan", Order, dict[str, Any])
DEPLOY: Call[Order, views.View] = Call("deploy", Order, dict[str, Any])
# The answer is an adapter's base.
UNDEPLOY: Call[Order, str | None] = Call("undeploy", Order, str | None)
# The answer names the nodes that could not be asked.
REMOVE: Call[Order, list[str]] = Call("remove", Order, list[str])
INVITE: Call[Invitation, str] = Call("invite", Invitation, str)
REVOKE: Call[Order, Role] = Call("revoke", Order, Role)
# The name is the id of an invite's key.
WITHDRAW: Call[Order, bool] = Call("withdraw", Order, bool)


async def send[Question, Answer](cluster: Cluster, call: Call[Question, Answer], order: Question) -> Answer:
    (answer,) = [each async for each in follow(cluster, call, order)]
    return answer


async def follow[Question, Answer](
    cluster: Cluster, call: Call[Question, Answer], order: Question
) -> AsyncGenerator[Answer]:
    remedy = "Deployed models go on serving. Try again when it is back, or replace it with `baton promote`."
    if cluster.mesh.is_coordinator:  # it may have been replaced while it was off
        await cluster.changes.until(cluster.has_had_news)
    if absence := cluster.absence(cluster.coordinator):
        raise BatonError(f"Nothing was changed, because that takes the coordinator, and {absence}. {remedy}")
    try:
        async with aclosing(call.ask_many(cluster.mesh, cluster.coordinator, order)) as answers:
            async for answer in answers:
                yield answer
    except StreamError as error:
        raise BatonError(f"The coordinator stopped answering: {error.reason}. {remedy}") from None


def serve_orders(cluster: Cluster, coordinator: Coordinator, state: StateFolder) -> None:
    mesh = cluster.mesh

    async def plan(order: Order) -> views.View:
        placements, notes = await coordinator.plan(order.name, order.wishes, order.replicas)
        return views.placed(placements, cluster.name, notes)

    def deploy(order: Order) -> AsyncGenerator[views.View]:
        return views.progress(coordinator.deploy(order.name, order.wishes, order.replicas), cluster.name)

    async def remove(order: Order) -> list[str]:
        held, kept, name = await stores(cluster), await kept_models(cluster), order.name
        if coordinator.holds(name):
            raise BatonError(f"{name} is deployed. Run `baton undeploy {name}` first.")
        refuse_if_relied_on(name, Listings(cluster).all())
        refuse_if_jobs_need(state, name)
        models = [each for store in held.values() for each in store if "digest" in each]
        refuse_if_needed(name, models)
        models += [as_entry(each) for own in kept.values() for each in own]
        named = {each["digest"] for each in models if each["name"].lower() == name.lower()}
        # The same weights may be stored or deployed under another name too, and running from those copies.
        copies = named - {each["digest"] for each in models if each["name"].lower() != name.lower()}
        copies -= uses(Listings(cluster).all(), DesiredState(state).all().values()).keys()
        deleted = await DELETE.poll(mesh, cluster.present(), (name, sorted(copies)), _DELETE_S, strict=True)
        if not (copies or any(deleted.values())):
            raise BatonError(no_such_model(cluster, name, held))
        return [node.name for node in cluster.nodes if node.id not in deleted]

    async def invite(order: Invitation, asker: Node) -> str:
        relay = Address.parse(order.relay) if order.relay else None
        return await mesh.invite(order.role, relay, order.lifetime_s, asker)

    async def revoke(order: Order, asker: Node) -> Role:
        mesh.revoke(order.name, asker)
        return mesh.roster.revoked[-1].node.role

    async def withdraw(order: Order, asker: Node) -> bool:
        mesh.withdraw(order.name, asker)
        return True

    PLAN.serve(mesh, plan)
    serve_preview(cluster, coordinator, state)
    DEPLOY.serve_many(mesh, deploy)
    UNDEPLOY.serve(mesh, lambda order: coordinator.undeploy(order.name))
    REMOVE.serve(mesh, remove)
    INVITE.serve_with_asker(mesh, invite)
    REVOKE.serve_with_asker(mesh, revoke)
    WITHDRAW.serve_with_asker(mesh, withdraw)
