"""What release 3 stores still opens, predicts and resumes."""

import json
import shutil
from pathlib import Path

import made_up
import numpy as np
import pytest
import release_3
from release_2 import private_sites
from sites import approve, deploy, serve
from support import command, snapshot, summary

import fedtail
from fedtail.api.deploy import with_current_plan

FIXTURES = Path(__file__).with_name("release-3-runs")
OUTPUTS = json.loads((FIXTURES / "outputs.json").read_text())


@pytest.fixture(autouse=True)
def _copied(_in_a_fresh_folder):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", release_3.MODELS)
def test_a_model_predicts_what_it_did(name):
    risks, predictions = release_3.outputs(name)
    np.testing.assert_allclose(risks, OUTPUTS[name][0], atol=1e-4)
    assert predictions == OUTPUTS[name][1]


@pytest.mark.parametrize("name", ["trees", "sites", "network", "clusters", "images"])
def test_a_finished_run_is_accepted_with_its_config(name):
    before = snapshot(name)
    data, _ = release_3.finished_runs()[name]
    fedtail.run(f"{name}/config.toml", data=data, out=name)
    assert snapshot(name) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trees", "sites", "clusters", "named", "deployed"])
def test_a_finished_run_gets_its_report(name, reports):
    assert command("report", name)[0] == 0
    balanced = f"{100 * summary(name)['final']['balanced']:.1f}"
    assert balanced in Path(name, "model_card.md").read_text(encoding="utf-8")


def test_an_interrupted_fit_goes_on_from_its_journal():
    assert any(Path("interrupted/checkpoint/journal").iterdir())
    table = made_up.table()
    resumed = fedtail.run(data=table, **release_3.TREES, out="interrupted")
    fresh = fedtail.run(data=table, **release_3.TREES, out="fresh")
    risks = [fedtail.load(run).predict_proba(table) for run in (resumed, fresh)]
    np.testing.assert_allclose(*risks, atol=1e-3)


def test_a_private_deployment_is_accepted_and_its_sites_remember_what_they_spent():
    link, before = private_sites(), summary("deployed")
    assert serve(link, "deployed", sites=made_up.SITES, timeout=60)["final"] == before["final"]
    assert link.asked == []
    assert "ε = 1 spent" in deploy("check", "d/sites/east.toml")
    with_current_plan(Path("d"))
    approve()
    with pytest.raises(fedtail.FedtailError, match=r"take its ε to 1\.47"):
        serve(link, "second", sites=made_up.SITES, timeout=60)
