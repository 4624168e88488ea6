"""Renders a conversation with the model's chat template, in a sandbox, so that what users typed stays text."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton_contract.worker_pb2 import Message
from baton_worker.engine.backend import Vocabulary

# Some models leave their role markers unlisted as control tokens: DeepSeek's, and gpt-oss's in llama.cpp. Tags such as
# </think> are not among these, because templates look for them in messages.
_ROLE_MARKER = re.compile("<[|\uff5c].+[|\uff5c]>")
_UP_TO_LAST_WORD_END = re.compile(r".*[^\W_](?=\W)", re.DOTALL)


@dataclass(frozen=True)
class Span:
    text: str
    control: int | None = None  # the token's id, if the span is a control token that the template wrote


class _GenerationBlocks(Extension):
    """Templates mark the assistant's words with {% generation %}, which changes nothing in their text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


# The settings and names that transformers gives a template.
_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))


class ChatTemplate:
    """A template may trim, test and rearrange messages, so there is no telling afterwards which words were whose.

    Instead, wherever a message spells a control token, its first character is disguised while the template runs.
    Every control token in the output is then the template's own.
    """

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self._template = _ENVIRONMENT.from_string(source, globals=dict(vocabulary.named))
        markers = {text: token for text, token in vocabulary.added.items() if _ROLE_MARKER.fullmatch(text)}
        self._special = {**vocabulary.special, **markers}
        self.control_ids = frozenset(self._special.values())
        self._control = re.compile(f"({any_of(self._special)})")
        self._beginnings = {text[:end] for text in self._special for end in range(1, len(text))}
        self._longest = max(map(len, self._special), default=0)
        self._mark = f"~{secrets.randbits(128)}~"  # no letters, so that no filter can change it
        self._disguised = re.compile(f"{self._mark}([0-9]+)~")

    def render(self, messages: Sequence[Message]) -> list[Span]:
        turns = [
            {"role": message.role, "content": self._disguise(message.content)}
            | ({"name": self._disguise(message.name)} if message.name else {})
            for message in messages
        ]
        text = self._template.render(messages=turns, add_generation_prompt=True, tools=None, documents=None)
        return [
            Span(piece, self._special[piece]) if index % 2 else Span(self._reveal(piece))
            for index, piece in enumerate(self._control.split(text))
            if piece
        ]

    def cut_typed_controls(self, spans: Sequence[Span]) -> list[str]:
        """The spans' text, cut inside each control token that the template did not write, and nowhere else.

        The cut goes between a word and its punctuation, which a tokenizer would part anyway.
        """
        cuts, offset = set(), 0
        for span in spans:
            for found in self._spelt_controls(span.text) if span.control is None else ():
                word = _UP_TO_LAST_WORD_END.match(found[0])
                cuts.add(offset + found.start() + (word.end() if word else 1))
            offset += len(span.text)
        text = "".join(span.text for span in spans)
        return [text[start:end] for start, end in pairwise([0, *sorted(cuts), offset])]

    def _spelt_controls(self, text: str) -> Iterator[re.Match[str]]:
        """Those that overlap too."""
        at = 0
        while found := self._control.search(text, at):
            yield found
            at = found.start() + 1

    def _disguise(self, text: str) -> str:
        starts = {found.start() for found in self._spelt_controls(text)}
        # The beginning of a control token at the very end could be completed by whatever the template puts next.
        end = len(text.rstrip())
        starts.update(at for at in range(max(0, end - self._longest), end) if text[at:end] in self._beginnings)

        pieces, done = [], 0
        for start in sorted(starts):
            pieces += [text[done:start], f"{self._mark}{ord(text[start])}~"]
            done = start + 1
        return "".join([*pieces, text[done:]])

    def _reveal(self, text: str) -> str:
        return self._disguised.sub(lambda found: chr(int(found[1])), text)


def any_of(texts: Iterable[str]) -> str:
    """A pattern that prefers the longest of the texts, and matches nothing if there are none."""
    return "|".join(re.escape(text) for text in sorted(texts, key=len, reverse=True) if text) or "(?!)"
