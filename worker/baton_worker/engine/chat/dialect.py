"""How one model converses."""

from collections.abc import Sequence
from functools import cached_property

from baton_contract.worker_pb2 import Conversation
from baton_worker.engine.backend import Tokenizer
from baton_worker.engine.chat.formats import CHANNEL, THINKING_TAGS, Shape
from baton_worker.engine.chat.messages import involves_tools, offered_tools, template_variables
from baton_worker.engine.chat.probing import ToolSupport, probe
from baton_worker.engine.echo import spell
from baton_worker.engine.refusal import Refused
from baton_worker.engine.template import ChatTemplate, Span

# Enough for a tag that is spelt byte by byte, and the white space after it.
_ENDING_TOKENS = 16


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        if not (source := vocabulary.chat_template):
            raise Refused(
                "This model has no chat template, so it cannot take messages. "
                "Use /v1/completions, or an instruction-tuned model.",
                param="messages",
                code="no_chat_template",
            )
        self._plain = ChatTemplate(source, vocabulary)
        self._for_tools = (
            ChatTemplate(vocabulary.tool_template, vocabulary) if vocabulary.tool_template else self._plain
        )
        known = vocabulary.special.keys() | vocabulary.added.keys()
        self._thinking = next((tags for tags in THINKING_TAGS if any(t in source or t in known for t in tags)), None)
        self._has_channels = f"{CHANNEL}final" in source

    def render(self, conversation: Conversation, *, is_complete: bool = False) -> tuple[ChatTemplate, list[Span]]:
        template, support = (self._for_tools, self._support) if involves_tools(conversation) else (self._plain, None)
        variables = template_variables(conversation, template, support)
        if template is not self._plain:
            variables["tools"] = variables["tools"] or []  # a template that is only for tools counts on a list
        return template, template.render(variables, is_complete=is_complete)

    def shape(self, conversation: Conversation, prompt: Sequence[int], *, is_json: bool) -> Shape:
        """From the prompt's tokens and not from its rendering, which a replay does not repeat."""
        tools = tuple(tool.name for tool in offered_tools(conversation))
        ending = spell(prompt[-_ENDING_TOKENS:], self._tokenizer).rstrip()
        thinking = None if self._thinking and ending.endswith(self._thinking[1]) else self._thinking
        return Shape(
            thinking=thinking,
            is_thinking=bool(thinking and ending.endswith(thinking[0])),
            has_channels=self._has_channels,
            calls=self._support.format if tools else None,
            tools=tools,
            single_call=conversation.single_tool_call or bool(conversation.required_tool),
            is_json=is_json,
        )

    @cached_property
    def _support(self) -> ToolSupport:
        return probe(self._for_tools)
