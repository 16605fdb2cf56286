"""Runs that release 1 wrote still open, predict and resume, and its seeds give its weights."""

import json
import shutil
from pathlib import Path

import made_up
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sites import DirectLink, serve
from support import at_stored_mix, command, rows, snapshot, summary, weights

import fedtail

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
def test_a_finished_run_is_accepted_and_its_config_repeats_it(name, data):
    before = snapshot(name)
    fedtail.run(f"{name}/config.toml", data=data, out=name)
    assert snapshot(name) == before
    again = fedtail.run(f"{name}/config.toml", data=data, out="again")
    # Convolutions round differently on other processors, and the head's solve magnifies that.
    tolerance = 1e-2 if name == "images" else 1e-4
    torch.testing.assert_close(weights(again.path), weights(name), rtol=tolerance, atol=tolerance)


def test_a_frozen_run_s_config_repeats_it():
    pytest.importorskip("transformers")
    again = fedtail.run("frozen/config.toml", data=made_up.images(), model="backbone", out="again")
    assert_close(weights(again.path), weights("frozen"), 1e-2)


def test_the_command_of_an_interrupted_default_run_finds_its_folder_and_resumes():
    made_up.table().to_csv("table.csv", index=False)
    (folder,) = Path("runs").iterdir()
    result = fedtail.run(**made_up.DEFAULT)
    assert result.path == folder
    assert 0 < result.summary["resumed_from"] < 60
    # The head's solve gives values in the hundreds, whose rounding differs between processors.
    for name, expected in load_file("interrupted-whole.safetensors").items():
        assert_close(weights(folder)[name], expected, 5e-4 * float(expected.abs().max()))
    assert [int(row["round"]) for row in rows(folder / "metrics.csv")][:13] == [*range(5, 70, 5)]


def release_1_sites():
    made_up.write_site_tables("d/sites")
    return DirectLink(sorted(Path("d/sites").glob("*.toml")))


def test_a_finished_deployment_is_accepted():
    link, before = release_1_sites(), summary("deployed")
    assert serve(link, "deployed", sites=made_up.SITES, timeout=60) == before
    assert link.asked == []


def test_an_interrupted_deployment_resumes_with_its_sites_state():
    resumed = serve(release_1_sites(), "deployed-interrupted", sites=made_up.SITES, timeout=60)
    assert resumed["resumed_from"] == 2
    assert_close(weights("deployed-interrupted"), weights("deployed"), 1e-3)
    assert resumed["confusion"] == summary("deployed")["confusion"]


@pytest.mark.parametrize("runtime", ["general", "batched"])
@pytest.mark.parametrize("method", made_up.PINNED_METHODS)
def test_the_same_seed_gives_release_1_s_weights(method, runtime):
    """A config file of format 1 gives `fedtail` the meaning that it had."""
    Path("old.toml").write_text("format = 1")
    options = {**made_up.PINNED, "method": method, "runtime": runtime}
    result = fedtail.run("old.toml", data=made_up.table(), **options)
    assert_close(weights(result.path), load_file(f"weights/{method}-{runtime}.safetensors"), 1e-9)
