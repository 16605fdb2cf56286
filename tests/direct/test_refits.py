"""`fedtail explain` on `direct`: refitting without each site."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import blobs, command, snapshot, summary

import fedtail
from fedtail.runs.explaining import refits
from fedtail.scoring.intervals import margin_of, mean_difference

USUAL = {"a": 120, "b": 60, "c": 50}
SMALL = "direct(features=64)"


def planted():
    """`careless` calls every c a b, and only `sole` has d."""
    sites = {"n": USUAL, "s": USUAL, "careless": USUAL | {"c": 150}, "sole": USUAL | {"d": 40}}
    options = blobs(sites, spread=3.5)
    table = pd.read_csv(options["data"])
    table.loc[(table.site == "careless") & (table.y == "c"), "y"] = "b"
    table.to_csv(options["data"], index=False)
    return options


def explained(*arguments):
    code, out, errors = command("explain", *arguments)
    assert code == 0, errors
    return " ".join(out.split())


@pytest.mark.slow
def test_it_finds_the_site_that_mislabels_and_the_only_holder(reports):
    fedtail.run(**planted(), method=SMALL, out="r")
    text = explained("r")
    assert "d depends on sole alone" in text
    assert "c does better without careless" in text
    assert [name for name in ("n", "s") if f"better without {name}:" in text] == []
    assert "c does better without careless" in Path("r/report.html").read_text(encoding="utf-8")


def balanced_probabilities(run, name):
    """Return what a class's test cases get for it, where all classes are equally common."""
    table, mix = pd.read_csv(Path(run, "predictions.csv")), summary(run)["class_mix"]
    odds = table.filter(like="p_") / list(mix.values())
    return (odds[f"p_{name}"] / odds.sum(axis=1))[table["label"] == name].to_numpy()


@pytest.mark.slow
def test_the_changes_are_those_of_a_run_that_excludes_the_site_and_are_kept():
    options = {**planted(), "method": SMALL}
    fedtail.run(**options, out="r")
    fedtail.run(**options, out="without", set={"exclude.clients": "careless"})
    text = explained("r")
    stored = json.loads(Path("r/refits.json").read_text())["without"]["careless"]
    for name, changes in stored.items():
        recalls = [summary(run)["final"]["per_class"][name]["recall"] for run in ("r", "without")]
        assert changes["recall"]["mean"] == pytest.approx(recalls[1] - recalls[0])
        logs = [np.log(balanced_probabilities(run, name).clip(1e-4)) for run in ("r", "without")]
        expected = (np.mean(logs[1] - logs[0]), stats.sem(logs[1] - logs[0]))
        found = changes["log_likelihood"]
        assert (found["mean"], found["error"]) == pytest.approx(expected, abs=2e-3)

    Path(options["data"]).unlink()
    before = snapshot("r")
    assert explained("r") == text
    assert snapshot("r") == before


def test_data_that_moved_is_given_again_and_other_data_is_refused():
    options = blobs({"n": USUAL, "s": USUAL})
    fedtail.run(**options, method=SMALL, out="r")
    Path(options["data"]).rename("moved.csv")
    pd.read_csv("moved.csv")[1:].to_csv("other.csv", index=False)
    code, _, errors = command("explain", "r", "--data", "other.csv")
    assert (code, "is not the data that the run was fitted on" in errors) == (2, True)
    assert "No class loses 10 points" in explained("r", "--data", "moved.csv")


def test_data_from_python_is_explained_by_its_counts_until_it_is_given_as_a_file():
    options = blobs({"n": USUAL, "sole": USUAL | {"d": 9}})
    table = pd.read_csv(options["data"])
    fedtail.run(**options | {"data": table}, method=SMALL, out="r")
    text = explained("r")
    assert "d depends on sole alone" in text
    assert "add --data FILE" in text
    table.to_parquet("saved.parquet")
    assert "recall goes from" in explained("r", "--data", "saved.parquet")


def test_of_many_clients_those_with_most_of_some_class_are_refitted(monkeypatch):
    monkeypatch.setattr(refits, "MOST_REFITS", 2)
    counts = {"big": [80, 1], "small": [5, 1], "rare": [15, 8], "empty": [0, 0], "out": [9, 99]}
    run = {"partition": {"counts": counts}, "config": {"exclude.clients": ["out"]}}
    assert sorted(refits.clients_to_refit(run)) == ["big", "rare"]


def test_an_interval_is_student_s_and_keeps_groups_whole():
    differences = np.random.default_rng(0).normal(size=12)
    plain = mean_difference(differences, np.arange(12), of_hits=False)
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert plain.mean + margin_of(plain.error, plain.units) == pytest.approx(expected.high)
    copies = mean_difference(differences.repeat(5), np.arange(12).repeat(5), of_hits=False)
    assert copies == pytest.approx(plain)
    assert mean_difference(differences, np.zeros(12), of_hits=False).error is None
    # Ten unchanged answers still leave room for one in ten to differ.
    assert mean_difference(np.zeros(10), np.arange(10), of_hits=True).error == pytest.approx(0.1)
