"""predict, evaluate and export."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from formats import write_images
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, precision_score
from support import PATIENTS, command, compare, patients, rows, run, weights

import fedtail
from fedtail import FedtailError
from fedtail.report.formats.markup import escaped
from fedtail.report.tables.confusion_tables import Confusions, class_table, site_table
from fedtail.scoring.intervals import mean_share, wilson

TABLE = patients(300)


@pytest.fixture
def trained():
    """A run in the folder `r`, and its test rows."""
    result = run(data=TABLE, method="fedtail", rounds=8, out="r", **PATIENTS)
    return result.summary, TABLE.iloc[[int(row["sample"]) for row in rows("r/predictions.csv")]]


def test_predict_and_evaluate_reproduce_the_final_scores(trained):
    summary, test = trained
    test.iloc[:, ::-1].rename(columns=str.upper).to_csv(
        "new.csv", index=False, sep=";", decimal=","
    )
    code, _, errors = command(
        "predict", "r/model.safetensors", "new.csv", "--out", "out.csv", "--id-column", "patient_id"
    )
    assert (code, "risks at the training prevalence" in errors) == (0, True)
    found, stored = pd.read_csv("out.csv"), pd.read_csv("r/predictions.csv")
    assert list(found) == ["patient_id", "prediction", "p_asthma", "p_healthy", "p_rare"]
    assert found["patient_id"].tolist() == test["patient_id"].tolist()
    np.testing.assert_allclose(found.filter(like="p_"), stored.filter(like="p_"), atol=1e-6)
    final = summary["final"]
    assert balanced_accuracy_score(test["diagnosis"], found["prediction"]) == pytest.approx(
        final["balanced"]
    )
    scores = json.loads(command("evaluate", "r", "new.csv", "--json")[1])
    assert [scores[k] for k in ("few", "balanced", "per_class")] == [
        final[k] for k in ("few", "balanced", "per_class")
    ]
    assert scores["confusion"] == summary["confusion"]["test"]
    precision = precision_score(test["diagnosis"], found["prediction"], average=None)
    assert [own["precision"] for own in scores["per_class"].values()] == pytest.approx(precision)
    assert "By site" in command("evaluate", "r", "new.csv", "--class-mix", "training")[1]


def test_one_row_is_read_as_it_would_be_among_the_rest():
    TABLE.to_csv("t.csv", index=False, date_format="%d/%m/%Y")
    model = fedtail.load(run(data="t.csv", **PATIENTS).path)
    at = int(np.flatnonzero((TABLE["visit"].dt.day == 2) & (TABLE["visit"].dt.month != 2))[0])
    TABLE[at : at + 1].to_csv("one.csv", index=False, date_format="%d/%m/%Y")
    np.testing.assert_allclose(
        model.predict_proba("one.csv"), model.predict_proba(TABLE)[[at]], atol=1e-6
    )
    assert model.predict_proba(TABLE[:0]).shape == (0, 3)


def test_unseen_categories_and_classes_are_handled_aloud(trained):
    model, test = fedtail.load("r"), trained[1]
    with pytest.warns(UserWarning, match="'town' has categories that training never saw.*'basel'"):
        unseen = model.predict_proba(test.assign(town="basel"))
    assert not np.allclose(unseen, model.predict_proba(test.assign(town="bern")))
    assert (
        model.predict_proba(test.assign(town="BERN"))
        == model.predict_proba(test.assign(town="bern"))
    ).all()
    scores = model.evaluate(test.replace({"diagnosis": {"rare": "new"}}))
    assert "classes that the model lacks: 'new'" in " ".join(scores["notices"])
    assert scores["per_class"]["rare"]["recall"] is None
    with pytest.raises(FedtailError, match=r"lacks these columns: marker. Is 'markr' meant"):
        model.predict(test.rename(columns={"marker": "markr"}))
    with pytest.raises(FedtailError, match=r"row 1: 'high' in the number column"):
        model.predict(test.assign(marker="high"))


@pytest.mark.parametrize(
    "out", ["new.csv", "r/predictions.csv", "r/metrics.csv", "r", "r/summary.json"]
)
def test_predict_overwrites_nothing_but_its_own_output(trained, out):
    trained[1].to_csv("new.csv", index=False)
    before = Path(out).is_file() and Path(out).read_bytes()
    assert command("predict", "r", "new.csv", "--out", out)[0] == 2
    assert before == (Path(out).is_file() and Path(out).read_bytes())


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("score_histograms.npz", "report"),
        ("summary.json", "report"),
        ("model.safetensors", "export"),
    ],
)
def test_a_damaged_run_folder_is_named(trained, reports, name, use):
    Path("r", name).write_text("junk")
    code, _, errors = command(use, "r")
    assert (code, f"{name} is damaged" in errors) == (2, True)


def session(path):
    return pytest.importorskip("onnxruntime").InferenceSession(path)


def test_onnx_matches_on_a_table_with_its_class_mix(trained):
    test = trained[1].assign(town=trained[1]["town"].replace("bern", "basel"))
    assert command("export", "r", "--class-mix", "training")[0] == 0
    graph = session("r/model.onnx")
    about = {
        key: json.loads(text) for key, text in graph.get_modelmeta().custom_metadata_map.items()
    }
    raw = test.assign(visit=(test["visit"] - pd.Timestamp(0)).dt.days)
    feeds = {
        "numbers": raw[[own["name"] for own in about["numbers"]]].to_numpy(float),
        "categories": raw[[own["name"] for own in about["categories"]]].fillna("").to_numpy(object),
    }
    probabilities, names = graph.run(None, feeds)
    model = fedtail.load("r", class_mix="training")
    with pytest.warns(UserWarning, match="basel"):
        expected, predicted = model.predict_proba(test), model.predict(test)
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    assert names.tolist() == predicted.tolist()
    assert about["class_mix"] == model.class_mix
    assert str(Path(fedtail.__file__).parent).encode() not in Path("r/model.onnx").read_bytes()


@pytest.mark.slow
def test_images_predict_by_file_and_in_onnx():
    folder = write_images("set", {"=a": 20, "b": 10}, side=44)
    model = fedtail.load(run(data=folder, clients=2, rounds=2, method="gcl", out="r").path)
    lines = command("predict", "r", "set")[1].splitlines()
    assert (lines[0], lines[1].split(",")[0], len(lines)) == (
        "file,prediction,p_=a,p_b",
        "'=a/0.png",
        31,
    )
    model.export("m.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (1, 44, 44, 3), dtype=np.uint8)
    np.testing.assert_allclose(
        session("m.onnx").run(None, {"images": pixels})[0], model.predict_proba(pixels), atol=1e-4
    )


@pytest.mark.parametrize(("hits", "trials"), [(0, 5), (3, 10), (50, 50)])
def test_intervals_equal_scipy_s(hits, trials):
    expected = tuple(binomtest(hits, trials).proportion_ci(method="wilson"))
    assert wilson(hits, trials) == pytest.approx(expected)
    assert mean_share([(hits, trials), (0, 0)]) == pytest.approx((hits / trials, *expected))


def test_the_interval_of_balanced_accuracy_covers_the_truth():
    rng, recalls, sizes = np.random.default_rng(0), [0.95, 0.7, 0.4], [200, 30, 6]
    found = [mean_share(zip(rng.binomial(sizes, recalls), sizes, strict=True)) for _ in range(1000)]
    assert 0.93 < np.mean([low <= np.mean(recalls) <= high for _, low, high in found]) < 0.98


def test_a_failing_site_comes_first():
    sites = {"good": [[80, 0], [0, 10]], "bad": [[10, 0], [4, 0]]}
    found = Confusions.of(
        "ab", {"many": "a", "few": "b"}, {"all": [[90, 0], [4, 10]], "clients": sites}
    )
    assert class_table(found).rows[0][2:] == [
        "90",
        "100.0 [95.9–100.0]",
        "95.7 [90–98]",
        "28.6 [12–55]",
    ]
    assert [row[:2] for row in site_table(found).rows[1:]] == [
        ["bad", "b (0/4)"],
        ["good", "b (10/10)"],
    ]


def test_the_model_card_and_the_report(reports):
    table = TABLE.replace({"diagnosis": {"rare": "<b>a|b</b>"}})
    result = run(data=table, method="fedtail", **PATIENTS)
    card = (result.path / "model_card.md").read_text(encoding="utf-8")
    for text in (
        "Read 300 rows",
        "'patient_id'",
        "- calibrate: counts: ",
        "| south |",
        r"| \<b\>a\|b\</b\> | Few |",
    ):
        assert text in card
    assert "restricted cubic spline" in (result.path / "report.html").read_text(encoding="utf-8")
    assert escaped("_a_ b_c [x](y)\n#") == r"\_a\_ b_c \[x\](y) \#"


def test_reference_rows():
    options = {"data": TABLE, "clients": None, "seeds": 1, **PATIENTS}
    federated, pooled, local = compare(method=["fedavg", "pooled", "local"], **options).runs
    totals = np.sum(list(federated.summary["partition"]["counts"].values()), axis=0).tolist()
    assert pooled.summary["partition"]["counts"]["pooled"] == totals
    assert pooled.summary["confusion"]["test"]["clients"].keys() == {"north", "south", "zürich"}
    assert local.summary["samples_trained"] == federated.summary["samples_trained"]
    assert all(name.startswith("personal.") for name in weights(local.path))
    with pytest.raises(FedtailError, match="a model for each client"):
        fedtail.load(local.path)
