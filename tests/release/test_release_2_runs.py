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
from sites import deploy, serve
from support import command, snapshot, summary, weights

import fedtail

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
    torch.testing.assert_close(weights("interrupted"), whole, rtol=0, atol=1e-7)


def test_a_private_deployment_is_accepted_and_its_sites_remember_what_they_spent():
    link, before = release_2.private_sites(), summary("deployed")
    assert serve(link, "deployed", sites=made_up.SITES, timeout=60) == before
    assert link.asked == []
    assert "ε = 1 spent" in deploy("check", "d/sites/east.toml")
    with pytest.raises(fedtail.FedtailError, match=r"take its ε to 1\.47"):
        serve(link, "second", sites=made_up.SITES, timeout=60)
