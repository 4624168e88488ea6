"""Turns a request's prompt into token ids, or refuses it."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property

from baton_contract.worker_pb2 import GenerateRequest, Message, Refusal, Tokenize
from baton_worker.engine.backend import Tokenizer
from baton_worker.engine.template import ChatTemplate

# A tokenizer needs some hundred bytes of memory for each character, so a long text is first counted in pieces.
_PIECE_CHARACTERS = 16_384
# Counting in pieces overcounts by far less than this factor.
_SURELY_TOO_LONG = 2
# A text that is only tokenised may be this long, however small the context.
_MOST_TOKENISED = 262_144
_TOKENISING = ThreadPoolExecutor(max_workers=1, thread_name_prefix="tokenise")


async def in_turn[*Arguments, Result](work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """One prompt is tokenised at a time, which bounds the memory for it and keeps requests in order of arrival."""
    return await asyncio.get_running_loop().run_in_executor(_TOKENISING, work, *arguments)


class Refused(Exception):
    def __init__(self, message: str, *, param: str, code: str = "") -> None:
        super().__init__(message)
        self.refusal = Refusal(message=message, param=param, code=code)


@contextmanager
def _refusing(request: GenerateRequest | Tokenize) -> Iterator[None]:
    try:
        yield
    except Refused:
        raise
    except Exception as error:  # the agent would take a failed call for a lost worker, and keep trying
        param = "messages" if request.HasField("conversation") else "prompt"
        raise Refused(f"The model's tokenizer failed on this text: {error}", param=param) from error


class Prompts:
    def __init__(self, tokenizer: Tokenizer, context_tokens: int) -> None:
        self.tokenizer = tokenizer
        self.context_tokens = context_tokens

    def encode(self, request: GenerateRequest) -> list[int]:
        self.check_ids(request.sampling.logit_bias, "logit_bias")
        if not all(map(math.isfinite, request.sampling.logit_bias.values())):
            raise Refused("Each logit_bias must be a finite number.", param="logit_bias")
        with _refusing(request):
            return self._encode(request)

    def tokenize(self, request: Tokenize) -> list[int]:
        most = max(_MOST_TOKENISED, _SURELY_TOO_LONG * self.context_tokens)
        with _refusing(request):
            if request.HasField("conversation"):
                return self._encode_conversation(request.conversation.messages, most)
            return self._encode_text(request.text, most, bare=request.bare)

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
            param, tokens = "messages", self._encode_conversation(request.conversation.messages, most)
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
        return tokens

    def _encode_text(self, text: str, most_tokens: int, *, bare: bool = False) -> list[int]:
        self._refuse_if_huge(text, most_tokens, "prompt")
        beginning = self.tokenizer.vocabulary.named.get("bos_token")
        has_beginning = bool(beginning and text.startswith(beginning))
        return self.tokenizer.encode(text, parse_special=True, add_special=not (bare or has_beginning))

    def _encode_conversation(self, messages: Sequence[Message], most_tokens: int) -> list[int]:
        self._refuse_if_huge(
            "".join(f"{message.name}\n{message.content}" for message in messages), most_tokens, "messages"
        )
        source = self.tokenizer.vocabulary.chat_template
        if not source:
            raise Refused(
                "This model has no chat template, so it cannot take messages. "
                "Use /v1/completions, or an instruction-tuned model.",
                param="messages",
                code="no_chat_template",
            )
        try:
            spans = self._template.render(messages)
        except Exception as error:  # a template is a program, and can raise anything
            raise Refused(f"The model's chat template failed: {error}", param="messages") from None

        # Tokens merge across spans, and a control token can swallow or add the space beside it. So only the text as a
        # whole gives exactly the ids that the model trained on.
        first, *others = self._template.cut_typed_controls(spans)
        tokens = self.tokenizer.encode(first, parse_special=True, add_special=False)
        for piece in others:
            tokens += self._encode_continuation(piece)
        # The unknown token is also what a tokenizer gives for a character that it lacks.
        unknown = self.tokenizer.vocabulary.special.get(self.tokenizer.vocabulary.named.get("unk_token", ""))
        controls = Counter(token for token in tokens if token in self._template.control_ids and token != unknown)
        if typed := controls - Counter(span.control for span in spans if span.control is not None):
            spelling = self.tokenizer.spelling(next(iter(typed))).decode(errors="replace")
            raise Refused(
                f"A message holds text that this model can only read as its control token {spelling!r}. Remove it.",
                param="messages",
            )
        beginning = self.tokenizer.vocabulary.chat_beginning
        return tokens if beginning is None or beginning in tokens else [beginning, *tokens]

    def _encode_continuation(self, text: str) -> list[int]:
        """SentencePiece puts a space in front of a text, so a word goes first to take it, and is then dropped."""
        word, both = (self.tokenizer.encode(each, parse_special=True, add_special=False) for each in ("a", f"a{text}"))
        if both[: len(word)] == word:
            return both[len(word) :]
        return self.tokenizer.encode(text, parse_special=True, add_special=False)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer.vocabulary.chat_template or "", self.tokenizer.vocabulary)

    def _refuse_if_huge(self, text: str, most_tokens: int, param: str) -> None:
        if len(text) <= _PIECE_CHARACTERS:
            return
        tokens = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            tokens += len(self.tokenizer.encode(piece, parse_special=True, add_special=False))
            if tokens > most_tokens:
                raise self._too_long(f"about {tokens * len(text) // (start + len(piece))}", param)

    def _too_long(self, count: str, param: str) -> Refused:
        return Refused(
            f"The prompt has {count} tokens, but this deployment's context is {self.context_tokens} tokens, "
            "answer included. Shorten the prompt, or deploy the model with a larger --context.",
            param=param,
            code="context_length_exceeded",
        )
