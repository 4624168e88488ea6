"""Turns one request's sampled tokens into the events that its client sees. Pure."""

import codecs
from collections.abc import Sequence

from baton_contract.worker_pb2 import Delta, Finished, GenerateEvent, GenerateRequest, Sample
from baton_worker.engine.backend import Tokenizer
from baton_worker.engine.chat.formats import MARKERS
from baton_worker.engine.chat.reading import Reader
from baton_worker.engine.echo import PendingEcho, scored_token
from baton_worker.engine.prompts import Prepared


class TextStream:
    """Releases text once it cannot become part of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def feed(self, text: str, *, final: bool) -> str:
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        cut = len(text)
        if not final:
            cut = next((at for at in range(cut) if any(stop.startswith(text[at:]) for stop in self._stops)), cut)
        self._held = text[cut:]
        return text[:cut]


class Answer:
    def __init__(self, request: GenerateRequest, tokenizer: Tokenizer, prepared: Prepared, room_tokens: int) -> None:
        vocabulary = tokenizer.vocabulary
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._reader = Reader(prepared.shape)
        self._text = TextStream(list(request.stop))
        self.max_tokens = min(room_tokens, request.max_tokens) if request.HasField("max_tokens") else room_tokens
        # A control token adds no text, so a stop string that spells one has to be found by its id.
        asked = frozenset(vocabulary.special[stop] for stop in request.stop if stop in vocabulary.special)
        self._stop_ids = asked if request.ignore_eos and not prepared.grammar else asked | vocabulary.stop_ids
        spelt = MARKERS if prepared.grammar else prepared.shape.markers
        self._silent_ids = vocabulary.stop_ids.union(
            token for text, token in vocabulary.special.items() if text not in spelt
        )
        self._scored = request.sampling.HasField("top_logprobs")
        self._is_chat = request.HasField("conversation")
        # A reply starts a text of its own; a completion continues the prompt, and needs its space.
        self._strip_space = self._is_chat and vocabulary.strips_leading_space
        self._tokens = self._reasoning_tokens = 0
        self.done = False
        echoes = request.echo and not request.replay.answer
        self._echo = PendingEcho(request, prepared.tokens, tokenizer) if echoes else None

    @property
    def unscored(self) -> int:
        """How many of the prompt's last tokens must be scored before the answer begins."""
        return self._echo.unscored if self._echo else 0

    def score(self, position: int, samples: Sequence[Sample]) -> list[GenerateEvent]:
        """Takes the scores of the prompt's tokens from `position` on."""
        if failed := [sample for sample in samples if sample.failure]:
            return self.take(failed[0])
        if not self._echo:
            return []
        self._echo.take(position, samples)
        return self._begin()

    def replay(self, tokens: Sequence[int]) -> list[GenerateEvent]:
        """Catches up with tokens whose deltas the client already has. The end is all that it may still lack."""
        events = [event for token in tokens if not self.done for event in self.take(Sample(token=token))]
        return self._begin() + [event for event in events if not event.HasField("delta")]

    def _begin(self) -> list[GenerateEvent]:
        if self.unscored:
            return []
        events = [GenerateEvent(echo=self._echo.echo)] if self._echo else []
        self._echo = None
        if not self.max_tokens:
            self.done = True
            events.append(GenerateEvent(finished=Finished(reason=Finished.REASON_LENGTH)))
        return events

    def take(self, sample: Sample) -> list[GenerateEvent]:
        if sample.failure:
            self.done = True
            return [GenerateEvent(failure=sample.failure)]

        self._tokens += 1
        ended = sample.token in self._stop_ids
        last = ended or self._tokens == self.max_tokens
        spelling = b"" if ended or sample.token in self._silent_ids else self._tokenizer.spelling(sample.token)
        if self._strip_space and spelling:
            spelling, self._strip_space = spelling.removeprefix(b" "), False
        was_thinking = self._reader.is_thinking
        parts = self._reader.feed(self._decoder.decode(spelling, last), final=last)
        self._reasoning_tokens += bool(was_thinking or self._reader.is_thinking or parts.reasoning)
        # Stop strings end the text only, not thinking or a call. Nor do they reach across a call.
        text = self._text.feed(parts.text, final=last or bool(parts.calls))
        delta = Delta(token=sample.token, text=text, reasoning=parts.reasoning, tool_calls=parts.calls)
        if self._scored and not (ended and self._is_chat):
            delta.tokens.append(scored_token(sample, self._tokenizer))

        events = [GenerateEvent(delta=delta)]
        whole = ended or self._text.stopped or self._reader.is_complete
        self.done = last or whole
        if self.done:
            reason = Finished.REASON_TOOL_CALLS if self._reader.calls else Finished.REASON_STOP
            finished = Finished(
                reason=reason if whole else Finished.REASON_LENGTH,
                completion_tokens=self._tokens,
                reasoning_tokens=self._reasoning_tokens,
            )
            events.append(GenerateEvent(finished=finished))
        return events
