"""The ways in which models mark their thinking and their calls of tools."""

from dataclasses import dataclass
from enum import Enum, auto


class Layout(Enum):
    TAGGED = auto()  # OPENER {"name": ..., "arguments": ...} CLOSER, for each call
    LISTED = auto()  # OPENER [{"name": ..., "arguments": ...}, ...]
    BARE = auto()  # {"name": ..., "parameters": ...}; ... as the whole reply, perhaps after an OPENER
    NAMED = auto()  # OPENER name [ARGS] {...}, for each call
    CHANNEL = auto()  # a message that is addressed to the tool


@dataclass(frozen=True)
class CallFormat:
    layout: Layout
    # Found in a template's text for the call `f(k="v")`, less its white space.
    sign: str
    openers: tuple[str, ...] = ()  # the usual one first
    closer: str = ""
    # Found in the instructions of a template that does not write calls itself, less their white space.
    instruction: str = ""
    result_role: str = "tool"
    short_ids: bool = False  # whether a call's id must be nine letters or digits


CALL_ID, ARGUMENTS = "[CALL_ID]", "[ARGS]"
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"

_OBJECT = r'\{"name":"f","arguments":\{"k":"v"\}'
HERMES = CallFormat(
    Layout.TAGGED,
    rf"<tool_call>{_OBJECT}\}}</tool_call>",
    ("<tool_call>",),
    "</tool_call>",
    instruction='<tool_call>{"name":',
)
LLAMA = CallFormat(
    Layout.BARE, r'<\|(end_header_id|python_tag)\|>\{"name":"f","parameters":\{"k":"v"\}\}', ("<|python_tag|>",)
)
MISTRAL = CallFormat(Layout.LISTED, rf"\[TOOL_CALLS\]\[{_OBJECT}", ("[TOOL_CALLS]",), short_ids=True)
MISTRAL_NAMED = CallFormat(
    Layout.NAMED, r'\[TOOL_CALLS\]f(\[CALL_ID\]\w+)?\[ARGS\]\{"k":"v"\}', ("[TOOL_CALLS]",), short_ids=True
)
# Granite 3.1 is told to write the first opener, and often writes the second. Granite 4 writes as Hermes does.
GRANITE = CallFormat(
    Layout.LISTED,
    rf"<\|tool_call\|>\[{_OBJECT}",
    ("<|tool_call|>", "<tool_call>"),
    instruction="<|tool_call|>followedbyaJSONlist",
    result_role="tool_response",
)
HARMONY = CallFormat(Layout.CHANNEL, r'to=functions\.f<\|channel\|>commentary.*<\|message\|>\{"k":"v"\}<\|call\|>')
CALL_FORMATS = (HERMES, LLAMA, MISTRAL, MISTRAL_NAMED, GRANITE, HARMONY)

THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))

# A reply is read as text, and so is constrained as text. Where these are control tokens, they count as their spelling.
MARKERS = frozenset(
    {CALL_ID, ARGUMENTS, START, CHANNEL, CONSTRAIN, MESSAGE, END}
    | {marker for each in CALL_FORMATS for marker in (*each.openers, each.closer) if marker}
    | {tag for tags in THINKING_TAGS for tag in tags}
)


@dataclass(frozen=True)
class Shape:
    """What one reply may hold besides text."""

    thinking: tuple[str, str] | None = None  # the tags
    is_thinking: bool = False  # whether the prompt has opened them
    has_channels: bool = False
    calls: CallFormat | None = None
    tools: tuple[str, ...] = ()
    single_call: bool = False
    is_json: bool = False  # then the reply is either calls or JSON, in which markers mean nothing

    @property
    def markers(self) -> frozenset[str]:
        """Those that its reader looks for."""
        markers = {*(self.thinking or ()), *((START, CHANNEL, CONSTRAIN, MESSAGE, END) if self.has_channels else ())}
        if self.calls:
            markers.update([*self.calls.openers, self.calls.closer, CALL_ID, ARGUMENTS])
        return MARKERS & markers
