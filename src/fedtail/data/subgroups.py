"""The subgroups that scores are broken down by: a column's values, or ranges of its numbers.

A column with more than six different numbers is cut at its rounded quartiles, and dates are grouped
by year. A column may give at most 100 subgroups.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.errors import FedtailError

_Array = NDArray[Any]

#: A column with more different numbers is cut into ranges.
_MOST_NUMBERS = 6
_MOST_VALUES = 100
#: Codes repeat: they have at least this many samples each, on average.
_SAMPLES_A_CODE = 5
_NAMES_CODES = re.compile(
    r"(.*[\W_])?(id|code)|clinic|site|ward|hospital|cent(er|re)|region|icd\W?\d*|zip", re.IGNORECASE
)
_QUARTILES = np.array([0.25, 0.5, 0.75])
EMPTY = "(empty)"
#: The subgroup of all the values that too few patients have for them to be named.
RARE = "(rare)"

#: For each column, how many samples have each value.
ValueCounts = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class Subgrouping:
    """How one column divides samples. The last subgroup is that of empty cells."""

    column: str
    #: Its values, or else the numbers at which its ranges meet.
    values: list[str] = field(default_factory=list)
    edges: list[float] = field(default_factory=list)

    @property
    def titles(self) -> list[str]:
        """Return each subgroup's name."""
        if not self.edges:
            return [*self.values, EMPTY]
        edges = [f"{edge:.12g}" for edge in self.edges]
        between = [f"{low} to under {high}" for low, high in pairwise(edges)]
        return [f"under {edges[0]}", *between, f"{edges[-1]} or more", EMPTY]

    def positions(self, texts: _Array) -> _Array:
        """Return each sample's subgroup, given its value."""
        distinct, codes = np.unique(texts, return_inverse=True)
        if self.edges:
            numbers = np.array([float(text or "nan") for text in distinct])
            found = np.where(np.isnan(numbers), -1, np.searchsorted(self.edges, numbers, "right"))
        else:
            found = np.array(names.positions(distinct.tolist(), self.values), np.int64)
            if RARE in self.values:
                found[(found < 0) & (distinct != "")] = self.values.index(RARE)
        positions: _Array = found[codes] % len(self.titles)
        return positions


def check_subgroups(values: Mapping[str, _Array], options: Data) -> None:
    """Refuse `--subgroup` for data that has no columns."""
    if options.subgroups and not values:
        raise FedtailError("The data has no columns for --subgroup to name.")


def value_counts(values: Mapping[str, _Array], rows: _Array) -> dict[str, dict[str, int]]:
    """Return how often these rows have each value, in each column that makes subgroups."""
    return {column: dict(Counter(texts[rows].tolist())) for column, texts in values.items()}


def subgroupings(counted: Iterable[ValueCounts], options: Data) -> list[Subgrouping]:
    """Return each column's subgroups, from the value counts of one or more sites."""
    totals: dict[str, Counter[str]] = {}
    for by_column in counted:
        for column, counts in by_column.items():
            totals.setdefault(column, Counter()).update(counts)
    return [_subgrouping(column, counts, options) for column, counts in totals.items()]


def holds_codes(column: str, options: Data) -> bool:
    """Return whether the options say that a column's numbers are categories."""
    listed = {name for item in options.categorical for name in (item, *item.split(","))}
    return names.Finder(listed)(column) is not None


def are_codes(numbers: _Array, samples: int) -> bool:
    """Return whether these distinct numbers could be codes, which must not be rounded."""
    repeat = len(numbers) <= min(_MOST_VALUES, samples / _SAMPLES_A_CODE)
    are_short = bool((numbers == numbers.round(3)).all())
    return are_short and (repeat or len(numbers) <= _MOST_NUMBERS)


def _look_like_codes(column: str, counts: Counter[str]) -> bool:
    """Return whether numbers have zeros in front, or repeat and are long or named as codes are."""
    if any(re.match(r"0\d", text) for text in counts):
        return True
    are_long = any(len(re.sub(r"\D", "", text).strip("0")) > 4 for text in counts)
    if not (are_long or _NAMES_CODES.fullmatch(column)):
        return False
    return are_codes(np.array(list(map(float, counts))), counts.total())


def _subgrouping(column: str, counts: Counter[str], options: Data) -> Subgrouping:
    del counts[""]
    values = names.ordered_names(names.unify(counts, bool(options.exact_names)).values())
    are_numbers = all(map(_is_number, counts)) and not holds_codes(column, options)
    if are_numbers and len(values) > _MOST_NUMBERS and not _look_like_codes(column, counts):
        return Subgrouping(column, edges=_edges(counts))
    if len(values) > _MOST_VALUES:
        raise FedtailError(
            f"--subgroup {column} would make {len(values):,} subgroups, and {_MOST_VALUES} is the "
            "limit. Merge some of its values, or correct its cells if they should all be numbers."
        )
    return Subgrouping(column, values)


def _edges(counts: Counter[str]) -> list[float]:
    """Return the quartiles, rounded as far as their spread allows."""
    numbers, samples = np.array(sorted((float(text), n) for text, n in counts.items())).T
    places = np.searchsorted(samples.cumsum(), _QUARTILES * samples.sum(), "right")
    # A range must not be empty, as it would be below a value that most samples share.
    quartiles = numbers[places.clip(1, len(numbers) - 1)]
    spread = quartiles[-1] - quartiles[0]
    if spread:
        quartiles = quartiles.round(-math.floor(math.log10(spread / 4)))
    return sorted(set(quartiles.tolist()))


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
