"""Run as `python -m tests.worker.fast.peak FILE LAYERS CACHE_TOKENS PARALLEL`: fills the cache and reports as JSON."""

import json
import re
import sys
from pathlib import Path

import grpc  # noqa: F401 (a worker holds it too)

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, Row
from tests.parity.fast_models import load_whole


def main(path, layers, cache_tokens, parallel):
    whole = load_whole(path, layers=layers, cache_tokens=cache_tokens, parallel=parallel, threads=2).slice
    share, chunk = cache_tokens // parallel, MAX_STEP_TOKENS // parallel
    for start in range(0, share, chunk):
        tokens = range(min(chunk, share - start))
        whole.forward([Row(sequence=s, start=start, tokens=tokens, outputs=1) for s in range(parallel)], None)
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print(json.dumps({"peak_bytes": 1024 * int(peak_kib), "modules": list(sys.modules)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
