"""Reads the body of a chat or text completion into the worker's request. Pure.

Nothing that could change an answer is ignored: a parameter is implemented, or known to be harmless, or refused by name.
"""

import secrets
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError, from_json

from baton_agent.api.errors import ApiError
from baton_contract import worker_pb2 as pb

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_TOP_LOGPROBS = 20
MAX_MESSAGES = 20_000
# Parsing holds up the whole agent, and its time and memory follow the number of values, not of bytes. Numbers are
# cheap, and a prompt can be a million of them.
MAX_STRINGS_AND_CONTAINERS = 250_000
MAX_VALUES = 1_100_000

type Count = Annotated[int, Field(ge=1, lt=2**32)]
type TokenId = Annotated[int, Field(ge=0, lt=2**32)]
type Fraction = Annotated[float, Field(ge=0, le=1)]
type Penalty = Annotated[float, Field(ge=-2, le=2)]
type TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
type Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


def _invalid(param: str, problem: str) -> PydanticCustomError:
    return PydanticCustomError("invalid", "{problem}", {"problem": problem, "param": param})


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    harmless: ClassVar[frozenset[str]] = frozenset()
    # Parameters that are not implemented, each with the values that ask for nothing.
    unimplemented: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for name, neutral in cls.unimplemented.items():
            if given.get(name) not in (None, *neutral):
                raise _invalid(name, "Baton does not implement this parameter, and ignoring it would change the answer")
        dropped = cls.harmless.union(cls.unimplemented)
        return {name: value for name, value in given.items() if value is not None and name not in dropped}


class _StreamOptions(_Object):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False


class Generation(_Object):
    """What both endpoints take. The defaults are OpenAI's."""

    harmless = frozenset({"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"})
    unimplemented: ClassVar = {"n": (1,), "logit_bias": ({},), "response_format": ({"type": "text"},)}

    model: Annotated[str, Field(max_length=256)]
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: Count | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] = []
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


class _TextPart(_Object):
    harmless = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class _Message(_Object):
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
            raise _invalid("top_logprobs", "it needs logprobs to be true")
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise _invalid("max_tokens", "it disagrees with max_completion_tokens; give only one")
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
                raise _invalid("", "Baton does not implement batches of prompts; send one in each request")
            prompt = prompt[0]
        try:
            return validate(prompt)
        except ValidationError:
            raise _invalid("", "it must be a string, or a list of token ids from 0 up") from None

    def for_worker(self) -> pb.GenerateRequest:
        if isinstance(self.prompt, str):
            return self._for_worker(self.max_tokens, self.logprobs, text=self.prompt)
        return self._for_worker(self.max_tokens, self.logprobs, token_ids=pb.TokenIds(ids=self.prompt))


def _refuse_if_intricate(body: bytes) -> None:
    # With the escapes gone, every quotation mark opens or closes a string.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (count := unescaped.count(b'"') // 2) <= MAX_STRINGS_AND_CONTAINERS:
        structure = b"".join(unescaped.split(b'"')[::2])
        count += structure.count(b"[") + structure.count(b"{")
        if count <= MAX_STRINGS_AND_CONTAINERS and structure.count(b",") < MAX_VALUES:
            return
    raise ApiError(
        413,
        f"The body is over the limit of {MAX_VALUES:,} JSON values, or of {MAX_STRINGS_AND_CONTAINERS:,} strings, "
        "lists and objects. Send fewer messages, parts or tokens.",
        code="body_too_large",
    )


def parse[Request: Generation](kind: type[Request], body: bytes) -> Request:
    _refuse_if_intricate(body)
    try:
        given = from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return kind.model_validate(given)
    except ValidationError as invalid:
        first = invalid.errors(include_input=False)[0]
        path = [*first["loc"], first.get("ctx", {}).get("param", "")]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).strip(".")[:200]
        problem = "Baton does not implement this parameter" if first["type"] == "extra_forbidden" else first["msg"]
        raise ApiError(400, f"{param}: {problem}.", param=param) from None
