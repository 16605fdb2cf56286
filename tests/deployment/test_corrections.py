"""A deployed model reads new rows with the corrections that its training rows had."""

from pathlib import Path

import pytest
from sites import TABLE, DirectLink, consortium, edit, serve
from support import PATIENTS

import fedtail
from fedtail.api import deploy, rehearsal
from fedtail.config.layers import read_options

pytestmark = pytest.mark.usefixtures("patient_clock")


def test_a_rehearsal_s_model_corrects_new_rows_as_the_simulation_s_does():
    corrections = {"data.rescale": "marker@north=2", "data.map": "diagnosis:asthma=ill"}
    options = {"data": TABLE, **PATIENTS, "set": corrections, "secure": False, "device": "cpu"}
    options |= {"method": "fedavg", "rounds": 2}
    staged = rehearsal.stage(read_options(None, options | {"out": "out"}), {}, lambda _: None)
    link = DirectLink(sorted(Path("out/rehearsal/sites").glob("*.toml")))
    config = Path("out/rehearsal/app/fedtail_app/config.toml")
    deploy.run_server(config, staged.app.options, link, staged.folder)
    fedtail.run(**options, runtime="general", out="simulated")
    expected = fedtail.load("simulated").predict_proba(TABLE)
    assert fedtail.load("out").predict_proba(TABLE) == pytest.approx(expected, abs=1e-6)
    for page in ("out/data_protection.html", "out/rehearsal/data_protection.html"):
        text = Path(page).read_text(encoding="utf-8")
        assert "This is a rehearsal" in text
        assert "diagnosis:asthma=ill" in text


def test_a_site_s_own_copy_of_the_model_has_the_corrections_in_its_file():
    is_north = TABLE["site"] == "north"
    in_other_units = TABLE.assign(marker=TABLE["marker"].mask(is_north, TABLE["marker"] / 8))
    files = consortium("fedavg", table=in_other_units)
    edit(files[0], rescale=["marker=8"])
    serve(DirectLink(files))
    expected = fedtail.load("out").predict_proba(TABLE[is_north])
    (path,) = Path("d/sites/north").glob("*/model.safetensors")
    at_the_site = fedtail.load(path).predict_proba(in_other_units[is_north])
    assert at_the_site == pytest.approx(expected, abs=1e-5)
    shared = fedtail.load(path.with_name("shared_model.safetensors"))
    assert shared.predict_proba(TABLE[is_north]) == pytest.approx(expected, abs=1e-6)
