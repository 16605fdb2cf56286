"""Scoring, reporting, serving and deploying a model of several labels."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from findings import FINDINGS, ROLES, findings
from sites import DirectLink, consortium, edit, serve
from sklearn import metrics
from support import command, compare, weights

import fedtail
from fedtail import FedtailError
from fedtail.api import rehearsal
from fedtail.config.layers import read_options
from fedtail.events import silent

pytestmark = pytest.mark.usefixtures("patient_clock")

SMALL = {"direct.features": 16}
NEW = findings(400, seed=1)


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    table = findings().assign(patient=np.arange(300) // 2)
    options = {"folds": 2, "subgroup": "x3", "group_column": "patient", "set": SMALL}
    return fedtail.run(data=table, out=tmp_path_factory.mktemp("r") / "run", **ROLES, **options)


def assert_as_scikit_learn(scores, truth, probabilities, answers):
    balanced = []
    for at, name in enumerate(FINDINGS):
        known = ~np.isnan(truth[:, at])
        y, p, given = truth[known, at], probabilities[known, at], answers[known, at]
        expected = {
            "support": y.sum(),
            "recall": metrics.recall_score(y, given),
            "specificity": metrics.recall_score(y, given, pos_label=0),
            "precision": metrics.precision_score(y, given),
            "auroc": metrics.roc_auc_score(y, p),
            "auprc": metrics.average_precision_score(y, p),
        }
        found = scores["per_class"][name]
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-3)
        balanced.append(metrics.balanced_accuracy_score(y, given))
    assert [scores[group] for group in ("many", "medium", "few")] == pytest.approx(balanced)
    assert scores["accuracy"] == pytest.approx((truth == answers)[~np.isnan(truth)].mean())
    assert scores["by_group"]["sensitivity"]["few"] == scores["per_class"]["dx_rare"]["recall"]


@pytest.mark.slow
def test_scores_out_of_fold_leave_unknown_labels_out(folded):
    written = pd.read_csv(folded.path / "predictions.csv", keep_default_na=False)
    truth = findings()[FINDINGS].to_numpy()
    answers = written["prediction"].str.get_dummies("|")[FINDINGS].to_numpy()
    assert_as_scikit_learn(
        folded.summary["final"], truth, written.filter(like="p_").values, answers
    )
    assert (written["unknown"] == "dx_rare").tolist() == np.isnan(truth[:, 2]).tolist()
    parts = folded.summary["subgroups"]["x3"].values()
    assert sum(part["samples"] for part in parts) == len(truth)
    assert sum(part["support"][0] for part in parts) == truth[:, 0].sum()


def test_evaluate_and_predict_agree_with_scikit_learn(folded):
    model = fedtail.load(folded)
    assert model.multi_label
    truth = NEW[FINDINGS].to_numpy()
    assert_as_scikit_learn(model.evaluate(NEW), truth, model.predict_proba(NEW), model.predict(NEW))
    partly = model.evaluate(NEW.drop(columns="dx_medium").assign(dx_new=1))
    assert partly["per_class"]["dx_medium"]["recall"] is None
    assert "Left out the labels that the model lacks: 'dx_new'." in partly["notices"]
    with pytest.raises(
        FedtailError, match="model has several labels a sample, and the data has one"
    ):
        model.evaluate(NEW, label="site", client_column="x0")


def test_each_label_is_retargeted_by_its_own_odds(folded):
    even = fedtail.load(folded, class_mix="balanced").predict_proba(NEW).astype(float)
    model = fedtail.load(folded)
    shares = findings()[FINDINGS].mean().to_numpy()
    assert list(model.class_mix.values()) == pytest.approx(shares)
    expected = even * shares / (even * shares + (1 - even) * (1 - shares))
    assert model.predict_proba(NEW) == pytest.approx(expected, abs=1e-5)
    risks = fedtail.load(folded, calibrated=True).predict_proba(NEW)
    assert risks.mean(axis=0) == pytest.approx(NEW[FINDINGS].mean().to_numpy(), abs=0.06)
    with pytest.raises(FedtailError, match="above 0 and below 1"):
        fedtail.load(folded, class_mix="dx_common=3,dx_medium=2,dx_rare=1")


@pytest.mark.slow
def test_each_label_keeps_its_own_promise_in_onnx_too(folded):
    model = fedtail.load(folded, sensitivity="dx_common=0.5,dx_medium=0.95")
    recalls = [scores["recall"] for scores in model.evaluate(NEW)["per_class"].values()]
    assert 0.4 < recalls[0] < 0.75
    assert recalls[1] > 0.92
    assert (model.predict(NEW)[:, 2] == fedtail.load(folded).predict(NEW)[:, 2]).all()
    model.export("m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    chances, answers = session.run(None, {"numbers": NEW.filter(regex="^x").to_numpy()})
    assert chances == pytest.approx(model.predict_proba(NEW), abs=1e-4)
    assert (answers == model.predict(NEW)).all()
    with pytest.raises(FedtailError, match="--coverage needs one class"):
        fedtail.load(folded, coverage=0.9)


def test_the_commands_print_labels(folded):
    NEW.to_csv("new.csv", index=False)
    assert command("predict", folded.path, "new.csv", "--out", "p.csv")[0] == 0
    written = pd.read_csv("p.csv", keep_default_na=False)["prediction"]
    assert {"", "dx_common", "dx_common|dx_medium"} <= set(written)
    code, said, _ = command("evaluate", folded.path, "new.csv")
    assert code == 0
    assert "Means over labels" in said
    assert "of a rare label's cases" in repr(folded)
    assert "Weakest label" in (folded.path / "model_card.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_explain_and_a_comparison_report(reports):
    findings().to_csv("t.csv", index=False)
    result = fedtail.run(data="t.csv", out="r", set=SMALL, **ROLES)
    assert command("explain", "r")[0] == 0
    losses = json.loads((result.path / "importance.json").read_text())["losses"]
    assert [next(iter(losses[name])) for name in FINDINGS] == ["x0", "x1", "x2"]
    compare(data="t.csv", method=["fedavg", "fedtail"], clients=None, **ROLES)
    page = Path("c/report.html").read_text(encoding="utf-8")
    assert "balanced accuracy of the rare classes" in page
    assert "Means over labels" in page


def test_the_estimator_takes_a_column_for_each_label():
    table = findings()
    inputs, marks = table.filter(regex="^x"), table[FINDINGS[::-1]]
    estimator = fedtail.FedtailClassifier(options={"set": SMALL}).fit(inputs, marks, table["site"])
    assert estimator.classes_.tolist() == FINDINGS[::-1]
    assert metrics.roc_auc_score(table["dx_common"], estimator.predict_proba(inputs)[:, 2]) > 0.95
    above_prevalence = estimator.predict_proba(inputs) >= marks.mean().to_numpy()
    assert (estimator.predict(inputs) == above_prevalence).all()
    is_right = marks.isna() | (marks == estimator.predict(inputs))
    assert estimator.score(inputs, marks) == pytest.approx(is_right.all(axis=1).mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "flags"),
    [("direct(features=16)", ["--secure"]), ("fedtail", ["--secure"]), ("crepa", [])],
)
def test_sites_give_the_simulations_model(method, flags):
    table = findings()
    files = consortium(method, *flags, table=table, label="dx_*")
    south = pd.read_csv("d/sites/south.csv")
    south.drop(columns="dx_rare").to_csv("d/sites/south.csv", index=False)
    deployed = serve(DirectLink(files))
    simulated = fedtail.run(
        data=table, method=method, rounds=4, runtime="general", out="s", **ROLES
    )
    assert deployed["final"]["per_class"]["dx_rare"]["support"] > 0
    assert deployed["final"]["by_group"]["auroc"] == pytest.approx(
        simulated.summary["final"]["by_group"]["auroc"], abs=1e-3
    )
    for name, tensor in weights(simulated).items():
        assert torch.allclose(tensor, weights("out")[name], atol=1e-4), name


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedtail", "direct"])
def test_a_site_with_no_findings_takes_part_with_no_cases(method):
    table = findings(120).fillna(0)
    marks = table[FINDINGS].to_numpy()
    joined = pd.Series([";".join(np.array(FINDINGS)[row == 1]) or ";" for row in marks])
    data = table.drop(columns=FINDINGS).assign(dx=joined.mask(table["site"] == "south", ";"))
    files = consortium(method, "--label-separator", ";", table=data, label="dx")
    deployed = serve(DirectLink(files))
    roles = {"label": "dx", "label_separator": ";", "client_column": "site"}
    simulated = fedtail.run(data=data, method="fedavg", rounds=1, **roles)
    assert deployed["partition"]["tallies"] == simulated.summary["partition"]["tallies"]


def test_a_listed_label_that_no_site_has_is_refused():
    files = consortium("fedavg", table=findings(), label="dx_common,dx_medium,unheard_of")
    with pytest.raises(FedtailError, match="Unknown label column 'unheard_of'"):
        serve(DirectLink(files))


def test_a_site_with_a_minimum_count_refuses_several_labels():
    files = consortium("fedavg", table=findings(), label="dx_*")
    edit(files[0], min_count=5)
    with pytest.raises(FedtailError, match="several labels can describe fewer samples"):
        serve(DirectLink(files))


@pytest.mark.parametrize("form", ["joined", "signals"])
def test_a_rehearsal_deals_the_labels_out_whole(form):
    table = findings(90).fillna(0)
    marks = table[FINDINGS].to_numpy()
    if form == "joined":
        joined = [";".join(np.array(FINDINGS)[row == 1]) or ";" for row in marks]
        data = table.drop(columns=FINDINGS).assign(dx=joined)
        options = {"data": data, "label": "dx", "label_separator": ";", "client_column": "site"}
    else:
        signals = np.random.default_rng(0).normal(size=(90, 2, 16))
        options = {"data": (signals, findings(90)[FINDINGS], table["site"]), "model": "linear"}
    options |= {"method": "fedavg", "rounds": 1, "runtime": "general", "secure": False}
    rehearsal.stage(read_options(None, {**options, "out": "staged"}), {}, silent)
    Path("staged/rehearsal").rename("d")
    deployed = serve(DirectLink(sorted(Path("d/sites").glob("*.toml"))))
    assert (
        deployed["partition"]["tallies"] == fedtail.run(**options).summary["partition"]["tallies"]
    )
