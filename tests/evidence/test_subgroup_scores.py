"""AUROC and calibration by subgroup, and the small cells that tables hide."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from sites import DirectLink, consortium, serve
from sklearn.metrics import roc_auc_score
from support import rows, run

import fedtail
from fedtail.report.tables.confusion_tables import Confusions, subgroup_tables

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
        assert set(found) == {"f", "m"}, "x has only three cases"
        for sex, by_class in found.items():
            own = (table["sex"] == sex).to_numpy()
            expected = of_rows((table["outcome"] == "ill").to_numpy()[own], risks[own])
            measured = {name: by_class["ill"][name] for name in expected}
            assert measured == pytest.approx(expected, abs=0.01)
        assert found["f"]["ill"]["intervals"]["slope"][1] < 1 < found["m"]["ill"]["slope"]
    shown = " ".join(repr(result).split())
    slope = result.summary["subgroup_scores"]["sex"]["m"]["ill"]["slope"]
    assert f" {slope:.2f} [" in shown.split("AUROC and calibration, by sex")[1]
    assert "ill x – – – –" in shown


@pytest.mark.parametrize("flags", [[], ["--subgroup", "town"]])
def test_real_sites_send_subgroup_histograms_only_when_subgroups_are_asked_for(flags):
    found = serve(DirectLink(consortium("fedavg", "--rounds", "1", "--secure", *flags)))
    sent = {row["item"] for path in Path("d").rglob("sent.csv") for row in rows(path)}
    assert (
        ("subgroup histograms" in sent) == ("subgroup histograms" in found["sent"]) == bool(flags)
    )
    assert bool(found.get("subgroup_scores", {}).get("town")) == bool(flags)


def table_of(classes, **support_by_subgroup):
    """The rows of the table by subgroup, for a model that is always right."""
    parts = {
        title: dict.fromkeys(("support", "answered", "hits"), support)
        for title, support in support_by_subgroup.items()
    }
    matrix = np.diag(np.sum(list(support_by_subgroup.values()), axis=0)).tolist()
    groups = {"many": classes[:1], "medium": classes[1:-1], "few": classes[-1:]}
    confusions = Confusions.of(classes, groups, {"all": matrix, "clients": {}}, None, {"by": parts})
    return {name: cells for name, *cells in subgroup_tables(confusions)[0].rows}


def test_a_small_cell_is_hidden_and_cannot_be_found_by_subtraction():
    found = table_of(["well", "ill"], a=[90, 20], b=[40, 9], c=[30, 3], d=[70, 0])
    assert found["c"] == ["–"] * 6
    assert found["b"][:3] == ["–", "–", "100.0 [70–100]"]
    assert (found["a"][:2], found["d"][:2]) == (["20", "90"], ["0", "70"])
    two_small = table_of(["well", "ill"], a=[90, 20], b=[40, 2], c=[30, 3])
    assert (two_small["a"][0], two_small["b"][0]) == ("20", "–")


def test_of_many_classes_a_subgroup_names_none_with_under_five_cases():
    found = table_of(["x", "y", "z"], a=[90, 20, 2], b=[2, 1, 0])
    assert found["a"][:2] == ["y (20/20)", "112"]
    assert found["b"] == ["–"] * 5
