"""A model's tokenizer, at the routes where vLLM has it and lm-evaluation-harness looks for it."""

from typing import ClassVar, Self

from fastapi import APIRouter, Request
from pydantic import Field, model_validator

from baton_agent.api.bodies import Json, ModelName, Object, Tokens, invalid, read
from baton_agent.api.description import takes
from baton_agent.api.dispatch import UNDER_MODEL, Dispatcher
from baton_agent.api.prompting import Prompter
from baton_agent.api.requests import Chat, Messages
from baton_contract.worker_pb2 import Question, TokenIds, Tokenize


class TokenizeRequest(Chat):
    unimplemented: ClassVar = {"add_generation_prompt": (True,)}

    model: ModelName | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages = Field([])

    @model_validator(mode="after")
    def _is_a_text_or_a_chat(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise invalid("prompt", "give either it or messages")
        if self.prompt is not None and (strays := sorted(self.model_fields_set & Chat.model_fields.keys())):
            raise invalid(strays[0], "it needs messages, and not a prompt")
        if self.messages and self.add_special_tokens and "add_special_tokens" in self.model_fields_set:
            raise invalid("add_special_tokens", "with messages, the chat template decides that")
        return self


class DetokenizeRequest(Object):
    model: ModelName | None = None
    tokens: Tokens


def routes(dispatcher: Dispatcher, prompter: Prompter) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize", openapi_extra=takes(TokenizeRequest))
    @router.post(f"{UNDER_MODEL}/tokenize", include_in_schema=False)
    async def tokenize(http: Request) -> Json:
        request = await read(http, TokenizeRequest)
        model = dispatcher.find_for(http, request.model).name
        if request.prompt is None:
            wanted = Tokenize(conversation=await prompter.conversation(http, model, request.talk()))
        else:
            wanted = Tokenize(text=request.prompt, bare=not request.add_special_tokens)
        tokens = (await dispatcher.ask(http, model, Question(tokenize=wanted))).token_ids.ids
        return {"tokens": list(tokens), "count": len(tokens)}

    @router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    @router.post(f"{UNDER_MODEL}/detokenize", include_in_schema=False)
    async def detokenize(http: Request) -> Json:
        request = await read(http, DetokenizeRequest)
        question = Question(detokenize=TokenIds(ids=request.tokens))
        return {"prompt": (await dispatcher.ask(http, dispatcher.find_for(http, request.model).name, question)).text}

    @router.get("/tokenizer_info")
    @router.get(f"{UNDER_MODEL}/tokenizer_info", include_in_schema=False)
    async def tokenizer_info(http: Request, model: str | None = None) -> Json:
        info = await prompter.tokenizer_info(http, dispatcher.find_for(http, model).name)
        named = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | dict(info.named_tokens)
        sizes = {"vocab_size": info.vocabulary_size, "model_max_length": info.context_tokens}
        return named | sizes | {"chat_template": info.chat_template or None}

    return router
