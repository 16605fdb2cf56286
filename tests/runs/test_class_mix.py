import numpy as np
import pandas as pd
import pytest
from support import blobs, rows, run

import fedtail
from fedtail import FedtailError

SITES = {"n": {"a": 100, "b,c": 25}, "s": {"a": 5, "b,c": 20}}  # A fifth of each is held out.


@pytest.fixture
def table():
    options = blobs(SITES, spread=1)
    return options, pd.read_csv(options["data"])


@pytest.mark.parametrize(
    ("method", "common"),
    [
        ("fedavg", 84 / 120),
        ("uniform", (0.8 + 0.2) / 2),
        ("fedtail", 0.5),
        ("ccvr", 0.5),
        ("balanced-softmax", 0.5),
    ],
)
def test_a_model_records_the_mix_that_it_assumes(table, method, common):
    result = run(**table[0], method=method)
    expected = pytest.approx({"a": common, "b,c": 1 - common})
    assert result.summary["decision_mix"] == expected
    model = fedtail.load(result.path / "model.safetensors")
    assert model.class_mix == result.summary["class_mix"] == pytest.approx({"a": 0.7, "b,c": 0.3})
    at_own_mix = fedtail.load(result.path, class_mix=result.summary["decision_mix"])
    assert model.predict(table[1]).tolist() == at_own_mix.predict(table[1]).tolist()
    if common == 0.5:
        likeliest = np.array(model.classes)[at_own_mix.predict_proba(table[1]).argmax(axis=1)]
        assert model.predict(table[1]).tolist() == likeliest.tolist()


@pytest.mark.parametrize(
    ("mix", "odds"),
    [
        ("balanced", 1),
        ("training", 84 / 36),
        ("client:s", 0.25),
        ("b,c=1, a=9", 9),
        ({"a": 1, "b,c": 3}, 1 / 3),
    ],
)
def test_retargeting_follows_bayes_rule_and_happens_only_on_request(table, mix, odds):
    result = run(**table[0])
    listed = rows(result.path / "predictions.csv")
    inputs = table[1].iloc[[int(row["sample"]) for row in listed]]
    usual = fedtail.load(result.path).predict_proba(inputs)
    assert usual[:, 0] == pytest.approx([float(row["p_a"]) for row in listed], abs=1e-6)
    model = fedtail.load(result.path, class_mix=mix)
    moved = model.predict_proba(inputs)
    assert moved[:, 0] / moved[:, 1] == pytest.approx(
        usual[:, 0] / usual[:, 1] * odds / (84 / 36), rel=1e-4
    )
    assert model.class_mix["a"] == pytest.approx(odds / (1 + odds))


def test_own_mix_scores_are_those_of_the_retargeted_models(table):
    result = run(**table[0], method="fedtail")
    test = table[1].iloc[[int(row["sample"]) for row in rows(result.path / "predictions.csv")]]
    scores = []
    for name, counts in result.summary["partition"]["counts"].items():
        right = fedtail.load(result.path, class_mix=f"client:{name}").predict(test) == test["y"]
        scores.append(np.average(right.groupby(test["y"]).mean(), weights=counts))
    own = result.summary["final"]["own_mix"]
    assert (own["mean"], own["worst"]) == pytest.approx((np.mean(scores), min(scores)))


def test_a_personal_head_assumes_its_clients_mix(table):
    assert fedtail.load(run(**table[0], method="fedper").path, client="s").class_mix[
        "a"
    ] == pytest.approx(0.2)


def test_bad_mixes(table):
    folder = run(**table[0]).path
    for mix, message in {
        "balance": "Did you mean 'balanced'",
        "a=1": "It lacks b,c",
        "a=1,x=1": "Unknown class 'x'",
        "a=-1,b,c=2": "0 or more",
        "a=0,b,c=0": "every class a share of 0",
        "client:west": "Unknown client",
    }.items():
        with pytest.raises(FedtailError, match=message):
            fedtail.load(folder, class_mix=mix)
    with pytest.raises(FedtailError, match="in the run folder"):
        fedtail.load(folder / "model.safetensors", class_mix="client:n")
