"""Keeps each row's latest figures in a folder, as JSON, a Markdown table and a chart."""

import dataclasses
import datetime
import json

import llama_cpp
import psutil
import torch
import transformers

from tests.benchmarks import chart
from tests.benchmarks.peer_build import cpu_field
from tests.benchmarks.report import HEADER, Figure
from tests.benchmarks.systems import CORES

FORMAT = 1


def conditions(baton):
    return {
        "baton": baton,
        "machine": f"{len(CORES)} cores of {cpu_field('model name')}, {psutil.virtual_memory().total / 1e9:.0f} GB",
        "libraries": ", ".join(
            f"{module.__name__} {module.__version__}" for module in (llama_cpp, torch, transformers)
        ),
    }


class Results:
    def __init__(self, folder, names):
        """`names` are all the rows that there are, in the report's order."""
        self._folder, self._names, self._file = folder, names, folder / "results.json"
        stored = json.loads(self._file.read_text()) if self._file.exists() else {}
        self._rows = stored["rows"] if stored.get("format") == FORMAT else {}

    def record(self, name, figures, seconds, conditions):
        self._rows[name] = {
            "at": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "seconds": round(seconds),
            "conditions": conditions,
            "figures": list(map(dataclasses.asdict, figures)),
        }
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._file.with_suffix(".partial")
        partial.write_text(json.dumps({"format": FORMAT, "rows": self._rows}, indent=1))
        partial.replace(self._file)

    def write_report(self):
        rows = {name: self._rows[name] for name in self._names if name in self._rows}
        figures = [Figure(**figure) for row in rows.values() for figure in row["figures"]]
        runs = {}
        for name, row in rows.items():
            runs.setdefault("; ".join(row["conditions"].values()), []).append(name)
        notes = [f"- {conditions}: {', '.join(names)}" for conditions, names in runs.items()]
        if figures:
            (self._folder / "results.md").write_text("\n".join([HEADER, *map(str, figures), "", *notes, ""]))
        if contests := [figure for figure in figures if figure.peer and figure.floor and not figure.problem]:
            chart.draw(contests, self._folder / "results.svg")
