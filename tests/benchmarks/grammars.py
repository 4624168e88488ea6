"""What following a schema costs the rate of decoding."""

import statistics
import time

from tests.benchmarks.race import SETTLE_S, warm
from tests.benchmarks.report import Figure
from tests.benchmarks.rows import Row
from tests.benchmarks.serving import QUANTISED, SMALL_PLAIN, without_speculation
from tests.benchmarks.works import DECODING, TOTAL, conversation, question

FLOOR, TOKENS = 0.9, 64
_POINT = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "explanation": {"type": "string"}, "importance": {"type": "integer"}},
    "required": ["title", "explanation", "importance"],
    "additionalProperties": False,
}
# It cannot end within the tokens that are timed. Free strings, which allow most tokens, make the dearest masks.
_SCHEMA = {"type": "array", "items": _POINT, "minItems": 20}
_SETTINGS = {
    "constrained": {"response_format": {"type": "json_schema", "json_schema": {"name": "points", "schema": _SCHEMA}}},
    "free": {"ignore_eos": True},
}


def _row(name, label, system, clients):
    """The two write different text, so speculation is off: it would favour whichever is easier to guess."""
    metric = DECODING if clients == 1 else TOTAL

    def measure(options, server):
        warm(server(system), name)
        server(system).answer([conversation("Hello.", name)], max_tokens=2, **_SETTINGS["constrained"])
        rates, tokens = {kind: [] for kind in _SETTINGS}, options.count(TOKENS)
        for number in options.each_round(5):
            for kind in list(_SETTINGS)[:: -1 if number % 2 else 1]:
                asked = [
                    conversation(question(number + client), name, kind, number, client) for client in range(clients)
                ]
                time.sleep(SETTLE_S)
                replies = server(system).answer(asked, max_tokens=tokens, **_SETTINGS[kind])
                assert {reply.tokens for reply in replies} == {tokens}, "an answer ended early"
                assert kind == "free" or all(reply.text.startswith("[") for reply in replies)
                rates[kind].append(metric.of(replies))
        ours, free = map(statistics.median, rates.values())
        title = f"{label}: with a schema against without"
        yield Figure(title, f"{ours:.3g} / {free:.3g} {metric.unit}", ours / free, FLOOR, raw=rates)

    return Row(name, measure, (system,))


ROWS = [
    _row("schema/one", "135M, one client", SMALL_PLAIN, 1),
    _row("schema/eight", "135M, eight clients", SMALL_PLAIN, 8),
    _row("schema/quantised", "1.7B Q4_K_M, one client", without_speculation(QUANTISED), 1),
]
