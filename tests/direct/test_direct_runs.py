"""`direct` in whole runs: what works on any run works on it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from invented_samples import waves
from support import (
    PATIENTS,
    assert_same_run,
    blobs,
    command,
    patients,
    rates,
    rows,
    warned,
    weights,
)

import fedtail
from fedtail.store import model_file

SMALL = "direct(features=64)"
TABLE = patients(240)
SITES = {"north": {"a": 90, "b": 40, "c": 14}, "south": {"a": 50, "b": 20, "c": 12}}


def fit(out="r", method=SMALL, **options):
    return fedtail.run(method=method, device="cpu", out=out, **options)


def data_of(kind):
    """Options for a run, and inputs to predict."""
    if kind == "table":
        return {"data": TABLE, **PATIENTS}, TABLE
    inputs, labels = waves([90, 40, 20], (2, 40) if kind == "signal" else (3, 12, 12))
    if kind == "image":
        inputs = (80 * inputs + 128).clamp(0, 255).to(torch.uint8)
    return {"data": (inputs.numpy(), labels.numpy()), "clients": 3}, inputs.numpy()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "image", "signal"])
def test_the_saved_model_gives_the_final_scores_and_so_does_onnx(kind):
    options, inputs = data_of(kind)
    result = fit(**options)
    final = result.summary["final"]
    assert final["balanced"] > 0.75
    for stage in ("settled", "best"):
        assert result.summary[stage]["per_class"] == rates(final)
    assert [row["round"] for row in rows("r/metrics.csv")] == ["1"]

    model = fedtail.load("r")
    tested = rows("r/predictions.csv")
    found = model.predict_proba(inputs)[[int(row["sample"]) for row in tested]]
    stated = [[float(row[f"p_{name}"]) for name in model.classes] for row in tested]
    np.testing.assert_allclose(found, stated, atol=1e-4)

    onnxruntime = pytest.importorskip("onnxruntime")
    model.export("m.onnx")  # It refuses a graph that differs from the model.
    assert len(onnxruntime.InferenceSession("m.onnx").get_outputs()) == 2


def test_probabilities_are_retargeted_by_bayes_rule():
    fit(data=TABLE, **PATIENTS)
    balanced, training = fedtail.load("r", class_mix="balanced"), fedtail.load("r")
    assert set(balanced.class_mix.values()) == {1 / 3}
    expected = balanced.predict_proba(TABLE) * [*training.class_mix.values()]
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(training.predict_proba(TABLE), expected, atol=1e-5)
    assert training.evaluate(TABLE)["accuracy"] > 0.8


@pytest.mark.slow
def test_the_spread_over_clients_and_the_number_of_workers_change_nothing():
    options = blobs(SITES, spread=1.5)
    table = pd.read_csv(options["data"]).drop(columns="site")
    even = fit("even", data=table, label="y", clients=2, alpha="iid", workers=1)
    fit("two", data=table, label="y", clients=2, alpha="iid", workers=2)
    fit("uneven", data=table, label="y", clients=60, alpha=0.05)
    assert_same_run(even.path, "two")
    found = [fedtail.load(name).predict_proba(table) for name in ("even", "uneven")]
    np.testing.assert_allclose(*found, atol=1e-3)


@pytest.mark.slow
def test_pooling_gives_the_same_model_and_local_each_client_s_own(monkeypatch):
    options = blobs(SITES, spread=1.5)
    table = pd.read_csv(options["data"])
    fit("federated", **options)
    fit("pooled", f"{SMALL}+pooled", **options)
    local = fit("local", f"{SMALL}+local", **options)
    # Under `local`, every site counts in the scaling.
    scaling = model_file.load("local")[0].preprocessing
    monkeypatch.setattr("fedtail.runs.prepare.fit_preprocessing", lambda *_: scaling)
    fit("north", **options, set={"exclude.clients": "south"})

    def chances(name, **keywords):
        return fedtail.load(name, **keywords).predict_proba(table)

    np.testing.assert_allclose(chances("pooled"), chances("federated"), atol=1e-3)
    np.testing.assert_allclose(chances("local", client="north"), chances("north"), atol=1e-4)
    assert np.abs(chances("local", client="south") - chances("north")).max() > 0.05
    assert local.summary["personal"]


def test_options_of_training_are_ignored_with_a_notice(recwarn):
    options = blobs(SITES)
    seen = []
    plain = fit("plain", **options, callback=seen.append)
    assert [(row["round"], row["rounds"]) for row in seen] == [(1, 1)]
    assert "ignores" not in warned(recwarn)
    other = fit(**options, rounds=50, lr=3, participation=0.5, model="linear")
    assert "ignores `lr`, `model`, `participation`, `rounds`." in warned(recwarn)
    torch.testing.assert_close(weights(other.path), weights(plain.path), rtol=0, atol=0)


def test_groups_keep_the_choices_from_trusting_near_copies():
    """Labels are random, and each patient has five rows that are nearly the same."""
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(120), 5)
    values = rng.normal(size=(120, 8))[patient] + 0.01 * rng.normal(size=(600, 8))
    table = pd.DataFrame(values).add_prefix("x").assign(y=rng.integers(2, size=120)[patient])
    strangers = pd.DataFrame(rng.normal(size=(300, 8))).add_prefix("x")
    fit("grouped", data=table.assign(p=patient), label="y", group_column="p", clients=3)
    fit("naive", data=table, label="y", clients=3)
    sure = {n: fedtail.load(n).predict_proba(strangers).max(1).mean() for n in ("grouped", "naive")}
    assert sure["grouped"] < 0.62 < 0.7 < sure["naive"]


@pytest.mark.slow
def test_it_is_compared_beside_methods_that_train(reports):
    options = {**blobs(SITES), "rounds": 3, "seeds": 2, "workers": 1, "out": "c"}
    fedtail.compare(method="fedavg", **options)
    grown = fedtail.compare(method=SMALL, **options)
    assert sorted(grown.to_frame().label) == [SMALL, SMALL, "fedavg", "fedavg"]
    assert command("report", "c")[0] == 0
    assert command("report", grown.runs[0].path)[0] == 0
    page = Path(grown.runs[0].path, "report.html").read_text(encoding="utf-8")
    assert "Fitted in" in page
    assert "batch_size" not in page


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
@pytest.mark.parametrize("kind", ["table", "image", "signal"])
def test_cuda_agrees_with_the_cpu(kind):
    options, inputs = data_of(kind)
    fit("cpu", **options)
    fedtail.run(method=SMALL, device="cuda", out="gpu", **options)
    found = [fedtail.load(name).predict_proba(inputs) for name in ("cpu", "gpu")]
    np.testing.assert_allclose(*found, atol=0.05)
