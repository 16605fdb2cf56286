"""Whole runs of the methods that give each cluster of sites a model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sites import DirectLink, consortium, planned, serve
from support import PATIENTS, blobs, command, rows, run, weights

import fedtail
from fedtail.errors import FedtailError, RunStoppedError
from fedtail.methods.method import compose
from fedtail.rounds.items import items_of
from fedtail.store.refit_file import read_refits
from fedtail.sums.statistic import Level

DIRECT = "direct(features=16, forest=false)"
TRAINING = {"model": "linear", "rounds": 8, "eval_every": 8, "set": {"scoring.window": 1}}
COLUMNS = ["x0", "x1"]


def mirrored(*groups, rows=90):
    """Two classes that lie the other way round at the second group of sites."""
    rng, tables = np.random.default_rng(0), []
    for sign, sites in zip((1, -1), groups, strict=True):
        for site in sites:
            is_ill = rng.random(rows) < 0.4
            inputs = rng.normal(size=(rows, 2)) + sign * np.where(is_ill, 1.5, -1.5)[:, None]
            labels = np.where(is_ill, "ill", "well")
            tables.append(pd.DataFrame(inputs, columns=COLUMNS).assign(site=site, diagnosis=labels))
    return pd.concat(tables, ignore_index=True)


GROUPS = [["a", "b", "c"], ["x", "y", "z"]]
TABLE = mirrored(*GROUPS)


def trained(method, **options):
    training = {} if method.startswith("direct") else TRAINING
    return run(**{"data": TABLE, "method": method, **PATIENTS, **training, **options})


@pytest.mark.parametrize(
    "method", [f"{DIRECT}+clustered", "fedtail+clustered", "ifca(clusters=2)", "cfl"]
)
def test_planted_groups_are_found_and_each_site_is_scored_by_the_model_that_it_loads(method):
    result = trained(method)
    assert result.summary["clusters"] == GROUPS
    assert result.summary["final"]["accuracy"] > 0.9
    assert "x, y, z" in str(result)
    predictions = pd.read_csv(result.path / "predictions.csv")
    for site in ("a", "z"):
        scored = predictions[predictions.client == site]
        risks = fedtail.load(result, client=site).predict_proba(
            TABLE.loc[scored["sample"], COLUMNS]
        )
        np.testing.assert_allclose(risks[:, 0], scored["p_ill"], atol=1e-4)
    assert np.mean(fedtail.load(result).predict(TABLE[COLUMNS]) == TABLE.diagnosis) < 0.7


def test_the_shared_model_is_the_plain_run_s_and_a_site_that_did_not_train_gets_it():
    clustered, plain = (trained(m, test_client="b") for m in ("clustered", "fedavg"))
    assert clustered.summary["clusters"] == [["a", "c"], ["x", "y", "z"]]
    assert clustered.summary["confusion"] == plain.summary["confusion"]
    shared = {key: weights(clustered.path)[key] for key in weights(plain.path)}
    torch.testing.assert_close(shared, weights(plain.path), rtol=0, atol=0)


def test_class_mixes_alone_make_clusters_only_by_shares():
    mixes = {"a": (120, 15), "b": (110, 15), "x": (15, 120), "y": (15, 110)}
    sites = {site: {"ill": ill, "well": well} for site, (ill, well) in mixes.items()}
    options = blobs(sites, spread=1) | TRAINING
    by_inputs, plain = (run(**options, method=method) for method in ("clustered", "fedavg"))
    assert by_inputs.summary["clusters"] == [list(sites)]
    torch.testing.assert_close(weights(by_inputs.path), weights(plain.path), rtol=0, atol=0)
    by_shares = run(**options, method="clustered(by=shares)")
    assert by_shares.summary["clusters"] == [["a", "b"], ["x", "y"]]
    assert fedtail.load(by_shares, client="a").class_mix["ill"] == pytest.approx(0.885, abs=0.01)


def test_test_rows_of_no_client_are_scored_by_each_client_s_cluster():
    result = run(method="ifca(clusters=2)", alpha=0.1, rounds=2, set={"scoring.window": 1})
    final = result.summary["final"]
    clients = [name for members in result.summary["clusters"] for name in members]
    balanced = [
        fedtail.load(result, client=name).evaluate("digits")["balanced"] for name in clients
    ]
    assert final["personalised"]["balanced"] == pytest.approx(np.mean(balanced))
    assert final["balanced"] == pytest.approx(fedtail.load(result).evaluate("digits")["balanced"])


@pytest.mark.slow
def test_the_refits_of_explain_are_those_of_the_shared_model():
    TABLE[TABLE.site.isin(["a", "x"])].to_csv("two.csv", index=False)
    results = [trained(method, data="two.csv") for method in (f"{DIRECT}+clustered", DIRECT)]
    assert results[0].summary["clusters"] == [["a"], ["x"]]
    assert [command("explain", result.path)[0] for result in results] == [0, 0]
    assert read_refits(results[0].path).without == read_refits(results[1].path).without


@pytest.mark.parametrize("method", [f"{DIRECT}+clustered", "clustered"])
def test_a_class_that_a_cluster_has_too_few_of_draws_a_warning(method):
    table = TABLE.copy()
    table.loc[[*range(12), 300, 301], "diagnosis"] = "rare"
    warnings = trained(method, data=table).summary["warnings"]
    (warning,) = (text for text in warnings if "cluster" in text)
    assert warning.startswith("The cluster of x, y, z has under five training patients of rare.")


def test_thresholds_come_only_from_the_models_that_were_scored():
    result = trained("clustered")
    assert fedtail.load(result, client="a", sensitivity={"ill": 0.8}).promises
    with pytest.raises(FedtailError, match="clusters' models, so add --client"):
        fedtail.load(result, sensitivity={"ill": 0.8})


@pytest.mark.slow
def test_held_out_sites_are_scored_by_the_shared_model():
    result = trained("clustered", data=mirrored(["a", "b"], ["x", "y"]), folds="sites", rounds=3)
    assert len(result.summary["clusters"]) == 2
    assert fedtail.load(result, sensitivity={"ill": 0.8}).promises
    with pytest.raises(FedtailError, match="global model's, so leave out --client"):
        fedtail.load(result, client="a", sensitivity={"ill": 0.8})


@pytest.mark.parametrize("method", ["direct+clustered", "ifca", "cfl"])
def test_masks_and_noise_are_refused(method):
    assert items_of(compose(method))["cluster"].level is Level.BY_SITE
    code, _, errors = command("run", "--method", method, "--secure")
    assert (code, "totals of each cluster" in " ".join(errors.split())) == (2, True)
    with pytest.raises(FedtailError, match="nothing bounds what it sends"):
        compose(method, {"privacy.epsilon": 1})


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ("fedtail+ifca", "acts on one global model"),
        ("direct+cfl", "has no training rounds"),
        ("gcl+clustered", "adds to a linear head"),
        ("fedloge+cfl", "gives clients other models"),
    ],
)
def test_parts_that_would_miss_the_clusters_models_are_refused(method, reason):
    with pytest.raises(FedtailError, match=reason):
        compose(method)


@pytest.mark.slow
@pytest.mark.usefixtures("patient_clock")
@pytest.mark.parametrize("method", [f"{DIRECT}+clustered", "ifca(clusters=2, warmup=0)", "cfl"])
def test_real_sites_that_are_interrupted_end_with_the_simulator_s_models(method):
    table = mirrored(["north", "south"], ["zürich"])
    method = method.replace("cfl", "cfl(warmup=1, ratio=1)")
    training = {} if method.startswith("direct") else {"model": "linear", "rounds": 4}
    flags = ["--model", "linear"] if training else []
    files = consortium(method, *flags, table=table)
    link = DirectLink(files)
    link.faults["south"] = lambda subject, work: "dead" if len(link.asked) > 36 else work()
    with pytest.raises(RunStoppedError, match="Missing: south"):
        serve(link, min_sites=3)
    deployed = serve(DirectLink(files))
    expected = run(data=table, method=method, **PATIENTS, **training)
    assert deployed["clusters"] == [["north", "south"], ["zürich"]]
    torch.testing.assert_close(weights("out"), weights(expected.path), rtol=0, atol=0)
    assert deployed["confusion"] == expected.summary["confusion"]
    sent = {row["item"] for row in rows(next(Path("d/sites").glob("*/sent.csv")))}
    assert "cluster" in sent & set(planned()) & set(deployed["sent"])
