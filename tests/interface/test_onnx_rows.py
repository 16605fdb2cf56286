"""The ONNX graph gives `predict`'s answers on the same raw rows."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from support import run

import fedtail

onnxruntime = pytest.importorskip("onnxruntime")
pyreadstat = pytest.importorskip("pyreadstat")

CORRECTIONS = {
    "data.missing": ["chol=0", "seen=1900-01-01", "ward=unknown", "chol@south=1"],
    "data.map": ["ward:Intensive=icu", "ward@north:icu=day", "dose:999=20"],
    "data.rescale": ["chol@south=38.67", "dose=0.5,1"],
    "data.categorical": ["grade"],
}


def visits(count, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "site": rng.choice(["north", "south", "east"], count),
            "chol": rng.normal(200, 30, count).round(),
            "dose": rng.choice([2.0, 4.0, 8.0, 999.0], count),
            "seen": rng.choice(["2020-01-05", "2021-07-01", "2022-03-09", "1900-01-01"], count),
            "ward": rng.choice(["icu", "Intensive", "day", "Große Süd", "unknown"], count),
            "grade": rng.choice(["1", "2", "3"], count),
            "smoker": rng.choice([1.0, 2.0], count),
        }
    )
    risk = (table["chol"] - 200) / 30 + (table["grade"] == "3") + (table["ward"] == "icu")
    table["y"] = np.where(risk - table["smoker"] + rng.normal(size=count) > -0.5, "ill", "well")
    table.loc[table["site"] == "south", "chol"] /= 38.67
    table.loc[rng.random(count) < 0.1, "chol"] = rng.choice([0, 1])
    return table


def fed(session, table):
    """Return the graph's inputs for raw rows, by the file's own description of them."""
    stated = session.get_modelmeta().custom_metadata_map
    numbers = []
    for column in json.loads(stated["numbers"]):
        cells = table[column["name"]]
        if column["type"] == "date":
            cells = (pd.to_datetime(cells) - pd.Timestamp(0)) / pd.Timedelta(days=1)
        numbers.append(cells.to_numpy(float))
    texts = table[[column["name"] for column in json.loads(stated["categories"])]]
    return {"numbers": np.stack(numbers, axis=1), "categories": texts.to_numpy(object)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model of an SPSS file with corrections of every kind, and its graph."""
    folder = tmp_path_factory.mktemp("onnx")
    labels = {"smoker": {1: "Yes", 2: "No"}}
    pyreadstat.write_sav(visits(400, 0), folder / "t.sav", variable_value_labels=labels)
    options = {"label": "y", "client_column": "site", "set": CORRECTIONS, "model": "linear"}
    run(data=folder / "t.sav", **options, out=folder / "run")
    model = fedtail.load(folder / "run", sensitivity="ill=0.8", coverage=0.8, calibrated=True)
    model.export(folder / "m.onnx")
    return model, onnxruntime.InferenceSession(folder / "m.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_corrections_codes_and_other_spellings_give_predict_s_answers(exported, seed):
    model, session = exported
    new, rng = visits(300, seed), np.random.default_rng(seed)
    spellings = {
        "grade": ["1", "3.0", "3,00", " 2 ", "3.", "4", "", "NA"],
        "ward": ["ICU", "icu.", "INTENSIVE ", "große  süd", "Große Su\u0308d", "Unknown", "?", "x"],
        "site": ["North", "south ", "east", "west", ""],
        "smoker": [1.0, 2.0, 0.0, 7.0, np.nan],
        "seen": ["1900-01-01", "2021-01-01"],
    }
    for name, cells in spellings.items():
        new.loc[150:, name] = rng.choice(cells, 150)
    risks, predicted, candidates = session.run(None, fed(session, new))
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(risks, model.predict_proba(new), atol=1e-5)
        assert predicted.tolist() == model.predict(new).tolist()
        sets = [sorted(names) for names in model.predict_candidates(new)]
    assert [np.array(model.classes)[row].tolist() for row in candidates] == sets
    assert np.ptp(risks[:, 0]) > 0.2


def test_the_file_holds_rows_with_their_expected_outputs(exported):
    _, session = exported
    rows = json.loads(session.get_modelmeta().custom_metadata_map["test_rows"])
    numbers, texts = rows["inputs"]["numbers"], rows["inputs"]["categories"]
    feeds = {"numbers": np.array(numbers, float), "categories": np.array(texts, object)}
    risks, predicted, candidates = session.run(None, feeds)
    np.testing.assert_allclose(risks, rows["outputs"]["probabilities"], atol=1e-5)
    assert predicted.tolist() == rows["outputs"]["prediction"]
    assert candidates.tolist() == rows["outputs"]["candidates"]
