"""AUROC and calibration in each subgroup, from coarse histograms of its risks.

Each histogram has 500 bins, so a site sends 4 kB for each class and subgroup. With more than 30
classes, subgroups get only their error rates. `subgroup_scores` in `summary.json` has the figures
by column, subgroup and class.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.subgroups import Subgrouping
from fedtail.data.targets import Target
from fedtail.scoring.calibration.class_scores import add_calibration
from fedtail.scoring.class_risks import ClassRisks
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.histograms import ClassHistogram, ScoreHistograms, cells_of
from fedtail.scoring.ranking import auroc, folds_effect, with_bounds
from fedtail.scoring.scores import RiskScores
from fedtail.scoring.subgroup_counts import SharedSubgroups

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
    shared: SharedSubgroups,
    classes: Sequence[str],
    out_of_fold: bool = False,
) -> dict[str, SubgroupScores]:
    """Return by column the scores of each `shared` subgroup with five cases and five non-cases.

    Repeated patients and folds widen the intervals as they do those of all samples.
    """
    found: dict[str, SubgroupScores] = {by.column: {} for by in subgroupings}
    for label, name in enumerate(classes):
        overall, widening = evidence.class_risks(label), 1.0
        if out_of_fold and overall.has_enough:
            widening = folds_effect(overall.histogram, overall.bundled)
        for by in subgroupings:
            histograms = evidence.by_subgroup[by.column]
            for title, counts in shared[by.column].items():
                positions = map(by.titles.index, counts.get("joins", [title]))
                histogram = _summed(histograms, [at * len(classes) + label for at in positions])
                risks = replace(overall, histogram=histogram)
                if risks.has_enough:
                    found[by.column].setdefault(title, {})[name] = _scores(risks, widening)
    return without_hidden(found, shared, classes)


def without_hidden(
    scores: Mapping[str, SubgroupScores], shared: SharedSubgroups, classes: Sequence[str]
) -> dict[str, SubgroupScores]:
    """Return the scores of the classes whose counts are shown. O/E would give the others' away."""
    kept: dict[str, SubgroupScores] = {column: {} for column in scores}
    for column, by_title in scores.items():
        for title, counts in shared[column].items():
            for name, cases in zip(classes, counts["support"], strict=True):
                if cases is not None and name in by_title.get(title, {}):
                    kept[column].setdefault(title, {})[name] = by_title[title][name]
    return kept


def _summed(histograms: ScoreHistograms, labels: Sequence[int]) -> ClassHistogram:
    """Return the sum of these classes' histograms."""
    owners, cells = np.divmod(histograms.cells, 2 * histograms.bins)
    is_chosen = np.isin(owners, labels)
    summed = np.bincount(cells[is_chosen], histograms.counts[is_chosen]).astype(np.int64)
    filled = np.flatnonzero(summed)
    return ScoreHistograms(1, histograms.bins, filled, summed[filled]).of_class(0)


def _scores(risks: ClassRisks, widening: float) -> RiskScores:
    area, interval = with_bounds(auroc, risks.histogram, risks.bundled, widening)
    scores: RiskScores = {"auroc": area, "intervals": {"auroc": interval}}
    add_calibration(scores, risks, widening)
    return scores
