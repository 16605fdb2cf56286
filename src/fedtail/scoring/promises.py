"""Thresholds that keep a promised share of a class's cases, from scores on held-out samples.

With n held-out cases, a new case scores under the k-th lowest of them with a chance of at most
k/(n + 1) (split conformal prediction, class by class). Where cases come in groups of m, one group
could fail as a whole, which makes that (k − 1 + m)/(n + m).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.scoring.bundles import group_size
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.risks import Calibration
from fedtail.scoring.threshold_curves import ThresholdCurve

#: Which models gave the scores: the saved one, those of the folds, or each client's own.
ScoredBy = Literal["saved model", "folds", "personal models"]

#: A model file keeps at most this many bins, however fine its run's histograms are.
_MOST_BINS, _FEWEST_BINS, _BINS_IN_ALL = 1 << 12, 1 << 6, 1 << 16
#: The scores of a patient with more samples than this are taken to be spread over several bins.
_MOST_ALIKE_SAMPLES = 10
_ROUNDING = 1e-9
_APPROXIMATE = {
    "folds": "the scores are those of the folds' models and not of the saved one",
    "personal models": "the scores are those of all the clients' own models together",
}


@dataclass(frozen=True)
class OperatingPoint:
    """A threshold on one class's score, and what it did on the samples that chose it."""

    #: Zero if there are too few cases, so that every sample reaches it.
    threshold: float
    cases: int
    #: The fewest cases that allow the promise.
    needed: int
    found: int
    others: int
    false_alarms: int
    #: About how many samples a case's group has.
    group_size: int

    @property
    def is_possible(self) -> bool:
        return self.cases >= self.needed

    def likely_range(self) -> tuple[float, float]:
        """Return where the true share of cases found lies, for 95% of held-out sets like this."""
        from scipy.special import betaincinv

        found, missed = self.found / self.group_size, (self.cases - self.found) / self.group_size
        low, high = betaincinv(found, missed + 1, [0.025, 0.975])
        return float(low), float(high)


class HeldOutScores(BaseModel, frozen=True):
    """What a model file keeps of its scores on held-out samples."""

    scored_by: ScoredBy
    #: Whether the scores are risks. Otherwise they are at the class mix that the logits assume.
    are_risks: bool
    #: Each of these has an entry for every class.
    curves: tuple[ThresholdCurve, ...]
    #: About how many samples a case's group has, and another sample's.
    group_sizes: tuple[int, ...]
    others_group_sizes: tuple[int, ...]
    #: The recalls of the method's own decision, if they were kept.
    recalls: tuple[float | None, ...] = ()
    #: None for personal models, whose risks would each need their own.
    calibration: Calibration | None = None

    @classmethod
    def of(cls, evidence: ScoreEvidence, scored_by: ScoredBy, to_share: bool = False) -> Self:
        """Return a run's threshold curves. Those `to_share` show no single patient's score."""
        classes = evidence.scores.classes
        most_bins = min(max(_BINS_IN_ALL // classes, _FEWEST_BINS), _MOST_BINS)
        bin_width = math.ceil(evidence.scores.bins / most_bins)
        kept = evidence.scores.coarsened(bin_width)
        sizes = others_sizes = [1] * classes
        if evidence.bundled is not None:
            outcomes = evidence.bundled.outcome_counts
            sizes = list(map(group_size, outcomes.support))
            others_sizes = list(map(group_size, outcomes.known - outcomes.support))
        curves = []
        for label in range(classes):
            histogram = kept.of_class(label)
            if to_share:
                alike = min(max(sizes[label], others_sizes[label]), _MOST_ALIKE_SAMPLES)
                fewest = FEWEST_PATIENTS * alike
                curves.append(ThresholdCurve.hiding_single_samples(histogram, bin_width, fewest))
            else:
                curves.append(ThresholdCurve.of(histogram))
        return cls(
            scored_by=scored_by,
            are_risks=evidence.scores_are_risks,
            curves=curves,
            group_sizes=sizes,
            others_group_sizes=others_sizes,
        )

    def operating_point(self, label: int, share: float) -> OperatingPoint:
        """Return the highest threshold that at least this share of a class's new cases reach."""
        curve, size = self.curves[label], self.group_sizes[label]
        cases, others = curve.cases, curve.others
        needed = max(math.ceil(size * share / (1 - share) - _ROUNDING), 1)
        if cases < needed:
            return OperatingPoint(0.0, cases, needed, cases, others, others, size)
        to_find = min(math.ceil(share * (cases + size) - _ROUNDING), cases)
        last = int(np.searchsorted(curve.found, max(to_find, 1)))
        found, false_alarms = curve.found[last], curve.false_alarms[last]
        return OperatingPoint(
            curve.thresholds[last], cases, needed, found, others, false_alarms, size
        )

    def false_alarm_range(self, label: int, share: float) -> tuple[float, float]:
        """Return the 95% interval of the false alarm rate at which this share of cases is found.

        A promised threshold errs toward finding more, so the interval is widened to hold its rate.
        """
        sizes = self.group_sizes[label], self.others_group_sizes[label]
        low, high = self.curves[label].false_alarm_range(share, *sizes)
        point = self.operating_point(label, share)
        return low, max(high, point.false_alarms / point.others)


def assumptions(held_out: HeldOutScores, labels: Iterable[int]) -> str:
    """Return what a promise for these classes rests on, and why it is approximate if it is."""
    reasons = []
    if held_out.scored_by in _APPROXIMATE:
        reasons.append(_APPROXIMATE[held_out.scored_by])
    if any(held_out.group_sizes[label] > 1 for label in labels):
        reasons.append("cases come in groups, whose size is estimated")
    text = (
        "The promise holds on average over held-out sets, for new cases that are drawn as the "
        "held-out ones were, from all sites together. How common a class is does not matter. A new "
        "site, device or kind of patient can break it, and so can choosing the model by these "
        "scores."
    )
    if not reasons:
        return text
    return f"{text} It is approximate, because {' and '.join(reasons)}."
