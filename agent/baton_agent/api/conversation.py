"""What chat completions and responses have in common: turns, files, functions and formats. Pure."""

import base64
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from baton_agent.api.attachments import Attachment
from baton_agent.api.bodies import Json, Object, invalid
from baton_agent.api.errors import ApiError
from baton_contract import worker_pb2 as pb

MAX_MESSAGES = 20_000
MAX_TOOLS = 128
MAX_SCHEMA_BYTES = 128 * 2**10
MAX_TOOLS_BYTES = 2**20

NO_IMAGES = "Baton's models read only text, so it takes no images or audio"
CACHE_HINTS = frozenset({"cache_control", "prompt_cache_breakpoint"})

TOOL_MODES = {
    "auto": pb.Conversation.TOOL_CHOICE_AUTO,
    "none": pb.Conversation.TOOL_CHOICE_NONE,
    "required": pb.Conversation.TOOL_CHOICE_REQUIRED,
}


def _as_text(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _bounded(value: Json) -> Json:
    if (size := len(_as_text(value).encode())) > MAX_SCHEMA_BYTES:
        raise invalid("", f"it has {size:,} bytes as JSON, and the limit is {MAX_SCHEMA_BYTES:,}")
    return value


type BoundedJson = Annotated[Json, AfterValidator(_bounded)]
type FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
type ToolMode = Literal["auto", "none", "required"]
type Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
type Role = Literal["system", "developer", "user", "assistant", "tool"]


class PlainFormat(Object):
    type: Literal["text", "json_object"] = "text"

    def for_worker(self) -> str:
        return _as_text({"type": "object"}) if self.type == "json_object" else ""


class Schema(Object):
    """It is enforced whether or not it is `strict`."""

    name: str = ""
    description: str = ""
    strict: bool = False
    definition: BoundedJson = Field(alias="schema")

    def for_worker(self) -> str:
        return _as_text(self.definition)


class Named(Object):
    name: FunctionName


class Function(Named):
    description: str = ""
    parameters: BoundedJson | None = None
    strict: bool = False

    def for_worker(self) -> pb.Tool:
        parameters = _as_text(self.parameters) if self.parameters else ""
        return pb.Tool(name=self.name, description=self.description, parameters=parameters, strict=self.strict)


class Call(Object):
    harmless = frozenset({"parsed_arguments"})  # the SDK's helpers add it

    name: str
    arguments: str

    def for_worker(self, call_id: str) -> pb.ToolCall:
        return pb.ToolCall(id=call_id, name=self.name, arguments=self.arguments or "{}")


class File(Object):
    unimplemented: ClassVar = {"file_url": ()}
    reasons: ClassVar = {"file_url": "Baton never fetches a URL. Send the file as file_data, or upload it"}

    filename: Annotated[str, Field(max_length=1024)] = ""
    file_data: str | None = None
    file_id: Annotated[str, Field(max_length=256)] | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.file_data is None) == (self.file_id is None):
            raise invalid("", "it needs either file_data or file_id")
        return self

    def attachment(self, param: str) -> Attachment:
        if self.file_data is None:
            return Attachment(param, self.filename, None, self.file_id)
        encoded = re.sub(r"\Adata:[^,]*;base64,", "", self.file_data, flags=re.IGNORECASE)
        try:
            data = base64.b64decode(encoded.encode().translate(None, b" \r\n"), validate=True)
        except ValueError:
            message = f"{param}: file_data must be base64, or a data URL in base64. Baton never fetches a URL."
            raise ApiError(400, message, param=param) from None
        return Attachment(param, self.filename, data, None)


@dataclass(frozen=True)
class Turn:
    """A message, and the parts that will be its content."""

    message: pb.Message
    parts: list[str | Attachment]

    @classmethod
    def of(cls, role: Role, parts: Sequence[str | Attachment] = (), message: pb.Message | None = None) -> Self:
        message = message or pb.Message()
        message.role = "system" if role == "developer" else role
        return cls(message, list(parts))


@dataclass(frozen=True)
class Talk:
    """A conversation whose files have yet to be read."""

    turns: Sequence[Turn]
    functions: Sequence[Function]
    choice: ToolMode | Named
    parallel_calls: bool
    template_variables: Json
    effort: Effort | None

    def __post_init__(self) -> None:
        names = Counter(function.name for function in self.functions)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ApiError(400, f"tools: more than one is named {repeated[0]}.", param="tools")
        if (size := sum(function.for_worker().ByteSize() for function in self.functions)) > MAX_TOOLS_BYTES:
            raise ApiError(
                400, f"tools: they have {size:,} bytes, and the limit is {MAX_TOOLS_BYTES:,}.", param="tools"
            )
        if isinstance(self.choice, Named) and self.choice.name not in names:
            raise ApiError(400, f"tool_choice: tools has none named {self.choice.name}.", param="tool_choice")
        if self.choice == "required" and not names:
            raise ApiError(400, "tool_choice: a call is required, but there are no tools.", param="tool_choice")

    @property
    def attachments(self) -> list[Attachment]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Attachment)]

    def for_worker(self, texts: dict[str, str], template: str = "") -> pb.Conversation:
        """`texts` has each attachment's, by its param. The model's chat template is needed only for an effort."""
        variables = (_thinking(self.effort, template) if self.effort else {}) | self.template_variables
        conversation = pb.Conversation(
            messages=[turn.message for turn in self.turns],
            tools=[function.for_worker() for function in self.functions],
            tool_choice=TOOL_MODES["required" if isinstance(self.choice, Named) else self.choice],
            required_tool=self.choice.name if isinstance(self.choice, Named) else "",
            single_tool_call=not self.parallel_calls,
            template_variables=_as_text(variables) if variables else "",
        )
        for message, turn in zip(conversation.messages, self.turns, strict=True):
            message.content = "\n".join(part if isinstance(part, str) else texts[part.param] for part in turn.parts)
        return conversation


def _thinking(effort: Effort, template: str) -> Json:
    """The variables by which this template asks for that effort. Most have only a switch."""
    settings = {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}
    read = {name: value for name, value in settings.items() if re.search(rf"\b(if|elif|not|and|or) {name}\b", template)}
    if read or (effort == "none" and "<think>" not in template):
        return read
    message = "This model's chat template has no setting for thinking, so a reasoning effort would change nothing."
    raise ApiError(400, f"{message} Leave it out.", param="reasoning_effort")
