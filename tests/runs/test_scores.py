import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from sklearn.datasets import load_digits
from support import blobs, rows, run

import fedtail
from fedtail.data.targets import Target
from fedtail.scoring.intervals import paired
from fedtail.scoring.scores import OutcomeCounts, personalised, score


@given(st.integers(0, 999))
def test_scores_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, chosen = np.arange(40) % 4, rng.permutation(np.r_[0:4, rng.integers(0, 4, 36)])
    truth[:12] = 0
    ours = score(
        OutcomeCounts.of(Target("abcd"), truth, chosen),
        "abcd",
        {"many": [0], "medium": [2], "few": [1, 3]},
    )
    precision, recall, _, support = metrics.precision_recall_fscore_support(truth, chosen)
    assert ours["balanced"] == pytest.approx(metrics.balanced_accuracy_score(truth, chosen))
    assert ours["accuracy"] == pytest.approx(metrics.accuracy_score(truth, chosen))
    assert ours["few"] == pytest.approx(recall[[1, 3]].mean())
    specificity = metrics.recall_score(truth != 2, chosen != 2)
    expected = {
        "support": support[2],
        "recall": recall[2],
        "precision": precision[2],
        "specificity": specificity,
    }
    assert ours["per_class"]["c"] == pytest.approx(expected)


def test_what_cannot_be_measured_is_null():
    ours = score(
        OutcomeCounts(np.array([4, 0, 2]), np.array([5, 1, 0]), np.array([3, 0, 0])),
        "abc",
        {"many": [0], "medium": [], "few": [1, 2]},
    )
    assert (ours["medium"], ours["few"], ours["balanced"]) == (None, 0, 0.375)
    assert ours["per_class"]["b"]["recall"] is None
    assert ours["per_class"]["c"]["precision"] is None


def test_personalised_scores_by_hand():
    scores = personalised(np.array([[2, 1]]), np.array([2, 2]), np.array([[3, 1], [0, 4]]))
    assert scores == {"mean": (0.875 + 0.5) / 2, "worst": 0.5, "balanced": 0.75}


def test_paired_intervals_agree_with_scipy():
    ours = paired({0: 0.5, 1: 0.7, 2: 0.4, 9: 1.0}, {2: 0.35, 1: 0.5, 0: 0.45, 5: 0.0})
    interval = stats.ttest_rel([0.5, 0.7, 0.4], [0.45, 0.5, 0.35]).confidence_interval()
    assert (ours.mean - ours.margin, ours.mean + ours.margin) == pytest.approx(tuple(interval))
    assert ours.seeds == 3
    assert paired({0: 1}, {0: 0.5}).margin is None
    assert paired({0: 1}, {1: 0.5}) is None


def test_final_settled_and_best_come_from_the_logged_rounds():
    result = run(rounds=22, eval_every=5, method="random-drop(period=4)", validation=0.2)
    summary, logged = result.summary, rows(result.path / "metrics.csv")
    test = [row for row in logged if row["split"] == "test"]
    assert [int(row["round"]) for row in test] == [5, 10, *range(11, 23)]
    assert summary["config"]["scoring.window"] == 12
    assert summary["settled"]["few"] == pytest.approx(
        np.mean([float(row["few"]) for row in test[2:]])
    )
    assert summary["final"]["few"] == float(test[-1]["few"])
    best = max(test, key=lambda row: float(row["balanced"]))
    assert (summary["best"]["round"], summary["best"]["chosen_on"]) == (
        int(best["round"]),
        "test data",
    )
    assert summary["validation"]["final"]["accuracy"] == float(logged[-2]["accuracy"])
    assert "Chosen on test data" in repr(result)


@pytest.mark.parametrize(
    "options", [{}, {"method": "gcl", "model": "cnn", "lr": 0.02}, {"method": "tau-norm"}]
)
def test_the_saved_model_and_predictions_give_the_final_scores(options):
    result = run(**options)
    table, final = rows(result.path / "predictions.csv"), result.summary["final"]
    truth = [row["label"] for row in table]
    listed = np.array([[float(row[f"p_{digit}"]) for digit in range(10)] for row in table])
    images = load_digits().images[[int(row["sample"]) for row in table]]
    model = fedtail.load(result.path / "model.safetensors")
    np.testing.assert_allclose(model.predict_proba(images), listed, atol=1e-5)
    assert metrics.balanced_accuracy_score(truth, model.predict(images)) == pytest.approx(
        final["balanced"]
    )
    areas = [
        metrics.roc_auc_score(np.array(truth) == str(digit), listed[:, digit])
        for digit in range(10)
    ]
    # Risks in one bin count as tied, which can reach the third decimal for a class of 36 cases.
    assert list(final["auc"]["per_class"].values()) == pytest.approx(areas, abs=1e-3)
    assert final["auc"]["few"] == pytest.approx(np.mean(areas[6:]), abs=5e-4)


def test_natural_clients_have_their_own_confusion_counts():
    summary = run(**blobs({"n": {"a": 50, "b": 10}, "s": {"b": 20}})).summary
    by_site = summary["confusion"]["test"]["clients"]
    assert {site: np.sum(counts, axis=1).tolist() for site, counts in by_site.items()} == {
        "n": [10, 2],
        "s": [0, 4],
    }
    assert np.add(*by_site.values()).tolist() == summary["confusion"]["test"]["all"]
