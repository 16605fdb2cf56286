"""AUROC, AUPRC, the Brier score and their intervals, from histograms."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from scipy.stats import t as student
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from fedtail.data.targets import MultiTarget, Target
from fedtail.scoring import ranking
from fedtail.scoring.bundles import BundledCounts, rate_effect
from fedtail.scoring.evidence import MEASURES, ScoreEvidence, ranking_scores
from fedtail.scoring.histograms import ClassHistogram, ScoreHistograms, cells_of, score_bins
from fedtail.scoring.intervals import Estimate, over_folds, wilson
from fedtail.scoring.risks import Calibration, reliability

TWO = Target(["well", "ill"])


def evidence_of(labels, probabilities, groups=None, ratio=None):
    target = Target([str(label) for label in range(probabilities.shape[1])])
    ratio = np.ones(len(target)) if ratio is None else ratio
    answers = probabilities.argmax(axis=1)
    return ScoreEvidence.of(target, labels, answers, probabilities, ratio, groups)


def measured(evidence):
    classes = range(evidence.scores.classes)
    groups = {"many": [], "medium": [], "few": list(classes)}
    return ranking_scores(evidence, {str(label): {} for label in classes}, groups)


def patients(rng, count, visits=1, share=0.15, gap=1.5):
    """Labels, true risks and patients. A patient's visits share the label and most of the noise."""
    patient = np.repeat(np.arange(count), rng.geometric(1 / visits, count))
    labels = (rng.random(count) < share)[patient].astype(int)
    noise = 0.8 * rng.normal(size=count)[patient] + 0.6 * rng.normal(size=len(patient))
    risk = expit(gap * (gap * labels + noise) - gap**2 / 2 + logit(share))
    return labels, np.stack([1 - risk, risk], axis=1), patient.astype(np.uint64)


@pytest.mark.slow
@given(st.integers(0, 999), st.integers(2, 6), st.sampled_from([0.3, 3, 30]), st.booleans())
def test_the_measures_are_scikit_learn_s_on_the_bins(seed, classes, sharpness, with_ties):
    rng = np.random.default_rng(seed)
    labels = np.append(np.arange(classes), rng.geometric(0.6, 150).clip(max=classes) - 1)
    logits = rng.normal(size=(len(labels), classes)) + np.eye(classes)[labels]
    logits = sharpness * (logits.round() if with_ties else logits)
    stated = torch.tensor(logits, dtype=torch.float32).softmax(dim=1).numpy()
    ratio = rng.uniform(0.1, 1, classes)
    risks = stated * ratio / (stated * ratio).sum(axis=1, keepdims=True)
    found = measured(evidence_of(labels, stated, ratio=ratio))
    bins = score_bins(classes)
    binned = cells_of(Target("abcdef"[:classes]), labels, stated, bins, None) % bins
    for label, scores in enumerate(found["per_class"].values()):
        assert scores["brier"] == pytest.approx(
            brier_score_loss(labels == label, risks[:, label]), abs=2e-3
        )
        own = labels == label, binned[:, label]
        assert scores["auroc"] == pytest.approx(roc_auc_score(*own))
        assert scores["auprc"] == pytest.approx(average_precision_score(*own))
        for name in MEASURES:
            low, high = scores["intervals"][name]
            assert 0 <= low <= scores[name] + 1e-9
            assert scores[name] <= high + 1e-9 <= 1 + 2e-9
    assert found["auprc"] == pytest.approx(
        np.mean([s["auprc"] for s in found["per_class"].values()])
    )


@pytest.mark.parametrize("share", [0.005, 0.4])
@pytest.mark.parametrize(("gap", "sharpness"), [(1.2, 1), (4, 1), (3, 8)])
def test_the_bins_keep_the_areas_of_rare_classes_and_confident_models(share, gap, sharpness):
    labels, stated, _ = patients(np.random.default_rng(0), 20_000, share=share, gap=gap)
    logits = torch.tensor(sharpness * np.log(stated.clip(1e-300)), dtype=torch.float32)
    stated = logits.softmax(dim=1).numpy()
    found = measured(evidence_of(labels, stated))["per_class"]["1"]
    assert found["auroc"] == pytest.approx(roc_auc_score(labels, stated[:, 1]), abs=5e-4)
    assert found["auprc"] == pytest.approx(average_precision_score(labels, stated[:, 1]), abs=2e-3)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_stated_sizes_are_those_counted_and_nine_classes_take_under_700_kb(multi_label):
    stated = np.random.default_rng(0).dirichlet(np.ones(9), 20)
    target, labels = Target("abcdefghi"), stated.argmax(axis=1)
    if multi_label:
        target, labels = MultiTarget("abcdefghi"), (stated > 0.2).astype(np.int8)
    found = ScoreEvidence.of(target, labels, labels, stated, np.ones(9), np.arange(20))
    sizes, shapes = ScoreEvidence.sizes(9), BundledCounts.shapes(9, multi_label)
    assert sizes == {"scores": found.scores.size, "risks": found.risks.size}
    assert shapes == {name: counts.shape for name, counts in vars(found.bundled).items()}
    assert 4 * (sum(sizes.values()) + sum(map(np.prod, shapes.values()))) < 700_000


def test_histograms_with_different_bins_are_not_added():
    labels, stated, _ = patients(np.random.default_rng(0), 20)
    with pytest.raises(ValueError, match="16 and 32 bins"):
        ScoreHistograms.of(TWO, labels, stated, 16) + ScoreHistograms.of(TWO, labels, stated, 32)


def test_tied_scores_by_hand():
    """From the top: a case, then a case and another sample together, then another sample."""
    tied = ClassHistogram(np.array([9, 5, 1]), 16, np.array([0.0, 1, 1]), np.array([1.0, 1, 0]))
    assert ranking.auroc(tied).value == pytest.approx(3.5 / 4)
    assert ranking.auprc(tied).value == pytest.approx((1 + 2 / 3) / 2)


@pytest.mark.parametrize("measure", [ranking.auroc, ranking.auprc, ranking.brier])
def test_an_influence_is_the_derivative_by_a_count(measure):
    counts = np.random.default_rng(0).integers(1, 9, (2, 6)).astype(float)

    def at(given):
        return measure(ClassHistogram(np.arange(11, 5, -1), 16, *given))

    for cell in np.ndindex(counts.shape):
        nudged = counts.copy()
        nudged[cell] += 1e-6
        slope = (at(nudged).value - at(counts).value) / 1e-6
        assert at(counts).influence[cell] == pytest.approx(slope, abs=1e-6)


def test_sites_counts_add_up_although_they_share_patients():
    labels, stated, groups = patients(np.random.default_rng(0), 200, visits=4)
    parts = [evidence_of(labels[at::3], stated[at::3], groups[at::3]) for at in range(3)]
    assert measured(parts[0] + parts[1] + parts[2]) == measured(evidence_of(labels, stated, groups))


@pytest.mark.slow
@pytest.mark.parametrize("visits", [1, 6])
def test_intervals_cover_the_truth(visits):
    rng = np.random.default_rng(0)
    labels, stated, _ = patients(rng, 300_000)
    truth = measured(evidence_of(labels, stated))["per_class"]["1"]
    truth["recall"] = (stated[labels == 1, 1] > 0.5).mean()
    covered = dict.fromkeys([*truth["intervals"], "recall"], 0)
    covered_if_independent = 0
    for _ in range(300):
        labels, stated, groups = patients(rng, 300, visits)
        found = measured(evidence_of(labels, stated, groups))["per_class"]["1"]
        hits, cases = (stated[labels == 1, 1] > 0.5).sum(), labels.sum()
        effect = found["design_effects"]["recall"]
        intervals = found["intervals"] | {"recall": wilson(hits / effect, cases / effect)}
        for name, (low, high) in intervals.items():
            covered[name] += low <= truth[name] <= high
        low, high = wilson(hits, cases)
        covered_if_independent += low <= truth["recall"] <= high
    # O/E is taken as a share of cases among all, which errs wide for a model that discriminates.
    assert covered.pop("observed_over_expected") / 300 > 0.91
    assert all(0.91 < count / 300 < 0.99 for count in covered.values()), covered
    assert (covered_if_independent / 300 < 0.75) == (visits > 1)


def test_a_design_effect_by_hand():
    """Four bundles of ten trials: two succeed throughout, and two never."""
    events, trials = np.zeros((2, 64))
    events[:2], trials[:4] = 10, 10
    widening = (student.ppf(0.975, 3) / student.ppf(0.975, 39)) ** 2
    assert rate_effect(events, trials) == pytest.approx(4 * 25 * 4 / 3 / 10 * widening)
    # With no failure to learn from, each group counts as one trial.
    assert rate_effect(trials, trials) == 10


def test_the_interval_over_folds_by_hand():
    found = over_folds(Estimate(2.0, None, 1), [1, 2, 3], folds=3)
    assert found.margin == pytest.approx(student.ppf(0.975, 2) * (1 / 3 + 1 / 2) ** 0.5)


def test_calibration_undoes_a_known_distortion_and_leaves_good_risks_alone():
    labels, risks, _ = patients(np.random.default_rng(0), 20_000)
    for slope, intercept in ((1, 0), (2.5, 1)):
        stated = expit(slope * logit(risks[:, 1]) + intercept)
        stated = np.stack([1 - stated, stated], axis=1)
        correction = Calibration.fit(
            evidence_of(labels, stated).risks, np.bincount(labels) / 20_000
        )
        logits = correction.corrected_logits(torch.tensor(stated).log(), Target("ab"))
        corrected = logits.softmax(dim=1).numpy()
        assert np.abs(corrected - risks).max() < 0.02


def test_four_cases_move_no_risk():
    labels = np.array([1] * 4 + [0] * 40)
    correction = Calibration.fit(evidence_of(labels, np.full((44, 2), 0.5)).risks, np.ones(2) / 2)
    assert (correction.slopes, correction.intercepts) == ((1, 1), (0, 0))


def test_reliability_by_hand():
    stated = np.array([0.1, 0.2, 0.3, 0.8, 0.9])
    found = evidence_of(np.array([0, 0, 1, 1, 1]), np.stack([1 - stated, stated], axis=1))
    sums = reliability([found.risks.of_class(1)], np.array([0.5]))
    np.testing.assert_allclose(sums, [[3, 2], [0.6, 1.7], [1, 2]], atol=5e-3)


def test_one_pair_in_the_wrong_order_hardly_moves_a_perfect_auroc_s_interval():
    risks = np.append(np.linspace(0.01, 0.4, 200), np.linspace(0.6, 0.9, 20))
    labels = np.repeat([0, 1], [200, 20])
    risks[199] = 0.61
    scores = measured(evidence_of(labels, np.stack([1 - risks, risks], axis=1)))["per_class"]["1"]
    assert scores["auroc"] == pytest.approx(1 - 1 / 4000)
    # Wilson's interval for 20 of 20 begins at 20 / (20 + 1.96²).
    assert scores["intervals"]["auroc"] == pytest.approx([0.8389, 1], abs=1e-3)
