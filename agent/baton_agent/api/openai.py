"""The OpenAI-compatible app."""

import functools

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from baton_agent.api import embeddings, generation, tokenizer
from baton_agent.api.attachments import Documents
from baton_agent.api.bodies import Json
from baton_agent.api.description import describe
from baton_agent.api.dispatch import Dispatcher
from baton_agent.api.errors import ApiError
from baton_agent.api.prompting import Prompter
from baton_agent.api.serving import Model, Models


def create_app(models: Models, documents: Documents | None = None) -> FastAPI:
    """Each request to it must be marked with its caller."""
    app, dispatcher = FastAPI(openapi_url=None, redirect_slashes=False), Dispatcher(models)
    for failure in (ApiError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(failure, _error_response)
    prompter = Prompter(dispatcher, documents)
    app.include_router(generation.routes(dispatcher, prompter))
    app.include_router(tokenizer.routes(dispatcher, prompter))
    app.include_router(embeddings.routes(dispatcher))
    if documents:
        app.include_router(documents.routes())
    description = functools.cache(lambda: describe(app))

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Json:
        return description()

    @app.get("/health", openapi_extra={"security": []})
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [_describe(model) for model in models.deployed()], "has_more": False}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        return _describe(dispatcher.find(name))

    return app


def _describe(model: Model) -> Json:
    return {"id": model.name, "object": "model", "created": model.created, "owned_by": "baton"}


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.url.path}"
            return ApiError(error.status_code, message, headers=error.headers).response()
        case RequestValidationError():
            first = error.errors()[0]
            return ApiError(400, f"{first['loc'][-1]}: {first['msg']}.", param=str(first["loc"][-1])).response()
        case ClientDisconnect():
            return ApiError(400, "The client hung up before its request was complete.").response()
        case _:
            return ApiError(500, f"Baton failed with {error!r}. The node's output has the details.").response()
