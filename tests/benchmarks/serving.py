"""Baton beside transformers: the same prompts, in turns, in one run."""

import contextlib
import statistics
import time
from dataclasses import dataclass

from tests.benchmarks.report import Figure
from tests.benchmarks.systems import Baton, Transformers

TOPICS = [
    "why the sky is blue",
    "how a bicycle's gears work",
    "what a compiler does",
    "how bread rises",
    "why tides happen twice a day",
    "how vaccines train the immune system",
    "what inflation does to savings",
    "how a refrigerator moves heat",
]
QUESTIONS = [[{"role": "user", "content": f"Explain in detail {topic}."}] for topic in TOPICS]
LOG = " ".join(f"On day {day} the pump ran for {day * 7 % 23} hours." for day in range(1, 33))
PEER, WHOLE, SLICED = "transformers", "Baton", "Baton, 3 slices"


@dataclass(frozen=True)
class Work:
    name: str
    conversations: list
    max_tokens: int
    floor: float | None = None  # of Baton's speed over the peer's
    sliced_floor: float | None = None  # of three slices' speed over the whole model's


WORKS = [
    Work("one client", QUESTIONS[:1], 64, floor=1.5, sliced_floor=0.85),
    Work("eight clients", QUESTIONS, 64, floor=2, sliced_floor=0.85),
    Work("500-token prompt", [[{"role": "user", "content": f"{LOG} Summarise this."}]], 1),
]


def compare(model, repeats, baton):
    with contextlib.ExitStack() as stack:
        systems = {
            WHOLE: stack.enter_context(Baton.running(model, 1, baton)),
            SLICED: stack.enter_context(Baton.running(model, 3, baton)),
            PEER: stack.enter_context(Transformers.running(model)),
        }
        for system in systems.values():
            system.answer(QUESTIONS[:1], 4)
        for work in WORKS:
            yield from _race(systems, work, repeats)
            if work.name == "eight clients":
                ours, theirs = (systems[name].memory_bytes() / 1e9 for name in (WHOLE, PEER))
                yield Figure("memory after that", f"{ours:.2f} / {theirs:.2f} GB", ours / theirs, ceiling=0.65)


def _race(systems, work, repeats):
    seconds, answers = {name: [] for name in systems}, {}
    for _ in range(repeats):
        for name, system in systems.items():
            began = time.perf_counter()
            answers[name] = system.answer(work.conversations, work.max_tokens)
            seconds[name].append(time.perf_counter() - began)
    assert answers[WHOLE] == answers[SLICED] == answers[PEER], f"the answers differ: {answers}"

    tokens = sum(answer.tokens for answer in answers[PEER])
    median = {name: statistics.median(times) for name, times in seconds.items()}
    for ours, theirs, floor in [(WHOLE, PEER, work.floor), (SLICED, WHOLE, work.sliced_floor)]:
        if work.max_tokens > 1:
            measured = f"{tokens / median[ours]:.1f} / {tokens / median[theirs]:.1f} tokens/s"
        else:
            measured = f"{median[ours]:.2f} / {median[theirs]:.2f} s"
        yield Figure(f"{work.name}: {ours} against {theirs}", measured, median[theirs] / median[ours], floor=floor)
