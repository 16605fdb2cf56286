"""All that is known of a model's probabilities on held-out samples. Every piece of it is a sum."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from typing_extensions import TypedDict

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.scoring.bundles import MOST_CLASSES, BundledCounts, rate_effect
from fedtail.scoring.calibration.class_scores import add_calibration
from fedtail.scoring.class_risks import ClassRisks
from fedtail.scoring.histograms import ScoreHistograms, risk_bins, score_bins
from fedtail.scoring.ranking import auprc, auroc, brier, folds_effect, with_bounds
from fedtail.scoring.scores import (
    RATES,
    ByClass,
    ClassScores,
    GroupMeans,
    Groups,
    by_class,
    group_means,
)

MeasureName = Literal["auroc", "auprc", "brier"]
MEASURES: tuple[MeasureName, ...] = ("auroc", "auprc", "brier")


class RankingScores(TypedDict):
    """What histograms add to a model's scores. Each is None if the sites sent none."""

    #: Each class's AUROC, and its mean in each group.
    auc: ByClass | None
    #: Means over the classes. With two classes, AUPRC is the rarer one's.
    auroc: float | None
    auprc: float | None
    brier: float | None
    per_class: dict[str, ClassScores]


@dataclass(frozen=True)
class ScoreEvidence:
    """Histograms of a model's risks."""

    #: At the training prevalence, in fine bins. Curves, thresholds and most scores come from these.
    scores: ScoreHistograms
    #: At the `scored_mix`, in coarser bins. The Brier score and `--calibrated` use these.
    risks: ScoreHistograms
    #: None where the samples have no groups, or the sites did not allow counts by group.
    bundled: BundledCounts | None = None
    #: False for a stored run whose `scores` are at the class mix that its logits assume.
    scores_are_risks: bool = True
    #: The total of `SitePairs.sums`, where the samples are at real sites that allow it.
    site_pairs: Array | None = None
    #: For each column that makes subgroups: its `subgroup_histograms`, if the sites allow those.
    by_subgroup: Mapping[str, ScoreHistograms] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        target: Target,
        labels: Array,
        answers: Array,
        probabilities: Array,
        mix_ratio: Array,
        groups: Array | None = None,
    ) -> Self:
        """Count these samples. Multiplying by `mix_ratio` moves their risks to the `scored_mix`."""
        classes = len(target)
        scores = ScoreHistograms.of(target, labels, probabilities, score_bins(classes))
        risks = ScoreHistograms.of(target, labels, probabilities, risk_bins(classes), mix_ratio)
        if groups is None or classes > MOST_CLASSES:
            return cls(scores, risks)
        bundled = BundledCounts.of(target, labels, groups, answers, probabilities, mix_ratio)
        return cls(scores, risks, bundled)

    @staticmethod
    def sizes(classes: int) -> dict[str, int]:
        """Return the number of cells in each of the histograms that `of` gives, by its field."""
        return {
            "scores": 2 * classes * score_bins(classes),
            "risks": 2 * classes * risk_bins(classes),
        }

    @property
    def stated(self) -> ScoreHistograms:
        """The risks as the model states them, or if those were not kept, at the `scored_mix`."""
        return self.scores if self.scores_are_risks else self.risks

    def class_risks(self, label: int) -> ClassRisks:
        """Return one class's `stated` risks, with any counts by bundle."""
        bundled = None
        if self.bundled is not None:
            by_class = self.bundled.scores if self.scores_are_risks else self.bundled.risks
            bundled = by_class[:, label]
        return ClassRisks(self.stated.of_class(label), bundled)

    def __add__(self, other: Self) -> Self:
        bundled = None
        if self.bundled is not None and other.bundled is not None:
            bundled = self.bundled + other.bundled
        pairs = None
        if self.site_pairs is not None and other.site_pairs is not None:
            pairs = self.site_pairs + other.site_pairs
        scores, risks = self.scores + other.scores, self.risks + other.risks
        by_subgroup = {
            column: histograms + other.by_subgroup[column]
            for column, histograms in self.by_subgroup.items()
            if column in other.by_subgroup
        }
        return type(self)(scores, risks, bundled, site_pairs=pairs, by_subgroup=by_subgroup)


def ranking_scores(
    evidence: ScoreEvidence | None,
    per_class: Mapping[str, ClassScores],
    groups: Groups,
    multi_label: bool = False,
    out_of_fold: bool = False,
) -> RankingScores:
    """Return the classes' scores with all that histograms give, and the means of `MEASURES`."""
    if evidence is None:
        return {
            "auc": None,
            "auroc": None,
            "auprc": None,
            "brier": None,
            "per_class": {**per_class},
        }
    measured = {
        name: _with_measures(scores, evidence, label, out_of_fold)
        for label, (name, scores) in enumerate(per_class.items())
    }
    if evidence.bundled is not None:
        _add_design_effects(list(measured.values()), evidence.bundled)

    def summarised(measure: MeasureName) -> ByClass:
        return by_class([scores[measure] for scores in measured.values()], list(measured), groups)

    areas = summarised("auroc")
    # Of two classes the rarer is the case. The common one's AUPRC is near 1 for any model.
    classes_of_interest: Literal["few", "balanced"] = "balanced"
    if len(measured) == 2 and not multi_label:
        classes_of_interest = "few"
    return {
        "auc": areas,
        "auroc": areas["balanced"],
        "auprc": summarised("auprc")[classes_of_interest],
        "brier": summarised("brier")["balanced"],
        "per_class": measured,
    }


def _with_measures(
    scores: ClassScores, evidence: ScoreEvidence, label: int, out_of_fold: bool
) -> ClassScores:
    """Return one class's scores with its `MEASURES` and its calibration."""
    measured: ClassScores = {**scores, "auroc": None, "auprc": None, "brier": None}
    ranked, risks = evidence.scores.of_class(label), evidence.risks.of_class(label)
    if not ranked.has_both:
        add_calibration(measured, evidence.class_risks(label))
        return measured
    bundled_scores = bundled_risks = None
    if evidence.bundled is not None:
        bundled_scores = evidence.bundled.scores[:, label]
        bundled_risks = evidence.bundled.risks[:, label]
    widening = 1.0
    if out_of_fold:
        widening = folds_effect(ranked, bundled_scores)
        measured["design_effects"] = dict.fromkeys(RATES, widening)
    intervals = measured["intervals"] = {}
    measured["auroc"], intervals["auroc"] = with_bounds(auroc, ranked, bundled_scores, widening)
    measured["auprc"], intervals["auprc"] = with_bounds(auprc, ranked, bundled_scores, widening)
    measured["brier"], intervals["brier"] = with_bounds(brier, risks, bundled_risks)
    add_calibration(measured, evidence.class_risks(label), widening)
    return measured


def with_calibration(
    per_class: Mapping[str, ClassScores], evidence: ScoreEvidence
) -> dict[str, ClassScores]:
    """Return a summary's scores by class, with their calibration if the summary lacks it."""
    completed = {name: scores.copy() for name, scores in per_class.items()}
    for label, scores in enumerate(completed.values()):
        if "slope" not in scores:
            add_calibration(scores, evidence.class_risks(label))
    return completed


def _add_design_effects(per_class: list[ClassScores], bundled: BundledCounts) -> None:
    for rate in RATES:
        for scores, events, trials in zip(
            per_class, *bundled.outcome_counts.rate(rate), strict=True
        ):
            effects = scores.setdefault("design_effects", {})
            effects[rate] = effects.get(rate, 1.0) * rate_effect(events, trials)


def measures_by_group(
    per_class: Mapping[str, ClassScores], groups: Groups
) -> dict[str, GroupMeans]:
    """Return the means by which several labels are judged, in each group of them."""
    labels = per_class.values()
    return {
        "auroc": group_means([scores.get("auroc") for scores in labels], groups),
        "auprc": group_means([scores.get("auprc") for scores in labels], groups),
        "sensitivity": group_means([scores["recall"] for scores in labels], groups),
        "specificity": group_means([scores["specificity"] for scores in labels], groups),
    }
