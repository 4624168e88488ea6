"""Administration, which is served only on the control socket. Whoever can reach that owns the state folder."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Body, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import ASGIApp

from baton_agent.api.errors import ApiError
from baton_agent.api.recovery import Route, Router
from baton_agent.api.training_control import training_routes
from baton_agent.coordinator import orders
from baton_agent.coordinator.listings import Listing
from baton_agent.coordinator.orders import Invitation, Order
from baton_agent.coordinator.preview import PREVIEW, Question
from baton_agent.coordinator.views import View
from baton_agent.diagnostics import metrics
from baton_agent.diagnostics.report.service import report_routes
from baton_agent.diagnostics.routes import journal_routes
from baton_agent.errors import BatonError
from baton_agent.keys.ledger import Key
from baton_agent.keys.service import Change, Keys
from baton_agent.models.store import Store
from baton_agent.node import status
from baton_agent.node.agent import Agent
from baton_agent.node.retrieval import Wanted, gather_model
from baton_agent.training.calls import Desk
from baton_contract.worker_pb2 import GenerateRequest


def create_control_app(agent: Agent, keys: Keys, openai: ASGIApp, url: str) -> FastAPI:
    app, cluster = FastAPI(openapi_url=None), agent.cluster
    for failure in (BatonError, OSError):
        app.add_exception_handler(failure, _refusal)

    @app.get("/control/status")
    async def report() -> View:
        return {"url": url} | await status.status(cluster)

    @app.get("/control/models")
    async def models() -> View:
        return await status.models(cluster)

    @app.post("/control/gather")
    async def gather(wanted: Wanted) -> Response:
        return _as_lines(gather_model(cluster, Store(agent.state.models), agent.library, wanted))

    @app.post("/control/plan")
    async def plan(order: Order) -> View:
        return await orders.send(cluster, orders.PLAN, order)

    @app.post("/control/preview")
    async def preview(request: Request) -> View:
        # Its manifest is base64, which only JSON's own validation decodes.
        question = Question.model_validate_json(await request.body())
        return await orders.send(cluster, PREVIEW, question.but(asker=cluster.id))

    @app.post("/control/deploy")
    async def deploy(order: Order) -> Response:
        return _as_lines(orders.follow(cluster, orders.DEPLOY, order))

    @app.post("/control/undeploy")
    async def undeploy(order: Order) -> str | None:
        return await orders.send(cluster, orders.UNDEPLOY, order)

    @app.post("/control/remove")
    async def remove(order: Order) -> list[str]:
        return await orders.send(cluster, orders.REMOVE, order)

    @app.post("/control/invite")
    async def invite(invitation: Invitation) -> str:
        return await orders.send(cluster, orders.INVITE, invitation)

    @app.post("/control/revoke")
    async def revoke(order: Order) -> str:
        return await orders.send(cluster, orders.REVOKE, order)

    @app.post("/control/withdraw")
    async def withdraw(order: Order) -> bool:
        return await orders.send(cluster, orders.WITHDRAW, order)

    @app.get("/control/figures")
    async def figures() -> View:
        return await metrics.cluster_figures(cluster)

    @app.post("/control/doctor")
    async def examine() -> Response:
        return _as_lines(agent.doctor.report())

    app.get("/control/promote")(agent.promotion.consider)
    app.post("/control/promote")(agent.promotion.promote)
    app.include_router(_key_routes(keys))
    app.include_router(_verification_routes(agent.router))
    app.include_router(journal_routes(cluster))
    app.include_router(report_routes(cluster, agent.state))
    app.include_router(training_routes(Desk(cluster)))
    app.mount("/", openai)
    return app


def _key_routes(keys: Keys) -> APIRouter:
    routes = APIRouter(prefix="/control/keys")

    @routes.get("")
    async def named() -> View:
        await keys.caught_up.wait()
        return {"keys": list(map(_describe_key, keys.ledger.named.values()))}

    @routes.post("/create")
    async def create(name: Annotated[str, Body()], max_in_flight: Annotated[int, Body()]) -> Change:
        return await keys.create(name, max_in_flight)

    @routes.post("/revoke")
    async def revoke(name: Annotated[str, Body(embed=True)]) -> Change:
        return await keys.revoke(name)

    @routes.post("/replace")
    async def replace() -> Change:
        return await keys.replace_cluster_key()

    return routes


def _describe_key(key: Key) -> View:
    created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(key.created_ns // 10**9))
    return {"name": key.name, "id": key.id, "created_at": created_at, "max_in_flight": key.max_in_flight}


def _verification_routes(router: Router) -> APIRouter:
    """For `baton verify NAME`."""
    routes = APIRouter(prefix="/control")

    @routes.get("/cargo")
    async def cargo(name: str) -> View:
        """Which files a deployment was made from."""
        listing = _listings(router, name)[0]
        if listing.adapter:
            return {"content": listing.adapter.content}
        cargo = listing.placements[0].cargo
        return {"content": cargo.content, "format": cargo.format}

    @routes.post("/generate")
    async def generate(name: str, request: Request, replica: int | None = None) -> Response:
        return _as_lines(_events(router, name, replica, GenerateRequest.FromString(await request.body())))

    return routes


def _listings(router: Router, name: str) -> list[Listing]:
    if running := [each for each in router.listings.replicas(name) if each.placements or each.adapter]:
        return running
    raise BatonError(f"{name} is not running. See `baton status`.")


async def _events(router: Router, name: str, replica: int | None, request: GenerateRequest) -> AsyncGenerator[View]:
    """A request takes the way that an OpenAI one does, but its events come as they are, with the tokens' ids."""
    async with aclosing(Route(router, _listings(router, name), replica).generate(request)) as events:
        async for event in events:
            yield {"event": event.SerializeToString().hex()}


def _as_lines(events: AsyncGenerator[View]) -> Response:
    async def lines() -> AsyncIterator[str]:
        try:
            async with aclosing(events):
                async for event in events:
                    yield f"{json.dumps(event)}\n"
        except BatonError as error:
            yield f"{json.dumps({'error': str(error)})}\n"

    return StreamingResponse(lines(), media_type="application/jsonl")


async def _refusal(request: Request, error: Exception) -> Response:
    return ApiError(409, str(error)).response()
