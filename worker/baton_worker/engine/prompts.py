"""Turns a request into token ids and what its answer must look like, or refuses it."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from baton_contract.worker_pb2 import Conversation, GenerateRequest, Tokenize
from baton_worker.engine.backend import Tokenizer
from baton_worker.engine.chat.dialect import Dialect
from baton_worker.engine.chat.formats import Shape
from baton_worker.engine.chat.messages import offered_tools
from baton_worker.engine.confined.child import Failed
from baton_worker.engine.echo import spell
from baton_worker.engine.grammar.building import grammar_for
from baton_worker.engine.grammar.guide import pack_spellings
from baton_worker.engine.multimodal import refuse_images
from baton_worker.engine.refusal import Refused
from baton_worker.engine.template import ChatTemplate, Span

# A tokenizer needs some hundred bytes of memory for each character, so a long text is first counted in pieces.
_PIECE_CHARACTERS = 16_384
# Counting in pieces overcounts by far less than this factor.
_SURELY_TOO_LONG = 2
# A text that is only tokenised may be this long, however small the context.
_MOST_TOKENISED = 250_000
_TOKENISING = ThreadPoolExecutor(max_workers=1, thread_name_prefix="tokenise")


async def in_turn[*Arguments, Result](work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """One prompt is tokenised at a time, which bounds the memory for it and keeps requests in order of arrival."""
    return await asyncio.get_running_loop().run_in_executor(_TOKENISING, work, *arguments)


@dataclass(frozen=True)
class Prepared:
    tokens: list[int]
    shape: Shape
    grammar: str  # empty if the answer is free


@dataclass(frozen=True)
class LaidOut:
    """A conversation as its template writes it."""

    template: ChatTemplate
    spans: list[Span]
    tokens: list[int]


@contextmanager
def _refusing(param: str) -> Iterator[None]:
    try:
        yield
    except Refused:
        raise
    except Failed as error:
        raise Refused(f"The model's chat template failed: {error}", param="messages") from None
    except Exception as error:  # the agent would take a failed call for a lost worker, and keep trying
        raise Refused(f"The model's tokenizer failed on this text: {error}", param=param) from error


def _prompt_param(request: GenerateRequest) -> str:
    return "messages" if request.HasField("conversation") else "prompt"


def _texts(conversation: Conversation) -> Iterator[str]:
    """What a template is sure to show. It may leave out earlier thinking."""
    for message in conversation.messages:
        yield f"{message.name}\n{message.content}"
        yield from (call.arguments for call in message.tool_calls)
    yield from (tool.description for tool in offered_tools(conversation))


def _brackets(conversation: Conversation) -> int:
    """In every field. A few are only the lengths of fields."""
    return sum(map(conversation.SerializeToString().count, b"<["))


class Prompts:
    def __init__(self, tokenizer: Tokenizer, context_tokens: int) -> None:
        self.tokenizer = tokenizer
        self.context_tokens = context_tokens
        self._most_tokenised = max(_MOST_TOKENISED, _SURELY_TOO_LONG * context_tokens)
        self.spellings = b""  # see Step.spellings; made for the first request that has a grammar

    def prepare(self, request: GenerateRequest) -> Prepared:
        tokens, shape = self.encode(request), Shape(is_json=bool(request.json_schema))
        with _refusing(_prompt_param(request)):
            if request.HasField("conversation"):
                shape = self._dialect.shape(request.conversation, tokens, is_json=shape.is_json)
            if (grammar := grammar_for(request, shape)) and not self.spellings:
                self.spellings = pack_spellings(self.tokenizer)
        return Prepared(tokens, shape, grammar)

    def encode(self, request: GenerateRequest) -> list[int]:
        self.check_ids(request.sampling.logit_bias, "logit_bias")
        if not all(map(math.isfinite, request.sampling.logit_bias.values())):
            raise Refused("Each logit_bias must be a finite number.", param="logit_bias")
        with _refusing(_prompt_param(request)):
            return self._encode(request)

    def tokenize(self, request: Tokenize) -> list[int]:
        if request.HasField("conversation"):
            return self.lay_out(request.conversation).tokens
        with _refusing("prompt"):
            return self._encode_text(request.text, self._most_tokenised, bare=request.bare)

    def lay_out(self, conversation: Conversation, *, is_complete: bool = False) -> LaidOut:
        with _refusing("messages"):
            return self._lay_out(conversation, self._most_tokenised, is_complete=is_complete)

    def detokenize(self, tokens: Sequence[int]) -> str:
        # One token can spell hundreds of bytes.
        if len(tokens) > self._most_tokenised:
            raise Refused(f"There are {len(tokens)} tokens. Send {self._most_tokenised} at a time.", param="tokens")
        self.check_ids(tokens, "tokens")
        return spell(tokens, self.tokenizer)

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        if (largest := max(tokens, default=0)) >= (size := self.tokenizer.vocabulary.size):
            raise Refused(
                f"There is token id {largest} in {param}, but this model's ids end at {size - 1}.", param=param
            )

    def _encode(self, request: GenerateRequest) -> list[int]:
        most = _SURELY_TOO_LONG * self.context_tokens
        if request.HasField("replay"):
            param, tokens = "prompt", list(request.replay.prompt)
        elif request.HasField("conversation"):
            param, tokens = "messages", self._lay_out(request.conversation, most).tokens
        elif request.HasField("token_ids"):
            param, tokens = "prompt", list(request.token_ids.ids)
        else:
            param, tokens = "prompt", self._encode_text(request.text, most)

        if not tokens:
            raise Refused("The prompt has no tokens.", param=param)
        only_echoes = request.HasField("max_tokens") and not request.max_tokens
        if len(tokens) + (not only_echoes) > self.context_tokens:
            raise self._too_long(str(len(tokens)), param)
        self.check_ids(tokens, param)
        refuse_images(tokens, self.tokenizer.vocabulary, param)
        return tokens

    def _encode_text(self, text: str, most_tokens: int, *, bare: bool = False) -> list[int]:
        self._refuse_if_huge(text, most_tokens, "prompt")
        beginning = self.tokenizer.vocabulary.named.get("bos_token")
        has_beginning = bool(beginning and text.startswith(beginning))
        return self.tokenizer.encode(text, parse_special=True, add_special=not (bare or has_beginning))

    def _lay_out(self, conversation: Conversation, most_tokens: int, *, is_complete: bool = False) -> LaidOut:
        written = "".join(_texts(conversation))
        self._refuse_if_huge(written, most_tokens, "messages")
        # A bracket may have to be disguised, which takes hundreds of bytes, even where the template will not show it.
        if (brackets := _brackets(conversation)) > self._most_tokenised:
            raise Refused(
                f"The messages have {brackets:,} brackets (< and [), and the limit is {self._most_tokenised:,}. "
                "Leave out earlier thinking, or send fewer messages.",
                param="messages",
            )
        template, spans = self._dialect.render(conversation, is_complete=is_complete)
        if len(rendered := "".join(span.text for span in spans)) > 2 * len(written):
            self._refuse_if_huge(rendered, most_tokens, "messages")

        # Tokens merge across spans, and a control token can swallow or add the space beside it. So only the text as a
        # whole gives exactly the ids that the model trained on.
        first, *others = template.cut_typed_controls(spans)
        tokens = self.tokenizer.encode(first, parse_special=True, add_special=False)
        for piece in others:
            tokens += self.encode_continuation(piece)
        # The unknown token is also what a tokenizer gives for a character that it lacks.
        unknown = self.tokenizer.vocabulary.special.get(self.tokenizer.vocabulary.named.get("unk_token", ""))
        controls = Counter(token for token in tokens if token in template.control_ids and token != unknown)
        if typed := controls - Counter(span.control for span in spans if span.control is not None):
            spelling = self.tokenizer.spelling(next(iter(typed))).decode(errors="replace")
            raise Refused(
                f"A message holds text that this model can only read as its control token {spelling!r}. Remove it.",
                param="messages",
            )
        beginning = self.tokenizer.vocabulary.chat_beginning
        return LaidOut(template, spans, tokens if beginning is None or beginning in tokens else [beginning, *tokens])

    def encode_continuation(self, text: str, *, parse_special: bool = True) -> list[int]:
        """SentencePiece puts a space in front of a text, so something goes first to take it, and is then dropped."""
        encode = partial(self.tokenizer.encode, parse_special=parse_special, add_special=False)
        for lead in "a\n":
            if (both := encode(lead + text))[: len(alone := encode(lead))] == alone:
                return both[len(alone) :]
        return encode(text)

    @cached_property
    def _dialect(self) -> Dialect:
        return Dialect(self.tokenizer)

    def _refuse_if_huge(self, text: str, most_tokens: int, param: str) -> None:
        if len(text) <= _PIECE_CHARACTERS:
            return
        tokens = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            tokens += len(self.tokenizer.encode(piece, parse_special=True, add_special=False))
            if tokens > most_tokens:
                count = f"about {tokens * len(text) // (start + len(piece))}"
                if most_tokens == _MOST_TOKENISED:
                    raise Refused(f"The text has {count} tokens. Tokenize {most_tokens} at a time.", param=param)
                raise self._too_long(count, param)

    def _too_long(self, count: str, param: str) -> Refused:
        return Refused(
            f"The prompt has {count} tokens, but this deployment's context is {self.context_tokens} tokens, "
            "answer included. Shorten the prompt, or deploy the model with a larger --context.",
            param=param,
            code="context_length_exceeded",
        )
