"""How long `baton extract` takes for 100 full pages, from the start of the command to its end."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.benchmarks.report import Figure
from tests.worker.documents.making import column, drawn, placed, prose

PAGES, LINES, LIMIT_S, ROUNDS = 100, 58, 2, 5
LAYOUTS = {
    "one column": lambda seed: column(60, 780, prose(seed, LINES, 475)),
    "two columns": lambda seed: column(60, 780, prose(seed, LINES, 230)) + column(305, 780, prose(-seed, LINES, 230)),
    "tables": lambda seed: [
        (60 + 60 * cell, 780 - 16 * row, f"{seed * row * cell:,}") for row in range(45) for cell in range(8)
    ],
}


def measure(options, _):
    for name, layout in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "pages.pdf"
            path.write_bytes(drawn(*(placed(layout(seed)) for seed in range(1, PAGES + 1))))
            times_s = []
            for _ in options.each_round(ROUNDS):
                began_s = time.perf_counter()
                text = subprocess.check_output([*options.baton, "extract", path], text=True)
                times_s.append(time.perf_counter() - began_s)
        assert f"[Page {PAGES}]" in text
        title = f"extracting {PAGES} pages of {name} ({len(text) // PAGES:,} characters each)"
        yield Figure.at_most(title, statistics.median(times_s), LIMIT_S, "s", times_s=times_s)
