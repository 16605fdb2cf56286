"""`--secure` in a simulation."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import PATIENTS, command, patients, rows, run, weights

import fedtail
from fedtail.methods.registry import BUILT_IN
from fedtail.rounds.packing import with_ties_settled

TABLE = patients(300)
NEED_MORE_THAN_TOTALS = {
    "fedper": "personal model",
    "local": "personal model",
    "fedetf": "personal model",
    "fedloge": "personal model",
    "median": "each site's own model",
    **dict.fromkeys(("clustered", "ifca", "cfl"), "totals of each cluster"),
    "pooled": "in one place",
}
SUMMING = ["fedtail", "ccvr", "fedgrab+random-drop", "fedyoyo(strong=noise)+scaffold+rucr"]
COMPARING = ["crepa+ci(steps=1)", "crepa(reference=tail)+ci(steps=1, reference=tail)", "influence"]


def both(**options):
    return run(**options), run(secure=True, **options)


@pytest.mark.parametrize("method", [*SUMMING, *COMPARING])
def test_the_weights_and_the_clients_scores_are_those_of_the_plain_run(method):
    plain, secure = both(method=method, rounds=3)
    torch.testing.assert_close(weights(secure.path), weights(plain.path), rtol=0, atol=1e-5)
    logs = [pd.read_csv(result.path / "clients.csv") for result in (plain, secure)]
    for column in {"weight", "dropped", "effect", "crepa_score"} & set(logs[0]):
        np.testing.assert_allclose(logs[1][column], logs[0][column], atol=1e-4)
    assert secure.summary["bytes"]["up"] > plain.summary["bytes"]["up"]


def test_a_mean_halfway_between_two_floats_rounds_one_way_whatever_its_last_bit():
    halfway = 1 + 2.0**-24
    mean = torch.tensor([halfway - 2e-16, halfway + 2e-16, 1e-20, 0.1], dtype=torch.float64)
    assert mean.float()[0] != mean.float()[1]
    settled = with_ties_settled({"floats": mean})["floats"].float()
    assert settled.equal(torch.tensor([1, 1, 1e-20, 0.1]))


@pytest.mark.slow
def test_direct_with_folds_groups_and_subgroups_scores_as_the_plain_run_does():
    options = {"folds": 2, "group_column": "patient_id", "subgroup": "marker"}
    plain, secure = both(
        data=TABLE, method="direct(features=16, forest=false)", **PATIENTS, **options
    )
    assert secure.summary["subgroups"] == plain.summary["subgroups"]
    assert secure.summary["confusion"]["test"] == plain.summary["confusion"]["test"] | {
        "clients": {}
    }
    assert secure.summary["final"]["auroc"] == pytest.approx(plain.summary["final"]["auroc"])


def test_direct_s_whole_numbers_fit_where_one_site_has_most_of_a_bin():
    table = TABLE.assign(mostly_zero=np.where(TABLE.index % 10, 0, TABLE["lung volume"]))
    table.loc[:150, "site"] = "north"
    results = both(data=table, method="direct(features=16)", **PATIENTS)
    plain, secure = (fedtail.load(result.path).predict(table) for result in results)
    assert (plain == secure).mean() >= 0.995


def test_columns_on_any_scale_are_scaled_as_in_the_plain_run():
    table = TABLE.assign(huge=1e40 * TABLE["lung volume"], tiny=1e-12 * TABLE["lung volume"])
    results = both(data=table, rounds=1, **PATIENTS)
    plain, secure = (fedtail.load(result.path).predict_proba(table) for result in results)
    np.testing.assert_allclose(secure, plain, atol=1e-5)


def test_the_report_and_the_card_state_the_promise_and_no_site_s_counts(reports):
    table = TABLE[(TABLE["diagnosis"] != "rare") | (TABLE["site"] == "north")]
    table = pd.concat([table, table[table["site"] == "north"]])
    result = run(data=table, method="crepa+ci(steps=1)", rounds=3, secure=True, **PATIENTS)
    summary = result.summary
    assert list(summary["partition"]["counts"]) == ["all sites"]
    assert summary["final"]["personalised"]["mean"] is None
    notices = " ".join(summary["data"]["notices"])
    assert "hides little of their sums: rare (1)" in notices
    assert "north has 5" in notices
    assert summary["warnings"][0] == "A secure sum needs 3 sites, so 0 are dropped in place of 1."
    # The correction of the risks makes up for the class mix that the masks hide.
    assert summary["risk_correction"]
    assert not any("risks are approximate" in text for text in summary["warnings"])
    assert {row["dropped"] for row in rows(result.path / "clients.csv")} == {"0"}
    for name in ("privacy.txt", "report.html", "model_card.md"):
        text = (result.path / name).read_text(encoding="utf-8")
        assert "no outside review" in text
        assert "from each site for crepa, ci" in text
    with pytest.raises(fedtail.FedtailError, match="hides each client's class mix"):
        fedtail.load(result.path, class_mix="client:north")


def test_explain_leaves_no_site_out():
    result = run(data=TABLE, method="direct(features=8, forest=false)", secure=True, **PATIENTS)
    assert "no site is left out" in command("explain", result.path)[1]
    assert not (result.path / "refits.json").exists()


class Reporting(fedtail.Part):
    slot = "penalty"

    def report(self, client):
        return {}


class Watching(fedtail.Part):
    slot = "penalty"

    def needs(self):
        return {"uploads"}


class AskingOne(fedtail.Part):
    slot = "penalty"

    def before_rounds(self, server):
        server.query(clients=["c0"])


class Favouring(fedtail.Part):
    slot = "weights"

    def weigh(self, server):
        return {name: float(name in ("c0", "c1")) for name in server.weights}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        *(({"method": name}, reason) for name, reason in NEED_MORE_THAN_TOTALS.items()),
        ({"method": Reporting}, "each site's report"),
        ({"method": Watching}, "each site's own model"),
        ({"method": AskingOne}, "all must answer"),
        ({"method": Favouring}, "3 sites with a weight above zero"),
        ({"clients": 2}, "from 3 to 200 sites"),
        ({"participation": 0.8}, "by subtraction"),
        ({"set": {"exclude.clients": "c0"}}, "by subtraction"),
        ({"audit_every": 1}, "each client's own model"),
        ({"lr": 1e12}, "trained model/floats holds NaN"),
    ],
)
def test_what_is_not_covered_is_refused_with_the_reason(options, reason):
    with pytest.raises(fedtail.FedtailError, match=reason):
        run(secure=True, **options)


@pytest.mark.slow
def test_every_other_part_runs():
    written = {
        "calibrate": "fedtail",
        "creff": "creff(match_steps=1)",
        "fedyoyo": "fedyoyo(strong=noise)",
    }
    tested_elsewhere = {
        "direct",
        "logistic",
        "ci",
        "influence",
        "clip2fl",
        "fedic",
        "server-fine-tune",
    }
    for name in BUILT_IN.keys() - NEED_MORE_THAN_TOTALS.keys() - tested_elsewhere:
        method = written.get(name, name)
        result = run(method=method, rounds=1, clients=3, secure=True)
        assert Path(result.path, "privacy.txt").exists()
