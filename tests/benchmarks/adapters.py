"""What a rank-16 adapter on every matrix costs a slice's steps, beside the same slice's steps without it."""

import statistics
import tempfile
import time
from pathlib import Path

from baton_contract.worker_pb2 import Row
from tests.benchmarks.report import Figure
from tests.models import download
from tests.parity.proof import Oracle, Pipeline, random_tokens
from tests.parity.tiny_adapters import PeftOracle

MODEL, RANK, FLOOR = "HuggingFaceTB/SmolLM2-360M-Instruct", 16, 0.85
# Each row's adapter, its tokens, and the steps that are timed.
WORKS = {
    "one stream": (["a"], 1, 100),
    "eight streams, of two adapters and the base": (["a", "b", "", "a", "b", "", "a", "b"], 1, 60),
    "a chunk of 256 tokens": (["a"], 256, 10),
}


def measure(options, _):
    base = download(options.model(MODEL))
    pipeline = Pipeline(base, context_tokens=256, pages=32)
    with tempfile.TemporaryDirectory() as scratch:
        folder = PeftOracle(Oracle(base), Path(scratch), r=RANK).folder
        for adapter in ("a", "b"):  # each has memory of its own
            pipeline.slices[0].hold(adapter, folder)
    for label, (adapters, tokens, steps) in WORKS.items():
        times_s = {"adapted": [], "base": []}
        for _ in range(options.count(steps)):
            times_s["adapted"].append(_step_s(pipeline, adapters, tokens))
            times_s["base"].append(_step_s(pipeline, [""] * len(adapters), tokens))
        adapted, plain = (len(adapters) * tokens / statistics.median(each) for each in times_s.values())
        title = f"360M, {label}: with adapters against without"
        yield Figure(title, f"{adapted:.3g} / {plain:.3g} tokens/s", adapted / plain, FLOOR, raw=times_s)


def _step_s(pipeline, adapters, tokens):
    rows = [
        Row(sequence=sequence, tokens=random_tokens(tokens, sequence), outputs=1, adapter=adapter)
        for sequence, adapter in enumerate(adapters)
    ]
    began_s = time.perf_counter()
    pipeline.forward(rows)
    elapsed_s = time.perf_counter() - began_s
    for row in rows:
        pipeline.free(row.sequence)
    return elapsed_s
