"""What a release stored still opens. Never regenerate a `format-N` folder: add the next."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import at_stored_mix, command, rows, snapshot, summary, weights

import fedtail
from fedtail.report.formats.page import write_report

STORED = sorted(Path(__file__).parent.glob("format-?"))
#: Between them, these parts keep state at the server and at the clients.
OPTIONS = {
    "method": ["fedgrab+crepa+influence+server-momentum"],
    "label": "y",
    "client_column": "site",
    "model": "linear",
    "rounds": 3,
    "seeds": 2,
    "workers": 1,
    "device": "cpu",
}


def table():
    number = np.arange(48)
    label = np.minimum(number % 8 // 2, 2)
    return pd.DataFrame(
        {
            "site": np.array(["north", "south", "east"])[number % 3],
            "y": np.array(["a", "b", "c"])[label],
            "x": label + number % 5 / 4,
            "kind": np.array(["p", "q"])[number % 7 % 2],
        }
    )


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request):
    """A comparison whose seed 0 finished, and whose seed 1 was interrupted."""
    shutil.copytree(request.param, "c")
    return sorted(Path("c/runs").glob("*/seed-*"))


def test_a_model_predicts_what_it_did(stored):
    before = rows(stored[0] / "predictions.csv")
    tested = table().iloc[[int(row["sample"]) for row in before]]
    found = at_stored_mix(stored[0]).predict_proba(tested)
    assert fedtail.load(stored[0]).predict(tested).tolist() == [row["prediction"] for row in before]
    expected = [[float(row[f"p_{name}"]) for name in "abc"] for row in before]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_comparison_resumes_in_its_own_folders(stored):
    finished = snapshot(stored[0])
    with pytest.warns(fedtail.FedtailWarning, match="another version of fedtail began"):
        compared = fedtail.compare(data=table(), **OPTIONS, out="c")
    assert [run.path for run in compared.runs] == stored
    assert snapshot(stored[0]) == finished
    assert summary(stored[1])["resumed_from"] == 1
    again = fedtail.run(stored[1] / "config.toml", data=table(), out="again")
    torch.testing.assert_close(weights(again.path), weights(stored[1]), atol=1e-5, rtol=0)


def test_the_reports_are_rebuilt(stored):
    for folder in (Path("c"), *stored):
        write_report(folder, figures=False)
    assert "1 of 2 runs did not finish" in Path("c/report.html").read_text(encoding="utf-8")
    assert f"{100 * summary(stored[0])['final']['few']:.1f}" in (
        stored[0] / "model_card.md"
    ).read_text("utf-8")
    assert "north" in command("explain", "c")[1]
