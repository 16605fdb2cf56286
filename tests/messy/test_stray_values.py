"""Scaling that a few cells cannot move, and what a model holds of categories."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from messy_tables import ROLES, at, clinics
from support import prepared, run, weights, without_column_histograms

import fedtail
from fedtail.data.table_encoding import squeezed

SMALL_DIRECT = "direct(features=32, forest=false)"


def scaling(table, **options):
    ready = prepared(data=table, **ROLES, **options)
    return ready.setup.schema.preprocessing, ready


@given(
    st.integers(0, 99),
    st.sampled_from([1e-6, 1, 1e4]),
    st.sampled_from([-1e3, 200, 1e5, 1e30]),
    st.sampled_from([0.005, 0.02, 0.08]),
    st.booleans(),
)
def test_stray_values_do_not_move_the_scaling(seed, unit, distance, share, all_equal):
    rng = np.random.default_rng(seed)
    table = clinics(seed=seed)[["a", "site", "y"]].assign(a=unit * rng.normal(3, 1, 300))
    stray = rng.random(300) < share
    table.loc[stray, "a"] = unit * distance * (1 if all_equal else rng.uniform(1, 9, stray.sum()))
    fitted, ready = scaling(table)
    usual = table["a"][~stray & (ready.split.sides == 0)]
    assert fitted.mean[0] == pytest.approx(usual.mean(), rel=1e-9)
    assert fitted.scale[0] == pytest.approx(usual.std(ddof=0), rel=1e-6)
    assert np.abs(ready.simulator.holdings.samples.inputs).max() < 15


def test_a_small_site_in_other_units_hardly_moves_it():
    table = clinics(1000)
    table.loc[:24, "site"] = "odd"
    fitted, _ = scaling(at(table, "odd", a=lambda values: 100 * values))
    assert fitted.scale[0] == pytest.approx(table["a"].std(), rel=0.15)


def test_a_clean_table_is_scaled_by_its_plain_means_and_deviations():
    screened = scaling(clinics())[1].simulator.holdings.samples.inputs
    with without_column_histograms():
        np.testing.assert_array_equal(
            screened, scaling(clinics())[1].simulator.holdings.samples.inputs
        )


def test_values_beyond_the_range_by_hand():
    values = torch.tensor([4.0, 10 + 2 * (np.e - 1), -2 * (np.e - 1)])
    assert squeezed(values, 0, 10, 5, 2).tolist() == pytest.approx(
        [-0.5, 2.5 + np.log(2), -2.5 - np.log(2)]
    )


def test_an_open_ended_date_keeps_its_order_and_sets_a_flag():
    table = clinics()[["site", "y"]]
    table["ended"] = (pd.Timestamp("2020-01-01") + pd.to_timedelta(range(300), "D")).astype(str)
    table.loc[:9, "ended"] = "9999-12-31"
    fitted, ready = scaling(table)
    assert fitted.scale[0] == pytest.approx(290 / 12**0.5, rel=0.05)
    values, flags = ready.simulator.holdings.samples.inputs.T
    assert values[10:].max() < values[0] < 7
    assert flags[:10].all()
    assert not ready.simulator.holdings.samples.inputs[10:, 1].any()


@pytest.mark.slow
@pytest.mark.parametrize("method", [SMALL_DIRECT, "fedtail"])
def test_a_sentinel_in_two_percent_of_cells_costs_under_three_points(method):
    clean = clinics(1500)
    spoilt = clean.copy()
    spoilt[["a", "b"]] = clean[["a", "b"]].mask(
        np.random.default_rng(1).random((1500, 2)) < 0.02, 9999
    )
    options = {**ROLES, "method": method, "rounds": 15}
    before, after = (run(data=table, **options).summary for table in (clean, spoilt))
    assert after["final"]["balanced"] > before["final"]["balanced"] - 0.03 > 0.9
    assert "9999 stands apart" in " ".join(after["data"]["notices"])


@pytest.mark.slow
def test_onnx_treats_stray_values_as_the_model_does():
    onnxruntime = pytest.importorskip("onnxruntime")
    table = clinics().drop(columns="sex")
    table.loc[:9, "a"] = 9999
    model = fedtail.load(run(data=table, **ROLES))
    model.export("model.onnx")
    rows = np.array([[9999, 0, 70], [1, 5e4, 70], [np.nan, 0, -3e9]])
    (found,) = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], {"numbers": rows})
    with pytest.warns(UserWarning, match="far outside"):
        expected = model.predict_proba(pd.DataFrame(rows, columns=["a", "b", "weight"]))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_excluded_site_leaves_no_trace_in_the_model():
    table = clinics()
    changed = at(table, "west", a=lambda values: values + 3, sex=lambda _: "secret")
    options = {**ROLES, "set": {"exclude.clients": "west"}}
    one, other = (run(data=data, **options).path / "model.safetensors" for data in (table, changed))
    assert one.read_bytes() == other.read_bytes()
    assert fedtail.load(one.parent, coverage=0.5).promises


def test_the_model_holds_no_category_of_very_few_rows():
    notes = [f"Ms Private {row} was seen" if row % 2 else "routine" for row in range(300)]
    result = run(data=clinics().assign(note=notes), **ROLES, set={"data.keep": "note"})
    content = Path(result.path, "model.safetensors").read_bytes()
    assert b"routine" in content
    assert b"Private" not in content
    assert "count as one “other”" in " ".join(result.summary["data"]["notices"])


def test_wide_categories_are_kept_as_codes_and_give_the_same_model(monkeypatch):
    table = clinics(4000).assign(code=[f"c{row % 400}" for row in range(4000)], site="one")
    fitted, ready = scaling(table)
    assert (ready.simulator.holdings.samples.inputs.shape[1], fitted.shape[0] > 350) == (5, True)
    as_codes = run(data=table, **ROLES, rounds=1)
    monkeypatch.setattr("fedtail.data.table_encoding._MOST_ADDED", 1000)
    torch.testing.assert_close(
        weights(as_codes.path), weights(run(data=table, **ROLES, rounds=1).path)
    )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("titres", [(320, 640, 1280), (777, 999, 9999)])
def test_a_value_keeps_its_order_and_training_rows_are_not_far_outside(sign, titres):
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [500, 30])
    table = pd.DataFrame(rng.normal(size=(530, 3)).round(2)).add_prefix("m")
    table["titre"] = sign * np.append(rng.choice([0, 10, 20, 40], 500), rng.choice(titres, 30))
    model = fedtail.FedtailClassifier("direct(features=64)").fit(table, labels)
    with warnings.catch_warnings(action="error"):
        assert (model.predict(table) == labels).all()
    new = pd.DataFrame(0.0, range(5), table.columns)
    new["titre"] = sign * np.array([20, 800, 1000, 2560, 20_000])
    assert model.predict(new).tolist() == [0, 1, 1, 1, 1]
