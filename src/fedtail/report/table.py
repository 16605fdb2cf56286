"""A table of text, which the terminal and the page both draw."""

from dataclasses import dataclass, field

from fedtail.experiments.statistics import Estimate

TITLES = {
    "many": "Many",
    "medium": "Medium",
    "few": "Few",
    "balanced": "Balanced",
    "accuracy": "Accuracy",
}
NOTHING = "–"


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    #: How many leading columns hold names. The rest hold figures.
    names: int = 1


def percent(value: float | None) -> str:
    return NOTHING if value is None else f"{100 * value:.1f}"


def mean_percent(value: Estimate | None) -> str:
    return percent(value.mean if value else None)


def difference(value: Estimate | None) -> str:
    """Points, with half the width of the interval: "+1.8 ±0.9"."""
    if value is None:
        return NOTHING
    margin = "" if value.margin is None else f" ±{100 * value.margin:.1f}"
    return f"{100 * value.mean:+z.1f}{margin}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def byte_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"
