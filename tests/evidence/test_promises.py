"""Thresholds, candidates and calibrated risks."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import expit
from support import TESTS, blobs, command, rows, run

import fedtail
from fedtail import FedtailError
from fedtail.data.targets import Target
from fedtail.scoring.decisions import Decision
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.expected_rates import at_promise
from fedtail.scoring.promises import HeldOutScores

SITES = {"n": {"a": 300, "b|c": 90, "rare": 15}, "s": {"a": 200, "b|c": 60, "rare": 10}}


def held_out(cases, others, groups=None):
    scores = np.concatenate([cases, others])
    labels = np.repeat([1, 0], [len(cases), len(others)])
    stated = np.stack([1 - scores, scores], axis=1)
    evidence = ScoreEvidence.of(Target("ab"), labels, labels, stated, np.ones(2), groups)
    return HeldOutScores.of(evidence, "personal models")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run's folder, and its table. Of its test rows, 30 are of `b|c` and 5 of `rare`."""
    folder = tmp_path_factory.mktemp("promises")
    options = blobs(SITES, folder / "t.csv", spread=1.5)
    run(**options, out=folder / "run")
    return folder / "run", pd.read_csv(options["data"])


def test_a_threshold_by_hand():
    """Of 19 cases, 0.9 takes ⌈0.9 × 20⌉ = 18, so the threshold is at the second lowest."""
    point = held_out(np.arange(1, 20) / 20, [0.01, 0.07, 0.3, 0.6]).operating_point(1, 0.9)
    assert 0.099 < point.threshold <= 0.1
    assert (point.found, point.cases, point.false_alarms, point.others) == (18, 19, 2, 4)


@pytest.mark.parametrize(
    ("share", "needed"), [(0.5, 1), (0.8, 4), (0.9, 9), (0.95, 19), (0.99, 99)]
)
def test_the_cases_that_a_promise_needs(share, needed):
    scores = np.linspace(0.2, 0.8, needed)
    assert held_out(scores, [0.1]).operating_point(1, share).found == needed
    assert held_out(scores, [0.1]).operating_point(1, share).threshold > 0.19
    short = held_out(scores[1:], [0.1]).operating_point(1, share)
    assert (short.is_possible, short.needed, short.threshold) == (False, needed, 0)


@pytest.mark.parametrize(("patients", "visits"), [(12, 1), (40, 1), (25, 8)])
def test_the_promise_holds_on_average(patients, visits):
    rng = np.random.default_rng(0)
    new_cases = expit(rng.normal(size=20_000))
    achieved, inside = [], []
    for _ in range(400):
        cases = np.repeat(expit(rng.normal(size=patients)), visits)
        ids = np.append(np.repeat(rng.integers(1 << 62, size=patients), visits), 0)
        scores = held_out(cases, [0.5], ids if visits > 1 else None)
        threshold, rates = at_promise(scores, 1, 0.9, "sensitivity")
        achieved.append((new_cases >= threshold.value).mean())
        inside.append(rates.sensitivity.low <= achieved[-1] <= rates.sensitivity.high)
    assert 0.9 - 2 * np.std(achieved) / 20 < np.mean(achieved) < 0.9 + 2 / (patients + 1)
    assert np.mean(inside) > 0.9


def test_decisions_by_hand():
    scores = np.array([[0.5, 0.3, 0.2], [0.2, 0.7, 0.1], [0.1, 0.8, 0.1], [0.45, 0.15, 0.4]])
    assert Decision(2, 0.2)(scores, scores).tolist() == [2, 1, 1, 2]
    assert Decision(1, 0.75)(scores, scores).tolist() == [0, 0, 1, 0]
    sets = Decision(floors=(0.5, 0.3, 0.5)).candidates(scores.argmax(axis=1), scores)
    assert sets.astype(int).tolist() == [[1, 1, 0], [0, 1, 0], [0, 1, 0], [1, 0, 0]]


def test_the_stated_cost_is_that_on_the_rows_that_chose_the_threshold(trained):
    folder, table = trained
    tested = table.iloc[[int(row["sample"]) for row in rows(folder / "predictions.csv")]]
    model = fedtail.load(folder, sensitivity={"b|c": 0.9}, class_mix="balanced")
    flagged, is_case = model.predict(tested) == "b|c", tested["y"] == "b|c"
    assert (flagged & is_case).sum() == 28
    alarms = f"finds 28 of 30 cases and raises {(flagged & ~is_case).sum()} false alarms in 105"
    assert alarms in model.promises[0]
    assert "approximate" not in model.promises[-1]
    scores = model.evaluate(tested)
    assert scores["per_class"]["b|c"]["recall"] == 28 / 30
    assert any("135 samples equal ones that chose the thresholds" in n for n in scores["notices"])


def test_the_model_file_alone_gives_candidates(trained):
    folder, table = trained
    shutil.copy(folder / "model.safetensors", "m.safetensors")
    table.to_csv("t.csv", index=False)
    code, out, errors = command("predict", "m.safetensors", "t.csv", "--coverage", "0.9")
    assert code == 0, errors
    assert "always a candidate: rare needs 9 and has 5" in errors
    sets = fedtail.load("m.safetensors", coverage=0.9).predict_candidates(table)
    assert all("rare" in names for names in sets)
    written = pd.read_csv(io.StringIO(out))["candidates"].str.replace(r"b\|c", "B").str.split("|")
    assert written.tolist() == [[name.replace("b|c", "B") for name in names] for names in sets]
    code, out, _ = command("evaluate", "m.safetensors", "t.csv", "--coverage", "0.9", "--json")
    found = json.loads(out)["candidates"]
    assert found["mean_size"] == pytest.approx(np.mean([len(names) for names in sets]))
    assert found["coverage"]["a"] == np.mean(["a" in sets[i] for i in table.index[table.y == "a"]])


@pytest.mark.slow
def test_onnx_gives_the_same_decisions_and_risks(trained):
    folder, table = trained
    model = fedtail.load(folder, sensitivity="b|c=0.9", coverage=0.8, calibrated=True)
    model.export("m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    risks, answers, sets = session.run(None, {"numbers": table.filter(like="x").to_numpy()})
    np.testing.assert_allclose(risks, model.predict_proba(table), atol=1e-5)
    assert answers.tolist() == model.predict(table).tolist()
    names = np.array(model.classes)
    assert [set(names[row]) for row in sets] == list(map(set, model.predict_candidates(table)))
    assert json.loads(session.get_modelmeta().custom_metadata_map["promises"]) == model.promises


@pytest.mark.usefixtures("uncorrected")
def test_calibration_mends_an_untrained_model_s_risks_on_new_rows():
    sites = {"n": {"a": 3000, "b": 300}}
    folder = run(**blobs(sites, spread=2), rounds=1, lr=0.003, model="linear").path
    new = pd.read_csv(blobs({"n": {"b": 300, "a": 3000}}, "new.csv", spread=2)["data"])

    def brier(**options):
        risks = fedtail.load(folder, **options).predict_proba(new)[:, 1]
        return np.mean((risks - (new["y"] == "b")) ** 2), risks.mean()

    (before, _), (after, mean_risk) = brier(class_mix="training"), brier(calibrated=True)
    assert after < 0.8 * before
    assert mean_risk == pytest.approx(1 / 11, abs=0.02)
    assert brier(calibrated=True, class_mix="balanced")[1] > 2 * mean_risk


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sensitivity", "rare=0.9"], "needs 9 held-out cases of rare, and the model has 5"),
        (["--sensitivity", "0.9"], "a class and a share"),
        (["--sensitivity", "rear=0.5"], "Did you mean 'rare'"),
        (["--sensitivity", "a=90"], "above 0 and below 1"),
        (["--sensitivity", "a=0.9", "--sensitivity", "rare=0.5"], "takes one class"),
        (["--coverage", "1"], "above 0 and below 1"),
        (["--coverage", "nan"], "above 0 and below 1"),
    ],
)
def test_a_promise_that_cannot_be_made_says_why(trained, flags, message):
    code, _, errors = command("export", trained[0], *flags)
    assert code == 2
    assert message in errors


def test_candidates_need_a_promise(trained):
    with pytest.raises(FedtailError, match=r"coverage=0\.9"):
        fedtail.load(trained[0]).predict_candidates(trained[1])


def test_personal_models_give_an_approximate_promise_and_no_calibration():
    folder = run(**blobs(SITES), method="fedper").path
    assert "approximate" in fedtail.load(folder, client="n", coverage=0.8).promises[-1]
    with pytest.raises(FedtailError, match="cannot be calibrated"):
        fedtail.load(folder, client="n", calibrated=True)


def test_a_folder_of_release_1_gives_promises_and_its_model_file_says_why_not():
    folder = next(
        path.parent for path in sorted((TESTS / "release/format-1").rglob("predictions.csv"))
    )
    model = fedtail.load(folder, coverage=0.5)
    assert "Coverage 50%" in model.promises[0]
    shutil.copy(folder / "model.safetensors", "alone.safetensors")
    with pytest.raises(FedtailError, match="give its run's folder"):
        fedtail.load(Path("alone.safetensors"), coverage=0.5)
