"""What one top-p draw costs the last slice, over a vocabulary the size of Qwen's."""

import statistics
import time

import numpy as np

from baton_contract.worker_pb2 import Sampling
from baton_worker.engine.sampling import choose
from tests.benchmarks.report import Figure

VOCABULARY, DRAWS, LIMIT_MS = 150_000, 300, 1


def _peaked(random):
    """As a language model's: a few likely tokens, and a long tail that is not negligible."""
    logits = random.normal(0, 2.5, VOCABULARY)
    logits[random.choice(VOCABULARY, 50, replace=False)] = 19 - 2 * np.log(np.arange(1, 51))
    return logits


def _flat(random):
    """The worst case, in which the nucleus holds most of the vocabulary."""
    return random.normal(0, 1, VOCABULARY)


def measure(options, _):
    random, settings = np.random.default_rng(0), Sampling(temperature=1, top_p=0.95, seed=1)
    for name, make in (("peaked", _peaked), ("flat", _flat)):
        times_ms = []
        for position in range(options.count(DRAWS)):
            logits, before = make(random).astype(np.float32), np.zeros(position + 1, np.uint32)
            began_s = time.perf_counter()
            choose(logits, settings, before, 1)
            times_ms.append(1000 * (time.perf_counter() - began_s))
        title = f"a top-p draw from {VOCABULARY:,} {name} logits"
        yield Figure.at_most(title, statistics.median(times_ms), LIMIT_MS, "ms", times_ms=times_ms)
