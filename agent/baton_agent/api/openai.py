"""The OpenAI-compatible routes."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from baton_agent.api.errors import ApiError
from baton_agent.api.exchange import Exchange
from baton_agent.api.replies import ChatReply, CompletionReply, Json, Reply
from baton_agent.api.requests import ChatRequest, CompletionRequest, parse
from baton_agent.api.serving import Model, Models
from baton_contract.worker_pb2 import GenerateEvent, GenerateRequest

MAX_BODY_BYTES = 16 * 2**20
MAX_WAITING = 128  # for each model, besides the requests that are running
KEEP_ALIVE_S = 5.0


def create_app(models: Models) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for failure in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(failure, _error_response)
    queues = _Queues()

    def exchange(request: ChatRequest | CompletionRequest, reply: Reply) -> Response:
        events = queues.generate(_find(models, request.model), request.for_worker())
        return Exchange(events, reply, keep_alive_s=KEEP_ALIVE_S if request.stream else None)

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [_describe(model) for model in models.deployed()], "has_more": False}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        return _describe(_find(models, name))

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        request = parse(ChatRequest, await _read_body(http))
        usage = request.stream_options.include_usage
        return exchange(request, ChatReply(request.model, scored=request.logprobs, include_usage=usage))

    @app.post("/v1/completions")
    async def complete(http: Request) -> Response:
        request = parse(CompletionRequest, await _read_body(http))
        reply = CompletionReply(
            request.model,
            scored=request.logprobs is not None,
            include_usage=request.stream_options.include_usage,
            prompt_characters=len(request.prompt) if isinstance(request.prompt, str) else 0,
        )
        return exchange(request, reply)

    return app


class _Queues:
    """Bounds the requests that each model holds."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()

    async def generate(self, model: Model, request: GenerateRequest) -> AsyncGenerator[GenerateEvent]:
        if (held := self._held[model.name]) >= model.parallel + MAX_WAITING:
            message = f"{model.name} already holds {held} requests, which is its limit. Try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "2"})
        self._held[model.name] += 1
        try:
            async with aclosing(model.generate(request)) as events:
                async for event in events:
                    yield event
        finally:
            self._held[model.name] -= 1


def _find(models: Models, name: str) -> Model:
    deployed = {model.name: model for model in models.deployed()}
    if name not in deployed:
        message = f"No model named {name!r} is deployed. Deployed: {', '.join(deployed) or 'none'}."
        raise ApiError(404, message, param="model", code="model_not_found")
    return deployed[name]


def _describe(model: Model) -> Json:
    return {"id": model.name, "object": "model", "created": model.created, "owned_by": "baton"}


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.", code="body_too_large")
    return bytes(body)


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.url.path}"
            return ApiError(error.status_code, message, headers=error.headers).response()
        case ClientDisconnect():
            return ApiError(400, "The client hung up before its request was complete.").response()
        case _:
            return ApiError(500, f"Baton failed with {error!r}. The node's output has the details.").response()
