"""A table of text, which is drawn in many formats, and the wording of its figures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedtail.scoring.intervals import Estimate

TITLES = {
    "many": "Many",
    "medium": "Medium",
    "few": "Few",
    "balanced": "Balanced",
    "accuracy": "Accuracy",
}
NOTHING = "–"
#: With more classes than this, they no longer fit one view, and the rarest get the room.
MANY_CLASSES = 30


@dataclass(frozen=True)
class Table:
    #: The stem of its files.
    key: str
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


def with_interval(value: float, low: float, high: float) -> str:
    digits = int(high - low < 0.05)
    return f"{percent(value)} [{100 * low:.{digits}f}–{100 * high:.{digits}f}]"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def byte_unit(size: float) -> tuple[str, float]:
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))
    return next(((unit, scale) for unit, scale in units if size >= scale), ("kB", 1e3))


def byte_size(size: float) -> str:
    unit, scale = byte_unit(size)
    return f"{size / scale:.1f} {unit}"


def ranked_classes(partition: Mapping[str, Any]) -> list[str]:
    """From the commonest to the rarest."""
    return [name for members in partition["groups"].values() for name in members]
