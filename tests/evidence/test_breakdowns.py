"""Scores by subgroup, the importance of inputs, and what the findings say."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sites import DirectLink, as_old_file, consortium, serve
from support import PATIENTS, blobs, command, patients, rows, run, summary

import fedtail
from fedtail import FedtailError
from fedtail.config.schema import Data
from fedtail.data.subgroups import subgroupings
from fedtail.store.importance_file import read_importance

pytestmark = pytest.mark.usefixtures("patient_clock")

TWO = {"n": {"well": 150, "ill": 25}, "s": {"well": 100, "ill": 15}}


def titles(*counted, **options):
    (by,) = subgroupings([{"x": counts} for counts in counted], Data(source="", **options))
    return by.titles[:-1]


def test_ranges_and_values_by_hand():
    ages = dict.fromkeys(map(str, range(20, 100)), 1)
    assert titles(ages) == ["under 40", "40 to under 60", "60 to under 80", "80 or more"]
    assert titles(ages | {"0": 900}) == ["under 20", "20 or more"]
    assert titles({"1": 5, "10": 2}, {"2": 1, "": 3}) == ["1", "2", "10"]
    assert titles({"Male": 5}, {"male": 1, "F": 2}) == ["F", "Male"]
    assert len(titles(ages, categorical=["X"])) == 80
    with pytest.raises(FedtailError, match="would make 101 subgroups"):
        titles({f"p{number}": 1 for number in range(101)})


def test_subgroup_counts_are_those_of_the_rows(reports):
    table = patients(1600)
    table.to_csv("t.csv", index=False, sep=";", decimal=",")
    columns = ["lung volume", "marker", "town", "visit"]
    result = run(data="t.csv", subgroup=columns, ignore="town", rounds=1, **PATIENTS)
    predicted = pd.read_csv(result.path / "predictions.csv")
    tested = table.iloc[predicted["sample"]].assign(answer=predicted["prediction"].to_numpy())
    evaluated = fedtail.load(result).evaluate(tested, subgroup="town")

    def assert_counts(column, is_in):
        for title, found in result.summary["subgroups"][column].items():
            own = tested[np.any([is_in(part) for part in found.get("joins", [title])], axis=0)]
            answers = own["answer"]
            columns = own["diagnosis"], answers, answers[answers == own["diagnosis"]]
            assert found["samples"] == len(own)
            for field, cells in zip(("support", "answered", "hits"), columns, strict=True):
                for name, count in zip(result.summary["classes"], found[field], strict=True):
                    assert count in (None, (cells == name).sum())

    def is_in_range(values, title):
        ends = [float(end) for end in re.findall(r"-?[\d.]+", title)]
        if title.startswith("under"):
            return values < ends[0]
        return values.between(*[*ends, np.inf][:2], "left") if ends else values.isna()

    found = result.summary["subgroups"]
    assert found["town"] == evaluated["subgroups"]["town"]
    assert len(found["town"]) > 1
    assert_counts("town", lambda title: tested["town"].fillna("(empty)") == title)
    assert_counts("visit", lambda title: tested["visit"].dt.year.astype(str) == title)
    for column in ("marker", "lung volume"):
        assert_counts(column, lambda title, values=tested[column]: is_in_range(values, title))
    ranges = [part.get("joins", [title]) for title, part in found["lung volume"].items()]
    lowest = next(title for joined in ranges for title in joined if title.startswith("under "))
    edge = float(lowest.split()[1])
    assert 0.15 < (table["lung volume"] < edge).mean() < 0.35
    for shown in (repr(result), (result.path / "model_card.md").read_text()):
        assert "By lung volume" in shown


def test_a_subgroup_needs_a_column():
    with pytest.raises(FedtailError, match="Did you mean 'town'"):
        run(data=patients(), subgroup="twon", **PATIENTS)
    with pytest.raises(FedtailError, match="no columns for --subgroup"):
        run(subgroup="age")


def test_a_site_that_allows_none_of_the_new_items_sends_none():
    files = consortium("fedavg", "--rounds", "1", "--group-column", "patient_id")
    as_old_file(files[0], "score histograms")
    found = serve(DirectLink(files))
    assert "design_effects" not in found["final"]["per_class"]["rare"]
    assert "counts by group, input importance" in " ".join(found["data"]["notices"])
    sent = {row["item"] for path in Path("d").rglob("sent.csv") for row in rows(path)}
    assert "score histograms" in sent
    assert not sent & {"counts by group", "input importance", "subgroup counts"}
    assert "if every site allows" in command("explain", "out")[1].replace("\n", " ")


def test_a_site_refuses_subgroups_that_it_has_not_allowed():
    files = consortium("fedavg", "--subgroup", "town")
    as_old_file(files[0])
    with pytest.raises(FedtailError, match="subgroup counts"):
        serve(DirectLink(files))


@pytest.mark.parametrize("method", ["direct(features=32)", "fedper"])
def test_explain_finds_each_class_s_own_input(method, reports):
    rng = np.random.default_rng(0)
    label = rng.choice(["common", "hot", "red"], 900, p=[0.7, 0.2, 0.1])
    table = pd.DataFrame(
        {"y": label, "site": rng.choice(["n", "s"], 900), "noise": rng.random(900)}
    )
    table["heat"] = rng.normal(size=900) + 4 * (label == "hot")
    table["colour"] = np.where(label == "red", "red", rng.choice(["blue", "green"], 900))
    table.to_csv("t.csv", index=False)
    result = run(data="t.csv", label="y", client_column="site", method=method, rounds=10, out="r")
    code, out, errors = command("explain", "r")
    assert code == 0, errors
    losses = read_importance(result.path).losses
    assert [next(iter(losses[name])) for name in ("hot", "red")] == ["heat", "colour"]
    # A red sample keeps its colour one time in ten.
    assert 0.7 < losses["red"]["colour"].mean < 0.95
    assert abs(losses["hot"]["noise"].mean) < 0.02
    for shown in (out, *(Path("r", name).read_text() for name in ("report.html", "model_card.md"))):
        assert "What each class rests on" in shown


def test_explain_goes_on_where_the_data_has_gone():
    options = blobs(TWO)
    run(**options, method="influence", out="r")
    Path(options["data"]).rename("moved.csv")
    code, out, _ = command("explain", "r")
    assert (code, "Which inputs matter is not shown" in out) == (0, True)
    assert "Points lost" in command("explain", "r", "--data", "moved.csv")[1]


def test_two_classes_get_a_diagnostic_test_s_words():
    result = run(**blobs(TWO, spread=1.5))
    (found, missed), (alarms, cleared) = result.summary["confusion"]["test"]["all"]
    said = " ".join(repr(result).split())
    assert f"finds {found} of 8 cases of “ill”" in said
    assert f"specificity {100 * cleared / 50:.1f}%" in said
    assert f"positive predictive value is {100 * found / (found + alarms):.1f}%" in said
    assert f"negative one {100 * cleared / (cleared + missed):.1f}%" in said
    assert "Site Cases Non-cases Sensitivity Specificity PPV NPV" in said


def test_a_lead_that_no_correction_changes_is_stated_once():
    sites = {name: {"well": 100, "ill": 25} for name in "ns"}
    small = "direct(features=32, forest=false)"
    methods = [small, f"{small}+local"]
    result = fedtail.compare(**blobs(sites), method=methods, seeds=2, workers=1, out="c")
    said = " ".join(repr(result).split())
    assert "Both have the same class correction." in said
    assert said.count("(95% interval") == 1


def test_a_comparison_names_a_gain_that_is_only_a_threshold_and_corrects_sites_alone():
    sites = {name: {"well": 400, "ill": 25} for name in "ns"}
    options = {**blobs(sites, spread=1.2), "model": "linear", "rounds": 9, "seeds": 2, "workers": 1}
    result = fedtail.compare(**options, method=["local", "balanced-softmax"], out="c")
    said = " ".join(repr(result).split())
    assert "may only be a moved threshold" in said
    assert "With the same class correction for both, balanced-softmax is" in said

    alone = result.runs[0]
    table = pd.read_csv(options["data"])
    tested = table.iloc[[int(row["sample"]) for row in rows(alone.path / "predictions.csv")]]
    recalls = [
        fedtail.load(alone, client=name, class_mix="balanced").evaluate(tested)["few"]
        for name in sites
    ]
    final = summary(alone.path)["final"]
    assert final["corrected"]["few"] == pytest.approx(np.mean(recalls))
    assert final["corrected"]["few"] > final["few"] + 0.3
