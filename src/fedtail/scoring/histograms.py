"""Histograms of held-out scores. They add up over clients, and give ROC curves and calibration."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.scoring.decisions import MOST_PROBABLE

#: Bins are even in asinh(log-odds), which is finest near even odds and reaches float32's ends.
_LARGEST_LOG_ODDS = 104.0
_MOST_BINS, _FEWEST_BINS, _BINS_IN_ALL = 1 << 16, 1 << 8, 1 << 21
_CHUNK_VALUES = 1 << 22

#: The inner edges of the calibration bins, as stated probabilities.
CALIBRATION_EDGES = np.array([0.02, 0.1, 0.25, 0.5, 0.75, 0.9])
#: Positions along the first two axes of the calibration sums.
AS_SAVED, AT_TRAINING_MIX = 0, 1
PREDICTED_CLASS, FEW_CLASSES = 0, 1


def bins_per_class(classes: int) -> int:
    """Return the number of bins in one histogram, which falls as the classes grow many."""
    return min(max(_BINS_IN_ALL // classes, _FEWEST_BINS), _MOST_BINS)


def histogram_cells(classes: int) -> int:
    """Return the number of bins in all the histograms of a task."""
    return classes * 2 * bins_per_class(classes)


@dataclass(frozen=True)
class ScoreHistograms:
    """For each class, how its probability is spread over other classes' samples and over its own.

    Only the bins that hold samples are listed, by their flat position in (class, is a case, bin).
    """

    classes: int
    cells: Array
    counts: Array

    @classmethod
    def of(cls, target: Target, labels: Array, probabilities: Array) -> Self:
        """Count these samples into the bins."""
        bins = bins_per_class(len(target))

        def positions(rows: slice) -> Array:
            histograms = 2 * np.arange(len(target)) + target.membership(labels[rows])
            found: Array = histograms * bins + _bin_of(probabilities[rows], bins)
            return found.ravel()

        first, *others = _chunks(probabilities)
        if not others:
            return cls(len(target), *np.unique(positions(first), return_counts=True))
        counts = np.zeros(histogram_cells(len(target)), np.int64)
        for rows in (first, *others):
            counts += np.bincount(positions(rows), minlength=len(counts))
        cells = np.flatnonzero(counts)
        return cls(len(target), cells, counts[cells])

    def roc_curve(self, label: int) -> tuple[Array, Array] | None:
        """Return a class's rates of false alarms and its recalls, if it has cases and non-cases."""
        bins = bins_per_class(self.classes)
        start, stop = np.searchsorted(self.cells, [2 * label * bins, 2 * (label + 1) * bins])
        is_case, score = np.divmod(self.cells[start:stop] - 2 * label * bins, bins)
        if is_case.all() or not is_case.any():
            return None
        scores, places = np.unique(-score, return_inverse=True)
        passed = np.zeros((2, len(scores) + 1))
        passed[is_case, places + 1] = self.counts[start:stop]
        false_alarms, recalls = passed.cumsum(axis=1) / passed.sum(axis=1, keepdims=True)
        return false_alarms, recalls

    def area_under_roc(self, label: int) -> float | None:
        """Return the chance that a case outranks a non-case, with one bin's ties counting half."""
        curve = self.roc_curve(label)
        if curve is None:
            return None
        false_alarms, recalls = curve
        return float(np.diff(false_alarms) @ (recalls[1:] + recalls[:-1]) / 2)


def _chunks(probabilities: Array) -> list[slice]:
    """Return runs of samples whose probabilities are few enough to work on at once."""
    step = max(1, _CHUNK_VALUES // probabilities.shape[1])
    return [slice(start, start + step) for start in range(0, max(len(probabilities), 1), step)]


def _bin_of(probabilities: Array, bins: int) -> Array:
    stated = probabilities.astype(np.float64)
    with np.errstate(divide="ignore"):
        log_odds = np.log(stated) - np.log1p(-stated)
    place = np.arcsinh(log_odds) / np.arcsinh(_LARGEST_LOG_ODDS)
    positions: Array = ((place + 1) / 2 * bins).clip(0, bins - 1).astype(np.int64)
    return positions


def calibration_sums(
    target: Target, labels: Array, probabilities: Array, mix_ratio: Array, few: Array
) -> Array:
    """Return the sums behind a reliability diagram, as (version, panel, sum, true class, bin).

    The versions are `AS_SAVED` and `AT_TRAINING_MIX`, which multiplies by `mix_ratio`. The panels
    are `PREDICTED_CLASS` and `FEW_CLASSES`. The sums are of 1, of the stated chance, and of whether
    it came true. They are kept by true class, so that a test set can be weighted to the real mix.
    """
    sums = np.zeros(calibration_shape(len(target)))
    for rows in _chunks(probabilities):
        sums += _calibration_sums(target, labels[rows], probabilities[rows], mix_ratio, few)
    return sums


def _calibration_sums(
    target: Target, labels: Array, probabilities: Array, mix_ratio: Array, few: Array
) -> Array:
    retargeted = probabilities * mix_ratio
    retargeted /= retargeted.sum(axis=1, keepdims=True)
    members = target.membership(labels)
    versions = []
    for stated in (probabilities.astype(np.float64), retargeted):
        answered = np.arange(len(labels))[:, None], MOST_PROBABLE(stated)[:, None]
        predicted = _binned_sums(target, labels, stated[answered], members[answered])
        rare = _binned_sums(target, labels, stated[:, few], members[:, few])
        versions.append([predicted, rare])
    return np.array(versions)


def calibration_shape(classes: int) -> tuple[int, ...]:
    """Return the shape of `calibration_sums`."""
    return 2, 2, 3, classes, len(CALIBRATION_EDGES) + 1


def confidence_and_accuracy(sums: Array, training_mix: Array) -> tuple[float, float, float]:
    """Return the mean stated chance of the predicted class, and how often it is the true one.

    Both are at the training mix, from `calibration_sums`. The third value is the number of equally
    weighted samples that they are worth.
    """
    samples, stated, came_true = sums[AT_TRAINING_MIX, PREDICTED_CLASS].sum(axis=2)
    weights = training_mix / samples.clip(1)
    total = max(float(weights @ samples), 1e-300)
    worth = total**2 / max(float(weights**2 @ samples), 1e-300)
    return float(weights @ stated) / total, float(weights @ came_true) / total, max(worth, 1.0)


def _binned_sums(target: Target, labels: Array, stated: Array, came_true: Array) -> Array:
    bins = len(CALIBRATION_EDGES) + 1
    places = np.searchsorted(CALIBRATION_EDGES, stated, side="right")
    cells = (target.strata(labels)[:, None] * bins + places).ravel()
    sums = [
        np.bincount(cells, values.ravel(), minlength=len(target) * bins)
        for values in (np.ones_like(stated), stated, came_true)
    ]
    return np.reshape(sums, (3, len(target), bins))


@dataclass(frozen=True)
class ScoreEvidence:
    """What is known of the final model's probabilities on the test samples."""

    histograms: ScoreHistograms
    #: From `calibration_sums`. Personal models have none, since each assumes its own class mix.
    calibration: Array | None
