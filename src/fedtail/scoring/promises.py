"""Thresholds that keep a promised share of a class's cases, from scores on held-out samples.

With n held-out cases, a new case scores under the k-th lowest of them with a chance of at most
k/(n + 1) (split conformal prediction, class by class). Where cases come in groups of m, one group
could fail as a whole, which makes that (k − 1 + m)/(n + m).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from fedtail.scoring.bundles import group_size
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.histograms import ScoreHistograms
from fedtail.scoring.intervals import wilson
from fedtail.scoring.risks import Calibration

#: Which models gave the scores: the saved one, those of the folds, or each client's own.
ScoredBy = Literal["saved model", "folds", "personal models"]

#: A model file keeps coarser histograms than its run does.
_MOST_BINS, _FEWEST_BINS, _BINS_IN_ALL = 1 << 12, 1 << 6, 1 << 16
#: Runtimes round a probability next to 1 differently, so no threshold lies there.
_HIGHEST_THRESHOLD = 1 - 1e-6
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
    #: About how many samples a case's group has, and another sample's.
    group_size: int
    others_group_size: int

    @property
    def is_possible(self) -> bool:
        return self.cases >= self.needed

    def false_alarm_range(self) -> tuple[float, float]:
        """Return the 95% interval of the share of other samples that reach the threshold."""
        size = self.others_group_size
        return wilson(self.false_alarms / size, self.others / size)

    def likely_range(self) -> tuple[float, float]:
        """Return where the true share of cases found lies, for 95% of held-out sets like this."""
        from scipy.special import betaincinv

        found, missed = self.found / self.group_size, (self.cases - self.found) / self.group_size
        low, high = betaincinv(found, missed + 1, [0.025, 0.975])
        return float(low), float(high)


class HeldOutScores(BaseModel, frozen=True):
    """What a model file keeps of its scores on held-out samples."""

    scored_by: ScoredBy
    #: As in `ScoreHistograms`.
    bins: int
    cells: tuple[int, ...]
    counts: tuple[int, ...]
    #: For each class, as in `OperatingPoint`.
    group_sizes: tuple[int, ...]
    others_group_sizes: tuple[int, ...]
    #: None for personal models, whose risks would each need their own.
    calibration: Calibration | None = None

    @classmethod
    def of(cls, evidence: ScoreEvidence, scored_by: ScoredBy, multi_label: bool = False) -> Self:
        """Return what is kept of a run's evidence."""
        classes = evidence.scores.classes
        kept = evidence.scores.coarsened(
            min(max(_BINS_IN_ALL // classes, _FEWEST_BINS), _MOST_BINS)
        )
        sizes = others_sizes = [1] * classes
        if evidence.bundled is not None:
            outcomes = evidence.bundled.outcome_counts
            sizes = list(map(group_size, outcomes.support))
            others_sizes = list(map(group_size, outcomes.known - outcomes.support))
        calibration = None
        if scored_by != "personal models":
            calibration = Calibration.fit(evidence.risks, multi_label)
        return cls(
            scored_by=scored_by,
            bins=kept.bins,
            cells=kept.cells.tolist(),
            counts=kept.counts.tolist(),
            group_sizes=sizes,
            others_group_sizes=others_sizes,
            calibration=calibration,
        )

    @cached_property
    def histograms(self) -> ScoreHistograms:
        cells, counts = np.array(self.cells), np.array(self.counts)
        return ScoreHistograms(len(self.group_sizes), self.bins, cells, counts)

    def operating_point(self, label: int, share: float) -> OperatingPoint:
        """Return the highest threshold that at least this share of a class's new cases reach."""
        histogram = self.histograms.of_class(label)
        size = self.group_sizes[label]
        sizes = size, self.others_group_sizes[label]
        false_alarms, found = histogram.counts.cumsum(axis=1).astype(int)
        others, cases = map(int, histogram.counts.sum(axis=1))
        needed = max(math.ceil(size * share / (1 - share) - _ROUNDING), 1)
        if cases < needed:
            return OperatingPoint(0.0, cases, needed, cases, others, others, *sizes)
        to_find = min(math.ceil(share * (cases + size) - _ROUNDING), cases)
        last = int(np.searchsorted(found, max(to_find, 1)))
        threshold = float(np.float32(min(histogram.floors[last], _HIGHEST_THRESHOLD)))
        return OperatingPoint(
            threshold, cases, needed, int(found[last]), others, int(false_alarms[last]), *sizes
        )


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
