"""The bodies of chat and text completions, and the worker's requests that they stand for. Pure."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from baton_agent.api.bodies import Json, ModelName, Object, Prompts, as_batch, by_type, each_prompt, invalid, or_string
from baton_agent.api.conversation import (
    CACHE_HINTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    NO_IMAGES,
    TOOL_MODES,
    BoundedJson,
    Call,
    Effort,
    File,
    Function,
    Named,
    PlainFormat,
    Role,
    Schema,
    Talk,
    ToolMode,
    Turn,
)
from baton_contract import worker_pb2 as pb

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
MAX_N = 128
MAX_CHOICES = 1024  # of a batch: its prompts times n

type Prompt = str | pb.TokenIds | pb.Conversation

type Count = Annotated[int, Field(ge=1, lt=2**32)]
type Fraction = Annotated[float, Field(ge=0, le=1)]
type Penalty = Annotated[float, Field(ge=-2, le=2)]
type TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
type Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
type Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
type Biases = dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


class _StreamOptions(Object):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False


class Generation(Object):
    """What every route that generates takes. The defaults are OpenAI's."""

    harmless = frozenset({"user", "metadata", "service_tier", "safety_identifier"}).union(
        f"prompt_cache_{hint}" for hint in ("key", "retention", "options")
    )

    model: ModelName
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    stop: Annotated[Stops, or_string(Stops, lambda stop: [stop])] = Field([])
    ignore_eos: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Fraction = 1
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] = 0
    min_p: Fraction = 0
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    logit_bias: Annotated[Biases, Field(max_length=MAX_BIASES)] = Field({})

    @property
    def choices_per_prompt(self) -> int:
        return 1

    def param_for(self, param: str, choice: int) -> str:
        """This request's name for what a worker calls `param`, which is a chat completion's name."""
        return param

    def for_worker(self, prompts: Sequence[Prompt], cache_scope: str) -> Iterator[pb.GenerateRequest]:
        """One for each choice, in order. They are made as they are needed, since each holds a copy of its prompt."""
        shared = self._particulars()
        shared.MergeFrom(
            pb.GenerateRequest(
                sampling=self._sampling(),
                stop=[text for text in self.stop if text],
                ignore_eos=self.ignore_eos,
                cache_scope=cache_scope,
            )
        )
        for prompt in prompts:
            field = {str: "text", pb.TokenIds: "token_ids", pb.Conversation: "conversation"}[type(prompt)]
            given: Json = {field: prompt}
            for choice in range(self.choices_per_prompt):
                request = pb.GenerateRequest(**given, sampling=pb.Sampling(seed=self._seed_of(choice)))
                request.MergeFrom(shared)
                yield request

    def _particulars(self) -> pb.GenerateRequest:
        """The settings that each route has its own names for."""
        raise NotImplementedError

    def _seed_of(self, choice: int) -> int:
        """A prompt's first choice is what it would be alone. Adding to the seed would repeat the next seed's."""
        if self.seed is None:
            return secrets.randbits(64)
        seed = self.seed % 2**64
        return int.from_bytes(hashlib.sha256(f"{seed} {choice}".encode()).digest()[:8]) if choice else seed

    def _sampling(self) -> pb.Sampling:
        return pb.Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(0, self.top_k),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=0 if self.repetition_penalty == 1 else self.repetition_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
        )


class _SchemaFormat(Object):
    type: Literal["json_schema"]
    json_schema: Schema

    def for_worker(self) -> str:
        return self.json_schema.for_worker()


class _Completion(Generation):
    harmless = Generation.harmless | {"store"}

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    response_format: Annotated[PlainFormat | _SchemaFormat, by_type(PlainFormat, _SchemaFormat)] = PlainFormat()

    @property
    def choices_per_prompt(self) -> int:
        return self.n


class CompletionRequest(_Completion):
    unimplemented: ClassVar = {"best_of": (1,), "suffix": ("",)}

    prompt: Prompts
    max_tokens: Annotated[int, Field(ge=0, lt=2**32)] = 16
    logprobs: TopCount | None = None
    echo: bool = False

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not (self.max_tokens or self.echo):
            raise invalid("max_tokens", "it can be 0 only with echo")
        if (choices := len(as_batch(self.prompt)) * self.n) > MAX_CHOICES:
            raise invalid("prompt", f"the batch asks for {choices:,} choices, and the limit is {MAX_CHOICES:,}")
        return self

    def prompts(self) -> list[str | pb.TokenIds]:
        return each_prompt(self.prompt)

    def param_for(self, param: str, choice: int) -> str:
        return f"prompt[{choice // self.n}]" if param == "prompt" and len(as_batch(self.prompt)) > 1 else param

    def _particulars(self) -> pb.GenerateRequest:
        return pb.GenerateRequest(
            max_tokens=self.max_tokens,
            sampling=pb.Sampling(top_logprobs=self.logprobs),
            json_schema=self.response_format.for_worker(),
            echo=self.echo,
        )


class _TextPart(Object):
    harmless = CACHE_HINTS

    type: Literal["text"]
    text: str


class _FilePart(Object):
    harmless = CACHE_HINTS

    type: Literal["file"]
    file: File


type _Part = Annotated[
    _TextPart | _FilePart, by_type(_TextPart, _FilePart, refused=dict.fromkeys(("image_url", "input_audio"), NO_IMAGES))
]
type _Parts = Annotated[list[_Part], Field(fail_fast=True)]


class _ToolCall(Object):
    harmless = frozenset({"index"})  # the SDK's stream helper leaves it in

    type: Literal["function"] = "function"
    id: str
    function: Call


class _Message(Object):
    # A client sends back the assistant's message as it received it.
    harmless = frozenset({"annotations", "parsed"})
    unimplemented: ClassVar = {"function_call": (), "audio": (), "refusal": ("",)}

    role: Role
    content: Annotated[_Parts, or_string(_Parts, lambda text: [{"type": "text", "text": text}])] = Field([])
    name: str = ""
    reasoning_content: str = ""
    tool_calls: Annotated[list[_ToolCall], Field(fail_fast=True)] = Field([])
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise invalid("content", "only an assistant's message can be without it")
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise invalid("tool_calls" if self.tool_calls else "reasoning_content", "only an assistant can have it")
        if (self.role == "tool") != bool(self.tool_call_id):
            raise invalid("tool_call_id", "a tool's message needs it, and no other can have it")
        return self

    def turn(self, param: str) -> Turn:
        parts = [
            part.text if isinstance(part, _TextPart) else part.file.attachment(f"{param}.content[{index}]")
            for index, part in enumerate(self.content)
        ]
        calls = [call.function.for_worker(call.id) for call in self.tool_calls]
        message = pb.Message(
            name=self.name, reasoning=self.reasoning_content, tool_calls=calls, tool_call_id=self.tool_call_id
        )
        return Turn.of(self.role, parts, message)


class _Tool(Object):
    type: Literal["function"]
    function: Function


class _NamedTool(Object):
    type: Literal["function"]
    function: Named


type Messages = Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Chat(Object):
    """All that decides a chat's prompt."""

    messages: Messages
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field([])
    tool_choice: Annotated[ToolMode | _NamedTool, by_type(_NamedTool, words=TOOL_MODES)] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: BoundedJson = Field({})

    def talk(self) -> Talk:
        return Talk(
            turns=[message.turn(f"messages[{index}]") for index, message in enumerate(self.messages)],
            functions=[tool.function for tool in self.tools],
            choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.function,
            parallel_calls=self.parallel_tool_calls,
            template_variables=self.chat_template_kwargs,
            effort=self.reasoning_effort,
        )


class ChatRequest(Chat, _Completion):
    harmless = _Completion.harmless | {"prediction"}
    unimplemented: ClassVar = {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }
    reasons: ClassVar = {"functions": "Baton takes functions as tools", "function_call": "Baton takes tool_choice"}

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise invalid("max_tokens", "it disagrees with max_completion_tokens; give only one")
        return self

    def _particulars(self) -> pb.GenerateRequest:
        return pb.GenerateRequest(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            sampling=pb.Sampling(top_logprobs=self.top_logprobs if self.logprobs else None),
            json_schema=self.response_format.for_worker(),
        )
