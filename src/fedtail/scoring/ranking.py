"""AUROC, AUPRC and the Brier score of one class against the rest, with their intervals.

The AUPRC is the average precision. With two classes, the overall AUPRC is the rarer class's. If the
test samples' class mix differs from the training mix by more than chance, the Brier score is of
risks that were moved to the test mix.

Each score is a smooth function of a histogram's counts, so its variance is the sum of the samples'
squared influences. Intervals are formed on the logit scale. For the AUROC, this is DeLong's
variance. The variance of half a case of random rank is added, because a few cases that all rank
well say little about the rare case that does not.

After `--folds`, each sample has helped to fit the models that score the other samples. The variance
is then multiplied by 1 + 1/(1 + z²/10), where the AUROC is z standard errors above 0.5. The
constant 10 was set on simulated patients.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedtail.data.dataset import Array
from fedtail.scoring.bundles import design_effect, over_all_bundles
from fedtail.scoring.histograms import ClassHistogram
from fedtail.scoring.intervals import on_logit_scale, wilson

#: A few cases that all rank high hide the rare one that does not. AUROC's variance therefore counts
#: half a case more, of any rank, and ranks that are spread evenly have a variance of 1/12.
UNSEEN_RANK = 0.5 / 12
#: The z² at which `folds_effect` is 1.5. It was set on simulated patients.
_HALFWAY_SQUARE = 10.0


class Linearised(NamedTuple):
    """A score, and how one sample moves it, as (is a case, bin)."""

    value: float
    influence: Array
    #: What is added to its variance, over the squared number of cases.
    unseen: float = 0.0


Measure = Callable[[ClassHistogram], Linearised]


def auroc(histogram: ClassHistogram) -> Linearised:
    """Return the chance that a case outranks another sample, with one bin's ties counting half."""
    false_alarms, recalls = histogram.roc_curve()
    cases_above = (recalls[1:] + recalls[:-1]) / 2
    others_below = 1 - (false_alarms[1:] + false_alarms[:-1]) / 2
    value = float(np.diff(false_alarms) @ cases_above)
    influence = np.stack([cases_above, others_below]) - value
    return Linearised(value, influence / histogram.counts.sum(axis=1, keepdims=True), UNSEEN_RANK)


def auprc(histogram: ClassHistogram) -> Linearised:
    """Return the average precision: the mean over cases of the precision at that case's score."""
    false_alarms, found = histogram.counts.cumsum(axis=1)
    flagged = found + false_alarms
    precision = found / flagged
    shares = histogram.cases / found[-1]
    value = float(shares @ precision)

    def from_here_down(terms: Array) -> Array:
        return terms[::-1].cumsum()[::-1]

    of_other = -from_here_down(shares * precision / flagged)
    of_case = (precision - value) / found[-1] + from_here_down(shares * (1 - precision) / flagged)
    return Linearised(value, np.stack([of_other, of_case]))


def brier(histogram: ClassHistogram) -> Linearised:
    """Return the mean squared distance between the stated chance and the outcome."""
    stated = histogram.middles
    errors = np.stack([stated**2, (1 - stated) ** 2])
    samples = histogram.counts.sum()
    value = float((histogram.counts * errors).sum() / samples)
    return Linearised(value, (errors - value) / samples)


def folds_effect(histogram: ClassHistogram, bundled: Array | None) -> float:
    """Return the factor by which scoring out of fold raises the variance of a class's scores.

    Each sample helps to fit the models that score the others, so their errors go together. For a
    model that has fitted noise alone, that doubles the variance, and for one that has found a clear
    signal it adds nothing. The factor goes from 2 to 1 with the square of z, the number of standard
    errors by which the AUROC is above a half.
    """
    value, (low, _) = with_bounds(auroc, histogram, bundled)
    return widening_by_folds(value, low)


def widening_by_folds(area: float, low: float) -> float:
    """Return `folds_effect` of an AUROC whose plain 95% interval begins at `low`."""
    error = max(area - low, 1e-9) / 1.96
    z = max(area - 0.5, 0.0) / error
    return 1 + 1 / (1 + z**2 / _HALFWAY_SQUARE)


def with_bounds(
    measure: Measure, histogram: ClassHistogram, bundled: Array | None, widening: float = 1.0
) -> tuple[float, list[float]]:
    """Return a score and its 95% interval. `bundled` is the histogram by bundle of groups.

    The variance is multiplied by `widening`.
    """
    value, influence, unseen = measure(histogram)
    variance = float((histogram.counts * influence**2).sum())
    rarer = int(histogram.counts.sum(axis=1).argmin())
    cases = int(histogram.counts[rarer].sum())
    effect = widening
    if bundled is not None:
        coarse, by_bundle = over_all_bundles(bundled)
        effect *= design_effect(by_bundle, measure(coarse).influence, by_bundle[:, rarer].sum(1))
    return value, interval_of(value, variance * cases / max(cases - 1, 1), cases, effect, unseen)


def interval_of(
    value: float, variance: float, cases: int, effect: float, unseen: float
) -> list[float]:
    """Return the 95% interval of a score that rests on so many cases, under a design `effect`."""
    worth = cases / effect
    least, most = wilson(min(value, 1.0) * worth, worth)
    if not 1e-9 < value < 1 - 1e-9 or cases < 2:
        return [least, most]
    variance = variance * effect + unseen / worth**2
    low, high = on_logit_scale(value, variance**0.5, cases)
    if unseen:
        # Near 1 the log-odds blow the unseen case's variance up. An AUROC never varies more than a
        # share of its cases would (Birnbaum and Klose, 1957), so that share's interval bounds it.
        return [max(low, least), min(high, most)]
    return [low, high]
