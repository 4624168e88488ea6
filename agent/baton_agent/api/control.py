"""Administration, which is served only on the control socket. Whoever can reach that owns the state folder."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import ASGIApp

from baton_agent.api.errors import ApiError
from baton_agent.coordinator import orders
from baton_agent.coordinator.orders import Invitation, Order
from baton_agent.coordinator.views import View
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.node import status


def create_control_app(cluster: Cluster, openai: ASGIApp, url: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for failure in (BatonError, OSError):
        app.add_exception_handler(failure, _refusal)

    @app.get("/control/status")
    async def report() -> View:
        return {"url": url} | await status.status(cluster)

    @app.get("/control/models")
    async def models() -> View:
        return await status.models(cluster)

    @app.post("/control/plan")
    async def plan(order: Order) -> View:
        return await orders.send(cluster, orders.PLAN, order)

    @app.post("/control/deploy")
    async def deploy(order: Order) -> Response:
        async def lines() -> AsyncIterator[str]:
            try:
                async with aclosing(orders.follow(cluster, orders.DEPLOY, order)) as events:
                    async for event in events:
                        yield f"{json.dumps(event)}\n"
            except BatonError as error:
                yield f"{json.dumps({'error': str(error)})}\n"

        return StreamingResponse(lines(), media_type="application/jsonl")

    @app.post("/control/undeploy")
    async def undeploy(order: Order) -> None:
        await orders.send(cluster, orders.UNDEPLOY, order)

    @app.post("/control/remove")
    async def remove(order: Order) -> list[str]:
        return await orders.send(cluster, orders.REMOVE, order)

    @app.post("/control/invite")
    async def invite(invitation: Invitation) -> str:
        return await orders.send(cluster, orders.INVITE, invitation)

    @app.post("/control/revoke")
    async def revoke(order: Order) -> str:
        return await orders.send(cluster, orders.REVOKE, order)

    app.mount("/", openai)
    return app


async def _refusal(request: Request, error: Exception) -> Response:
    return ApiError(409, str(error)).response()
