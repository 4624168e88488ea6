"""Run as a program: fills the cache of each model named, and prints the process's memory before and at the peak."""

import ctypes
import json
import random
import re
import sys
from pathlib import Path

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, LoadRequest, Row
from baton_worker import backends, tuning
from baton_worker.engine.backend import Progress

CONTEXT_TOKENS = 512
PARALLEL = 64
CACHE_TOKENS = 1024


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def fill(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    layer_count = config.get("num_hidden_layers") or config["n_layer"]
    request = LoadRequest(
        path=folder,
        end_layer=layer_count,
        layer_count=layer_count,
        context_tokens=CONTEXT_TOKENS,
        parallel=PARALLEL,
        cache_tokens=CACHE_TOKENS,
        threads=2,
    )
    layers = backends.load(request, Progress()).slice
    load_peak = status_bytes("VmHWM")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    loaded = status_bytes("VmRSS")

    def row(sequence, start, count):
        return Row(sequence=sequence, start=start, tokens=random.Random(start).choices(range(256), k=count), outputs=1)

    for sequence in range(CACHE_TOKENS // CONTEXT_TOKENS):
        for start in range(0, CONTEXT_TOKENS, MAX_STEP_TOKENS):
            layers.forward([row(sequence, start, MAX_STEP_TOKENS)], None)
    layers.forward([row(sequence, 0, MAX_STEP_TOKENS // PARALLEL) for sequence in range(PARALLEL)], None)
    peak = status_bytes("VmHWM")
    return {"peak": max(load_peak, peak), "growth": peak - loaded}


if __name__ == "__main__":
    tuning.apply()
    print(json.dumps([fill(folder) for folder in sys.argv[1:]]))
