"""For each line of standard input, a JSON list of requests, prints the seconds that sentence-transformers took."""

import json
import sys
import time

from sentence_transformers import SentenceTransformer

if __name__ == "__main__":
    model = SentenceTransformer(sys.argv[1], device="cpu")
    for line in sys.stdin:
        requests, began_s = json.loads(line), time.perf_counter()
        for texts in requests:
            model.encode(texts)
        print(time.perf_counter() - began_s, flush=True)
