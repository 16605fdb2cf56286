"""`--epsilon` in a simulation, the private fit's arithmetic, and declared schemas."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support import PATIENTS, command, compare, patients, run, weights

import fedtail
from fedtail.direct.private import Estimator, bounded_sums
from fedtail.models.fixed.unit_map import UnitMap
from fedtail.scoring.intervals import noisy_share

TABLE = patients(1500)


def private(**options):
    return run(**{"data": TABLE, "method": "direct", "epsilon": 8, **PATIENTS, **options})


def blobs(sizes, width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    noise = torch.randn(len(labels), width, generator=generator, dtype=torch.float64)
    return UnitMap()(noise + 4 * torch.eye(width)[labels]), labels


def test_without_noise_it_is_scikit_learn_s_discriminant():
    features, labels = blobs([300, 100, 20], 6)
    sums = bounded_sums(features, labels, torch.ones(len(labels)), 3)
    weight, bias = Estimator().solve(labels.bincount(), sums, noise=0.0).values()
    theirs = LinearDiscriminantAnalysis(solver="lsqr").fit(features, labels)
    expected = torch.from_numpy(theirs.decision_function(features) - np.log(theirs.priors_))
    torch.testing.assert_close(
        (features @ weight.T + bias).softmax(1), expected.softmax(1), rtol=0, atol=1e-6
    )


def test_taking_the_noise_out_of_the_bias_keeps_a_rare_class():
    features, labels = blobs([3000, 3000, 60], 100)
    sums = bounded_sums(features, labels, torch.ones(len(labels)), 3)
    shares = Estimator().shares
    noisy = {key: t + torch.randn_like(t) * 4 / shares[key] ** 0.5 for key, t in sums.items()}
    rare = blobs([0, 0, 500], 100, seed=1)[0]

    def recall(estimator):
        weight, bias = estimator.solve(labels.bincount(), noisy, noise=4.0).values()
        return float(((rare @ weight.T + bias).argmax(1) == 2).double().mean())

    assert recall(Estimator(caution=None)) < 0.2 < 0.6 < recall(Estimator())


def test_the_interval_of_a_noisy_recall_covers_it():
    rng = np.random.default_rng(0)
    hits = rng.binomial(60, 0.8, 500)
    noisy = np.stack([hits + rng.normal(0, 4, 500), 60 - hits + rng.normal(0, 6, 500)]).clip(0)
    ends = np.array([noisy_share(*pair, 4, 6) for pair in noisy.T])
    assert ((ends[:, 0] < 0.8) & (ends[:, 1] > 0.8)).mean() >= 0.95
    assert noisy_share(48, 12, 0, 0) == pytest.approx((0.6822, 0.8817), abs=1e-4)


def test_a_simulation_repeats_and_says_that_it_gives_no_guarantee():
    first, again = private(secure=True), private(secure=True)
    torch.testing.assert_close(weights(first.path), weights(again.path), rtol=0, atol=0)
    assert first.summary["final"]["balanced"] > 0.8
    statement = (first.path / "privacy.txt").read_text(encoding="utf-8")
    for phrase in (
        "gives no guarantee",
        "ε = 8 and δ = 1e-05",
        "taken from the data",
        "ε is 12.26",
    ):
        assert phrase in statement
    with pytest.raises(fedtail.FedtailError, match="held-out"):
        fedtail.load(first.path / "model.safetensors", coverage=0.9)


@pytest.mark.slow
def test_a_drafted_schema_gives_the_same_model_which_predicts_and_exports():
    TABLE.to_csv("t.csv", index=False)
    data = ["--data", "t.csv", "--label", "diagnosis", "--client-column", "site"]
    assert command("schema", *data)[0] == 0
    drafted = tomllib.loads(Path("schema.toml").read_text(encoding="utf-8"))
    assert drafted["columns"]["marker"] == {"range": [1000, 2700], "may_be_empty": True}
    code, _, said = command("run", *data, "--epsilon", "8", "--schema", "schema.toml", "--out", "r")
    assert (code, "the declared schema" in said) == (0, True)
    torch.testing.assert_close(weights("r"), weights(private(data="t.csv").path))
    Path("schema.toml").unlink()
    assert fedtail.run("r/config.toml", out="r").summary["privacy"]["epsilon"] == 8

    # The export refuses a graph that differs from the model.
    assert command("export", "r")[0] == 0
    answers = fedtail.load("r").predict(TABLE)
    assert (answers == TABLE["diagnosis"]).mean() > 0.8


def test_equal_records_are_spread_over_both_sides():
    table = TABLE[["site", "diagnosis"]].assign(sign=TABLE["diagnosis"].str[0])
    final = private(data=table).summary["final"]
    assert final["balanced"] == 1
    for name, count in table["diagnosis"].value_counts().items():
        assert final["per_class"][name]["support"] == pytest.approx(count / 5, rel=0.35)


def test_by_patient_the_statement_names_the_unit():
    result = private(group_column="patient_id")
    assert result.summary["privacy"]["unit"] == "all rows of one patient_id at one site"
    assert "Each class beside its noise" in repr(result)


def test_compare_takes_a_grid_of_epsilons_and_draws_each_class(reports):
    options = {"method": "direct", "clients": None, "epsilon": [0.01, 8], "seeds": 1}
    result = compare(data=TABLE, **PATIENTS, **options)
    scores = [run.summary["final"]["balanced"] for run in result.runs]
    assert scores[0] < scores[1]
    page = (result.path / "report.html").read_text(encoding="utf-8")
    assert "recall under direct" in page
    assert "No method learns so small a class" in page


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"method": "fedavg"}, "nothing bounds a trained model"),
        ({"method": "fedtail"}, "nothing bounds what it sends"),
        ({"method": "direct+local"}, "cannot go with local"),
        ({"folds": 3}, "add to ε"),
        ({"subgroup": "marker"}, "add to ε"),
        ({"epsilon": 0}, "epsilon"),
        ({"epsilon": None, "delta": 1e-6}, "--delta needs --epsilon"),
        ({"delta": 0.5}, "delta"),
        ({"data": "digits", "label": None, "client_column": None}, "frozen backbone"),
    ],
)
def test_what_is_not_covered_is_refused(options, reason):
    with pytest.raises(fedtail.FedtailError, match=reason):
        private(**options)


def test_selecting_is_refused():
    with pytest.raises(fedtail.FedtailError, match="--select"):
        compare(data=TABLE, method="direct", clients=None, epsilon=[1, 2], select=True, **PATIENTS)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('classes = ["a"]\ncolumns.marker.range = [0, 1]', "classes"),
        ('classes = ["a", "A"]\ncolumns.marker.range = [0, 1]', "'a' and 'A'"),
        ('classes = ["a", "b"]\ncolumns.marker.range = [1, 1]', "columns.marker: .*low end"),
        ('classes = ["a", "b"]\ncolumns.marker.range = [0, inf]', "finite"),
        ('classes = ["a", "b"]\ncolumns.marker.rnge = [0, 1]', "rnge"),
        ('classes = ["a", "b"]\ncolumns.markr.range = [0, 1]', "'marker' meant"),
        ('classes = ["a", "b"]\ncolumns.marker.range = [0, 1]', "schema's classes"),
        ('classes = ["a", "b"]', "columns"),
        ("classes = ", "Cannot read the schema"),
    ],
)
def test_a_bad_schema_is_named(text, reason):
    Path("s.toml").write_text(text, encoding="utf-8-sig")
    with pytest.raises(fedtail.FedtailError, match=reason):
        private(schema="s.toml")
