"""Adapting a model to a site that took no part."""

import shutil
from pathlib import Path

import made_up
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.special import expit, logit
from support import TESTS, command, snapshot

import fedtail
from fedtail.store import model_file


def site(rows, shift=0.0, slope=1.0, seed=1):
    """Return patients whose true log-odds of being ill are slope·1.5·x − 2.5 + shift."""
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(2, rows)).round(4)
    is_ill = rng.random(rows) < expit(slope * 1.5 * x - 2.5 + shift)
    return pd.DataFrame({"x": x, "noise": noise, "y": np.where(is_ill, "ill", "well")})


def risk(model, rows):
    return model.predict_proba(rows)[:, model.classes.index("ill")].astype(float)


def observed_over_expected(model, rows):
    return (rows["y"] == "ill").sum() / risk(model, rows).sum()


TRAINING = site(2500, seed=0)
UNSEEN = site(20_000, np.log(3), seed=2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapt") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedtail.api.training.write_report", lambda *_, **__: None)
        method = "direct(features=8, forest=false)"
        fedtail.run(data=TRAINING, label="y", clients=1, method=method, out=folder)
    return folder


def test_it_recovers_a_threefold_shift_of_the_odds(trained):
    old = fedtail.load(trained)
    new = old.adapt(site(4000, np.log(3)))
    assert observed_over_expected(old, UNSEEN) > 1.8
    assert observed_over_expected(new, UNSEEN) == pytest.approx(1, abs=0.06)
    moved = logit(risk(new, UNSEEN)) - logit(risk(old, UNSEEN))
    assert np.exp(np.median(moved)) == pytest.approx(3, rel=0.15)
    assert new.class_mix["ill"] == pytest.approx((UNSEEN["y"] == "ill").mean(), abs=0.02)


def test_few_cases_give_the_offset_that_a_root_finder_does_and_no_slope(trained):
    old, rows = fedtail.load(trained), site(100, np.log(3))
    stated, cases = logit(risk(old, rows)), (rows["y"] == "ill").sum()
    offset = brentq(lambda b: cases - expit(stated + b).sum() - b, -5, 5)
    np.testing.assert_allclose(logit(risk(old.adapt(rows), rows)) - stated, offset, atol=1e-3)


def test_many_cases_also_give_a_slope(trained):
    old, rows = fedtail.load(trained), site(4000, 1.0, slope=0.5)
    slope, _ = np.polyfit(logit(risk(old, rows)), logit(risk(old.adapt(rows), rows)), 1)
    assert slope == pytest.approx(0.5, abs=0.1)


def test_the_stated_log_loss_is_out_of_fold(trained):
    old, rows = fedtail.load(trained), site(200, seed=5)
    new = old.adapt(rows)
    is_ill = rows["y"] == "ill"
    fitted = -np.log(np.where(is_ill, risk(new, rows), 1 - risk(new, rows))).mean()
    finding = next(text for text in new.notices if text.startswith("Fitted"))
    assert float(finding.split(" to ")[1].split(",")[0]) > fitted + 0.001
    assert "adapted model is better" not in finding


def test_the_prediction_follows_the_risks_where_a_device_reads_too_high(trained):
    def too_high(rows):
        return rows.assign(x=rows["x"] + 1)

    old, unseen = fedtail.load(trained), too_high(site(5000, seed=2))
    new = old.adapt(too_high(site(1500)))
    assert new.evaluate(unseen)["balanced"] > old.evaluate(unseen)["balanced"] + 0.04
    is_flagged = new.predict(unseen) == "ill"
    assert (is_flagged == (risk(new, unseen) > new.class_mix["ill"])).mean() > 0.999


def test_the_command_writes_a_model_that_keeps_its_threshold_and_adapts_again(trained):
    site(3000, np.log(3)).to_csv("new.csv", index=False)
    before = snapshot(trained)
    code, said, _ = command("adapt", trained, "new.csv", "--out", "new", "--sensitivity", "ill=0.9")
    assert (code, snapshot(trained)) == (0, before)
    assert "O/E, before" in said
    assert "Sensitivity 90% for ill" in Path("new/model_card.md").read_text()
    new = fedtail.load("new")
    assert "the site that it was adapted to" in new.promises[-1]
    assert new.evaluate(UNSEEN)["per_class"]["ill"]["recall"] == pytest.approx(0.9, abs=0.03)
    assert "the model was adapted on" in " ".join(new.evaluate("new.csv")["notices"])
    for curve in model_file.load("new")[0].held_out.curves:
        assert np.diff(np.add(curve.found, curve.false_alarms), prepend=0).min() >= 5
    by_risk = fedtail.load("new", threshold="ill=0.3")
    np.testing.assert_array_equal(by_risk.predict(UNSEEN) == "ill", risk(new, UNSEEN) >= 0.3)

    with pytest.warns(fedtail.FedtailWarning, match="thresholds were for its old risks"):
        again = new.adapt(site(3000, -1.0), out="again.safetensors")
    assert again.promises == fedtail.load("again.safetensors").promises == []
    unseen = site(20_000, -1.0, seed=3)
    assert observed_over_expected(again, unseen) == pytest.approx(1, abs=0.15)
    np.testing.assert_array_equal(
        risk(fedtail.load("again.safetensors"), unseen), risk(again, unseen)
    )


def test_rows_that_the_model_trained_on_draw_a_warning_and_give_no_slope(trained):
    with pytest.warns(fedtail.FedtailWarning, match="that the model was trained on"):
        fedtail.load(trained).adapt(TRAINING, out="new")
    assert model_file.load("new")[0].adaptation.change.slope == 1


def test_mistakes_are_refused_and_nothing_is_written(trained):
    rows = site(200)
    shutil.copy(trained / "model.safetensors", "old.safetensors")
    mistakes = {
        "adapt replaces nothing": (rows, "--out", "old.safetensors"),
        "at least 10 patients": (rows[:9], "--out", "new"),
        "the same outcome: ill": (rows.assign(y="ill"), "--out", "new"),
        "collect more cases": (rows, "--out", "new", "--sensitivity", "ill=0.999"),
        "takes a new folder": (rows, "--out", "new.csv"),
    }
    for message, (table, *flags) in mistakes.items():
        table.to_csv("new.csv", index=False)
        before = snapshot(".")
        code, _, errors = command("adapt", "old.safetensors", "new.csv", *flags)
        assert (code, snapshot(".")) == (2, before)
        assert message in " ".join(errors.split())


@pytest.mark.parametrize(
    ("stored", "client"), [("release-2-runs/forest", None), ("format-1-runs/personal", "south")]
)
def test_a_stored_model_is_adapted_and_a_class_that_the_site_lacks_is_not_favoured(stored, client):
    old, table = fedtail.load(TESTS / "release" / stored, client=client), made_up.table()
    lacking = old.classes[-1]
    rows = table[table[model_file.load(TESTS / "release" / stored)[0].reading["label"]] != lacking]
    old.adapt(rows, out="new")
    new = fedtail.load("new")
    assert new.predict_proba(rows)[:, -1].sum() < old.predict_proba(rows)[:, -1].sum()
    assert (new.predict(rows) == lacking).sum() <= (old.predict(rows) == lacking).sum()
    assert model_file.load("new")[0].format == 2


@pytest.mark.slow
def test_an_adapted_model_exports_with_its_threshold(trained):
    onnxruntime = pytest.importorskip("onnxruntime")
    new = fedtail.load(trained).adapt(site(2000, 1.0, slope=0.6), specificity="ill=0.8")
    new.export("new.onnx")
    rows = UNSEEN[:200]
    feeds = {"numbers": rows[["noise", "x"]].to_numpy()}
    probabilities, answers = onnxruntime.InferenceSession("new.onnx").run(None, feeds)
    np.testing.assert_allclose(probabilities, new.predict_proba(rows), atol=1e-5)
    np.testing.assert_array_equal(answers, new.predict(rows))
