"""The requests that put a deployment through each of its ways of computing, and what it answered."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton_agent.errors import BatonError
from baton_contract.jobs import Progress
from baton_contract.worker_pb2 import GenerateRequest, Sampling, TokenIds

TOP_COUNT = 5
ANSWER_TOKENS = 24
# Past four chunks, and past the sliding windows of gpt-oss and Gemma 3.
LONG_PROMPT_TOKENS = 1100
# No multiple of a page, so that a prefix cache has to divide one.
_PREFIX_TOKENS = 75

# Real text, because on random tokens a model magnifies rounding as it never does in use.
_SENTENCES = (
    "The ferry leaves the harbour at a quarter past six.\n",
    "Water boils at a lower temperature on a mountain.\n",
    "She counted 48 sheep, and then 17 more came back.\n",
    "Why does bread rise when it is kept warm?\n",
    "def area(width, height): return width * height\n",
    "In winter the lake freezes from the shore inwards.\n",
    "Paris and Lyon are joined by a fast railway.\n",
    "A violin has four strings, and a guitar has six.\n",
    "Please send the invoice before the end of March.\n",
    "Bees tell each other where flowers are by dancing.\n",
    "Der Zug nach Berlin hat zehn Minuten Verspätung.\n",
    "Nobody had opened the cellar door for years.\n",
    "Iron rusts faster in salt water than in rain.\n",
    "Our team lost the first match, but won the cup.\n",
    "Mix the flour with two eggs and a little milk.\n",
    "Light from the Sun takes eight minutes to reach us.\n",
)


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    answer: list[int]
    # For each token of the answer: its own logprob, and then the largest, in falling order.
    logprobs: list[list[float]]
    is_greedy: bool
    cached_tokens: int
    guessed_tokens: int


@dataclass(frozen=True)
class Case:
    name: str
    replies: list[Reply]


# Sends all the requests at the same moment, and waits for every reply.
type Ask = Callable[[Sequence[GenerateRequest]], list[Reply]]


def run_trial(ask: Ask, context_tokens: int, long_prompt_tokens: int, progress: Progress) -> list[Case]:
    room_tokens = context_tokens - ANSWER_TOKENS
    if room_tokens < _PREFIX_TOKENS:
        raise BatonError(
            f"A context of {context_tokens} tokens is too short to check. "
            f"Deploy the model with a --context of at least {_PREFIX_TOKENS + ANSWER_TOKENS}."
        )
    progress("Asking the deployment for its tokens", 0, 0)
    encoded = [reply.prompt for reply in ask([GenerateRequest(text=text, max_tokens=1) for text in _SENTENCES])]
    # What the tokenizer puts before every text.
    beginning = [same[0] for same in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*encoded, strict=False))]
    sentences, chance = [ids[len(beginning) :] for ids in encoded], random.Random(0)

    def text(count: int, start: Sequence[int] = beginning) -> list[int]:
        shuffled = (
            token for _ in itertools.count() for ids in chance.sample(sentences, len(sentences)) for token in ids
        )
        return list(itertools.islice(itertools.chain(start, shuffled), min(count, room_tokens)))

    def case(name: str, prompts: Sequence[list[int]], temperature: float) -> Case:
        progress(f"Asking the deployment: {name}", 0, 0)
        return Case(name, ask([_request(prompt, temperature) for prompt in prompts]))

    long = case("a long prompt", [text(long_prompt_tokens)], 0)
    several = case("three at once", [text(count) for count in (5, 17, 48)], 0.8)
    prefix = case("a repeated prefix", [text(_PREFIX_TOKENS + 10, long.replies[0].prompt[:_PREFIX_TOKENS])], 0.8)
    # An answer that only repeats its prompt is one that speculation can guess.
    said = several.replies[0].prompt + several.replies[0].answer
    repeated = said + said[len(beginning) :] + said[len(beginning) : len(beginning) + 8]
    return [long, several, prefix, case("a follow-up", [repeated[:room_tokens]], 0)]


def _request(prompt: list[int], temperature: float) -> GenerateRequest:
    return GenerateRequest(
        token_ids=TokenIds(ids=prompt),
        sampling=Sampling(seed=1, temperature=temperature, top_k=20, top_logprobs=TOP_COUNT),
        max_tokens=ANSWER_TOKENS,
        ignore_eos=True,
    )
