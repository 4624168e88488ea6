"""all-MiniLM-L6-v2 through HTTP and the official SDK, against sentence-transformers with no server in between."""

import json
import random
import statistics
import subprocess
import time
from pathlib import Path

from tests.benchmarks.race import SETTLE_S
from tests.benchmarks.report import Figure
from tests.benchmarks.rows import Row
from tests.clients.__main__ import environment
from tests.harness import serving
from tests.models import MINILM, download_embedder

_WORDS = ["the", "operator", "carried", "a", "file", "through", "every", "gate", "while", "rain", "fell", "on", "it"]
# Requests, texts in each, and the range of a text's words.
WORKS = {
    "512 sentences in one request": (1, 512, (6, 30)),
    "64 passages in one request": (1, 64, (100, 250)),
    "one query at a time": (64, 1, (4, 14)),
}


def requests_of(work, options):
    chance, (requests, texts, words) = random.Random(0), WORKS[work]
    requests, texts = (options.count(count) if count > 1 else 1 for count in (requests, texts))
    return [[" ".join(chance.choices(_WORDS, k=chance.randint(*words))) for _ in range(texts)] for _ in range(requests)]


def measure(options, _):
    folder = download_embedder(MINILM)
    command = [environment() / "bin/python", Path(__file__).with_name("sentence_transformers_peer.py"), folder]
    with (
        serving(folder, baton=options.baton) as node,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
    ):
        create, name = node.client().embeddings.create, node.deployment()["name"]

        def ours(requests):
            began_s = time.perf_counter()
            for texts in requests:
                assert len(create(model=name, input=texts).data) == len(texts)
            return time.perf_counter() - began_s

        def theirs(requests):
            print(json.dumps(requests), file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        for work in WORKS:
            requests, rates = requests_of(work, options), {ours: [], theirs: []}
            for side in rates:
                side([requests[0][:32]])
            for number in options.each_round(5):
                for side in list(rates)[:: -1 if number % 2 else 1]:
                    time.sleep(SETTLE_S)
                    rates[side].append(sum(map(len, requests)) / side(requests))
            baton, library = map(statistics.median, rates.values())
            measured, raw = f"{baton:.0f} / {library:.0f} texts/s", {"baton": rates[ours], "peer": rates[theirs]}
            yield Figure(f"MiniLM: {work}", measured, baton / library, 1, peer="sentence-transformers", raw=raw)


ROWS = [Row("embeddings", measure)]
