"""The histograms from which columns are checked and scaled.

All sites use the same bins, so that their counts add up. The bins are evenly spaced in the
logarithm of a value's magnitude, which needs no knowledge of the data. Each common missing-value
code has a bin to itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedtail.data.dataset import Array, Dataset

_NINES = [sign * (10**digits - 1) for digits in range(1, 10) for sign in (1, -1)]
#: The days since 1970 of 1899-12-30, 1900-01-01, 2099-12-31 and 9999-12-31.
_DAYS = [-25569, -25567, 47481, 2932896]
#: The ends of a 16-bit recorder's range.
_RAILS = [-32768, 32767]
_CODES = [0, -1, 99.9, 999.9, -99.9, -999.9, 777, 888, 998, 8888, 9998]
MARKS = np.array([*_CODES, *_NINES, *_DAYS, *_RAILS])

_BINS_PER_DOUBLING = 32
#: Past 2⁹⁶, where nothing is a measurement, there is one bin for each doubling.
_SIZES = 2.0 ** np.append(np.arange(-64, 96, 1 / _BINS_PER_DOUBLING), np.arange(96, 400))
_LARGEST = 1e150
#: Bin i holds the values from edge i on that are below edge i + 1.
_EDGES = np.unique([-_LARGEST, *-_SIZES, *_SIZES, _LARGEST, *MARKS, *np.nextafter(MARKS, np.inf)])
BINS = len(_EDGES) - 1
_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class Histogram:
    """The bins of one column that hold values, in rising order."""

    lows: Array
    highs: Array
    counts: Array

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, bins: slice) -> "Histogram":
        return Histogram(self.lows[bins], self.highs[bins], self.counts[bins])

    @property
    def width(self) -> float:
        return float(self.highs[-1] - self.lows[0])

    def bin_at(self, share: float) -> int:
        """Return the bin in which this share of the values is reached."""
        running = self.counts.cumsum()
        return int(np.searchsorted(running, share * running[-1]))

    def mark(self, position: int) -> float | None:
        """Return a bin's value, if it is one of the `MARKS`."""
        low = float(self.lows[position])
        return low if self.highs[position] == low else None


def count_values(dataset: Dataset, rows: Array) -> tuple[Array, Array]:
    """Return the bins that these rows' numbers fall in, and how many each holds.

    A bin is given by its flat position in (column, bin).
    """
    numeric = np.flatnonzero([column.categories is None for column in dataset.columns])
    step = max(1, _CHUNK_VALUES // len(rows))
    found = [np.zeros((2, 0), np.int64)]
    for start in range(0, len(numeric), step):
        columns = numeric[start : start + step]
        values = np.sort(dataset.inputs[np.ix_(rows, columns)].T, axis=1)
        bins = (np.searchsorted(_EDGES, values, side="right") - 1).clip(0, BINS - 1)
        cells = (columns[:, None] * BINS + bins)[~np.isnan(values)]
        found.append(np.stack(np.unique(cells, return_counts=True)))
    cells, counts = np.hstack(found)
    return cells, counts


def by_column(cells: Array, counts: Array, columns: int) -> Iterator[Histogram]:
    """Yield each column's histogram from a sum of what `count_values` gives."""
    starts = np.searchsorted(cells, np.arange(columns + 1) * BINS)
    bins = cells % BINS
    whole = Histogram(_EDGES[bins], np.nextafter(_EDGES[bins + 1], -np.inf), counts)
    for column in range(columns):
        yield whole[starts[column] : starts[column + 1]]
