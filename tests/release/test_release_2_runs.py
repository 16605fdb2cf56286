"""What release 2 stored still opens, predicts and resumes."""

import json
import shutil
from pathlib import Path

import made_up
import numpy as np
import pytest
import release_2
import torch
from safetensors.torch import load_file
from sites import approve, deploy, serve
from support import command, snapshot, summary, weights

import fedtail
from fedtail import files, migrate
from fedtail.api import planning
from fedtail.api.deploy import with_current_plan
from fedtail.config.layers import read_options
from fedtail.events import silent
from fedtail.store import model_file

FIXTURES = Path(__file__).with_name("release-2-runs")
PROBABILITIES = json.loads((FIXTURES / "probabilities.json").read_text())


@pytest.fixture(autouse=True)
def _copied(_in_a_fresh_folder):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", PROBABILITIES)
def test_a_model_predicts_what_it_did(name):
    np.testing.assert_allclose(release_2.probabilities(name), PROBABILITIES[name], atol=1e-4)


@pytest.mark.parametrize("name", ["forest", "folds", "private", "personal", "signals", "images"])
def test_a_finished_run_is_accepted_with_its_config(name):
    before = snapshot(name)
    data, _ = release_2.finished_runs()[name]
    fedtail.run(f"{name}/config.toml", data=data, out=name)
    assert snapshot(name) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PROBABILITIES, "deployed"])
def test_a_finished_run_gets_its_report(name, reports):
    assert command("report", name)[0] == 0
    balanced = f"{100 * summary(name)['final']['balanced']:.1f}"
    assert balanced in Path(name, "model_card.md").read_text(encoding="utf-8")


def test_an_interrupted_run_resumes_with_its_parts_states():
    result = fedtail.run(data=made_up.table(), **release_2.STATEFUL, out="interrupted")
    assert result.summary["resumed_from"] > 0
    whole = load_file("interrupted-whole.safetensors")
    torch.testing.assert_close(weights("interrupted"), migrate.checkpoint(whole), rtol=0, atol=1e-7)


def test_a_private_deployment_is_accepted_and_its_sites_remember_what_they_spent():
    link, before = release_2.private_sites(), summary("deployed")
    assert serve(link, "deployed", sites=made_up.SITES, timeout=60)["final"] == before["final"]
    assert summary("deployed") == before
    assert link.asked == []
    assert "ε = 1 spent" in deploy("check", "d/sites/east.toml")
    with pytest.raises(fedtail.FedtailError, match="approved no plan"):
        serve(link, "second", sites=made_up.SITES, timeout=60)
    with_current_plan(Path("d"))
    approve()
    with pytest.raises(fedtail.FedtailError, match=r"take its ε to 1\.47"):
        serve(link, "second", sites=made_up.SITES, timeout=60)


def test_without_out_an_unfinished_run_goes_on_and_a_finished_one_is_left_alone():
    Path("runs").mkdir()
    label = files.slug(release_2.STATEFUL["method"])
    stopped = Path("interrupted").rename(f"runs/data-{label}-0123456789-seed-0")
    slower = read_options(None, {"data": made_up.table(), **release_2.STATEFUL, "lr": 0.01})
    assert planning.one_run(slower, "run", silent)[1] != stopped
    assert fedtail.run(data=made_up.table(), **release_2.STATEFUL).path == stopped
    assert summary(stopped)["resumed_from"] > 0

    finished = snapshot(stopped)
    anew = fedtail.run(data=made_up.table(), **release_2.STATEFUL)
    assert (anew.summary["resumed_from"], snapshot(stopped)) == (None, finished)


def test_a_finished_run_that_is_extended_keeps_its_model_s_scaling():
    before = model_file.load("personal")[0].preprocessing
    more = fedtail.run("personal/config.toml", data=made_up.table(), rounds=3, out="personal")
    assert more.summary["resumed_from"] == 2
    assert model_file.load("personal")[0].preprocessing == before
    assert not more.summary["data"]["protects_patients"]
