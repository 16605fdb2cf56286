"""`deploy evaluate` on real sites' code: its scores, what it leaves out, and what sites refuse."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sites import NAMES, TABLE, DirectLink, as_old_file, consortium, deploy, edit, serve
from sklearn import metrics
from support import command, rows, run, snapshot

import fedtail
from fedtail.api import evaluating
from fedtail.api.approving import Approval
from fedtail.api.evaluation_rehearsal import _rehearsal_sites
from fedtail.config.deployment_options import read_site
from fedtail.config.schema import Model
from fedtail.deployment.evaluating.models import model_path
from fedtail.deployment.plan import Plan
from fedtail.errors import FedtailError
from fedtail.scoring.calibration.recalibration import Recalibration
from fedtail.store import model_file

pytestmark = pytest.mark.usefixtures("patient_clock")

ROWS = TABLE.drop(columns="patient_id")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two models from a study at other sites. The second reads fewer columns."""
    folder = tmp_path_factory.mktemp("models")
    elsewhere = ROWS.drop(columns="site").iloc[::2].assign(marker=lambda table: table["marker"] + 1)
    options = {"label": "diagnosis", "clients": 2, "rounds": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedtail.api.training.write_report", lambda *_, **__: None)
        first = run(data=elsewhere, out=folder / "new", **options)
        second = run(data=elsewhere.drop(columns="town"), out=folder / "old", **options)
    return [first.path, second.path]


def approved(files, models, **options):
    staged = evaluating.stage(models, Path("d"), timeout="0.01", **options)
    for file in files:
        Approval.of(file, staged.folder / "roster.json").pin()
    return replace(staged, options=staged.options.model_copy(update={"wait_for_all": False}))


def evaluated(files, models, **options):
    return evaluating.carry_out(approved(files, models, **options), DirectLink(files)).summary


def test_masked_totals_give_the_scores_and_differences_of_the_pooled_rows(models):
    files = consortium("fedavg", "--secure", table=ROWS)
    found = evaluated(files, models)
    loaded = [fedtail.load(path) for path in models]
    risks = [model.predict_proba(ROWS) for model in loaded]
    is_case = ROWS["diagnosis"].to_numpy()[:, None] == np.array(loaded[0].classes)
    for model, of_model, stated in zip(found["models"], loaded, risks, strict=True):
        recall = metrics.balanced_accuracy_score(ROWS["diagnosis"], of_model.predict(ROWS))
        assert model["scores"]["balanced"] == pytest.approx(recall)
        area = metrics.roc_auc_score(is_case, stated)
        assert model["scores"]["auroc"] == pytest.approx(area, abs=0.002)
        assert model["confusion"]["clients"] == {}
    expected = stats.ttest_rel(*(-np.log(stated[is_case]) for stated in risks))
    loss = found["difference"]["log_loss"]
    assert [loss["low"], loss["high"]] == pytest.approx(expected.confidence_interval(), abs=1e-5)

    plain = evaluated(files, models, no_secure=True)
    assert plain["models"][0]["confusion"]["clients"].keys() == set(NAMES)
    for name, difference in found["difference"]["auroc"].items():
        assert difference == pytest.approx(plain["difference"]["auroc"][name])

    plan = Plan.read(Path("d/evaluation/roster.json"))
    planned = {item.name for item in plan.items if not item.only_for}
    assert planned == set(found["sent"]) == {row["item"] for row in rows("d/sites/north/sent.csv")}
    assert json.loads(Path("d/evaluation-2/summary.json").read_text()) == plain
    assert "Model 1 minus Model 2" in Path("d/evaluation/report.html").read_text()
    assert len(list(Path("d/sites/north").glob("*/report.html"))) == 2
    assert "holds an evaluation" in command("report", "d/evaluation")[2]


def test_sites_leave_out_the_patients_that_they_trained_on():
    files = consortium("fedavg", "--rounds", "1")
    trained = serve(DirectLink(files), "d/run")
    before = snapshot("d/run")
    found = evaluated(files, [Path("d/run")])
    assert found["rows"]["scored"] == trained["partition"]["test"]
    assert found["rows"]["trained"] == len(TABLE) - trained["partition"]["test"]
    assert found["models"][0]["scores"]["balanced"] == trained["final"]["balanced"]
    assert snapshot("d/run") == before

    path = read_site(files[0]).data
    old = pd.read_csv(path)
    later = old.assign(marker=old["marker"] + 0.5)
    pd.concat([old, later, later[:7].assign(patient_id=list("abcdefg"), marker=1500.25)]).to_csv(
        path, index=False
    )
    for hashes in Path("d/sites/south").glob("*/training_hashes.npy"):
        hashes.unlink()
    again = evaluated(files, [Path("d/run")])
    tested_at = {
        name: np.sum(counts) for name, counts in trained["confusion"]["test"]["clients"].items()
    }
    scored_at = {
        name: np.sum(counts) for name, counts in again["models"][0]["confusion"]["clients"].items()
    }
    assert scored_at["north"] == 2 * tested_at["north"] + 7
    assert again["warnings"][0].startswith("At 1 site that helped to train a model")


def test_other_classes_small_classes_and_a_site_with_nothing_to_score(models):
    table = ROWS[ROWS["diagnosis"] != "rare"].copy()
    table.loc[table.index[table["site"] == "south"][:6], "diagnosis"] = "new"
    files = consortium("fedavg", "--secure", table=table)
    edit(files[0], min_count=500)
    with pytest.raises(FedtailError, match="Only 2 of the sites have rows to score"):
        evaluated(files, models)
    found = evaluated(files, models, no_secure=True)
    assert found["rows"]["of_other_classes"] == 6
    assert found["rows"]["scored"] == (table["site"] != "north").sum() - 6
    assert found["models"][0]["scores"]["auroc"] is None
    assert found["difference"]["recall"]["rare"] is None
    assert found["difference"]["log_loss"] is not None
    assert "No scored row has rare" in " ".join(found["warnings"])


def test_a_site_scores_only_the_approved_file_on_the_columns_that_it_allows(models):
    files = consortium("fedavg", table=ROWS)
    staged = approved(files, models[:1])

    def refused(reason):
        with pytest.raises(FedtailError, match=f"north cannot take part: .*{reason}"):
            evaluating.carry_out(staged, DirectLink(files))

    edit(files[0], columns=["marker"])
    refused("`columns` list does not have")
    edit(files[0], columns=None)
    path = read_site(files[0]).data
    pd.read_csv(path).drop(columns="town").to_csv(path, index=False)
    refused("lacks the model's town")
    model_path(staged.folder, 0).write_bytes((models[1] / "model.safetensors").read_bytes())
    refused("does not have the hash in the plan")
    as_old_file(files[0], *(item.name for item in staged.plan.items))
    refused("it has approved no plan")
    with pytest.raises(FedtailError, match="south cannot take part: it has approved another plan"):
        serve(DirectLink(files))


def altered(model, **changes):
    metadata, tensors = model_file.load(model)
    model_file.save(Path("altered.safetensors"), metadata.model_copy(update=changes), tensors, {})
    return Path("altered.safetensors")


def test_a_model_groups_a_site_s_rows_only_by_a_column_that_the_site_lists(models):
    files = consortium("fedavg", table=ROWS.assign(hiv=np.arange(len(ROWS)) % 2))
    model = altered(models[0], group_column="hiv")
    assert evaluated(files, [model])["rows"]["sites_with_groups"] == 3
    assert "hiv" in Path("d/evaluation/data_protection.html").read_text()
    for file in files:
        edit(file, columns=list(ROWS.columns))
    found = evaluated(files, [model])
    assert found["rows"]["sites_with_groups"] == 0
    assert "counts by group" not in found["sent"]


def test_a_site_s_offsets_do_not_go_to_the_other_sites(models):
    consortium("fedavg")
    own = model_file.OwnOffsets(site="north", change=Recalibration(offsets=(1.0, 0.0, -1.0)))
    staged = evaluating.stage([altered(models[0], own_offsets=own)], Path("d"))
    assert model_file.load(model_path(staged.folder, 0))[0].own_offsets is None


def test_a_site_s_new_minimum_or_budget_holds_at_once(models):
    files = consortium("fedavg", table=ROWS)
    staged, link = approved(files, models[:1]), DirectLink(files)

    def with_a_minimum_after_scoring(request, work):
        reply = work()
        if "score rows" in request["request"]:
            edit(files[0], min_count=500)
        return reply

    link.faults["north"] = with_a_minimum_after_scoring
    with pytest.raises(FedtailError, match=r"north .*has changed since it scored its rows"):
        evaluating.carry_out(staged, link)
    edit(files[0], min_count=None, epsilon_limit=3.0)
    with pytest.raises(FedtailError, match=r"north .*has an `epsilon_limit`"):
        evaluating.carry_out(staged, DirectLink(files))


def test_no_end_imports_code_that_a_model_names(models, monkeypatch):
    Path("named_by_model.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(".")
    metadata, tensors = model_file.load(models[0])
    changes = {
        "model": Model(name="named_by_model:network"),
        "architecture": metadata.architecture.model_copy(update={"backbone": None}),
    }
    model_file.save(Path("coded.safetensors"), metadata.model_copy(update=changes), tensors, {})
    with pytest.raises(FedtailError, match="`code` list does not have named_by_model:network"):
        evaluated(consortium("fedavg", table=ROWS), [Path("coded.safetensors")])
    assert not Path("imported").exists()


def test_models_of_other_classes_are_not_compared(models):
    renamed = altered(models[0], classes=("other", *fedtail.load(models[0]).classes[1:]))
    consortium("fedavg")
    with pytest.raises(FedtailError, match="cannot be compared"):
        evaluating.stage([models[0], renamed], Path("d"))
    assert not Path("d/evaluation").exists()


def test_no_deployment_is_overwritten(models):
    consortium("fedavg")
    ROWS.to_csv("all.csv", index=False)
    assert "or a deployment" in command("deploy", "evaluate", models[0], "--folder=d", "--out=d")[2]
    Path("d").rename("rehearsal")
    before = snapshot("rehearsal")
    with pytest.raises(FedtailError, match="not the rehearsal of an evaluation"):
        _rehearsal_sites(
            models, "all.csv", {"client_column": "site"}, Path("rehearsal"), None, False, False
        )
    assert snapshot("rehearsal") == before


@pytest.mark.slow
def test_a_rehearsal_has_a_real_server_and_leaves_out_the_training_rows():
    ROWS.to_csv("all.csv", index=False)
    trained = run(data="all.csv", label="diagnosis", client_column="site", rounds=1)
    assert "Report:" in deploy("evaluate", str(trained.path), "--data", "all.csv")
    found = json.loads(Path("evaluation/summary.json").read_text())
    assert found["secure"]
    assert found["models"][0]["scores"]["balanced"] == trained.summary["final"]["balanced"]
