"""Operating points by risk, by sensitivity and by specificity, and what they say to expect."""

import json
import re
import shutil
import warnings

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import expit, logit
from scipy.stats import binomtest, norm
from support import TESTS, blobs, command, rows, run

import fedtail
from fedtail import FedtailError
from fedtail.data.targets import MultiTarget, Target
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.expected_rates import at_promise, at_threshold
from fedtail.scoring.promises import HeldOutScores
from fedtail.serving.operating_aims import Aim, aims_of

SITES = {"n": {"a": 400, "b": 150, ">=3": 90}, "s": {"a": 300, "b": 100, ">=3": 60}}


def held_out(cases, others, to_share=False):
    scores = np.concatenate([cases, others])
    labels = np.repeat([1, 0], [len(cases), len(others)])
    stated = np.stack([1 - scores, scores], axis=1)
    evidence = ScoreEvidence.of(Target("ab"), labels, labels, stated, np.ones(2))
    return HeldOutScores.of(evidence, "saved model", to_share)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run's folder, and its test rows."""
    folder = tmp_path_factory.mktemp("points")
    options = blobs(SITES, folder / "t.csv", spread=2)
    run(**options, out=folder / "run")
    tested = [int(row["sample"]) for row in rows(folder / "run/predictions.csv")]
    return folder / "run", pd.read_csv(options["data"]).iloc[tested]


def opened(folder, **options):
    with warnings.catch_warnings(action="ignore"):
        return fedtail.load(folder, **options)


def test_a_specificity_by_hand():
    """Of 19 others, 0.9 leaves ⌈0.9 × 20⌉ = 18 unflagged, so only the highest is flagged."""
    scores = held_out([0.3, 0.92, 0.97], np.arange(1, 20) / 20)
    point = scores.operating_point(1, 0.9, "specificity")
    assert 0.9 < point.threshold <= 0.92
    assert (point.found, point.false_alarms) == (2, 1)
    assert scores.operating_point(1, 0.95, "specificity").found == 1
    assert not scores.operating_point(1, 0.96, "specificity").is_possible


def test_no_specificity_is_promised_where_others_have_the_highest_risks():
    others = np.linspace(0.1, 0.9, 19)
    assert not held_out([0.5], others).operating_point(1, 0.95, "specificity").is_possible
    sure = held_out([1.0] * 5, [1 - 1e-7] * 10 + [0.1] * 10)
    assert not sure.operating_point(1, 0.9, "specificity").is_possible


def test_the_rates_of_a_given_threshold_are_wilson_s_and_bayes_s():
    scores = held_out([0.6] * 16 + [0.1] * 4, [0.6] * 20 + [0.1] * 80)
    rates = at_threshold(scores, 1, scores.curves[1].thresholds[0])
    assert rates.sensitivity == pytest.approx(
        (0.8, *binomtest(16, 20).proportion_ci(0.95, "wilson"))
    )
    assert rates.specificity == pytest.approx(
        (0.8, *binomtest(80, 100).proportion_ci(0.95, "wilson"))
    )
    assert rates.ppv(1 / 6).value == pytest.approx(16 / 36)
    assert rates.ppv(0.5).value == pytest.approx(0.8)


def true_rates(threshold, gap=1.2, prevalence=0.1):
    sensitivity, specificity = norm.sf(logit(threshold) - gap), norm.cdf(logit(threshold))
    flagged_cases = prevalence * sensitivity
    ppv = flagged_cases / (flagged_cases + (1 - prevalence) * (1 - specificity))
    return np.array([sensitivity, specificity, ppv])


def are_held(rates, truth):
    _, low, high = np.array([rates.sensitivity, rates.specificity, rates.ppv(0.1)]).T
    return (low <= truth + 1e-12) & (truth - 1e-12 <= high)


@pytest.mark.parametrize("cases", [15, pytest.param(120, marks=pytest.mark.slow)])
def test_intervals_hold_the_chosen_threshold_s_rates_and_those_of_the_exact_one(cases):
    rng = np.random.default_rng(0)
    exact = {"sensitivity": expit(1.2 + norm.ppf(0.1)), "specificity": expit(norm.ppf(0.9))}
    held, specificities = [], []
    for _ in range(150):
        scores = held_out(expit(rng.normal(1.2, 1, cases)), expit(rng.normal(size=500)), True)
        found = [*are_held(at_threshold(scores, 1, 0.7), true_rates(0.7))]
        for rate, exact_threshold in exact.items():
            threshold, rates = at_promise(scores, 1, 0.9, rate)
            found += [*are_held(rates, true_rates(threshold.value))]
            found += [*are_held(rates, true_rates(exact_threshold))]
            found.append(threshold.low <= exact_threshold <= threshold.high)
        held.append(found)
        specificities.append(true_rates(threshold.value)[1])
    assert np.mean(held, axis=0).min() > 0.9
    assert np.mean(held) < 0.99
    assert 0.9 < np.mean(specificities) < 0.915


@pytest.mark.parametrize("options", [{}, {"calibrated": True}, {"class_mix": "balanced"}])
def test_a_threshold_applies_to_the_stated_probability(trained, options):
    folder, tested = trained
    model = opened(folder, threshold=">=3=0.2", **options)
    flagged = model.predict(tested) == ">=3"
    assert 0 < flagged.sum() < len(tested)
    assert (flagged == (model.predict_proba(tested)[:, model.classes.index(">=3")] >= 0.2)).all()
    if "class_mix" in options:
        assert "only fedtail evaluate" in model.promises[0]
        return
    stated = re.search(r"specificity ([\d.]+)%", model.promises[0])[1]
    assert float(stated) == pytest.approx(100 * (~flagged[tested.y != ">=3"]).mean(), abs=2.5)


def test_a_chosen_threshold_can_be_given_again_as_a_risk(trained):
    folder, tested = trained
    chosen = opened(folder, specificity={">=3": 0.9}, calibrated=True)
    flagged = chosen.predict(tested) == ">=3"
    assert 0.9 <= (~flagged[tested.y != ">=3"]).mean() < 0.95
    risk = re.search(r"its risk is ([\d.]+)", chosen.promises[0])[1]
    given = opened(folder, threshold={">=3": risk}, calibrated=True)
    assert given.predict(tested).tolist() == chosen.predict(tested).tolist()


def test_only_chosen_thresholds_flatter_the_test_rows(trained):
    folder, tested = trained
    tested.to_csv("t.csv", index=False)
    for flag, is_flattered in (("--threshold", False), ("--specificity", True)):
        _, out, _ = command("evaluate", folder, "t.csv", flag, "b=0.7", "--json")
        assert ("chose the thresholds" in str(json.loads(out)["notices"])) == is_flattered


@pytest.mark.slow
def test_onnx_follows_a_given_threshold(trained):
    folder, tested = trained
    model = opened(folder, threshold={"b": 0.3}, class_mix="balanced", coverage=0.8)
    model.export("m.onnx")
    feeds = {"numbers": tested.filter(like="x").to_numpy()}
    risks, answers, _ = onnxruntime.InferenceSession("m.onnx").run(None, feeds)
    assert ((answers == "b") == (risks[:, model.classes.index("b")] >= 0.3)).all()
    assert answers.tolist() == model.predict(tested).tolist()


def test_a_threshold_needs_no_held_out_scores():
    stored = sorted((TESTS / "release/format-1").rglob("predictions.csv"))[0].parent
    shutil.copy(stored / "model.safetensors", "old.safetensors")
    name = fedtail.load("old.safetensors").classes[-1]
    assert (
        "no held-out scores" in fedtail.load("old.safetensors", threshold={name: 0.2}).promises[0]
    )
    with pytest.raises(FedtailError, match="--threshold, which takes a risk"):
        fedtail.load("old.safetensors", specificity={name: 0.9})


@pytest.mark.slow
def test_the_estimator_takes_a_threshold_without_folds(trained):
    _, tested = trained
    inputs, is_b = tested.filter(like="x"), (tested.y == "b").astype(int)
    method = "direct(features=16, forest=false)"
    fitted = fedtail.FedtailClassifier(method, threshold={1: 0.1}).fit(inputs, is_b)
    assert (fitted.predict(inputs) == (fitted.predict_proba(inputs)[:, 1] >= 0.1)).all()
    assert "no held-out scores" in fitted.model_.promises[0]
    with pytest.raises(ValueError, match=r"For 95%, write 0\.95"):
        fedtail.FedtailClassifier(specificity={1: 95}).fit(inputs, is_b)


def test_each_of_several_labels_takes_its_own_kind_of_operating_point():
    target = MultiTarget(["x=1,y=2", "b", "c,d"])
    assert aims_of(target, "x=1,y=2=0.05, c,d=0.1", None, {"B": 0.95}) == [
        Aim(0, None, 0.05),
        Aim(2, None, 0.1),
        Aim(1, "specificity", 0.95),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--threshold", "b=5"], "For 5%, write 0.05."),
        (["--threshold", "b=0.5%"], "For 0.5%, write 0.005."),
        (["--threshold", "b=0,05"], "a class and a risk"),
        (["--threshold", "0.05"], "a class and a risk"),
        (["--threshold", ">=3"], "such as '>=3=0.05'"),
        (["--threshold", "b="], "above 0 and below 1"),
        (["--specificity", "c=0.9"], "Unknown class 'c'"),
        (["--threshold", "b=0.1", "--threshold", "B=0.2"], "--threshold names b twice"),
        (["--threshold", "b=0.1", "--specificity", "b=0.9"], "both set the threshold of b"),
        (["--threshold", "b=0.1", "--sensitivity", "a=0.9"], "takes one class"),
        (["--specificity", "b=0.999"], "needs 999 held-out samples that are not b"),
    ],
)
def test_a_malformed_operating_point_says_why(trained, flags, message):
    code, _, errors = command("export", trained[0], *flags)
    assert code == 2
    assert message in " ".join(errors.split())
