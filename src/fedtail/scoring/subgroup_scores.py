"""AUROC and calibration in each subgroup, from coarse histograms of its risks.

Each histogram has 500 bins, so a site sends 4 kB for each class and subgroup. With more than 30
classes, subgroups get only their error rates. `subgroup_scores` in `summary.json` has the figures
by column, subgroup and class.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.subgroups import Subgrouping
from fedtail.data.targets import Target
from fedtail.scoring.calibration.class_scores import add_calibration
from fedtail.scoring.class_risks import ClassRisks
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.histograms import ScoreHistograms, cells_of
from fedtail.scoring.ranking import auroc, folds_effect, with_bounds
from fedtail.scoring.scores import RiskScores

#: Every bin crosses the network under masks. With these, a class takes 4 kB in each subgroup.
SUBGROUP_BINS = 500
#: With more classes, subgroups get only their counts of outcomes.
MOST_SUBGROUP_CLASSES = 30

#: By subgroup and then by class.
SubgroupScores = dict[str, dict[str, RiskScores]]


def subgroup_histograms(
    target: Target, labels: Array, risks: Array, members: Array, subgroups: int
) -> ScoreHistograms:
    """Count samples, given each one's subgroup. Each class in each subgroup counts as a class."""
    cells = cells_of(target, labels, risks, SUBGROUP_BINS, None)
    cells += members[:, None] * 2 * len(target) * SUBGROUP_BINS
    counted = np.unique(cells[target.is_known(labels)], return_counts=True)
    return ScoreHistograms(subgroups * len(target), SUBGROUP_BINS, *counted)


def subgroup_scores(
    evidence: ScoreEvidence,
    subgroupings: Sequence[Subgrouping],
    classes: Sequence[str],
    out_of_fold: bool = False,
) -> dict[str, SubgroupScores]:
    """Return by column the scores of each subgroup that has five cases and five other patients.

    Repeated patients and folds widen the intervals as they do those of all samples.
    """
    found: dict[str, SubgroupScores] = {by.column: {} for by in subgroupings}
    for label, name in enumerate(classes):
        overall, widening = evidence.class_risks(label), 1.0
        if out_of_fold and overall.has_enough:
            widening = folds_effect(overall.histogram, overall.bundled)
        for by in subgroupings:
            histograms = evidence.by_subgroup[by.column]
            for position, title in enumerate(by.titles):
                histogram = histograms.of_class(position * len(classes) + label)
                risks = replace(overall, histogram=histogram)
                if risks.has_enough:
                    found[by.column].setdefault(title, {})[name] = _scores(risks, widening)
    return found


def _scores(risks: ClassRisks, widening: float) -> RiskScores:
    area, interval = with_bounds(auroc, risks.histogram, risks.bundled, widening)
    scores: RiskScores = {"auroc": area, "intervals": {"auroc": interval}}
    add_calibration(scores, risks, widening)
    return scores
