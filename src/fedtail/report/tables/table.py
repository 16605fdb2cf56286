"""A table, which is drawn in many formats, its cells of numbers, and the wording of amounts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from fedtail.scoring.intervals import Estimate

TITLES = {
    "many": "Many",
    "medium": "Medium",
    "few": "Few",
    "balanced": "Balanced",
    "accuracy": "Accuracy",
}
#: With more classes than this, they no longer fit one view, and the rarest get the room.
MANY_CLASSES = 30


@dataclass(frozen=True)
class Table:
    #: The stem of its files.
    key: str
    title: str
    header: list[str]
    #: A cell that shows numbers is a `NumberCell`.
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    #: How many leading columns hold names. The rest hold figures.
    names: int = 1


@dataclass(frozen=True)
class Rounded:
    """A number, and how it is written. One that rounds to zero has no minus sign."""

    value: float
    decimals: int = 0
    #: Whether a gain is written with a plus sign.
    signed: bool = False
    #: Whether thousands are set apart.
    grouped: bool = False

    def __str__(self) -> str:
        sign = "+" if self.signed else ""
        separator = "," if self.grouped else ""
        return f"{self.value:{sign}z{separator}.{self.decimals}f}"

    def plain(self) -> str:
        """Return it as a spreadsheet reads it, with no plus sign and no separators."""
        return f"{self.value:z.{self.decimals}f}"


class NumberCell(str):
    """A cell's text that keeps the numbers it was made from, so that no format has to parse it."""

    #: The number that the column is named after, if the cell has one.
    main: Rounded | None
    #: The others, each by the word that it adds to the column's name, such as "margin".
    others: Mapping[str, Rounded]

    def __new__(cls, text: str, main: Rounded | None = None, **others: Rounded) -> Self:
        cell = super().__new__(cls, text)
        cell.main = main
        cell.others = others
        return cell


NOTHING = NumberCell("–")


def number(value: float, decimals: int = 0, signed: bool = False) -> NumberCell:
    """Return a cell with one number."""
    rounded = Rounded(value, decimals, signed)
    return NumberCell(str(rounded), rounded)


def amount(value: float) -> NumberCell:
    """Return a cell with a whole number that may be large: "12,000"."""
    rounded = Rounded(value, grouped=True)
    return NumberCell(str(rounded), rounded)


def percent(share: float | None) -> NumberCell:
    """Return a share in percent: "12.5"."""
    return NOTHING if share is None else number(100 * share, 1)


def mean_percent(share: "Estimate | None") -> NumberCell:
    """Return a share's mean over seeds, in percent."""
    return NOTHING if share is None else percent(share.mean)


def difference(change: "Estimate | None", signed: bool = True) -> NumberCell:
    """Return points, with half the width of their interval: "+1.8 ±0.9"."""
    if change is None:
        return NOTHING
    points = Rounded(100 * change.mean, 1, signed)
    if change.margin is None:
        return NumberCell(str(points), points)
    margin = Rounded(100 * change.margin, 1)
    return NumberCell(f"{points} ±{margin}", points, margin=margin)


def with_interval(share: float, low: float, high: float) -> NumberCell:
    """Return a share and its interval in percent: "50.0 [30–70]". A narrow one gets a decimal."""
    decimals = 1 if high - low < 0.05 else 0
    middle = Rounded(100 * share, 1)
    start = Rounded(100 * low, decimals)
    end = Rounded(100 * high, decimals)
    return NumberCell(f"{middle} [{start}–{end}]", middle, low=start, high=end)


def bracketed(value: float, low: float, high: float, decimals: int) -> NumberCell:
    """Return a figure and its interval: "0.84 [0.82–0.86]", or "-0.10 [-0.25 to 0.05]"."""
    middle, start, end = (
        Rounded(round(figure, decimals), decimals) for figure in (value, low, high)
    )
    dash = " to " if start.value < 0 else "–"
    return NumberCell(f"{middle} [{start}{dash}{end}]", middle, low=start, high=end)


def bracketed_if_known(
    value: float | None, interval: Sequence[float] | None, decimals: int
) -> NumberCell:
    """Return a figure and its interval, or a dash if it could not be measured."""
    if value is None or interval is None:
        return NOTHING
    low, high = interval
    return bracketed(value, low, high, decimals)


def span(low: float, high: float, signed: bool = False) -> NumberCell:
    """Return a range: "0.10 to 0.20"."""
    start = Rounded(low, 2, signed)
    end = Rounded(high, 2, signed)
    return NumberCell(f"{start} to {end}", low=start, high=end)


def out_of(part: int, whole: int) -> NumberCell:
    """Return a count and the most that it could be: "2/60"."""
    return NumberCell(f"{part}/{whole}", Rounded(part), of=Rounded(whole))


def count(how_many: int, noun: str) -> str:
    """Return a number with its noun: "1 seed", "10 classes"."""
    if how_many == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith("s") else "s"
    return f"{how_many:,} {noun}{ending}"


def repeats(change: "Estimate") -> str:
    """Return what an interval is over: "4 seeds", "2 seeds of 5 folds"."""
    seeds = count(change.seeds, "seed")
    return seeds if change.folds is None else f"{seeds} of {change.folds} folds"


def duration(seconds: float) -> str:
    """Return a time in the largest unit of which it has at least two."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def byte_unit(size: float) -> tuple[str, float]:
    """Return the unit that suits this many bytes, and the bytes in one of it."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return unit, scale
    return "kB", 1e3


def byte_size(size: float) -> str:
    unit, scale = byte_unit(size)
    return f"{size / scale:.1f} {unit}"
