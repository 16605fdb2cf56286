"""Parts with several labels. The contract test has that each of them learns."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from findings import FINDINGS, ROLES, findings
from sites import DirectLink, consortium, serve
from support import compare, run, step, weights

import fedtail
from fedtail.methods.loss.focal import Focal


def test_focal_weighs_each_known_label_by_its_own_miss():
    batch = step([[np.log(3), np.log(3), 50.0]], [[1, 0, -1]])
    loss, _ = Focal().loss(batch, {})
    assert loss.item() == pytest.approx(-(0.25**2) * np.log(0.75) - 0.75**2 * np.log(0.25))
    assert torch.autograd.grad(loss, batch.logits)[0][0, 2] == 0


def test_the_runtimes_agree():
    method = "focal+disa+moon+scaffold+fedadam+fedper"
    options = {"data": findings(), "method": method, "set": {"training.precision": "float64"}}
    general, batched = (run(**options, **ROLES, runtime=name) for name in ("general", "batched"))
    torch.testing.assert_close(weights(general), weights(batched), rtol=0, atol=1e-9)


@pytest.mark.parametrize("method", ["fedper", "logit-adjust+local", "direct(features=16)+local"])
def test_personal_scores_are_the_means_over_the_sites_saved_models(method, reports):
    table = findings()
    result = run(data=table, method=method, **ROLES, rounds=None if "direct" in method else 4)
    written = pd.read_csv(result.path / "predictions.csv", keep_default_na=False)
    tested = table.iloc[written["sample"]]
    models = {site: fedtail.load(result, client=site) for site in set(table["site"])}
    scores = [model.evaluate(tested)["per_class"] for model in models.values()]
    for label in FINDINGS:
        for rate in ("recall", "specificity"):
            mean = np.mean([own[label][rate] for own in scores])
            assert result.summary["final"]["per_class"][label][rate] == pytest.approx(mean)
    assert result.summary["final"]["many"] > 0.8

    answers = written["prediction"].str.get_dummies("|").reindex(columns=FINDINGS, fill_value=0)
    for site, model in models.items():
        is_own = (tested["site"] == site).to_numpy()
        assert (model.predict(tested[is_own]) == answers[is_own].to_numpy()).all()
        risks = written.filter(like="p_")[is_own].to_numpy()
        assert model.predict_proba(tested[is_own]) == pytest.approx(risks, abs=1e-4)
    assert "own models find" in (result.path / "report.html").read_text(encoding="utf-8")


def test_a_comparison_with_personal_models_has_no_table_of_personalised_accuracy(reports):
    result = compare(data=findings(), method=["fedavg", "local"], clients=None, seeds=1, **ROLES)
    for shown in (repr(result), Path("c/report.html").read_text(encoding="utf-8")):
        assert "Means over labels" in shown
        assert "personalised accuracy" not in shown.lower()


@pytest.mark.usefixtures("patient_clock")
def test_real_sites_give_the_simulation_s_personal_models():
    deployed = serve(DirectLink(consortium("fedper", table=findings(), label="dx_*")))
    simulated = run(data=findings(), method="fedper", runtime="general", **ROLES)
    torch.testing.assert_close(weights("out"), weights(simulated), rtol=0, atol=1e-5)
    assert deployed["final"]["few"] == pytest.approx(simulated.summary["final"]["few"])


def test_a_single_label_is_refused_before_disa_needs_two_directions():
    table = findings()
    data = table.filter(regex="^x").assign(dx=np.where(table["dx_common"], "ill", ";"))
    with pytest.raises(fedtail.FedtailError, match="two classes or more"):
        run(data=data, label="dx", label_separator=";", method="disa")
