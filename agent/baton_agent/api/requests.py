"""Reads the body of a chat or text completion into the worker's request. Pure.

Nothing that could change an answer is ignored: a parameter is implemented, or known to be harmless, or refused by name.
"""

import secrets
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationError, field_validator, model_validator

from baton_agent.api.bodies import Object, TokenId, invalid
from baton_contract import worker_pb2 as pb

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_TOP_LOGPROBS = 20
MAX_MESSAGES = 20_000

type Count = Annotated[int, Field(ge=1, lt=2**32)]
type Fraction = Annotated[float, Field(ge=0, le=1)]
type Penalty = Annotated[float, Field(ge=-2, le=2)]
type TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
type Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class _StreamOptions(Object):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False


class Generation(Object):
    """What both endpoints take. The defaults are OpenAI's."""

    harmless = frozenset({"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"})
    unimplemented: ClassVar = {"n": (1,), "logit_bias": ({},), "response_format": ({"type": "text"},)}

    model: Annotated[str, Field(max_length=256)]
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: Count | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] = Field([])
    ignore_eos: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = Field(default_factory=lambda: secrets.randbits(64))
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Fraction = 1
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] = 0
    min_p: Fraction = 0
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def _for_worker(self, max_tokens: int | None, top_logprobs: int | None, **prompt: Any) -> pb.GenerateRequest:
        sampling = pb.Sampling(
            seed=self.seed % 2**64,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(0, self.top_k),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=0 if self.repetition_penalty == 1 else self.repetition_penalty,
            top_logprobs=top_logprobs,
        )
        stop = [text for text in self.stop if text]
        return pb.GenerateRequest(
            sampling=sampling, max_tokens=max_tokens, stop=stop, ignore_eos=self.ignore_eos, **prompt
        )


class _TextPart(Object):
    harmless = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class _Message(Object):
    # A client sends back the assistant's message as it received it.
    harmless = frozenset({"annotations", "parsed"})
    unimplemented: ClassVar = {"tool_calls": ([],), "function_call": (), "audio": (), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_TextPart], Field(fail_fast=True)]
    name: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _text_or_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_worker(self) -> pb.Message:
        role = "system" if self.role == "developer" else self.role
        return pb.Message(role=role, content="\n".join(part.text for part in self.content), name=self.name)


class ChatRequest(Generation):
    harmless = Generation.harmless | {"parallel_tool_calls", "prompt_cache_retention", "prediction"}
    unimplemented: ClassVar = Generation.unimplemented | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "chat_template_kwargs": ({},),
    }

    messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @model_validator(mode="after")
    def _is_consistent(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise invalid("max_tokens", "it disagrees with max_completion_tokens; give only one")
        return self

    def for_worker(self) -> pb.GenerateRequest:
        return self._for_worker(
            self.max_completion_tokens or self.max_tokens,
            self.top_logprobs if self.logprobs else None,
            conversation=pb.Conversation(messages=[message.for_worker() for message in self.messages]),
        )


class CompletionRequest(Generation):
    unimplemented: ClassVar = Generation.unimplemented | {"echo": (False,), "best_of": (1,), "suffix": ("",)}

    prompt: str | Annotated[list[TokenId], Field(fail_fast=True)]
    max_tokens: Count | None = 16
    logprobs: TopCount | None = None

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_prompt(cls, prompt: object, validate: Any) -> object:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise invalid("", "Baton does not implement batches of prompts; send one in each request")
            prompt = prompt[0]
        try:
            return validate(prompt)
        except ValidationError:
            raise invalid("", "it must be a string, or a list of token ids from 0 up") from None

    def for_worker(self) -> pb.GenerateRequest:
        if isinstance(self.prompt, str):
            return self._for_worker(self.max_tokens, self.logprobs, text=self.prompt)
        return self._for_worker(self.max_tokens, self.logprobs, token_ids=pb.TokenIds(ids=self.prompt))
