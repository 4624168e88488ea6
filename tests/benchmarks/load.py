"""Harder work than a short question: a long context, a crowd, a second turn, and a long prompt beside a stream."""

import contextlib
import functools
import itertools
import statistics
import time
from dataclasses import replace

from tests.benchmarks.client import text_of
from tests.benchmarks.race import Versus, compare, race, warm
from tests.benchmarks.report import Figure
from tests.benchmarks.rows import Row
from tests.benchmarks.serving import DEEP_LLAMA, SMALL, SMALL_LLAMA, SMALL_PLAIN
from tests.benchmarks.works import DECODING, TOTAL, conversation, decoding_after, long_question, question

CONTEXT_FLOOR = 0.85
CROWD = 64
# Of the longest wait for an answer, over what it would be if every client were served alike. Each client asks twice,
# so one that was passed over until the end would show about 2.
STARVATION_CEILING = 1.5
SECOND_TURN_FLOOR = 10
LONG_PROMPT_TOKENS = 2000

SLICED_GGUF = replace(SMALL, quantisation="q8_0", flags=("--slices", 2))


def _long_context(options, server):
    """Without speculation, which a long text could only flatter."""
    figures = []
    for tokens, peer in ((100, SMALL_LLAMA), (4000, DEEP_LLAMA)):
        contest, work = Versus(SMALL_PLAIN, peer), decoding_after(tokens)
        turns = race(options, server, (SMALL_PLAIN, peer), "context", work)
        figures.append(compare(f"135M, {work.name}", DECODING, contest, turns))
        yield figures[-1]
    short, long = (figure.ratio for figure in figures)
    assert short and long, "one of the two races failed"
    name = "135M, the ratio to llama-server after 4,000 tokens, against that after 100"
    yield Figure(name, f"{long:.2f} / {short:.2f}", long / short, CONTEXT_FLOOR)


def _crowd(options, server):
    """Each client asks again as soon as it is answered."""
    baton = server(SMALL)

    def serve(clients, requests_each, number):
        def client(index):
            chats = (
                conversation(question(index + each), clients, number, index, each) for each in range(requests_each)
            )
            return [baton.ask(messages, max_tokens=options.count(16)) for messages in chats]

        with baton.threads(clients) as threads:
            return list(itertools.chain.from_iterable(threads.map(client, range(clients))))

    warm(baton, "crowd")
    rounds = [(serve(8, 6, number), serve(CROWD, 2, number)) for number in options.each_round(2)]
    rates = {clients: [TOTAL.of(each[side]) for each in rounds] for side, clients in enumerate((8, CROWD))}
    few, many = map(statistics.median, rates.values())
    yield Figure(f"135M, {CROWD} clients against eight", f"{many:.3g} / {few:.3g} tokens/s", many / few, 1, raw=rates)

    def waits_s(replies):
        fair_s = CROWD * statistics.mean(reply.tokens for reply in replies) / TOTAL.of(replies)
        return max(reply.whole_s for reply in replies), fair_s

    longest_s, fair_s = max((waits_s(crowd) for _, crowd in rounds), key=lambda pair: pair[0] / pair[1])
    name = f"135M, {CROWD} clients: the slowest answer against an equal share"
    yield Figure(name, f"{longest_s:.3g} / {fair_s:.3g} s", longest_s / fair_s, ceiling=STARVATION_CEILING)


def _second_turn(system, label, options, server):
    baton, raw = server(system), {"cold_s": [], "second_s": [], "cached_tokens": []}
    warm(baton, "second turn")
    for number in options.each_round(2):
        messages = conversation(long_question(options.count(LONG_PROMPT_TOKENS), number), "second turn", number)
        first = baton.ask(messages, max_tokens=24)
        messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": question(number)}]
        second = baton.ask(messages, max_tokens=1)
        for values, value in zip(raw.values(), (first.wait_s, second.wait_s, second.cached_tokens), strict=True):
            values.append(value)
    cold_s, second_s, cached = map(statistics.median, raw.values())
    name = f"{label}, first token of a second turn after 2,000 tokens, against the first turn's"
    measured = f"{second_s:.3g} / {cold_s:.3g} s, {cached:.0f} tokens cached"
    yield Figure(name, measured, cold_s / second_s, SECOND_TURN_FLOOR, raw=raw)


def _stall(options, server):
    def longest_gap_s(system, number):
        text = long_question(options.count(LONG_PROMPT_TOKENS), number)
        events = server(system).events(
            conversation(question(number), "stream", number), max_tokens=2000, ignore_eos=True
        )
        with contextlib.closing(events), server(system).threads(1) as thread:
            arrivals_s = (time.perf_counter() for event in events if text_of(event))
            times_s = list(itertools.islice(arrivals_s, 8))[-1:]
            newcomer = thread.submit(server(system).ask, conversation(text, "stall", number), max_tokens=1)
            while not newcomer.done():
                times_s.append(next(arrivals_s))
            times_s.append(next(arrivals_s))
        return max(later - earlier for earlier, later in itertools.pairwise(times_s)), newcomer.result().wait_s

    systems = (SMALL, SMALL_LLAMA)
    for system in systems:
        warm(server(system), "stall")
    rounds = [{system.name: longest_gap_s(system, number) for system in systems} for number in options.each_round(2)]
    (ours_s, prompt_s), (theirs_s, _) = (
        map(statistics.median, zip(*(each[system.name] for each in rounds), strict=True)) for system in systems
    )
    name = "135M, longest gap in a stream while 2,000 tokens arrive: Baton against llama-server"
    measured = f"{ours_s:.3g} / {theirs_s:.3g} s, and the prompt took Baton {prompt_s:.3g} s"
    yield Figure(name, measured, theirs_s / ours_s, 1, raw={"gap_s and prompt_s": rounds})


ROWS = [
    Row("small/context", _long_context, (SMALL_PLAIN, SMALL_LLAMA, DEEP_LLAMA)),
    Row("small/stall", _stall, (SMALL, SMALL_LLAMA)),
    Row("small/crowd", _crowd, (SMALL,)),
    Row("small/second-turn", functools.partial(_second_turn, SMALL, "135M"), (SMALL,)),
    Row(
        "small/second-turn-gguf",
        functools.partial(_second_turn, SLICED_GGUF, "135M Q8_0 in two slices"),
        (SLICED_GGUF,),
    ),
]
