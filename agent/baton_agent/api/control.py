"""Administration, which is served only on the control socket. Only the node's own user can reach that."""

import json
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from baton_agent.api.errors import ApiError
from baton_agent.coordinator import reports
from baton_agent.coordinator.coordinator import Coordinator
from baton_agent.coordinator.placement import Wishes
from baton_agent.errors import BatonError


@dataclass(frozen=True)
class Order:
    name: str
    wishes: Wishes = Wishes()  # noqa: RUF009 (it is frozen)


def create_control_app(coordinator: Coordinator, openai: FastAPI, node: str, url: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for failure in (BatonError, OSError, Exception):
        app.add_exception_handler(failure, _refusal)

    @app.get("/control/status")
    async def status() -> reports.Report:
        return await reports.status(coordinator, node, url)

    @app.post("/control/plan")
    async def plan(order: Order) -> reports.Report:
        return reports.plan(coordinator.plan(await coordinator.fetch(order.name), order.wishes))

    @app.post("/control/deploy")
    async def deploy(order: Order) -> Response:
        events = reports.progress(coordinator.deploy(order.name, order.wishes))
        return StreamingResponse((f"{json.dumps(event)}\n" async for event in events), media_type="application/jsonl")

    @app.post("/control/undeploy")
    async def undeploy(order: Order) -> None:
        await coordinator.undeploy(order.name)

    app.mount("/", openai)
    return app


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, BatonError | OSError):
        return ApiError(409, str(error)).response()
    return ApiError(500, f"This is a fault in Baton: {error!r}. See the output of `baton serve`.").response()
