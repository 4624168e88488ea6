"""The routes that generate."""

import contextlib
from collections.abc import Iterator, Sequence

from fastapi import APIRouter, Request, Response

from baton_agent.api.bodies import read
from baton_agent.api.caller import caller_of
from baton_agent.api.description import takes
from baton_agent.api.dispatch import UNDER_MODEL, Dispatcher, Listener
from baton_agent.api.errors import ApiError
from baton_agent.api.exchange import Exchange
from baton_agent.api.prompting import Prompter
from baton_agent.api.replies import ChatReply, CompletionReply, Reply
from baton_agent.api.requests import ChatRequest, CompletionRequest, Generation, Prompt
from baton_agent.api.responses_reply import ResponsesReply
from baton_agent.api.responses_request import STATELESS, ResponsesRequest


def routes(dispatcher: Dispatcher, prompter: Prompter) -> APIRouter:
    router = APIRouter()

    def exchange(http: Request, request: Generation, prompts: Sequence[Prompt], reply: Reply) -> Response:
        model = dispatcher.find_for(http, request.model)

        async def generate(listener: Listener) -> None:
            choices = request.for_worker(prompts, caller := caller_of(http))
            with _in_the_terms_of(request):
                await dispatcher.generate(model, caller, choices, len(prompts) * request.choices_per_prompt, listener)

        return Exchange(generate, reply, streams=request.stream)

    async def converse(http: Request, request: ChatRequest | ResponsesRequest, reply: Reply) -> Response:
        with _in_the_terms_of(request):
            conversation = await prompter.conversation(http, dispatcher.find(request.model).name, request.talk())
        return exchange(http, request, [conversation], reply)

    @router.post("/v1/chat/completions", openapi_extra=takes(ChatRequest, may_stream=True))
    async def chat(http: Request) -> Response:
        request = await read(http, ChatRequest)
        return await converse(http, request, ChatReply(request))

    @router.post("/v1/completions", openapi_extra=takes(CompletionRequest, may_stream=True))
    @router.post(f"{UNDER_MODEL}/v1/completions", include_in_schema=False)
    async def complete(http: Request) -> Response:
        request = await read(http, CompletionRequest)
        prompts = request.prompts()
        return exchange(http, request, prompts, CompletionReply(request, prompts))

    @router.post("/v1/responses", openapi_extra=takes(ResponsesRequest, may_stream=True))
    async def respond(http: Request) -> Response:
        request = await read(http, ResponsesRequest)
        return await converse(http, request, ResponsesReply(request))

    @router.api_route("/v1/responses/{rest:path}", methods=["GET", "DELETE"], include_in_schema=False)
    async def stored_response() -> Response:
        raise ApiError(404, f"{STATELESS}.")

    return router


@contextlib.contextmanager
def _in_the_terms_of(request: Generation) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if param := error.body["error"]["param"]:
            error.body["error"]["param"] = request.param_for(param, error.choice)
        raise
