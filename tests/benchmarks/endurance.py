"""Memory over 10,000 requests. The model is tiny, so that its weights hide no leak and the requests take minutes."""

import contextlib
import itertools
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from tests.benchmarks.client import Server
from tests.benchmarks.report import Figure
from tests.benchmarks.works import conversation, passage
from tests.harness import serving
from tests.memory import resident_bytes
from tests.parity.tiny import save_model

REQUESTS, SAMPLES, CLIENTS = 10_000, 10, 8
# By this sample the cache and the allocators have filled.
SETTLED = 2
GROWTH_CEILING = 1.02


def measure(options, _):
    each, words = options.count(REQUESTS) // SAMPLES, passage(5000).split()
    with tempfile.TemporaryDirectory() as folder:
        model = save_model("llama", Path(folder, "model"), eos_token_id=None)
        with serving(model, "--slices", 2, baton=options.baton) as node:
            server = Server(urlsplit(node.url).port, node.deployment()["name"], node.key)
            pids = {"agent": node.process.pid, **dict(zip(("first worker", "last worker"), node.pids(), strict=True))}
            samples = {name: [] for name in pids}
            with server.threads(CLIENTS) as clients:
                for numbers in itertools.batched(range(each * SAMPLES), each):
                    list(clients.map(lambda number: _request(server, words, random.Random(number)), numbers))
                    for name, pid in pids.items():
                        samples[name].append(resident_bytes(pid, "VmRSS"))
            assert node.pids() == list(pids.values())[1:], "a worker was restarted"
            peaks = [(resident_bytes(part["pid"]), part["estimated_bytes"]) for part in node.deployment()["slices"]]
    for name, sizes in samples.items():
        early, late = sizes[SETTLED - 1], sizes[-1]
        title = f"memory after {each * SAMPLES:,} requests against after {each * SETTLED:,}: {name}"
        measured = f"{late / 1e6:.1f} / {early / 1e6:.1f} MB"
        yield Figure(title, measured, late / early, ceiling=GROWTH_CEILING, raw={"resident_bytes": sizes})
    peak, estimate = max(peaks, key=lambda pair: pair[0] / pair[1])
    measured = f"{peak / 1e6:.0f} / {estimate / 1e6:.0f} MB"
    yield Figure("the fuller worker's peak meanwhile, against its estimate", measured, peak / estimate, ceiling=1)


def _request(server, words, draw):
    """Shared and new prefixes, greedy and sampled, streamed and not. One in twenty is abandoned in mid-answer."""
    start = draw.randrange(len(words))
    text = " ".join(words[start : start + draw.randint(1, 20)])[:200] or "Hello."
    messages = conversation(text, draw.randrange(draw.choice([4, 10**6])))
    settings = draw.choice(
        [{}, {"temperature": 0.8, "top_p": 0.9}, {"logprobs": True, "top_logprobs": 5}, {"stop": "e"}]
    )
    if draw.random() < 0.05:
        with contextlib.closing(server.events(messages, max_tokens=100, **settings)) as events:
            next(events)
    else:
        replace(server, streams=draw.random() < 0.7).ask(messages, max_tokens=draw.randint(1, 6), **settings)
