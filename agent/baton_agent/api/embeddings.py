"""/v1/embeddings."""

import array
import asyncio
import base64
from collections.abc import AsyncIterator
from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator
from pydantic_core import to_json
from starlette.responses import StreamingResponse

from baton_agent.api.bodies import ModelName, Object, Prompts, each_prompt, invalid, read
from baton_agent.api.description import takes
from baton_agent.api.dispatch import Dispatcher
from baton_contract.worker_pb2 import MAX_EMBED_INPUTS, Embed, Embeddings, Question

# A reply can have millions of numbers. Other clients' streams go on after each piece of this size.
_PIECE_BYTES = 1 << 18


class EmbeddingsRequest(Object):
    harmless: ClassVar = frozenset({"user"})

    model: ModelName
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1, lt=2**32)] | None = None

    @field_validator("input")
    @classmethod
    def _within_limit(cls, given: Prompts) -> Prompts:
        if isinstance(given, list) and len(given) > MAX_EMBED_INPUTS and not isinstance(given[0], int):
            raise invalid("", f"it has {len(given)} inputs, and the limit is {MAX_EMBED_INPUTS}. Send several requests")
        return given

    def question(self) -> Question:
        inputs = (
            Embed.Input(text=each) if isinstance(each, str) else Embed.Input(token_ids=each)
            for each in each_prompt(self.input)
        )
        return Question(embed=Embed(inputs=inputs, dimensions=self.dimensions or 0))


def routes(dispatcher: Dispatcher) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/embeddings", openapi_extra=takes(EmbeddingsRequest))
    async def embed(http: Request) -> Response:
        request = await read(http, EmbeddingsRequest)
        response = await dispatcher.ask(http, request.model, request.question())
        return StreamingResponse(_reply(request, response.embeddings), media_type="application/json")

    return router


async def _reply(request: EmbeddingsRequest, embeddings: Embeddings) -> AsyncIterator[bytes]:
    usage = {"prompt_tokens": embeddings.prompt_tokens, "total_tokens": embeddings.prompt_tokens}
    opening = to_json({"object": "list", "model": request.model, "usage": usage, "data": []}).removesuffix(b"]}")
    piece = bytearray(opening)
    for index, vector in enumerate(embeddings.vectors):
        values = base64.b64encode(vector) if request.encoding_format == "base64" else array.array("f", vector).tolist()
        piece += b"," * bool(index) + to_json({"object": "embedding", "index": index, "embedding": values})
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
            await asyncio.sleep(0)
    yield bytes(piece) + b"]}"
