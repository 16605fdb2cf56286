"""What to expect of a threshold on new samples: sensitivity, specificity and PPV, with intervals.

The positive predictive value (PPV) is at the test samples' prevalence, or at a given `--class-mix`.

A threshold that the user gives has only the binomial error of the test counts. A threshold that is
chosen for a sensitivity or a specificity is itself an estimate, and other test samples would give
another. Its intervals therefore cover both the rates of the chosen threshold and those of the
unknown threshold that meets the target exactly. At 90% sensitivity, fewer than 29 cases cannot
bound that threshold from below, so the specificity's interval then reaches toward 0.

Only `evaluate` can give the rates of a `--threshold` if the model file has no test scores. The same
holds if a `--class-mix` or a site's own intercepts change the order of the patients, as they do
with three or more classes.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fedtail.data.dataset import Array
from fedtail.scoring.intervals import wilson
from fedtail.scoring.promises import HeldOutScores, Rate

#: What stands for a count or a rate of zero, where a formula needs a positive one.
_ALMOST_ZERO = 1e-12


class Interval(NamedTuple):
    """A share or a risk, with the ends of its 95% interval."""

    value: float
    low: float
    high: float

    def complement(self) -> "Interval":
        """Return one minus it."""
        return Interval(1 - self.value, 1 - self.high, 1 - self.low)

    def holding(self, other: "Interval") -> Self:
        """Return the same value, with an interval that holds another's too."""
        return self._replace(low=min(self.low, other.low), high=max(self.high, other.high))


@dataclass(frozen=True)
class ExpectedRates:
    """The rates of one class's threshold."""

    sensitivity: Interval
    specificity: Interval
    #: The sensitivity over the false alarm rate, from which the PPV at any prevalence follows.
    likelihood_ratio: Interval

    @classmethod
    def of(cls, sensitivity: Interval, false_alarms: Interval) -> Self:
        """Return the rates, given two whose errors are independent."""
        return cls(sensitivity, false_alarms.complement(), _ratio(sensitivity, false_alarms))

    def ppv(self, prevalence: float) -> Interval:
        """Return the share of flagged samples that are cases, where this share of all are."""
        odds = [ratio * prevalence for ratio in self.likelihood_ratio]
        return Interval(*(for_case / (for_case + 1 - prevalence) for for_case in odds))


def at_threshold(
    held_out: HeldOutScores, label: int, threshold: float, scale: Array | None = None
) -> ExpectedRates:
    """Return the rates of a threshold that the held-out samples did not choose.

    `scale` has the curve's own thresholds on the scale of this one, if that is another. The counts
    are known only at those, so the intervals span the two on either side.
    """
    curve = held_out.curves[label]
    rising = np.append(np.flip(curve.thresholds if scale is None else scale), 1.0)
    above = int(np.searchsorted(rising, threshold))
    below = max(int(np.searchsorted(rising, threshold, side="right")) - 1, 0)

    def rate(reached: tuple[int, ...], group_size: int) -> Interval:
        counts, total = np.append(np.flip(reached), 0), reached[-1]
        value = float(np.interp(threshold, rising, counts)) / max(total, 1)
        ends = _share(counts[above], total, group_size), _share(counts[below], total, group_size)
        return ends[0].holding(ends[1])._replace(value=value)

    return ExpectedRates.of(
        rate(curve.found, held_out.group_sizes[label]),
        rate(curve.false_alarms, held_out.others_group_sizes[label]),
    )


def at_promise(
    held_out: HeldOutScores, label: int, share: float, rate: Rate
) -> tuple[Interval, ExpectedRates]:
    """Return the threshold that promises this sensitivity or specificity, and its rates."""
    point, curve = held_out.operating_point(label, share, rate), held_out.curves[label]
    cases = np.array(curve.found), held_out.group_sizes[label]
    others = np.array(curve.false_alarms), held_out.others_group_sizes[label]
    if rate == "sensitivity":
        chances = _chances_of_flagging(share, *cases)
        exact = ExpectedRates.of(Interval(share, share, share), _along_curve(chances, *others))
    else:
        chances = _chances_of_flagging(1 - share, *others)
        false_alarms = Interval(share, share, share).complement()
        exact = ExpectedRates.of(_along_curve(chances, *cases), false_alarms)

    chosen = ExpectedRates.of(
        _share(point.found, point.cases, held_out.group_sizes[label]),
        _share(point.false_alarms, point.others, held_out.others_group_sizes[label]),
    )
    highest, middle, lowest = np.interp([0.025, 0.5, 0.975], chances, [1, *curve.thresholds, 0])
    threshold = Interval(point.threshold, point.threshold, point.threshold)
    rates = ExpectedRates(
        chosen.sensitivity.holding(exact.sensitivity),
        chosen.specificity.holding(exact.specificity),
        chosen.likelihood_ratio.holding(exact.likelihood_ratio),
    )
    return threshold.holding(Interval(middle, lowest, highest)), rates


def _share(count: float, total: int, group_size: int) -> Interval:
    """Return a share with Wilson's interval, in which each group counts as one sample."""
    if total == 0:
        return Interval(0.0, 0.0, 1.0)
    return Interval(count / total, *wilson(count / group_size, total / group_size))


def _chances_of_flagging(share: float, reached: Array, group_size: int) -> Array:
    """Return the chance that each threshold truly flags this share of such samples, or more.

    `reached` has the held-out ones that each flags. The chance is the binomial mid-p value, and a 0
    and a 1 stand for the curve's two ends.
    """
    from scipy.special import betainc

    flagged, passed = np.maximum([reached, reached[-1] - reached], _ALMOST_ZERO) / group_size
    chances = betainc(passed + 1, flagged, 1 - share) + betainc(passed, flagged + 1, 1 - share)
    return np.array([0, *chances / 2, 1])


def _along_curve(chances: Array, reached: Array, group_size: int) -> Interval:
    """Return the share of these samples that an unknown threshold flags.

    Where that threshold lies has these `chances`, which give a range of shares along the curve.
    The share at a known threshold has Wilson's interval. The two widths add in squares (MOVER).
    """
    counts = np.interp([0.025, 0.5, 0.975], chances, [0, *reached, reached[-1]])
    fewest, _, most = counts / max(reached[-1], 1)
    middle, low, high = _share(counts[1], reached[-1], group_size)
    return Interval(
        middle,
        max(middle - math.hypot(middle - fewest, middle - low), 0.0),
        min(middle + math.hypot(most - middle, high - middle), 1.0),
    )


def _ratio(above: Interval, below: Interval) -> Interval:
    """Return the ratio of two independent shares, whose widths add in squares on a log scale."""
    top, top_low, top_high = np.log(np.maximum(above, _ALMOST_ZERO))
    bottom, bottom_low, bottom_high = np.log(np.maximum(below, _ALMOST_ZERO))
    return Interval(
        math.exp(top - bottom),
        math.exp(top - bottom - math.hypot(top - top_low, bottom_high - bottom)),
        math.exp(top - bottom + math.hypot(top_high - top, bottom - bottom_low)),
    )
