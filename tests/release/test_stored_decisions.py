"""Stored models decide as they did. Release 2 wrote `decisions.json`: never write it again."""

import json
import shutil
from pathlib import Path

import made_up
import numpy as np
import pandas as pd
import pytest
import release_2
from support import summary

import fedtail

HERE = Path(__file__).parent
DECISIONS = json.loads((HERE / "decisions.json").read_text())
#: Each stored run's options for loading, and the class that a threshold is set for.
STORED = {
    "release-2-runs/forest": ({}, "c"),
    "release-2-runs/folds": ({}, "c"),
    "release-2-runs/labels": ({"network": HERE / "release-2-runs/encoder"}, "dx_2"),
    "format-1-runs/personal": ({"client": "south"}, "c"),
    "format-1-runs/images": ({}, "2"),
}


def samples(name):
    if "images" in name:
        return made_up.images()[0][:24]
    table = release_2.noted_findings() if "labels" in name else made_up.table()
    return table[:24].assign(x=np.linspace(-1, 4, 24))


@pytest.mark.parametrize(("name", "kind"), [(n, k) for n, own in DECISIONS.items() for k in own])
def test_a_stored_model_gives_its_earlier_decisions_thresholds_and_sets(name, kind):
    options, sought = STORED[name]
    asked = {
        "plain": {},
        "training": {"class_mix": "training"},
        "sensitivity": {"sensitivity": {sought: 0.6}},
        "coverage": {"coverage": 0.6},
    }
    model = fedtail.load(HERE / name, **options, **asked[kind])
    predict = model.predict_candidates if kind == "coverage" else model.predict
    found = " ".join("".join(map(str, answer)) for answer in predict(samples(name)))
    assert found == DECISIONS[name][kind]


def test_a_stored_model_now_gives_risks():
    folder, table = HERE / "release-2-runs/forest", made_up.table()
    counts = np.sum(list(summary(folder)["partition"]["counts"].values()), axis=0)
    expected = fedtail.load(folder, class_mix="balanced").predict_proba(table) * counts
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(fedtail.load(folder).predict_proba(table), expected, atol=1e-6)


def test_stored_folds_are_scored_again_as_risks_when_their_run_goes_on():
    shutil.copytree(HERE / "release-2-runs/folds", "r")
    before = pd.read_csv("r/predictions.csv")
    Path("r/model.safetensors").unlink()
    fedtail.run("r/config.toml", data=made_up.table(), out="r")
    after = pd.read_csv("r/predictions.csv")
    assert after["prediction"].tolist() == before["prediction"].tolist()
    assert after["p_a"].mean() > before["p_a"].mean()
    assert "its risk is" in fedtail.load("r", sensitivity="c=0.6").promises[0]
