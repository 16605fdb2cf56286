"""Histograms of held-out risks, which add up over sites and over folds.

Each class's risks are counted in 3,500 bins that are evenly spaced in asinh(log-odds). The Brier
score and recalibration use 500 bins. Cases and non-cases are counted separately, so a class takes
8,000 counts, and about 10,400 more with repeated patients. Beyond 599 classes there are fewer bins.

Samples in one bin count as tied, which matters most for a weak model with few cases.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.targets import Target

#: Bins are even in asinh(log-odds), which is finest near even odds and reaches float32's ends.
#: Stored histograms give only their number of bins, so this scale is part of their format.
_LARGEST_PLACE = float(np.arcsinh(104.0))
#: Every bin crosses the network under masks, empty or not. With these, a class costs 8,000 counts.
_MOST_BINS, _FEWEST_BINS, _BINS_IN_ALL = 3_500, 1 << 8, 1 << 21
#: Risks are only ever averaged, which takes fewer bins than ranking does.
_MOST_RISK_BINS = 500
_CHUNK_VALUES = 1 << 22


def score_bins(classes: int) -> int:
    """Return the number of bins in one histogram of scores, which falls as classes grow many."""
    return min(max(_BINS_IN_ALL // classes, _FEWEST_BINS), _MOST_BINS)


def risk_bins(classes: int) -> int:
    """Return the number of bins in one histogram of risks."""
    return min(score_bins(classes), _MOST_RISK_BINS)


@dataclass(frozen=True)
class ClassHistogram:
    """How one class's probability is spread, from the highest bin down."""

    #: The bins that are listed, out of `bins`.
    places: Array
    bins: int
    #: The samples of other classes in each, and those of the class.
    others: Array
    cases: Array

    @property
    def counts(self) -> Array:
        """Return both counts, as (is a case, bin)."""
        return np.stack([self.others, self.cases])

    @property
    def has_both(self) -> bool:
        """Return whether there are cases as well as other samples."""
        return bool(self.cases.any() and self.others.any())

    @property
    def log_odds(self) -> Array:
        """Return the log-odds in the middle of each bin."""
        return _log_odds_at(self.places + 0.5, self.bins)

    @property
    def middles(self) -> Array:
        """Return the probability in the middle of each bin."""
        return _probability(self.log_odds)

    @property
    def floors(self) -> Array:
        """Return the lowest probability that each bin holds."""
        return np.where(self.places > 0, probability_at(self.places, self.bins), 0.0)

    def roc_curve(self) -> tuple[Array, Array]:
        """Return the rates of false alarms and the recalls, from (0, 0) on."""
        passed = np.pad(self.counts, ((0, 0), (1, 0))).cumsum(axis=1)
        false_alarms, recalls = passed / passed[:, -1:]
        return false_alarms, recalls


@dataclass(frozen=True)
class ScoreHistograms:
    """For each class, how its probability is spread over other classes' samples and over its own.

    Only the bins that hold samples are listed, by their flat position in (class, is a case, bin).
    """

    classes: int
    bins: int
    cells: Array
    counts: Array

    @classmethod
    def of(
        cls,
        target: Target,
        labels: Array,
        probabilities: Array,
        bins: int,
        mix_ratio: Array | None = None,
    ) -> Self:
        """Count these samples into the bins, after retargeting them by any `mix_ratio`."""

        def positions(rows: slice) -> Array:
            cells = cells_of(target, labels[rows], probabilities[rows], bins, mix_ratio)
            known: Array = cells[target.is_known(labels[rows])]
            return known

        first, *others = chunks(probabilities)
        if not others:
            return cls(len(target), bins, *np.unique(positions(first), return_counts=True))
        counts = np.zeros(2 * len(target) * bins, np.int64)
        for rows in (first, *others):
            counts += np.bincount(positions(rows), minlength=len(counts))
        cells = np.flatnonzero(counts)
        return cls(len(target), bins, cells, counts[cells])

    @property
    def size(self) -> int:
        """Return the number of cells, with the empty ones."""
        return 2 * self.classes * self.bins

    def __add__(self, other: Self) -> Self:
        if other.bins != self.bins:
            raise ValueError(f"Histograms of {self.bins} and {other.bins} bins cannot be added.")
        cells = np.concatenate([self.cells, other.cells])
        return self._gathered(cells, np.concatenate([self.counts, other.counts]))

    def coarsened(self, width: int) -> Self:
        """Return the histograms with every `width` bins joined into the lowest of them."""
        return self._gathered(self.cells - self.cells % self.bins % width, self.counts)

    def of_class(self, label: int) -> ClassHistogram:
        """Return one class's two histograms."""
        first = 2 * label * self.bins
        start, stop = np.searchsorted(self.cells, [first, first + 2 * self.bins])
        is_case, places = np.divmod(self.cells[start:stop] - first, self.bins)
        falling, position = np.unique(-places, return_inverse=True)
        counts = np.zeros((2, len(falling)))
        counts[is_case, position] = self.counts[start:stop]
        return ClassHistogram(-falling, self.bins, *counts)

    def _gathered(self, cells: Array, counts: Array) -> Self:
        distinct, position = np.unique(cells, return_inverse=True)
        return replace(self, cells=distinct, counts=np.bincount(position, counts).astype(np.int64))


def chunks(probabilities: Array) -> list[slice]:
    """Return runs of samples whose probabilities are few enough to work on at once."""
    step = max(1, _CHUNK_VALUES // probabilities.shape[1])
    return [slice(start, start + step) for start in range(0, max(len(probabilities), 1), step)]


def cells_of(
    target: Target, labels: Array, probabilities: Array, bins: int, mix_ratio: Array | None
) -> Array:
    """Return the cell that each probability falls in, as (sample, class)."""
    stated = probabilities.astype(np.float64)
    if mix_ratio is not None:
        stated = target.retargeted(stated, mix_ratio)
    with np.errstate(divide="ignore"):
        log_odds = np.log(stated) - np.log1p(-stated)
    place = (np.arcsinh(log_odds) / _LARGEST_PLACE + 1) / 2 * bins
    histograms = 2 * np.arange(len(target)) + target.membership(labels)
    cells: Array = histograms * bins + place.clip(0, bins - 1).astype(np.int64)
    return cells


def probability_at(places: Array, bins: int) -> Array:
    """Return the probability at these places among so many bins. A bin starts at a whole place."""
    return _probability(_log_odds_at(places, bins))


def _log_odds_at(places: Array, bins: int) -> Array:
    log_odds: Array = np.sinh((2 * places / bins - 1) * _LARGEST_PLACE)
    return log_odds


def _probability(log_odds: Array) -> Array:
    probabilities: Array = 1 / (1 + np.exp(-log_odds))
    return probabilities
