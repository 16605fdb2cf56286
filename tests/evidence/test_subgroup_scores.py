"""AUROC and calibration by subgroup, and the small cells that tables hide."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from sites import DirectLink, consortium, serve
from sklearn.metrics import roc_auc_score
from support import rows, run, summary

import fedtail
from fedtail.analysis.run_facts import FinishedRun
from fedtail.report.tables.confusion_tables import Confusions, subgroup_tables
from fedtail.scoring.subgroup_counts import shared_subgroups, visible_counts
from fedtail.store.summary import read_summary, write_summary

pytestmark = pytest.mark.usefixtures("patient_clock")


def cohort(patients=2400):
    """The marker says little of women, whose risk is also higher. The model does not see sex."""
    rng = np.random.default_rng(0)
    marker, sex = rng.normal(size=patients), rng.choice(["f", "m"], patients)
    is_ill = rng.random(patients) < expit(np.where(sex == "f", 0.4 * marker - 1, 2 * marker - 3))
    table = pd.DataFrame({"marker": marker, "sex": sex, "site": rng.choice([*"abc"], patients)})
    table.loc[np.flatnonzero(is_ill)[:3], "sex"] = "x"
    table.loc[np.flatnonzero(~is_ill)[:30], "sex"] = "x"
    return table.assign(outcome=np.where(is_ill, "ill", "well"))


def of_rows(is_case, risks):
    binomial = sm.families.Binomial()
    return {
        "auroc": roc_auc_score(is_case, risks),
        "observed_over_expected": is_case.sum() / risks.sum(),
        "slope": sm.GLM(is_case, sm.add_constant(logit(risks)), binomial).fit().params[1],
    }


def test_subgroups_scores_are_those_of_the_rows_with_masks_and_folds_and_on_new_data():
    table = cohort()
    options = {"label": "outcome", "client_column": "site", "subgroup": "sex", "ignore": "sex"}
    result = run(data=table, **options, method="logistic", folds=2, secure=True)
    model = fedtail.load(result)
    by_way = [
        (result.summary, pd.read_csv(result.path / "predictions.csv")["p_ill"].to_numpy()),
        (model.evaluate(table, subgroup="sex"), model.predict_proba(table)[:, 0].astype(float)),
    ]
    for scores, risks in by_way:
        found = scores["subgroup_scores"]["sex"]
        assert set(found) == set(scores["subgroups"]["sex"]) == {"f", "m or x"}, "x has 3 cases"
        for title, by_class in found.items():
            own = table["sex"].isin(title.split(" or ")).to_numpy()
            support = table["outcome"][own].value_counts()[["ill", "well"]].tolist()
            assert scores["subgroups"]["sex"][title]["support"] == support
            expected = of_rows((table["outcome"] == "ill").to_numpy()[own], risks[own])
            measured = {name: by_class["ill"][name] for name in expected}
            assert measured == pytest.approx(expected, abs=0.01)
        assert found["f"]["ill"]["intervals"]["slope"][1] < 1 < found["m or x"]["ill"]["slope"]
    shown = " ".join(repr(result).split())
    slope = result.summary["subgroup_scores"]["sex"]["m or x"]["ill"]["slope"]
    assert f" {slope:.2f} [" in shown.split("AUROC and calibration, by sex")[1]
    for fold in (result.path / "folds").iterdir():
        assert not {"subgroups", "subgroup_scores"} & summary(fold).keys()

    # A summary with exact counts and scores is still shown without its small cells.
    exact = {"f": [400, 800], "m": [140, 1027], "x": [3, 30]}
    scored = result.summary["subgroup_scores"]["sex"]
    stored = result.summary | {
        "subgroups": {"sex": always_right(exact)},
        "subgroup_scores": {"sex": {"f": scored["f"], "m": scored["m or x"]}},
    }
    write_summary(result.path, stored)
    confusions = Confusions.of_run(FinishedRun(result.path, read_summary(result.path)))
    assert [row[:2] for row in subgroup_tables(confusions)[0].rows[1:]] == [
        ["f", "400"],
        ["m or x", "143"],
    ]
    assert list(confusions.subgroup_scores["sex"]) == ["f"]


@pytest.mark.parametrize("flags", [[], ["--subgroup", "town"]])
def test_real_sites_send_subgroup_histograms_only_when_subgroups_are_asked_for(flags):
    found = serve(DirectLink(consortium("fedavg", "--rounds", "1", "--secure", *flags)))
    sent = {row["item"] for path in Path("d").rglob("sent.csv") for row in rows(path)}
    assert (
        ("subgroup histograms" in sent) == ("subgroup histograms" in found["sent"]) == bool(flags)
    )
    assert bool(found.get("subgroup_scores", {}).get("town")) == bool(flags)


def always_right(support_by_subgroup):
    return {
        title: dict.fromkeys(("support", "answered", "hits"), support)
        for title, support in support_by_subgroup.items()
    }


def shared(**support_by_subgroup):
    return shared_subgroups({"by": always_right(support_by_subgroup)}, None)["by"]


def supports(**support_by_subgroup):
    return {title: part["support"] for title, part in shared(**support_by_subgroup).items()}


def test_a_subgroup_with_a_small_cell_is_joined_to_the_one_that_would_give_it_away():
    found = supports(a=[90, 20], b=[40, 9], c=[30, 3], d=[70, 0])
    assert found == {"a": [90, 20], "d": [70, 0], "b or c": [70, 12]}
    assert supports(a=[90, 20], b=[40, 3]) == {"a or b": [130, 23]}
    assert supports(a=[90, 20, 9], b=[50, 8, 7], c=[2, 1, 0]) == {
        "a": [90, 20, 9],
        "b or c": [52, 9, 7],
    }


def test_of_many_classes_single_cells_are_hidden_and_the_other_rates_stay():
    parts = shared(a=[90, 20, 2], b=[50, 8, 7], c=[60, 30, 40])
    assert [part["hits"] for part in parts.values()] == [
        [90, None, None],
        [50, None, None],
        [60, 30, 40],
    ]
    counts = visible_counts(parts["a"])
    assert (counts.samples, counts.rate("specificity")[1][0]) == (112, 22)


def test_each_of_several_labels_is_hidden_by_itself():
    def part(cases):
        others = [50 - count for count in cases]
        return always_right({"": cases})[""] | {"others": others, "unknown": [0, 0]}

    exact = {"a": part([2, 20]), "b": part([9, 10]), "c": part([15, 0])}
    found = shared_subgroups({"by": exact}, None)["by"]
    assert [one["others"] for one in found.values()] == [[None, 30], [None, 40], [35, 50]]
    assert visible_counts(found["a"]).samples == 50


@pytest.mark.parametrize("seed", range(40))
def test_no_small_count_is_shown_or_follows_from_a_total(seed):
    rng = np.random.default_rng(seed)
    exact = rng.choice([0, 1, 3, 4, 5, 8, 30, 90], (rng.integers(2, 6), rng.integers(2, 5)))
    exact[0] += 5
    parts = shared(**{f"g{at}": row.tolist() for at, row in enumerate(exact) if row.any()})
    shown = np.array([part["support"] for part in parts.values()], float)
    of_classes = exact.sum(axis=0) - np.nansum(shown, axis=0)
    of_subgroups = [part["samples"] for part in parts.values()] - np.nansum(shown, axis=1)
    for counts in (shown, of_classes, of_subgroups):
        assert not ((counts > 0) & (counts < 5)).any()
