"""Baton's speed over each peer's, as bars, with the floors marked."""

import itertools

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

MET, MISSED, INK, FAINT = "#2a78b8", "#e08a1e", "#222222", "#777777"
FLOOR_MARK = {"marker": "|", "markersize": 13, "markeredgewidth": 2, "color": INK, "linestyle": ""}


def draw(figures, path):
    """Figures of the same work stand together under its name."""
    lines = []
    for title, together in itertools.groupby(figures, lambda figure: figure.name.partition(":")[0]):
        lines += [title, *together]
    canvas = Figure(figsize=(11, 1.3 + 0.23 * len(lines)), layout="constrained")
    axes = canvas.subplots()
    right = 1.4 * max(max(figure.ratio, figure.floor) for figure in figures)
    for place, line in enumerate(lines):
        if not isinstance(line, str):
            axes.barh(place, line.ratio, height=0.7, color=MET if line.met else MISSED)
            axes.plot(line.floor, place, **FLOOR_MARK)
            end = max(line.ratio, line.floor, 1) + right / 100
            axes.text(end, place, f"{line.ratio:.2f}×  ({line.measured.partition(' (')[0]})", va="center", size=8)
    axes.set_yticks(range(len(lines)), [line if isinstance(line, str) else line.peer for line in lines], size=9)
    for label, line in zip(axes.get_yticklabels(), lines, strict=True):
        label.set(**({"weight": "bold", "color": INK} if isinstance(line, str) else {"color": FAINT}))
    axes.axvline(1, color=FAINT, linewidth=0.8, zorder=0)
    axes.set(xlim=(0, right), ylim=(len(lines), -1), xlabel="Baton's speed over the peer's (1 is level)")
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    keys = [Patch(color=MET), Patch(color=MISSED), Line2D([], [], **FLOOR_MARK)]
    canvas.legend(
        keys, ["meets its floor", "under its floor", "floor"], loc="outside upper right", ncols=3, frameon=False
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "baton"}):
        canvas.savefig(path, metadata={"Date": None})
