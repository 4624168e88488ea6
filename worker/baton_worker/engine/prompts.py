"""Turns a request's prompt into token ids, or refuses it."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from baton_contract.worker_pb2 import GenerateRequest, Message, Refusal
from baton_worker.engine.backend import Tokenizer
from baton_worker.engine.template import ChatTemplate

# A tokenizer needs some hundred bytes of memory for each character, so a long text is first counted in pieces.
_PIECE_CHARACTERS = 16_384
# Counting in pieces overcounts by far less than this factor.
_SURELY_TOO_LONG = 2


class Refused(Exception):
    def __init__(self, message: str, *, param: str, code: str = "") -> None:
        super().__init__(message)
        self.refusal = Refusal(message=message, param=param, code=code)


class Prompts:
    def __init__(self, tokenizer: Tokenizer, context_tokens: int) -> None:
        self.tokenizer = tokenizer
        self._context_tokens = context_tokens

    def encode(self, request: GenerateRequest) -> list[int]:
        try:
            return self._encode(request)
        except Refused:
            raise
        except Exception as error:  # the agent would take a failed call for a lost worker, and keep trying
            param = "messages" if request.HasField("conversation") else "prompt"
            raise Refused(f"The model's tokenizer failed on this text: {error}", param=param) from error

    def _encode(self, request: GenerateRequest) -> list[int]:
        if request.HasField("replay"):
            param, tokens = "prompt", list(request.replay.prompt)
        elif request.HasField("conversation"):
            param, tokens = "messages", self._encode_conversation(request.conversation.messages)
        elif request.HasField("token_ids"):
            param, tokens = "prompt", list(request.token_ids.ids)
        else:
            param, tokens = "prompt", self._encode_text(request.text)

        if not tokens:
            raise Refused("The prompt has no tokens.", param=param)
        if len(tokens) >= self._context_tokens:
            raise self._too_long(str(len(tokens)), param)
        if max(tokens) >= (size := self.tokenizer.vocabulary.size):
            raise Refused(
                f"The prompt has token id {max(tokens)}, but this model's ids end at {size - 1}.", param=param
            )
        return tokens

    def _encode_text(self, text: str) -> list[int]:
        self._refuse_if_huge(text, "prompt")
        beginning = self.tokenizer.vocabulary.named.get("bos_token")
        has_beginning = bool(beginning and text.startswith(beginning))
        return self.tokenizer.encode(text, parse_special=True, add_special=not has_beginning)

    def _encode_conversation(self, messages: Sequence[Message]) -> list[int]:
        self._refuse_if_huge("".join(f"{message.name}\n{message.content}" for message in messages), "messages")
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

    def _refuse_if_huge(self, text: str, param: str) -> None:
        if len(text) <= _PIECE_CHARACTERS:
            return
        tokens = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            tokens += len(self.tokenizer.encode(piece, parse_special=True, add_special=False))
            if tokens > _SURELY_TOO_LONG * self._context_tokens:
                raise self._too_long(f"about {tokens * len(text) // (start + len(piece))}", param)

    def _too_long(self, count: str, param: str) -> Refused:
        return Refused(
            f"The prompt has {count} tokens, but this deployment's context is {self._context_tokens} tokens, "
            "answer included. Shorten the prompt, or deploy the model with a larger --context.",
            param=param,
            code="context_length_exceeded",
        )
