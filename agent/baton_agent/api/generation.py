"""The routes that generate."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from baton_agent.api.bodies import read
from baton_agent.api.caller import caller_of
from baton_agent.api.description import takes
from baton_agent.api.dispatch import Dispatcher, events_of
from baton_agent.api.exchange import Exchange
from baton_agent.api.replies import ChatReply, CompletionReply, Reply
from baton_agent.api.requests import ChatRequest, CompletionRequest
from baton_contract.worker_pb2 import GenerateEvent

KEEP_ALIVE_S = 5.0


def routes(dispatcher: Dispatcher) -> APIRouter:
    router = APIRouter()

    def exchange(http: Request, request: ChatRequest | CompletionRequest, reply: Reply) -> Response:
        model, wanted = dispatcher.find(request.model), request.for_worker()
        wanted.cache_scope = caller_of(http).id

        async def generate() -> AsyncGenerator[GenerateEvent]:
            with dispatcher.admitted(model):
                async with aclosing(events_of(model, wanted)) as events:
                    async for event in events:
                        yield event

        return Exchange(generate(), reply, keep_alive_s=KEEP_ALIVE_S if request.stream else None)

    @router.post("/v1/chat/completions", openapi_extra=takes(ChatRequest, may_stream=True))
    async def chat(http: Request) -> Response:
        request = await read(http, ChatRequest)
        usage = request.stream_options.include_usage
        return exchange(http, request, ChatReply(request.model, scored=request.logprobs, include_usage=usage))

    @router.post("/v1/completions", openapi_extra=takes(CompletionRequest, may_stream=True))
    async def complete(http: Request) -> Response:
        request = await read(http, CompletionRequest)
        reply = CompletionReply(
            request.model,
            scored=request.logprobs is not None,
            include_usage=request.stream_options.include_usage,
            prompt_characters=len(request.prompt) if isinstance(request.prompt, str) else 0,
        )
        return exchange(http, request, reply)

    return router
