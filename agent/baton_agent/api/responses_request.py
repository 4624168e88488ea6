"""The body of a request for a response, which must hold the whole conversation. Pure."""

import re
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from baton_agent.api.attachments import Attachment
from baton_agent.api.bodies import Json, Object, by_type, or_string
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
    Schema,
    Talk,
    ToolMode,
    Turn,
)
from baton_agent.api.requests import Count, Generation, TopCount
from baton_contract import worker_pb2 as pb

STATELESS = "Baton stores no responses. Send the whole conversation as input"
_PARAMS = {
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "max_tokens": "max_output_tokens",
}
# What an item has when it is sent back as it was received.
_RECEIVED = frozenset({"id", "status"})


class _Text(Object):
    harmless = CACHE_HINTS | {"annotations", "logprobs", "parsed"}

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class _File(File):
    harmless = CACHE_HINTS | {"detail"}  # that of the pages' images, which are not read

    type: Literal["input_file"]


type _Part = Annotated[
    _Text | _File, by_type(_Text, _File, refused=dict.fromkeys(("input_image", "input_audio"), NO_IMAGES))
]
type _Parts = Annotated[list[_Part], Field(fail_fast=True)]


type _Content = Annotated[_Parts, or_string(_Parts, lambda text: [{"type": "input_text", "text": text}])]


def _parts(content: _Parts, param: str) -> list[str | Attachment]:
    return [
        part.text if isinstance(part, _Text) else part.attachment(f"{param}[{index}]")
        for index, part in enumerate(content)
    ]


class _Message(Object):
    harmless = _RECEIVED | {"phase"}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(Object):
    harmless = _RECEIVED
    unimplemented: ClassVar = {"encrypted_content": ("",)}

    type: Literal["reasoning"]
    content: Annotated[list[_Text], Field(fail_fast=True)] = Field([])
    summary: Annotated[list[_Text], Field(fail_fast=True)] = Field([])


class _Call(Call):
    harmless = Call.harmless | _RECEIVED

    type: Literal["function_call"]
    call_id: str


class _Output(Object):
    harmless = _RECEIVED

    type: Literal["function_call_output"]
    call_id: Annotated[str, Field(min_length=1)]
    name: str = ""
    output: _Content


type _Item = Annotated[
    _Message | _Reasoning | _Call | _Output,
    by_type(_Message, _Reasoning, _Call, _Output, refused={"item_reference": STATELESS}),
]
type _Items = Annotated[list[_Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class _Tool(Function):
    type: Literal["function"]


class _NamedTool(Named):
    type: Literal["function"]


class _SchemaFormat(Schema):
    type: Literal["json_schema"]


class _TextOptions(Object):
    unimplemented: ClassVar = {"verbosity": ("medium",)}

    format: Annotated[PlainFormat | _SchemaFormat, by_type(PlainFormat, _SchemaFormat)] = PlainFormat()


class _ReasoningOptions(Object):
    harmless = frozenset({"summary", "generate_summary"})  # the thinking itself is given

    effort: Effort | None = None


class ResponsesRequest(Generation):
    unimplemented: ClassVar = {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "store": (False,),
        "background": (False,),
        "truncation": ("disabled",),
    }
    reasons: ClassVar = dict.fromkeys(unimplemented, STATELESS) | {"truncation": "Baton never cuts a prompt short"}

    input: Annotated[_Items, or_string(_Items, lambda text: [{"role": "user", "content": text}])]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[Annotated[_Tool, by_type(_Tool)]], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field([])
    tool_choice: Annotated[ToolMode | _NamedTool, by_type(_NamedTool, words=TOOL_MODES)] = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    chat_template_kwargs: BoundedJson = Field({})
    top_logprobs: TopCount = 0
    # Thinking is given in the clear, and can be sent back as it is.
    include: Annotated[
        list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]], Field(fail_fast=True)
    ] = Field([])

    def talk(self) -> Talk:
        turns = [Turn.of("system", [self.instructions])] if self.instructions else []
        for index, item in enumerate(self.input):
            _add(turns, item, f"input[{index}]")
        variables, effort = self.chat_template_kwargs, self.reasoning.effort
        return Talk(turns, self.tools, self.tool_choice, self.parallel_tool_calls, variables, effort)

    def settings(self) -> Json:
        """What a response repeats of its request."""
        names = {"model", "instructions", "max_output_tokens", "temperature", "top_p", "top_logprobs", "reasoning"}
        names |= {"text", "tools", "tool_choice", "parallel_tool_calls"}
        return self.model_dump(include=names, by_alias=True) | {"store": False, "truncation": "disabled"}

    def param_for(self, param: str, choice: int) -> str:
        # An index into the messages is not one into the input, and tools and formats are flat here.
        return _PARAMS.get(re.split(r"[.\[]", param)[0], param.replace(".function", ""))

    def _particulars(self) -> pb.GenerateRequest:
        is_scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return pb.GenerateRequest(
            max_tokens=self.max_output_tokens,
            sampling=pb.Sampling(top_logprobs=self.top_logprobs if is_scored else None),
            json_schema=self.text.format.for_worker(),
        )


def _add(turns: list[Turn], item: _Item, param: str) -> None:
    """An assistant's thinking, text and calls are separate items, and one message to a chat template."""
    open_turn = turns[-1] if turns and turns[-1].message.role == "assistant" else None
    match item:
        case _Reasoning():
            reasoning = "\n".join(part.text for part in item.content or item.summary)
            turns.append(Turn.of("assistant", message=pb.Message(reasoning=reasoning)))
        case _Call():
            if open_turn is None:
                turns.append(Turn.of("assistant"))
            turns[-1].message.tool_calls.append(item.for_worker(item.call_id))
        case _Output():
            message = pb.Message(tool_call_id=item.call_id, name=item.name)
            turns.append(Turn.of("tool", _parts(item.output, f"{param}.output"), message))
        case _Message(role="assistant") if open_turn and (open_turn.message.tool_calls or not open_turn.parts):
            open_turn.parts.extend(_parts(item.content, f"{param}.content"))
        case _Message():
            turns.append(Turn.of(item.role, _parts(item.content, f"{param}.content")))
