"""Turns a request's inputs into token ids, or refuses it. Nothing is ever cut short."""

from collections.abc import Iterator, Sequence

import numpy as np

from baton_contract.worker_pb2 import MAX_EMBED_INPUTS, Embed
from baton_worker.embedding.embedder import CHARACTERS_PER_TOKEN, SPARE_CHARACTERS, Embedder, Tokens
from baton_worker.engine.prompts import Prompts
from baton_worker.engine.refusal import Refused

# About this much of a request is tokenised before other requests have their turn.
_TURN_BYTES = 32_768
_SEND_TEXT = "Send text. With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False."


def turns(request: Embed) -> Iterator[range]:
    first = size_bytes = 0
    for index, given in enumerate(request.inputs, 1):
        size_bytes += given.ByteSize()
        if size_bytes >= _TURN_BYTES or index == len(request.inputs):
            yield range(first, index)
            first, size_bytes = index, 0


class Inputs:
    def __init__(self, embedder: Embedder, prompts: Prompts) -> None:
        self._embedder = embedder
        self._prompts = prompts
        self._most_tokens = prompts.context_tokens
        self._most_characters = CHARACTERS_PER_TOKEN * prompts.context_tokens + SPARE_CHARACTERS
        # The model's start and end tokens, if it has both.
        empty, word = embedder.encode(""), embedder.encode("a")
        is_framed = not embedder.prompt and len(empty) == 2 and [word[0], word[-1]] == empty
        self._frame = empty if is_framed else None

    def check(self, request: Embed) -> None:
        """What is known without tokenising."""
        if not 1 <= len(request.inputs) <= MAX_EMBED_INPUTS:
            raise Refused(f"A request has 1 to {MAX_EMBED_INPUTS} inputs, not {len(request.inputs)}.", param="input")
        width, shorter = self._embedder.width, self._embedder.shorter_widths
        if request.dimensions not in (0, width, *shorter):
            choices = f"can be cut only to {', '.join(map(str, shorter))}" if shorter else "names no shorter length"
            raise Refused(
                f"This model's vectors have {width} dimensions, and it {choices}, so {request.dimensions} is not "
                "possible. Leave out dimensions.",
                param="dimensions",
            )

    def encode(self, request: Embed, indices: range) -> list[Tokens]:
        return [np.array(self._encode(request.inputs[index], f"input[{index}]"), np.int32) for index in indices]

    def _encode(self, given: Embed.Input, param: str) -> Sequence[int]:
        tokens: Sequence[int] = given.token_ids.ids
        if tokens:
            self._check_origin(tokens, param)
        elif text := given.text:
            tokens = self._encode_text(text, param)
        if not tokens:
            raise Refused(f"{param} is empty, so it has no embedding. Leave it out.", param=param)
        if len(tokens) > self._most_tokens:
            raise self._too_long(f"{len(tokens)} tokens", f"{self._most_tokens}", param)
        self._prompts.check_ids(tokens, param)
        return tokens

    def _encode_text(self, text: str, param: str) -> list[int]:
        if len(text) > self._most_characters:
            limit = f"{self._most_tokens} tokens, in at most {self._most_characters} characters"
            raise self._too_long(f"{len(text)} characters", limit, param)
        try:
            return self._embedder.encode(text)
        except Exception as error:  # the agent would take a failed call for a lost worker, and keep trying
            raise Refused(f"The model's tokenizer failed on {param}: {error}", param=param) from error

    def _check_origin(self, tokens: Sequence[int], param: str) -> None:
        """Some clients send OpenAI's ids whatever the model. Most of those exist here too, and mean other words."""
        if self._frame is None:
            raise Refused(
                f"{param} is token ids, and this model's own cannot be told from another's. {_SEND_TEXT}", param=param
            )
        if [tokens[0], tokens[-1]] != self._frame:
            raise Refused(
                f"{param} is token ids of another model: this one's start with {self._frame[0]} and end with "
                f"{self._frame[1]}. {_SEND_TEXT}",
                param=param,
            )

    def _too_long(self, length: str, limit: str, param: str) -> Refused:
        return Refused(
            f"{param} has {length}, but this deployment's limit is {limit}. Split it into shorter texts.",
            param=param,
            code="context_length_exceeded",
        )
