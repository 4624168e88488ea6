"""Figures, as rows of a Markdown table."""

from dataclasses import dataclass, field

HEADER = "| Measure | Measured | Ratio | Target | |\n|---|---|---|---|---|"


@dataclass(frozen=True)
class Figure:
    name: str
    measured: str
    ratio: float | None
    """None if it could not be measured."""
    floor: float | None = None
    ceiling: float | None = None
    problem: str = ""
    """Why the ratio does not count."""
    peer: str = ""
    """Set if the ratio is Baton's speed over this other program's."""
    raw: dict = field(default_factory=dict)

    @classmethod
    def failed(cls, name, error):
        return cls(name, "", None, problem=cause(error))

    @classmethod
    def at_most(cls, name, value, limit, unit, **raw):
        return cls(f"{name}, to {limit} {unit}", f"{value:.3g} {unit}", value / limit, ceiling=1, raw=raw)

    @property
    def met(self):
        return not self.problem and (self.floor or 0) <= self.ratio <= (self.ceiling or float("inf"))

    def __str__(self):
        bounds = [f"{word} {bound:.2f}" for word, bound in (("≥", self.floor), ("≤", self.ceiling)) if bound]
        verdict = f"FAILED: {self.problem}" if self.problem else "" if self.met else "MISSED"
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}"
        return f"| {self.name} | {self.measured} | {ratio} | {', '.join(bounds)} | {verdict} |"


def cause(error):
    """Short enough for a cell of the table."""
    return " ".join(f"{type(error).__name__}: {error}".replace("|", "/").split())[:300]
