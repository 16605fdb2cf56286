"""Thresholds with a guaranteed sensitivity or specificity, and conformal sets.

The method is split conformal prediction, class by class. For a sensitivity of 0.9, the threshold is
the ⌈0.9 (n + 1)⌉-th highest risk among the class's n test cases, rounded down to the edge of a bin.
A new case falls below it with a probability of at most 0.1. If patients have about m rows each, one
patient's rows can fail together, so the rank is ⌈0.9 (n + m)⌉. A guaranteed specificity applies the
same rule to the non-cases, and assumes that their mix of classes stays the same.

`--coverage` makes a class a candidate when its risk reaches that class's threshold. A sample that
reaches no threshold gets its predicted class as the candidate. In a CSV file, candidates are joined
by `|`, and a bar inside a name is escaped with a backslash.

The test samples choose the thresholds, so scores on those same samples are labelled as such. The
guarantee is approximate after `--folds`, whose scores come from other models than the saved one,
and for personalised models, whose scores are pooled.

The model file holds these scores in bins of at least five patients, which errs toward finding more
cases. A model that was trained with excluded sites needs its run's folder for them.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from fedtail.scoring.bundles import group_size
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.risks import Calibration
from fedtail.scoring.threshold_curves import ThresholdCurve

#: Which models gave the scores: the saved one, those of the folds, or each client's own.
ScoredBy = Literal["saved model", "folds", "personal models"]
#: What a threshold can be chosen for.
Rate = Literal["sensitivity", "specificity"]

#: A model file keeps at most this many bins, however fine its run's histograms are.
_MOST_BINS, _FEWEST_BINS, _BINS_IN_ALL = 1 << 12, 1 << 6, 1 << 16
_ROUNDING = 1e-9
_APPROXIMATE = {
    "folds": "the held-out risks come from the folds' models and not from the saved one",
    "personal models": "the scores are those of all the clients' own models together",
}


@dataclass(frozen=True)
class OperatingPoint:
    """A threshold on one class's score, and what it did on the samples that chose it."""

    #: Zero if the promise cannot be made, so that every sample reaches it.
    threshold: float
    is_possible: bool
    #: The fewest held-out samples that allow the promise: cases, or for a specificity others.
    needed: int
    cases: int
    found: int
    others: int
    false_alarms: int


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
    #: Whether the samples are those of one site, on which the model was adapted.
    are_local: bool = False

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
                fewest = evidence.class_risks(label).fewest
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

    def operating_point(
        self, label: int, share: float, rate: Rate = "sensitivity"
    ) -> OperatingPoint:
        """Return the threshold that gives new samples this rate at least, and costs the least."""
        curve = self.curves[label]
        cases, others = curve.cases, curve.others
        samples, size = cases, self.group_sizes[label]
        if rate == "specificity":
            samples, size = others, self.others_group_sizes[label]
        needed = max(math.ceil(size * share / (1 - share) - _ROUNDING), 1)
        to_get_right = max(min(math.ceil(share * (samples + size) - _ROUNDING), samples), 1)
        if samples < needed:
            place = None
        elif rate == "sensitivity":
            place = int(np.searchsorted(curve.found, to_get_right))
        else:
            place = curve.lowest_with(false_alarms=others - to_get_right)
        if place is None:
            return OperatingPoint(0.0, False, needed, cases, cases, others, others)
        found, false_alarms = curve.found[place], curve.false_alarms[place]
        return OperatingPoint(
            curve.thresholds[place], True, needed, cases, found, others, false_alarms
        )


def assumptions(held_out: HeldOutScores, labels: Iterable[int], is_promise: bool = True) -> str:
    """Return what these classes' thresholds rest on, and why that is approximate if it is."""
    reasons = []
    if held_out.scored_by in _APPROXIMATE:
        reasons.append(_APPROXIMATE[held_out.scored_by])
    if any(held_out.group_sizes[label] > 1 for label in labels):
        reasons.append("cases come in groups, whose size is estimated")
    claim = "A chosen sensitivity or specificity is guaranteed on average over held-out sets,"
    if not is_promise:
        claim = "Held-out rates hold"
    source = "the site that it was adapted to" if held_out.are_local else "all sites together"
    text = (
        f"{claim} for new samples from the same population as the held-out ones, which came from "
        f"{source}. Sensitivity does not change with prevalence. It may differ at another site, "
        "with another device or in other patients, and may be lower if the same held-out samples "
        "were used to choose the model."
    )
    if not reasons:
        return text
    return f"{text} The figures are approximate, because {' and '.join(reasons)}."
