"""Means over seeds, and differences that are paired by seed."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    mean: float
    #: Half the width of the 95% Student-t interval. One seed gives none.
    margin: float | None
    seeds: int


def estimate(values: Iterable[float]) -> Estimate | None:
    """Return the mean of one value a seed, with its interval, or None if there are no values."""
    from scipy.special import stdtrit

    sample = list(values)
    seeds = len(sample)
    if seeds == 0:
        return None
    if seeds == 1:
        return Estimate(sample[0], None, seeds)
    standard_error = statistics.stdev(sample) / math.sqrt(seeds)
    margin = float(stdtrit(seeds - 1, 0.975)) * standard_error
    return Estimate(statistics.fmean(sample), margin, seeds)


def paired(values: Mapping[int, float], baseline: Mapping[int, float]) -> Estimate | None:
    """Return the difference from the baseline, over the seeds that both have."""
    return estimate(value - baseline[seed] for seed, value in values.items() if seed in baseline)


def wilson(hits: float, trials: float) -> tuple[float, float]:
    """Return the 95% Wilson interval of a share."""
    centre = (hits + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(hits * (trials - hits) / trials + _Z**2 / 4) / (trials + _Z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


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
