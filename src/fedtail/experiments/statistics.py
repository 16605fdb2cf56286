"""Means over seeds, and differences that are paired by seed."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    mean: float
    #: Half the width of the 95% Student-t interval. One seed gives none.
    margin: float | None
    seeds: int


def estimate(values: Iterable[float]) -> Estimate | None:
    from scipy.special import stdtrit

    sample = list(values)
    if len(sample) < 2:
        return Estimate(sample[0], None, 1) if sample else None
    error = statistics.stdev(sample) / math.sqrt(len(sample))
    return Estimate(
        statistics.fmean(sample), float(stdtrit(len(sample) - 1, 0.975)) * error, len(sample)
    )


def paired(values: Mapping[int, float], baseline: Mapping[int, float]) -> Estimate | None:
    """The difference from the baseline, over the seeds that both have."""
    return estimate(value - baseline[seed] for seed, value in values.items() if seed in baseline)
