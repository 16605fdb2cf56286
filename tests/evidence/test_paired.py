"""Paired differences of two models from totals, against libraries and direct formulas."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import metrics

from fedtail.data.targets import UNKNOWN, target_of
from fedtail.report.tables.paired_tables import paired_finding, paired_table
from fedtail.scoring.histograms import ScoreHistograms, score_bins
from fedtail.scoring.paired import (
    Answers,
    auroc_differences,
    auroc_sums,
    paired_differences,
    paired_sums,
)
from fedtail.scoring.within_sites import SitePairs

TARGET = target_of(list("abc"), False)


def two_models(seed, rows=400, skills=(1.5, 0.7)):
    rng = np.random.default_rng(seed)
    labels, shared = rng.choice(3, rows, p=[0.6, 0.3, 0.1]), rng.normal(size=(rows, 3))
    noisy = (shared + 0.5 * rng.normal(size=(rows, 3)) + k * np.eye(3)[labels] for k in skills)
    return labels, [softmax(logits, axis=1) for logits in noisy]


def compared(labels, risks, groups=None, sites=3):
    """The differences, from the totals of sites that each have whole patients."""
    owners = (np.arange(len(labels)) if groups is None else groups) % sites
    overall = [ScoreHistograms.of(TARGET, labels, each, score_bins(3)) for each in risks]
    paired = variances = 0
    for rows in (owners == site for site in range(sites)):
        own, patients = [each[rows] for each in risks], None if groups is None else groups[rows]
        models = [Answers(each.argmax(axis=1), each) for each in own]
        paired += paired_sums(TARGET, labels[rows], *models, patients, SitePairs())
        variances += auroc_sums(TARGET, labels[rows], own, patients, overall)
    found = paired_differences(paired, TARGET.classes)
    return found | {"auroc": auroc_differences(variances, paired, overall, TARGET.classes)}


def test_the_losses_are_those_of_a_paired_t_test():
    labels, risks = two_models(0)
    found = compared(labels, risks)
    assert found["log_loss"]["second"] == pytest.approx(metrics.log_loss(labels, risks[1]))
    losses = {
        "log_loss": [-np.log(each[np.arange(400), labels]) for each in risks],
        "brier": [np.square(each - np.eye(3)[labels]).mean(axis=1) for each in risks],
    }
    for name, (first, second) in losses.items():
        expected = stats.ttest_rel(first, second).confidence_interval()
        assert (found[name]["low"], found[name]["high"]) == pytest.approx(tuple(expected))
    recalls = metrics.recall_score(labels, risks[0].argmax(axis=1), average=None)
    assert [each["first"] for each in found["recall"].values()] == pytest.approx(recalls)
    assert paired_finding(found, ["new", "old"]).startswith("new has a lower log loss than old")
    assert len(paired_table(found, ["new", "old"], ["c"]).rows) == 5


def test_the_difference_in_auroc_has_delongs_interval():
    labels, risks = two_models(1, rows=1000)
    is_case = labels == 1
    wins = [each[is_case, 1, None] > each[~is_case, 1] for each in risks]
    gains = wins[0] * 1.0 - wins[1]
    error = np.sqrt(sum(stats.sem(gains.mean(axis=axis)) ** 2 for axis in (0, 1)))
    found = compared(labels, risks)["auroc"]["b"]
    assert found["difference"] == pytest.approx(gains.mean(), abs=1e-3)
    assert found["high"] - found["difference"] == pytest.approx(1.96 * error, rel=0.02)


def test_copies_of_a_patients_row_add_no_certainty():
    labels, risks = two_models(2)
    rows = np.arange(400).repeat(3)
    once = compared(labels, risks)
    thrice = compared(labels[rows], [each[rows] for each in risks], groups=rows)
    assert thrice["log_loss"] == pytest.approx(once["log_loss"])
    for name in ("recall", "auroc", "auroc_within_sites"):
        assert thrice[name]["c"] == pytest.approx(once[name]["c"])


def test_equal_models_seldom_seem_to_differ():
    found = [compared(*two_models(seed, 200, skills=(1, 1))) for seed in range(100)]
    for name in ("recall", "auroc", "auroc_within_sites"):
        assert sum(each[name]["c"]["low"] < 0 < each[name]["c"]["high"] for each in found) >= 92


def test_several_labels_count_only_where_they_are_known():
    rng = np.random.default_rng(0)
    target, labels = target_of(["x", "y"], True), rng.choice([1, 0, UNKNOWN], (200, 2))
    models = [Answers((risks > 0.5) * 1, risks) for risks in rng.random((2, 200, 2))]
    found = paired_differences(paired_sums(target, labels, *models, None, SitePairs()), ["x", "y"])
    known = labels != UNKNOWN
    assert found["log_loss"]["first"] == pytest.approx(
        metrics.log_loss(labels[known], models[0].risks[known])
    )
    area = metrics.roc_auc_score(labels[known[:, 1], 1], models[1].risks[known[:, 1], 1])
    assert found["auroc_within_sites"]["y"]["second"] == pytest.approx(area)
