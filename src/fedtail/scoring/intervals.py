"""Confidence intervals of rates, of means over seeds, and of paired differences.

Sensitivity and the other rates have Wilson's interval. A mean of rates over classes combines their
Wilson intervals by the MOVER method. Means over seeds have Student's t interval.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedtail.data.dataset import Array

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    mean: float
    #: Half the width of the 95% Student-t interval. One seed gives none.
    margin: float | None
    seeds: int
    #: The folds of each seed, where the interval is over those.
    folds: int | None = None


class Measurement(NamedTuple):
    """A figure and its standard error."""

    value: float
    error: float

    @property
    def interval(self) -> tuple[float, float]:
        """Return the 95% interval, taking the figure to be normally distributed."""
        return self.value - _Z * self.error, self.value + _Z * self.error


def estimate(values: Iterable[float]) -> Estimate | None:
    """Return the mean of one value a seed, with its interval, or None if there are no values."""
    sample = list(values)
    seeds = len(sample)
    if seeds == 0:
        return None
    if seeds == 1:
        return Estimate(sample[0], None, seeds)
    standard_error = statistics.stdev(sample) / math.sqrt(seeds)
    return Estimate(statistics.fmean(sample), margin_of(standard_error, seeds), seeds)


def paired(values: Mapping[int, float], baseline: Mapping[int, float]) -> Estimate | None:
    """Return the difference from the baseline, over the seeds that both have."""
    return estimate(value - baseline[seed] for seed, value in values.items() if seed in baseline)


def over_folds(gain: Estimate, differences: Sequence[float], folds: int) -> Estimate:
    """Return a gain with the interval that its values in each fold of each seed give.

    Folds share most of their training samples, so the variance has Nadeau and Bengio's correction.
    """
    repeats = len(differences)
    error = statistics.stdev(differences) * math.sqrt(1 / repeats + 1 / (folds - 1))
    return Estimate(gain.mean, margin_of(error, repeats), gain.seeds, folds)


def on_logit_scale(share: float, error: float, units: int) -> tuple[float, float]:
    """Return the 95% interval of a figure between 0 and 1, which is even in its log-odds."""
    from scipy.special import expit, logit

    margin = margin_of(error / (share * (1 - share)), units)
    return float(expit(logit(share) - margin)), float(expit(logit(share) + margin))


def wilson(hits: float, trials: float) -> tuple[float, float]:
    """Return the 95% Wilson interval of a share."""
    centre = (hits + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(hits * (trials - hits) / trials + _Z**2 / 4) / (trials + _Z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def poisson_interval(cases: float) -> tuple[float, float]:
    """Return the exact 95% interval of a Poisson mean, given one count."""
    from scipy.special import gammaincinv

    low = float(gammaincinv(cases, 0.025)) if cases else 0.0
    return low, float(gammaincinv(cases + 1, 0.975))


def noisy_share(
    hits: float, misses: float, hit_noise: float, miss_noise: float
) -> tuple[float, float]:
    """Return a cautious 95% interval of a share whose counts have noise of these deviations.

    Each end is Wilson's, for the counts that the noise could least favourably have hidden.
    """
    fewest_hits, fewest_misses = max(hits - _Z * hit_noise, 0), max(misses - _Z * miss_noise, 0)
    low, _ = wilson(fewest_hits, fewest_hits + misses + _Z * miss_noise)
    _, high = wilson(hits + _Z * hit_noise, hits + _Z * hit_noise + fewest_misses)
    return low, high


def mean_share(counts: Iterable[tuple[float, float]]) -> tuple[float, float, float] | None:
    """Return the mean of the shares that have trials, and its 95% interval.

    Each side's width is the root of the summed squares of the shares' Wilson widths (the MOVER
    method), which stays sound at a share of 0 or 1.
    """
    known = [(hits / trials, *wilson(hits, trials)) for hits, trials in counts if trials]
    if not known:
        return None
    mean = statistics.fmean(share for share, _, _ in known)
    below = math.hypot(*(share - low for share, low, _ in known)) / len(known)
    above = math.hypot(*(high - share for share, _, high in known)) / len(known)
    return mean, max(0.0, mean - below), min(1.0, mean + above)


class MeanDifference(NamedTuple):
    mean: float
    #: Its standard error. One group gives none.
    error: float | None
    #: The number of groups.
    units: int


def mean_difference(differences: Array, groups: Array, of_hits: bool) -> MeanDifference:
    """Return the mean of paired differences, with a standard error that keeps groups whole.

    Differences `of_hits` are −1, 0 or 1, and often all equal. Their spread then counts half a gain
    and half a loss more, as in Agresti and Min's interval, so that it is never zero.
    """
    mean, error, units = mean_of_sums(sums_by_group(differences, groups))
    if of_hits and error is not None:
        error = math.sqrt(error**2 + (1 + mean**2) / units**2)
    return MeanDifference(mean, error, units)


def patient_numbers(groups: Array | None, rows: int) -> Array:
    """Return each row's patient, counted from 0. Without groups, each row is a patient."""
    return np.arange(rows) if groups is None else np.unique(groups, return_inverse=True)[1]


def sums_by_group(values: Array, groups: Array | None) -> Array:
    """Return six sums that add over sites, and give a mean whose error keeps groups whole.

    With L a group's summed values and m its rows, they are the sums of m, L, L², L·m, m² and 1.
    """
    members = patient_numbers(groups, len(values))
    sizes, totals = np.bincount(members), np.bincount(members, weights=values)
    return np.array(
        [sizes.sum(), totals.sum(), totals @ totals, totals @ sizes, sizes @ sizes, len(sizes)]
    )


def mean_of_sums(sums: Array) -> MeanDifference:
    """Return the mean and its standard error, given the total of some `sums_by_group`."""
    rows, total, squares, products, squared_sizes, groups = sums.tolist()
    mean, units = total / rows, round(groups)
    if units < 2:
        return MeanDifference(mean, None, units)
    deviations = max(squares - 2 * mean * products + mean**2 * squared_sizes, 0.0)
    return MeanDifference(mean, (deviations * groups / (groups - 1)) ** 0.5 / rows, units)


def margin_of(error: float, units: int, comparisons: int = 1) -> float:
    """Return half the width of a Student-t interval, such that so many hold together at 95%."""
    from scipy.special import stdtrit

    return float(stdtrit(units - 1, 1 - 0.025 / comparisons)) * error
