"""The control route by which commands read the cluster's records."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from baton_agent.diagnostics import gathering
from baton_agent.diagnostics.pages import QUESTION, Question
from baton_agent.membership.driver import Cluster


def journal_routes(cluster: Cluster) -> APIRouter:
    routes = APIRouter()

    async def lines(question: Question) -> AsyncIterator[bytes]:
        async with aclosing(gathering.pages(cluster, question)) as pages:
            async for page in pages:
                yield page.line()

    @routes.post("/control/journal")
    async def read(request: Request) -> Response:
        return StreamingResponse(lines(QUESTION.validate_json(await request.body())), media_type="application/jsonl")

    return routes
