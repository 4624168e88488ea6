"""Figures, as rows of a Markdown table."""

from dataclasses import dataclass

HEADER = "| Measure | Measured | Ratio | Target | |\n|---|---|---|---|---|"


@dataclass(frozen=True)
class Figure:
    name: str
    measured: str
    ratio: float
    floor: float | None = None
    ceiling: float | None = None

    @property
    def met(self):
        return (self.floor or 0) <= self.ratio <= (self.ceiling or float("inf"))

    def __str__(self):
        bounds = [f"{word} {bound:.2f}" for word, bound in (("≥", self.floor), ("≤", self.ceiling)) if bound]
        verdict = "" if self.met else "MISSED"
        return f"| {self.name} | {self.measured} | {self.ratio:.2f} | {', '.join(bounds)} | {verdict} |"
