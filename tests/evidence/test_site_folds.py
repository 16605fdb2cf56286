"""Leaving each site out in turn, in a simulation and at sites."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy.special import expit, logit
from sites import NAMES, DirectLink, consortium, serve, withhold
from sklearn.metrics import roc_auc_score
from support import assert_same_run, command, rows, run, summary, weights

import fedtail
from fedtail import FedtailError
from fedtail.api import rehearsal
from fedtail.config.layers import read_options
from fedtail.config.schema import Data
from fedtail.data.split.folds import fold_options
from fedtail.events import silent

pytestmark = pytest.mark.usefixtures("patient_clock")

DIRECT = "direct(features=16, forest=false)"
OPTIONS = {"label": "y", "client_column": "site", "folds": "sites"}
IN_ROUNDS = {"method": "balanced-softmax", "rounds": 2}


def hospitals(names=NAMES, size=90):
    """Return patients whose risk at the last site is far higher than their inputs say."""
    rng = np.random.default_rng(0)
    site = np.repeat(names, size)
    marker, age = rng.normal(size=(2, len(site)))
    is_ill = rng.random(len(site)) < expit(1.5 * marker - 1.8 + 2 * (site == names[-1]))
    ward = rng.choice(["east", "west"], len(site))
    columns = {"marker": marker.round(4), "age": (60 + 9 * age).round(1), "ward": ward}
    columns["dose"] = rng.random(len(site)).round(4)
    return pd.DataFrame({"site": site, **columns, "y": np.where(is_ill, "ill", "well")})


def with_copies(table, site):
    return pd.concat([table, table[table["site"] == site].head(8)], ignore_index=True)


def altered(table):
    """Return the table with other values, labels and categories at the first site, and copies."""
    rng, table = np.random.default_rng(1), table.copy()
    own = table["site"] == NAMES[0]
    table.loc[own, "marker"] = rng.normal(4, 3, own.sum()).round(4)
    table.loc[own, "age"] = rng.choice([np.nan, 99, 30.5], own.sum())
    table.loc[own, "ward"] = rng.choice(["annex", "west", ""], own.sum())
    table.loc[own, "y"] = rng.choice(["ill", "well"], own.sum(), p=[0.9, 0.1])
    return with_copies(table, NAMES[0])


def assert_same_model(first, second):
    assert summary(first)["config"]["data.test_clients"] == [NAMES[0]]
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    new = altered(hospitals()).drop(columns="site").fillna({"age": 50}).head(120)
    risks = [fedtail.load(folder).predict_proba(new) for folder in (first, second)]
    np.testing.assert_array_equal(*risks)


@pytest.mark.slow
def test_each_site_s_figures_are_those_of_its_rows(reports):
    table = hospitals()
    result = run(data=table, **OPTIONS, method=DIRECT)
    predicted = pd.read_csv(result.path / "predictions.csv")
    for fold, site in enumerate(NAMES, start=1):
        own = table[table["site"] == site]
        is_ill, risks = own["y"] == "ill", predicted["p_ill"][own.index]
        assert set(predicted["fold"][own.index]) == {fold}
        line = sm.GLM(is_ill * 1, sm.add_constant(logit(risks)), sm.families.Binomial()).fit()
        scores = result.summary["sites"][site]["ill"]
        assert scores["auroc"] == pytest.approx(roc_auc_score(is_ill, risks), abs=0.002)
        assert scores["observed_over_expected"] == pytest.approx(is_ill.sum() / risks.sum(), 0.005)
        assert scores["slope"] == pytest.approx(line.params.iloc[1], abs=0.01)

    assert (
        result.to_frame("sites").set_index(["site", "class"])["slope"][site, "ill"]
        == scores["slope"]
    )

    low, high = result.summary["across_sites"]["ill"]["auroc"]["prediction_interval"]
    card, page = ((result.path / name).read_text() for name in ("model_card.md", "report.html"))
    for text in (" ".join(repr(result).split()), card, page):
        assert f"A new site can expect an AUROC of {low:.2f} to {high:.2f}" in text
        assert "most clearly wrong at zürich" in text
        assert "At a risk threshold of" not in text
    assert "default threshold of the model that was fitted without each site" in page


@pytest.mark.parametrize("copies_at", [None, NAMES[1]])
def test_the_held_out_site_does_not_change_the_model_that_scores_it(copies_at):
    table = with_copies(hospitals(), copies_at)
    first_fold = {**OPTIONS, "method": DIRECT, "test_client": NAMES[0], "set": {"data.fold": 1}}
    one, other = (run(data=each, **first_fold) for each in (table, altered(table)))
    assert_same_model(one.path, other.path)
    assert "counts by group" in other.summary["sent"]


@pytest.mark.slow
def test_real_sites_give_the_simulation_s_figures_and_the_same_independence():
    table, flags = hospitals(), ["--folds", "sites"]
    files = consortium(DIRECT, *flags, table=table, label="y")
    serve(DirectLink(files), "first")
    simulated = run(data=table, **OPTIONS, method=DIRECT)
    for site, by_class in simulated.summary["sites"].items():
        for key in ("auroc", "observed_over_expected", "slope"):
            deployed = summary("first")["sites"][site]["ill"][key]
            assert deployed == pytest.approx(by_class["ill"][key], abs=1e-3)

    own = altered(table).query("site == @NAMES[0]").drop(columns="site")
    own.to_csv(files[0].with_suffix(".csv"), index=False)
    serve(DirectLink(files), "second")
    assert_same_model("first/folds/fold-1", "second/folds/fold-1")
    assert summary("second")["sites"][NAMES[0]]["ill"]["samples"] == len(own)


@pytest.mark.slow
def test_a_rehearsal_with_copies_at_one_site_is_the_simulation():
    with_copies(hospitals(), NAMES[1]).to_csv("all.csv", index=False)
    options = {"data": "all.csv", **OPTIONS, **IN_ROUNDS, "secure": False}
    rehearsal.stage(read_options(None, {**options, "out": "d"}), {}, silent)
    Path("d/rehearsal/app").rename("d/app")
    serve(DirectLink(sorted(Path("d/rehearsal/sites").glob("*.toml"))))
    assert summary("out")["sites"] == run(**options, runtime="general").summary["sites"]


def test_a_patient_at_two_sites_is_never_trained_on_and_scored():
    table = hospitals(size=40).assign(patient_id=[f"p{n}" for n in range(120)])
    table.loc[40:44, "patient_id"] = table.loc[:4, "patient_id"].to_numpy()
    result = run(data=table, **OPTIONS, **IN_ROUNDS, subgroup="age")
    assert "10 samples share a patient" in " ".join(result.summary["data"]["notices"])
    for fold, expected in ((1, 75), (2, 75), (3, 80)):
        split = pd.DataFrame(rows(result.path / f"folds/fold-{fold}/split.csv"))
        ids = table["patient_id"][split["sample"].astype(int)].groupby(split["side"].to_numpy())
        assert set(ids.get_group("train")).isdisjoint(ids.get_group("test"))
        assert (len(ids.get_group("train")), len(ids.get_group("test"))) == (expected, 40)


def test_a_class_that_one_site_has_and_a_site_with_no_cases():
    table = hospitals(size=60)
    table.loc[table["site"] == NAMES[0], "y"] = "well"
    table.loc[170:, "y"] = "own"
    result = run(data=table, **OPTIONS, method=DIRECT)
    sites, pooled = result.summary["sites"], result.summary["across_sites"]
    assert (sites[NAMES[2]]["own"]["cases"], sites[NAMES[2]]["own"]["expected"]) == (10, None)
    assert pooled["own"] == {}
    without_cases = sites[NAMES[0]]["ill"]
    assert (without_cases["auroc"], without_cases["observed_over_expected"]) == (None, 0)
    assert pooled["ill"]["observed_over_expected"]["sites"] == 3
    assert (pooled["ill"]["auroc"]["sites"], pooled["ill"]["auroc"]["prediction_interval"]) == (
        2,
        None,
    )


def test_two_sites_with_several_labels_get_figures_and_no_prediction():
    table = hospitals(NAMES[:2])
    table = table.assign(y1=(table["y"] == "ill") * 1, y2=(table["age"] > 62) * 1).drop(columns="y")
    result = run(data=table, **OPTIONS | {"label": "y*"}, method="fedavg", rounds=2)
    assert result.summary["sites"]["south"]["y2"]["cases"] == table["y2"][90:].sum()
    assert "too few sites or cases" in " ".join(repr(result).split())


def test_many_sites_share_folds_and_keep_their_own_figures(monkeypatch):
    names = [f"site {number}" for number in range(45)]
    held_out = [
        f["test_clients"] for f in fold_options(Data(source="", folds="sites"), names).values()
    ]
    assert (len(held_out), {len(group) for group in held_out}) == (20, {2, 3})
    assert sorted(sum(held_out, ())) == sorted(names)

    monkeypatch.setattr("fedtail.config.schema.MOST_SITE_FOLDS", 2)
    table = hospitals(names[:5], size=30)
    result = run(data=table, **OPTIONS, **IN_ROUNDS)
    risks = pd.read_csv(result.path / "predictions.csv")["p_ill"].groupby(table["site"]).sum()
    expected = {site: found["ill"]["expected"] for site, found in result.summary["sites"].items()}
    assert len(result.summary["folds"]) == 2
    assert expected == pytest.approx(risks.to_dict(), rel=0.005)


@pytest.mark.slow
def test_folds_side_by_side_give_the_same_figures():
    options = {"data": hospitals(size=40), **OPTIONS, "method": "logistic"}
    alone, together = (run(**options, workers=workers) for workers in (1, 2))
    assert together.summary["sites"] == alone.summary["sites"]


@pytest.mark.slow
def test_it_resumes_inside_a_fold_and_can_be_compared_and_explained():
    hospitals(size=40).to_csv("all.csv", index=False)
    options = {"data": "all.csv", **OPTIONS, "method": "fedavg+odd_parts:Stop"}
    whole = run(**options)
    Path("stop").write_text("3 interrupt")
    with pytest.raises(KeyboardInterrupt):
        run(**options, out="broken")
    resumed = run(**options, out="broken")
    assert_same_run(whole.path, resumed.path)
    assert resumed.summary["sites"] == whole.summary["sites"]

    options |= {"method": ["logistic", "fedavg+pooled"], "rounds": 1}
    compared = fedtail.compare(**options, seeds=1, workers=1, out="c")
    assert "1 seed of 3 folds" in repr(compared)
    assert [list(one.summary["sites"]) for one in compared.runs] == [list(NAMES)] * 2
    assert command("explain", str(compared.runs[0].path))[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": "site"}, "a number of folds, or sites"),
        ({"client_column": None, "ignore": "site", "clients": 3}, "sites of its own"),
        ({"data": hospitals(NAMES[:1])}, "needs two sites or more"),
        ({"secure": True}, "--secure cannot go with --folds sites|secure=True cannot go"),
        ({"epsilon": 1}, "would add to ε"),
        ({"test_client": "north"}, "tests on every sample"),
        ({"method": "fedper"}, "scores a global model"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_work(options, message):
    with pytest.raises(FedtailError, match=message):
        run(**{"data": hospitals(), **OPTIONS, "method": DIRECT, **options}, out="r")
    assert not Path("r").exists()


def test_sites_must_agree_to_being_scored_by_name():
    sites = [word for name in NAMES for word in ("--site", name)]
    code, _, errors = command("deploy", "init", *sites, "--folds", "sites", "--out", "masked")
    assert code == 2
    assert "--folds sites" in errors
    assert "--no-secure" in errors

    files = consortium("fedavg", "--folds", "sites", table=hospitals(), label="y")
    pages = " ".join(path.read_text() for path in Path("d").glob("*.html"))
    assert "fitted 4 times: on all sites, and without each in turn" in pages
    withhold(files[0], "score histograms")
    with pytest.raises(FedtailError, match=r"north cannot take part.*score histograms"):
        serve(DirectLink(files))
