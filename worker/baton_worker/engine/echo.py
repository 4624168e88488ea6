"""Gives a prompt back, with what the model thought of each of its tokens. Pure."""

from collections.abc import Sequence

from baton_contract.worker_pb2 import Echo, GenerateRequest, Sample, ScoredToken
from baton_worker.engine.backend import Tokenizer


def spell(tokens: Sequence[int], tokenizer: Tokenizer) -> str:
    """The text that they came from, control tokens too."""
    text = b"".join(map(tokenizer.spelling, tokens)).decode(errors="replace")
    return text.removeprefix(" ") if tokenizer.vocabulary.strips_leading_space else text


def scored_token(sample: Sample, tokenizer: Tokenizer) -> ScoredToken:
    top = [
        ScoredToken(spelling=tokenizer.spelling(token), logprob=logprob)
        for token, logprob in zip(sample.top_tokens, sample.top_logprobs, strict=True)
    ]
    return ScoredToken(spelling=tokenizer.spelling(sample.token), logprob=sample.logprob, top=top)


class PendingEcho:
    def __init__(self, request: GenerateRequest, prompt: Sequence[int], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.echo = Echo(text=request.text if request.HasField("text") else spell(prompt, tokenizer))
        self.unscored = 0  # how many of the prompt's last tokens still lack a score
        if request.sampling.HasField("top_logprobs"):
            self.echo.tokens.add(spelling=tokenizer.spelling(prompt[0]))
            self.unscored = len(prompt) - 1

    def take(self, position: int, samples: Sequence[Sample]) -> None:
        """The scores of the tokens from `position` on. A prompt that was evicted may have some scored twice."""
        for sample in samples[len(self.echo.tokens) - position :]:
            self.echo.tokens.append(scored_token(sample, self._tokenizer))
            self.unscored -= 1
