"""Lays a record out as the tokens that serving would give the model, followed by those that it should answer."""

from collections.abc import Iterator, Sequence

from baton_contract.worker_pb2 import Conversation, Example, Tokenize
from baton_worker.engine.backend import Tokenizer
from baton_worker.engine.chat.formats import THINKING_TAGS
from baton_worker.engine.echo import spell
from baton_worker.engine.prompts import Prompts
from baton_worker.engine.refusal import Refused
from baton_worker.engine.template import Span
from baton_worker.examples.records import Fault, Record


class TooLong(Fault):
    def __init__(self, tokens: int, max_tokens: int) -> None:
        super().__init__(f"it has {tokens:,} tokens, and the limit is {max_tokens:,}.")
        self.tokens = tokens


class Layout:
    def __init__(self, tokenizer: Tokenizer, max_tokens: int) -> None:
        self._prompts = Prompts(tokenizer, max_tokens)
        self._max_tokens = max_tokens
        self._vocabulary = vocabulary = tokenizer.vocabulary
        named_end = vocabulary.special.get(vocabulary.named.get("eos_token", ""))
        self._end = named_end if named_end in vocabulary.stop_ids else min(vocabulary.stop_ids, default=None)

    def examples(self, record: Record) -> list[Example]:
        """One, unless the template rewrites earlier turns, as those do that drop earlier thinking.

        Then each answer is learnt after the very prompt that it would follow in serving.
        """
        examples: list[tuple[list[int], bytearray]] = []
        for prompt, answer in self._turns(record):
            if not examples or prompt[: len(examples[-1][0])] != examples[-1][0]:
                examples.append(([], bytearray()))
            tokens, counted = examples[-1]
            counted += b"\0" * (len(prompt) - len(tokens)) + b"\1" * len(answer)
            tokens[:] = [*prompt, *answer]
        return [Example(tokens=tokens, counted=bytes(counted)) for tokens, counted in examples]

    def _turns(self, record: Record) -> list[tuple[list[int], list[int]]]:
        turns = []
        try:
            for index in reversed(record.taught):  # the longest first
                prompt, answer = self._chat(record, index) if self._vocabulary.chat_template else self._plain(record)
                if (count := len(prompt) + len(answer := self._ended(answer))) > self._max_tokens:
                    raise TooLong(count, self._max_tokens)
                turns.append((prompt, answer))
                if (reasoning := record.conversation.messages[index].reasoning) and not self._says(answer, reasoning):
                    record.unused.add("reasoning_content")  # the template has no place for it
        except Refused as refused:
            raise Fault(refused.refusal.message) from None
        return turns[::-1]

    def _says(self, tokens: list[int], text: str) -> bool:
        """A tokenizer may normalise what it is given, and a template may trim it."""
        tokenizer = self._prompts.tokenizer
        wanted = spell(self._prompts.encode_continuation(text, parse_special=False), tokenizer)
        return wanted.strip() in spell(tokens, tokenizer)

    def _plain(self, record: Record) -> tuple[list[int], list[int]]:
        if not record.is_pair:
            raise Fault(
                "it is a conversation, and this model has no chat template. "
                "Use prompts and completions, or an instruction-tuned model."
            )
        prompt, answer = (message.content for message in record.conversation.messages)
        tokens = self._prompts.tokenize(Tokenize(text=prompt))
        self._prompts.tokenize(Tokenize(text=answer))  # refuses a huge one
        return tokens, self._prompts.encode_continuation(answer, parse_special=False)

    def _chat(self, record: Record, index: int) -> tuple[list[int], list[int]]:
        messages, tools = record.conversation.messages, record.conversation.tools
        asked = self._prompts.lay_out(Conversation(messages=messages[:index], tools=tools))
        answered = self._prompts.lay_out(Conversation(messages=messages[: index + 1], tools=tools), is_complete=True)
        if answered.tokens[: len(asked.tokens)] == asked.tokens:
            return asked.tokens, answered.tokens[len(asked.tokens) :]
        # Tokens have merged across the prompt's end, where the model can only go on with a new one.
        spans = _answer(asked.spans, answered.spans, Span(messages[index].reasoning))
        pieces = answered.template.cut_typed_controls(spans)
        return asked.tokens, [token for piece in pieces for token in self._prompts.encode_continuation(piece)]

    def _ended(self, answer: list[int]) -> list[int]:
        """Up to the token at which serving stops. A model that was not taught that one would run on."""
        for at, token in enumerate(answer):
            if token in self._vocabulary.stop_ids:
                return answer[: at + 1]
        return answer if self._end is None else [*answer, self._end]


def _answer(asked: Sequence[Span], answered: Sequence[Span], reasoning: Span) -> list[Span]:
    prompt, whole = ("".join(span.text for span in spans) for spans in (asked, answered))
    if whole.startswith(prompt):
        return list(_from(answered, len(prompt)))
    for opener, closer in THINKING_TAGS:
        # The prompt opens a thought, which the template leaves out of a finished turn.
        before, opened, rest = prompt.rpartition(opener)
        if opened and not rest.strip() and whole.startswith(before) and closer not in whole[len(before) :]:
            closing = Span(closer, control=-1)  # any id says that nobody typed it
            return [reasoning, Span("\n"), closing, Span("\n\n"), *_from(answered, len(before))]
    raise Fault(
        "this model's chat template writes an answer that does not continue its own prompt, "
        "so Baton cannot tell which tokens are the assistant's. Train another model."
    )


def _from(spans: Sequence[Span], offset: int) -> Iterator[Span]:
    for span in spans:
        if offset < len(span.text):
            yield span if offset <= 0 else Span(span.text[offset:])
        offset -= len(span.text)
