"""Cross-validation, in a simulation and at sites."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sites import TABLE, DirectLink, consortium, serve
from sklearn.metrics import confusion_matrix, recall_score, roc_auc_score
from support import PATIENTS, assert_same_run, blobs, command, flags, rows, run, summary, weights

import fedtail
from fedtail import FedtailError
from fedtail.api import rehearsal
from fedtail.config.layers import read_options
from fedtail.config.schema import Config
from fedtail.data.dataset import Dataset
from fedtail.data.split.assignment import Split
from fedtail.data.split.folds import folds_of
from fedtail.events import silent
from fedtail.store.importance_file import read_importance

pytestmark = pytest.mark.usefixtures("patient_clock")

SITES = {"n": {"a": 60, "b": 20, "c": 4}, "s": {"a": 40, "b": 9, "c": 3}}


def folds(labels, count, groups=None, sees_all=True):
    dataset = Dataset("table", np.zeros((len(labels), 1)), labels, "abcd", groups=groups)
    nowhere = np.zeros(len(labels), int)
    options = {"model": {"name": "mlp"}, "training": {"rounds": 1, "lr": 1}, "method": "fedavg"}
    config = Config.model_validate({"data": {"source": "", "folds": count}, **options})
    return folds_of(Split(dataset, ["x"], nowhere, nowhere, "natural"), config, sees_all)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(2, 6), st.integers(1, 4))
def test_folds_are_stratified_and_keep_groups_whole(labels, count, visits):
    groups = np.repeat(np.arange(len(labels), dtype=np.uint64), visits)
    labels = np.repeat(labels, visits)
    for found, step in ((folds(labels, count), 1), (folds(labels, count, groups), visits)):
        for label in set(labels):
            assert np.ptp(np.bincount(found[labels == label] - 1, minlength=count)) <= step
    assert (found.reshape(-1, visits) == found[::visits, None]).all()


def test_sites_that_share_a_patient_choose_the_same_fold():
    groups, labels = np.arange(90, dtype=np.uint64), np.zeros(90, int)
    here, there = (folds(labels[at:], 3, groups[at:], sees_all=False) for at in (0, 50))
    assert here[50:].tolist() == there.tolist()
    assert set(there) == {1, 2, 3}


def test_every_row_is_scored_by_a_model_that_did_not_see_it(reports):
    options = blobs(SITES, spread=1.5)
    seen = []
    result = run(**options, folds=3, callback=seen.append)
    table = pd.read_csv(options["data"])
    predicted = pd.read_csv(result.path / "predictions.csv")
    assert predicted["sample"].tolist() == list(range(136))
    for fold, own in predicted.groupby("fold"):
        folder = result.path / f"folds/fold-{fold}"
        trained = {row["sample"] for row in rows(folder / "split.csv") if row["side"] == "train"}
        assert trained == set(map(str, set(range(136)) - set(own["sample"])))
        stated = fedtail.load(folder).predict_proba(table.iloc[own["sample"]])
        np.testing.assert_allclose(own.filter(like="p_"), stated, atol=1e-5)

    final, truth, answers = result.summary["final"], table["y"], predicted["prediction"]
    assert final["balanced"] == pytest.approx(recall_score(truth, answers, average="macro"))
    assert result.summary["confusion"]["test"]["all"] == confusion_matrix(truth, answers).tolist()
    area = roc_auc_score(truth == "c", predicted["p_c"])
    assert final["per_class"]["c"]["auroc"] == pytest.approx(area, abs=2e-3)
    assert [row["round"] for row in seen] == [1, 2, 3, 4]
    assert seen[-1]["balanced"] == final["balanced"]

    everything = run(**options, test_data=blobs(SITES, "others.csv")["data"])
    torch.testing.assert_close(weights(result.path), weights(everything.path), rtol=0, atol=0)
    assert (
        "approximate, because the held-out risks come from the folds"
        in (fedtail.load(result, coverage=0.8).promises[-1])
    )
    assert "Scores out of fold" in (result.path / "model_card.md").read_text()


def test_it_resumes_inside_a_fold_and_can_be_extended():
    options = {**blobs(SITES), "folds": 2, "method": "fedper+odd_parts:Stop"}
    whole = run(**options)
    Path("stop").write_text("3 interrupt")
    with pytest.raises(KeyboardInterrupt):
        run(**options, out="broken")
    assert summary("broken/folds/fold-1")["status"] == "interrupted"
    assert_same_run(whole.path, run(**options, out="broken").path)
    options["method"] = "fedavg"
    run(**options, rounds=2, out="grown")
    assert_same_run(run(**options).path, run(**options, out="grown").path)


def test_few_test_cases_recommend_folds():
    advice = "add --folds 5"
    assert advice in " ".join(run(**blobs(SITES)).summary["data"]["notices"])
    assert advice not in " ".join(run(**blobs(SITES), folds=2).summary["data"]["notices"])


def test_a_source_s_own_test_set_stays_unseen():
    result = run(folds=2, rounds=1)
    assert "use fedtail evaluate" in " ".join(result.summary["data"]["notices"])
    plain = run(rounds=1)
    trained = {row["sample"] for row in rows(plain.path / "split.csv") if row["side"] == "train"}
    assert {row["sample"] for row in rows(result.path / "predictions.csv")} == trained


def test_a_comparison_is_paired_by_fold():
    options = {**blobs(SITES, spread=1.5), "method": ["fedavg", "balanced-softmax"], "rounds": 3}
    result = fedtail.compare(**options, folds=3, seeds=1, workers=1, out="c")
    first, second = (
        [fold["settled"]["balanced"] for fold in r.summary["folds"]] for r in result.runs
    )
    (gain,) = result.to_frame("gains").query("score == 'balanced'").itertuples()
    spread = np.std(np.subtract(second, first), ddof=1)
    assert gain.margin == pytest.approx(4.3027 * spread * (1 / 3 + 1 / 2) ** 0.5, rel=1e-4)
    assert gain.margin > 0
    assert "1 seed of 3 folds" in repr(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "greater than or equal to 2"),
        ({"folds": 2, "test_client": "n"}, "cannot go with --test-data"),
        ({"folds": 2, "audit_every": 1}, "audit needs a test set"),
        ({"folds": 5, "group_column": "site"}, "5 folds"),
        ({"set": {"data.fold": 1}}, "one of those that --folds gives"),
    ],
)
def test_what_folds_cannot_do_is_refused_before_any_work(options, message):
    with pytest.raises(FedtailError, match=message):
        run(**blobs(SITES), **options, out="r")
    assert not Path("r").exists()


def assert_same_evidence(deployed, simulated):
    one, other = summary(deployed), summary(simulated)
    for key in ("per_class", "auroc", "auprc", "brier", "balanced"):
        assert one["final"][key] == other["final"][key], key
    assert (one["subgroups"], one["confusion"]) == (other["subgroups"], other["confusion"])
    promised = {"sensitivity": "rare=0.8", "coverage": 0.8}
    assert (
        fedtail.load(deployed, **promised).promises == fedtail.load(simulated, **promised).promises
    )


@pytest.mark.slow
def test_sites_give_the_simulator_s_scores_thresholds_and_importance(uncorrected):
    # Without masks, `fedavg`'s sites keep their class counts, so their risks get no correction.
    asked = ["--folds", "2", "--subgroup", "marker", "--subgroup", "town"]
    table = TABLE.drop(columns="patient_id")
    link = DirectLink(consortium("fedavg", "--rounds", "2", *asked, table=table))
    serve(link)
    table.to_csv("all.csv", index=False)
    options = flags(data="all.csv", method="fedavg", rounds=2, runtime="general", **PATIENTS)
    assert command("run", *options, *asked, "--out", "sim")[0] == 0
    assert_same_evidence("out", "sim")
    assert command("explain", "sim")[0] == 0
    np.testing.assert_allclose(*(read_importance(Path(name)).sums for name in ("out", "sim")))
    assert link.asked[-1][1] == "close"
    assert "marker" in command("explain", "out")[1]


@pytest.mark.slow
def test_a_rehearsal_with_shared_patients_and_an_ignored_subgroup_is_the_simulation():
    TABLE.to_csv("all.csv", index=False)
    options = {"data": "all.csv", "method": "fedavg", "rounds": 1, "folds": 2, **PATIENTS}
    options |= {"group_column": "patient_id", "subgroup": "town", "ignore": "town", "secure": False}
    rehearsal.stage(read_options(None, {**options, "out": "d"}), {}, silent)
    Path("d/rehearsal/app").rename("d/app")
    serve(DirectLink(sorted(Path("d/rehearsal/sites").glob("*.toml"))))
    simulated = run(**options, runtime="general")
    assert_same_evidence("out", simulated.path)
    assert "design_effects" in simulated.summary["final"]["per_class"]["rare"]
