"""Logistic regression beside `direct`, on the same folds."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sites import DirectLink, consortium, planned, serve, withhold
from support import rows, summary

import fedtail

DIRECT = "direct(features=16, forest=false)"


def crossed(size=400):
    """The class depends on a product, which no regression can learn."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(size, 2)).round(3), columns=["a", "b"])
    is_ill = 3 * table["a"] * table["b"] - 1 > rng.logistic(size=size)
    sites = rng.choice(["north", "south", "zürich"], size)
    return table.assign(site=sites, y=np.where(is_ill, "ill", "well"))


def run(method, out, **options):
    roles = {"label": "y", "client_column": "site"}
    return fedtail.run(data=crossed(), method=method, workers=1, out=out, **roles, **options)


def loss_by_row(result):
    predicted = pd.read_csv(result.path / "predictions.csv").sort_values("sample")
    return -np.log(np.where(predicted["label"] == "ill", predicted["p_ill"], predicted["p_well"]))


@pytest.mark.slow
def test_the_comparison_is_that_of_the_two_methods_own_runs():
    direct, logistic = run(DIRECT, "d", folds=2, secure=True), run("logistic", "l", folds=2)
    first, second = loss_by_row(direct), loss_by_row(logistic)
    found = direct.summary["comparator"]["differences"]["log_loss"]
    assert [found["first"], found["second"]] == pytest.approx([first.mean(), second.mean()], 1e-3)
    margin = 1.966 * (first - second).std(ddof=1) / np.sqrt(len(first))
    assert found["high"] - found["difference"] == pytest.approx(margin, rel=0.01)
    assert "direct has a lower log loss than logistic regression" in " ".join(repr(direct).split())
    assert "logistic: derivatives" in direct.summary["sent"]
    assert "comparator" not in logistic.summary
    pd.testing.assert_frame_equal(
        *(pd.read_csv(result.path / "coefficients.csv") for result in (direct, logistic)), atol=1e-6
    )


def test_a_run_without_folds_has_none():
    result = run(DIRECT, "d")
    assert not {"comparator", "regression"} & result.summary.keys()
    assert not [item for item in result.summary["sent"] if item.startswith("logistic")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ("comparator._MOST_PRODUCTS", "a regression with 3 coefficients would slow the run"),
        ("newton._MOST_STEPS", "it did not converge"),
    ],
)
def test_the_run_goes_on_without_it(limit, reason, monkeypatch):
    monkeypatch.setattr(f"fedtail.logistic.{limit}", 1)
    result = run(DIRECT, "d", folds=2)
    assert result.summary["status"] == "finished"
    assert reason in result.summary["comparator"]["skipped"]
    assert not (result.path / "coefficients.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("withheld", [(), ("logistic: derivatives",)])
def test_real_sites_send_only_what_the_plan_lists(withheld, patient_clock):
    masks = [] if withheld else ["--secure"]
    files = consortium(DIRECT, *masks, "--folds", "2", table=crossed(), label="y")
    withhold(files[0], *withheld)
    serve(DirectLink(files))
    found = summary("out")
    assert set(found["sent"]) <= set(planned())
    if withheld:
        assert "some site does not allow" in found["comparator"]["skipped"]
        assert not [item for item in found["sent"] if item.startswith("logistic")]
        return
    assert found["comparator"]["differences"]["log_loss"]["high"] < 0
    logged = {row["item"] for path in Path("d").rglob("sent.csv") for row in rows(path)}
    assert {"logistic: derivatives", "paired sums"} <= logged
    run("logistic", "simulated", folds=2)
    pd.testing.assert_frame_equal(
        *(pd.read_csv(f"{folder}/coefficients.csv") for folder in ("out", "simulated")), atol=1e-5
    )


@pytest.mark.slow
def test_a_table_of_several_labels_has_it_too():
    table = crossed()
    table = table.assign(y1=(table["y"] == "ill") * 1, y2=(table["a"] > 1) * 1).drop(columns="y")
    result = fedtail.run(data=table, label="y*", method=DIRECT, folds=2, clients=2, ignore="site")
    recalls = result.summary["comparator"]["differences"]["recall"]
    assert recalls["y2"]["second"] > 0.9 > recalls["y1"]["second"]


@pytest.mark.slow
def test_a_site_s_far_values_do_not_make_the_comparator_stop_the_run(patient_clock):
    table = crossed().assign(age=lambda rows: 50.0 + rows.index % 20)
    table.loc[table.index[table["site"] == "north"][::3], "age"] = 9999
    files = consortium(DIRECT, "--folds", "2", table=table, label="y")
    assert "differences" in serve(DirectLink(files))["comparator"]
