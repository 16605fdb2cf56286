"""Runs that release 1 wrote still open, predict and resume."""

import json
import shutil
from pathlib import Path

import made_up
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sites import DirectLink, logged, serve
from support import at_stored_mix, command, rows, snapshot, summary, warned, weights

import fedtail
from fedtail.store import model_file

FIXTURES = Path(__file__).with_name("format-1-runs")
PROBABILITIES = json.loads((FIXTURES / "probabilities.json").read_text())


@pytest.fixture(autouse=True)
def _copied(_in_a_fresh_folder):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


def assert_close(found, expected, tolerance):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "options"),
    [("personal", {"client": "south"}), ("images", {}), ("frozen", {}), ("deployed", {})],
)
def test_a_model_predicts_what_it_did(name, options):
    if name == "frozen":
        pytest.importorskip("transformers")
        options = {"network": "backbone"}
    inputs = made_up.images()[0] if name in ("images", "frozen") else made_up.table()
    found = at_stored_mix(name, **options).predict_proba(inputs[:6])
    np.testing.assert_allclose(found, PROBABILITIES[name], atol=1e-4)


@pytest.mark.parametrize("name", ["personal", "images", "frozen", "deployed"])
def test_a_finished_run_gets_its_report(name, reports):
    assert command("report", name)[0] == 0
    balanced = f"{100 * summary(name)['final']['balanced']:.1f}"
    assert balanced in Path(name, "model_card.md").read_text(encoding="utf-8")
    assert Path(name, "figures/roc.png").exists() == (name != "deployed")


@pytest.mark.parametrize(
    ("name", "data"), [("personal", made_up.table()), ("images", made_up.images())]
)
def test_a_finished_run_is_accepted_and_its_config_runs_with_one_notice(name, data):
    before = snapshot(name)
    fedtail.run(f"{name}/config.toml", data=data, out=name)
    assert snapshot(name) == before
    with pytest.warns(fedtail.FedtailWarning) as recorded:
        again = fedtail.run(f"{name}/config.toml", data=data, out="again")
    assert warned(recorded).count("runs under today's rules") == 1
    assert again.summary["parts"] == summary(name)["parts"]
    assert again.summary["data"]["protects_patients"]
    assert weights("again").keys() == weights(name).keys()


@pytest.mark.parametrize("by", ["config", "out", "name"])
def test_an_interrupted_default_run_resumes_with_its_split(by):
    made_up.table().to_csv("table.csv", index=False)
    (folder,) = Path("runs").iterdir()
    split = (folder / "split.csv").read_bytes()
    if by == "config":
        result = fedtail.run(folder / "config.toml", data="table.csv")
    elif by == "out":
        result = fedtail.run(**made_up.DEFAULT, out=folder)
    else:
        result = fedtail.run(**made_up.DEFAULT, method="fedtail")
    assert result.path == folder
    assert 0 < result.summary["resumed_from"] < 60
    assert (folder / "split.csv").read_bytes() == split
    assert [int(row["round"]) for row in rows(folder / "metrics.csv")][:13] == [*range(5, 70, 5)]
    table = made_up.table()
    whole = fedtail.load("interrupted-whole.safetensors").predict(table)
    assert (fedtail.load(folder).predict(table) == whole).mean() > 0.95
    if by == "config":  # Today's recipe has a decay, and the run's own config has none.
        for name, expected in load_file("interrupted-whole.safetensors").items():
            if name.startswith("backbone"):
                assert_close(weights(folder)[name], expected, 1e-3)


def release_1_sites():
    made_up.write_site_tables("d/sites")
    return DirectLink(sorted(Path("d/sites").glob("*.toml")))


def test_a_finished_deployment_is_accepted():
    link, before = release_1_sites(), summary("deployed")
    accepted = serve(link, "deployed", sites=made_up.SITES, timeout=60)
    assert accepted["confusion"] == before["confusion"]
    assert summary("deployed") == before
    assert logged("deployed").count("runs under today's rules") == 1
    assert link.asked == []


def test_an_interrupted_deployment_resumes_with_its_sites_state_and_split(monkeypatch):
    # Sites that split anew would now hold out other samples.
    monkeypatch.setattr("fedtail.data.split.holdout.generator", lambda *_: np.random.default_rng(1))
    resumed = serve(release_1_sites(), "deployed-interrupted", sites=made_up.SITES, timeout=60)
    assert resumed["resumed_from"] == 2
    resumed_model, whole = (
        model_file.load(name)[0] for name in ("deployed-interrupted", "deployed")
    )
    assert resumed_model.preprocessing == whole.preprocessing
    # The last two rounds have today's decay, and the head today's bias for small classes.
    for name, expected in weights("deployed").items():
        if name.startswith("backbone"):
            assert_close(weights("deployed-interrupted")[name], expected, 0.02)
    tested = Path("d/sites/west").glob("*/predictions.csv")
    one, other = ([row["sample"] for row in rows(path)] for path in tested)
    assert one == other
