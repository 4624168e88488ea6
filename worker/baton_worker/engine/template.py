"""Renders a conversation with the model's chat template, in a sandbox, so that what users typed stays text."""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from os.path import commonprefix
from typing import Any

from baton_worker.engine.backend import Vocabulary
from baton_worker.engine.chat.formats import MARKERS, THINKING_TAGS
from baton_worker.engine.confined.child import ask
from baton_worker.engine.multimodal import in_parts, needs_parts

# Some models leave their role markers unlisted as control tokens: DeepSeek's, and gpt-oss's in llama.cpp. Others' are
# ordinary added tokens, such as </tool_response>, and are known by the template's use of them.
_ROLE_MARKER = re.compile("<[|\uff5c].+[|\uff5c]>")
_TAG = re.compile(r"<.+>|\[.+\]")
_THINKING = frozenset(tag for tags in THINKING_TAGS for tag in tags)
_UP_TO_LAST_WORD_END = re.compile(r".*[^\W_](?=\W)", re.DOTALL)


@dataclass(frozen=True)
class Span:
    text: str
    control: int | None = None  # the token's id, if the span is a control token that the template wrote


class ChatTemplate:
    """A template may trim, test and rearrange messages, so there is no telling afterwards which words were whose.

    Instead, wherever a message spells a control token, its first character is disguised while the template runs.
    Every control token in the output is then the template's own.
    """

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self._source, self._named = source, vocabulary.named
        markers = {
            text: token
            for text, token in vocabulary.added.items()
            if _ROLE_MARKER.fullmatch(text) or text in MARKERS or (_TAG.fullmatch(text) and text in source)
        }
        # A template that deletes words from a message could join two halves of a control token.
        self._hides_brackets = bool(re.search(r"\breplace\s*\(", source))
        self._special = {**vocabulary.special, **markers}
        self.control_ids = frozenset(self._special.values())
        self._control = re.compile(f"({any_of(self._special)})")
        self._beginnings = {text[:end] for text in self._special for end in range(1, len(text))}
        self._longest = max(map(len, self._special), default=0)
        self._mark = f"~{secrets.randbits(64)}~"  # no letters, so that no filter can change it
        self._disguised = re.compile(f"{self._mark}([0-9]+)~")

    def render(self, variables: Mapping[str, Any], *, is_complete: bool = False) -> list[Span]:
        """What a client wrote must be disguised. Raises `confined.child.Failed`.

        A conversation that is complete gets no prompt for a further answer.
        """
        if self._needs_parts:
            variables = {**variables, "messages": in_parts(variables["messages"])}
        text = self._text(variables, is_complete=is_complete)
        return [
            Span(piece, self._special[piece]) if index % 2 else Span(self._reveal(piece))
            for index, piece in enumerate(self._control.split(text))
            if piece
        ]

    def _text(self, variables: Mapping[str, Any], *, is_complete: bool = False) -> str:
        variables = {"documents": None, **variables, **self._named, "add_generation_prompt": not is_complete}
        return ask("rendering", self._source, variables)

    @cached_property
    def _needs_parts(self) -> bool:
        return needs_parts(self._source, lambda turns: self._text({"messages": turns, "tools": None}))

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

    def disguise(self, value: Any, *, may_think: bool = False) -> Any:
        """Every string in a JSON value. With `may_think`, thinking tags are left for the template to look for."""
        if isinstance(value, dict):
            return {self.disguise(key): self.disguise(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.disguise(each) for each in value]
        return self._disguise(value, _THINKING if may_think else frozenset()) if isinstance(value, str) else value

    def _disguise(self, text: str, spared: frozenset[str]) -> str:
        starts = {found.start() for found in self._spelt_controls(text) if found[0] not in spared}
        if self._hides_brackets:
            brackets = re.finditer(rf"(?!{any_of(spared)})[<\[]", text)
            starts.update(found.start() for found in brackets)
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
    return _tree(ordered) if (ordered := sorted(set(texts) - {""})) else "(?!)"


def _tree(ordered: list[str]) -> str:
    """Shared beginnings are written once. Else `re` tries a thousand reserved tokens at each bracket, with the GIL."""
    shared = commonprefix(ordered)  # noqa: RUF071 (these are no paths)
    endings = [text[len(shared) :] for text in ordered if text != shared]
    branches = "|".join(_tree(list(group)) for _, group in groupby(endings, key=lambda ending: ending[0]))
    return re.escape(shared) + (f"(?:{branches}){'?' * (shared == ordered[0])}" if endings else "")
