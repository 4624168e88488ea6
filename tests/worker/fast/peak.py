"""Run as `python -m tests.worker.fast.peak FILE FIRST END CACHE_TOKENS PARALLEL`: fills a cache, and reports."""

import json
import re
import sys
from pathlib import Path

import grpc  # noqa: F401 (a worker holds it too)
import numpy as np

from baton_contract.worker_pb2 import MAX_GUESSED_TOKENS, MAX_STEP_TOKENS, Row
from baton_worker import tuning
from baton_worker.fast.files import read_model
from tests.parity.fast_models import load_slice


def main(path, first, end, cache_tokens, parallel):
    tuning.apply()
    header = read_model(path)
    width = header.tensors["token_embd.weight"].shape[0]
    loaded = load_slice(path, range(first, end), header.layer_count, cache_tokens=cache_tokens, parallel=parallel)
    share, chunk = cache_tokens // parallel, MAX_STEP_TOKENS // parallel
    for start in range(0, share, chunk):
        tokens = range(min(chunk, share - start))
        outputs = min(len(tokens), 1 + MAX_GUESSED_TOKENS // parallel)
        rows = [Row(sequence=s, start=start, tokens=tokens, outputs=outputs) for s in range(parallel)]
        loaded.slice.forward(rows, np.ones((len(tokens) * parallel, width), np.float32) if first else None)
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print(json.dumps({"peak_bytes": 1024 * int(peak_kib), "modules": list(sys.modules)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
