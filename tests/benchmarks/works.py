"""What the servers are asked, and what is timed."""

import functools
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from tests.benchmarks import edits
from tests.models import SMOL, download

TOPICS = [
    "why the sky is blue",
    "how a bicycle's gears work",
    "what a compiler does",
    "how bread rises",
    "why tides happen twice a day",
    "how vaccines train the immune system",
    "what inflation does to savings",
    "how a refrigerator moves heat",
    "why leaves change colour in autumn",
    "how a suspension bridge carries its load",
    "what happens inside a volcano",
]
# The template's opening and a digit or two of the ticket: all that two cold prompts can share.
SHARED_TOKENS = 8
# What the template and the question add to a passage.
WRAPPING_TOKENS = 35


@dataclass(frozen=True)
class Metric:
    unit: str
    of: Callable
    """From one round's replies."""

    def speed_ratio(self, ours, theirs):
        return theirs / ours if self.unit == "s" else ours / theirs


def _total_rate(replies):
    span_s = max(reply.ended_at_s for reply in replies) - min(reply.sent_at_s for reply in replies)
    return sum(reply.tokens for reply in replies) / span_s


DECODING = Metric("tokens/s", lambda replies: (replies[0].tokens - 1) / (replies[0].whole_s - replies[0].wait_s))
TOTAL = Metric("tokens/s", _total_rate)
FIRST_TOKEN = Metric("s", lambda replies: replies[0].wait_s)


@dataclass(frozen=True)
class Work:
    name: str
    questions: Callable
    """From the options and the round's number: one for each client."""
    metric: Metric
    max_tokens: int
    rounds: int
    settings: dict = field(default_factory=dict)
    check: Callable | None = None
    """Given the round's number and an answer, it raises if that is not the whole, right answer."""
    cold: bool = True
    """No two prompts start alike, and a prefix cache must find nothing."""

    def conversations(self, options, label, number):
        ticket = (label, self.name, number if self.cold else 0)
        return [conversation(text, *ticket, client) for client, text in enumerate(self.questions(options, number))]


def conversation(text, *ticket):
    """The ticket decides the first tokens, so different tickets share no prefix to speak of."""
    system = f"{zlib.crc32(repr(ticket).encode()) % 100_000:05}. Be helpful."
    return [{"role": "system", "content": system}, {"role": "user", "content": text}]


def question(number):
    return f"Explain in detail {TOPICS[number % len(TOPICS)]}."


def passage(tokens, start=0):
    """Real prose that every Python carries: its own language reference."""
    tokenizer, ids = _reference()
    return tokenizer.decode(ids[start : start + tokens])


def long_question(tokens, number=0):
    return f"{passage(max(tokens - WRAPPING_TOKENS, 1), number * tokens)}\n\nExplain this text in detail."


def one_client(max_tokens, rounds=3, name="one client"):
    return Work(name, lambda _, number: [question(number)], DECODING, max_tokens, rounds)


def eight_clients(max_tokens, rounds=2):
    def questions(_, number):
        return [question(8 * number + client) for client in range(8)]

    return Work("eight clients", questions, TOTAL, max_tokens, rounds)


def decoding_after(tokens):
    """Every round has the same prompt, so that only the first waits for it."""

    def questions(options, _):
        return [long_question(options.count(tokens))]

    return Work(f"decoding after {tokens:,} tokens", questions, DECODING, 64, 3, {"ignore_eos": True}, cold=False)


LONG_PROMPT = Work(
    "500-token prompt", lambda options, number: [long_question(options.count(500), number)], FIRST_TOKEN, 1, 2
)
EDIT = Work("edit", lambda _, number: [edits.request(number)], DECODING, 300, 2, {"stop": [edits.END]}, edits.check)


@functools.cache
def _reference():
    tokenizer = Tokenizer.from_file(str(download(SMOL) / "tokenizer.json"))
    text = re.sub(r"[\s*=+|-]{2,}|\n", " ", " ".join(topics[name] for name in ("specialnames", "types", "execmodel")))
    return tokenizer, tokenizer.encode(text).ids
