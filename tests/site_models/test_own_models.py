"""Each site's own model, in simulation and at real sites."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.special import expit, logit
from sites import NAMES, DirectLink, consortium, edit, serve
from support import run

import fedtail
from fedtail.store import model_file

SMALL = "direct(features=8, forest=false)"
ROLES = {"label": "y", "client_column": "site"}


def sites(rows=2400, shifts=(-1.0, 0.0, 1.0), seed=0):
    """Return patients whose log-odds of being ill are x − 1.5, plus their site's shift."""
    rng = np.random.default_rng(seed)
    site, x = rng.integers(0, 3, rows), rng.normal(size=rows).round(4)
    is_ill = rng.random(rows) < expit(x - 1.5 + np.array(shifts)[site])
    return pd.DataFrame({"site": np.array(NAMES)[site], "x": x, "y": np.where(is_ill, "ill", "ok")})


TABLE = sites()


def stored_offsets(folder):
    """Return the one offset of each site, toward the first of two classes."""
    stored = json.loads(Path(folder, "site_offsets.json").read_text())["sites"]
    return {site: own["offsets"][0] - own["offsets"][1] for site, own in stored.items()}


def log_loss(model, table):
    own_class = [model.classes.index(name) for name in table["y"]]
    return -np.log(model.predict_proba(table)[np.arange(len(table)), own_class])


def rows_on(side, folder, table):
    return table[pd.read_csv(folder / "split.csv")["side"] == side]


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedtail.api.training.write_report", lambda *_, **__: None)
        return run(data=TABLE, **ROLES, method=SMALL, out=tmp_path_factory.mktemp("own") / "run")


def test_the_offsets_are_the_random_intercepts_that_a_script_finds(simulated):
    trained = rows_on("train", simulated.path, TABLE)
    # A model of one input hardly overfits, so its risks on these rows are near the held-out ones.
    trained = trained.assign(p=fedtail.load(simulated).predict_proba(trained)[:, 0].astype(float))
    by_site = {name: (own["y"] == "ill", own["p"]) for name, own in trained.groupby("site")}
    g, h = np.array([[(y - p).sum(), (p * (1 - p)).sum()] for y, p in by_site.values()]).T
    variance = (g**2 - h).sum() / (h**2).sum()
    assert simulated.summary["site_models"]["variances"]["ill"] == pytest.approx(variance, rel=0.05)
    for name, (y, p) in by_site.items():
        offset = brentq(lambda b, y=y, p=p: (y - expit(logit(p) + b)).sum() - b / variance, -5, 5)
        assert stored_offsets(simulated.path)[name] == pytest.approx(offset, abs=0.02)


def test_the_summary_has_the_log_loss_of_the_models_that_load_gives(simulated):
    tested, shared = rows_on("test", simulated.path, TABLE), fedtail.load(simulated)
    changes = []
    for name, own_rows in tested.groupby("site"):
        own = fedtail.load(simulated, client=name)
        changes += list(log_loss(own, own_rows) - log_loss(shared, own_rows))
        np.testing.assert_array_equal(own.predict(TABLE), shared.predict(TABLE))
    losses = simulated.summary["site_models"]["log_loss"]
    assert losses["shared"] == pytest.approx(log_loss(shared, tested).mean(), abs=1e-5)
    assert losses["own"] - losses["shared"] == pytest.approx(np.mean(changes), abs=1e-5)
    error = np.std(changes, ddof=1) / np.sqrt(len(changes))
    assert losses["standard_error"] == pytest.approx(error, rel=1e-3)
    assert np.mean(changes) < -2 * error


def test_a_promise_flags_the_same_patients_and_a_threshold_is_on_the_site_s_risk(simulated):
    shared, own = (
        fedtail.load(simulated, client=c, sensitivity="ill=0.8") for c in (None, "north")
    )
    np.testing.assert_array_equal(own.predict(TABLE), shared.predict(TABLE))
    stated = float(re.search(r"its risk is ([\d.]+)", own.promises[0])[1])
    risks = own.predict_proba(TABLE)[:, 0]
    assert ((own.predict(TABLE) == "ill") == (risks >= stated)).mean() > 0.999
    by_risk = fedtail.load(simulated, client="north", threshold="ill=0.2")
    np.testing.assert_array_equal(by_risk.predict(TABLE) == "ill", risks >= 0.2)


def test_the_model_file_has_no_offsets(simulated):
    Path("copy.safetensors").write_bytes((simulated.path / "model.safetensors").read_bytes())
    with pytest.warns(fedtail.FedtailWarning, match="north has no model of its own here"):
        copy = fedtail.load("copy.safetensors", client="north")
    shared = fedtail.load(simulated)
    np.testing.assert_array_equal(copy.predict_proba(TABLE), shared.predict_proba(TABLE))


def test_no_test_row_shapes_the_offsets(simulated):
    changed = TABLE.copy()
    changed.loc[rows_on("test", simulated.path, TABLE).index[::2], "x"] += 0.5
    other = run(data=changed, **ROLES, method=SMALL, split_file=simulated.path / "split.csv")
    assert other.summary["site_models"]["log_loss"] != simulated.summary["site_models"]["log_loss"]
    assert stored_offsets(other.path) == stored_offsets(simulated.path)


def test_repeated_patients_are_not_taken_for_a_difference_between_sites():
    alike = sites(450, (0, 0, 0), seed=1).rename_axis("patient").reset_index()
    visits = alike.loc[alike.index.repeat(8)].assign(noise=np.arange(3600) % 7)
    result = run(data=visits, **ROLES, method=SMALL, group_column="patient")
    assert result.summary["site_models"]["variances"]["ill"] < 0.02


def test_each_of_several_labels_has_its_own_offset_and_one_that_is_not_recorded_has_none():
    is_ill = (TABLE["y"] == "ill") * 1.0
    other = (sites(shifts=(1, 0, -1))["y"] == "ill").astype(float).mask(TABLE["site"] == "south")
    table = TABLE.drop(columns="y").assign(l1=is_ill, l2=other)
    result = run(data=table, label="l*", client_column="site", method=SMALL)
    shared = logit(fedtail.load(result).predict_proba(table[:1])[0])
    moved = [
        logit(fedtail.load(result, client=c).predict_proba(table[:1])[0]) - shared for c in NAMES
    ]
    np.testing.assert_allclose(moved, [[-1, 1], [0, 0], [1, -1]], atol=0.35)
    assert moved[1][1] == pytest.approx(0, abs=1e-5)


def test_a_network_s_offsets_leave_out_the_error_that_all_sites_share():
    result = run(data=TABLE, **ROLES, method="fedtail+calibrate(blend=0.5)", rounds=2)
    found = [stored_offsets(result.path)[name] for name in NAMES]
    np.testing.assert_allclose(found, [-1, 0, 1], atol=0.3)
    losses = result.summary["site_models"]["log_loss"]
    assert losses["own"] < losses["shared"]


@pytest.mark.slow
@pytest.mark.usefixtures("patient_clock")
def test_under_masks_a_real_site_keeps_the_simulator_s_offsets_and_the_server_has_none(simulated):
    deployed = serve(DirectLink(consortium(SMALL, "--secure", table=TABLE, label="y")))
    expected = simulated.summary["site_models"]
    assert deployed["site_models"]["log_loss"] == pytest.approx(expected["log_loss"], abs=1e-4)
    assert not Path("out/site_offsets.json").exists()
    assert model_file.load("out")[0].own_offsets is None

    (folder,) = (path.parent for path in Path("d/sites/north").glob("*/model.safetensors"))
    own, wanted = fedtail.load(folder), fedtail.load(simulated, client="north")
    np.testing.assert_allclose(own.predict_proba(TABLE), wanted.predict_proba(TABLE), atol=1e-4)
    shared = (folder / "shared_model.safetensors").read_bytes()
    assert shared == Path("out/model.safetensors").read_bytes()
    tested = rows_on("test", simulated.path, TABLE).query("site == 'north'")
    page = (folder / "report.html").read_text(encoding="utf-8")
    for model in (own, fedtail.load("out")):
        assert f"{log_loss(model, tested).mean():.4f}" in page
    with pytest.raises(fedtail.FedtailError, match="That of south is only at that site"):
        fedtail.load(folder, client="south")


@pytest.mark.slow
@pytest.mark.usefixtures("patient_clock")
def test_with_folds_each_row_is_scored_by_its_fold_s_own_model():
    deployed = serve(DirectLink(consortium(SMALL, "--folds", "2", table=TABLE, label="y")))
    losses = deployed["site_models"]["log_loss"]
    assert losses["rows"] == len(TABLE)
    assert losses["own"] < losses["shared"] - 2 * losses["standard_error"]
    (page,) = Path("d/sites/north").glob("*/report.html")
    assert "Own model" in page.read_text(encoding="utf-8")
    assert model_file.load(page.parent)[0].own_offsets.site == "north"


@pytest.mark.slow
@pytest.mark.usefixtures("patient_clock")
def test_there_are_none_under_a_minimum_count_or_differential_privacy():
    files = consortium(SMALL, table=TABLE, label="y")
    edit(files[0], min_count=5)
    deployed = serve(DirectLink(files))
    assert "spread between sites" in " ".join(deployed["data"]["notices"])
    private = run(data=TABLE, **ROLES, method=SMALL, epsilon=1)
    assert "site_models" not in deployed | private.summary
    assert not list(Path().rglob("site_offsets.json"))
