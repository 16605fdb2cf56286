"""Logistic regression against statsmodels, scikit-learn, scipy and figures worked out by hand."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import minimize
from scipy.special import expit, softmax
from sites import NAMES, DirectLink, consortium, edit, serve
from sklearn.linear_model import LogisticRegression
from support import command, run, summary

import fedtail
from fedtail.sums.federation import Federation

PLAIN = "logistic(penalty=none)"
CLASSES = np.array(["well", "ill", "dead"])


def clinic(classes=2, rows=900):
    """A table with far values, a stray 9999, gaps, and columns that add nothing."""
    rng = np.random.default_rng(classes)
    table = pd.DataFrame(
        {
            "age": rng.normal(60, 12, rows).round(1),
            "marker": np.exp(rng.normal(0, 1.5, rows)).round(3),
            "dose": np.where(rng.random(rows) < 0.04, 9999, rng.normal(5, 1, rows).round(2)),
            "pulse": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(70, 9, rows).round()),
            "ward": rng.choice(["=east", "north", "west", None], rows),
            "smokes": rng.integers(0, 2, rows),
            "site": rng.choice(["a", "b", "c"], rows),
        }
    )
    table = table.assign(months=12 * table["age"], rare=(np.arange(rows) < 3) * 1)
    risk = (table["age"] - 60) / 15 + table["smokes"] + (table["ward"] == "west") - 1.7
    logits = np.column_stack([0 * risk, risk, -risk - 2.5])[:, :classes]
    return table.assign(y=CLASSES[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)])


def terms(table, pulse):
    """The table as a statistician would code it, with this value for an empty pulse."""
    coded = table[["age", "marker", "dose"]].assign(pulse=table["pulse"].fillna(pulse))
    coded["pulse missing"] = table["pulse"].isna()
    coded["ward missing"] = table["ward"].isna()
    for ward in ("north", "west"):
        coded[f"ward = {ward}"] = table["ward"] == ward
    coded["smokes"] = table["smokes"]
    return coded.assign(**{"(intercept)": 1}).astype(float)


def fitted(table, method="logistic", **options):
    """A run, its training rows and its coefficients."""
    roles = {"label": "y", "client_column": "site"} if "site" in table else {"label": "y"}
    result = fedtail.run(data=table, method=method, workers=1, **{"out": "run", **roles, **options})
    is_trained = pd.read_csv(result.path / "split.csv")["side"] == "train"
    return result, table[is_trained], pd.read_csv(result.path / "coefficients.csv")


def by_statsmodels(rows, found, **options):
    coded = terms(rows, rows["pulse"].mean())[found["input"].unique()]
    outcomes = rows["y"].map(
        {name: at for at, name in enumerate(["well", *found["class"].unique()])}
    )
    model = sm.MNLogit if outcomes.max() > 1 else sm.Logit
    return model(outcomes, coded).fit(disp=False, tol=1e-12, **options)


def assert_agrees(found, fit):
    for column, expected in (("estimate", fit.params), ("standard_error", fit.bse)):
        np.testing.assert_allclose(found[column], np.ravel(expected, "F"), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("classes", "secure"), [(2, None), (3, True)])
def test_a_plain_fit_is_that_of_statsmodels(classes, secure):
    table = clinic(classes)
    result, rows, found = fitted(table, PLAIN, secure=secure)
    fit = by_statsmodels(rows, found)
    assert_agrees(found, fit)
    assert set(found["input"]) == set(terms(rows, 0))
    intervals = np.exp(np.asarray(fit.conf_int()))
    np.testing.assert_allclose(found[["low", "high"]], intervals, rtol=1e-4)
    np.testing.assert_allclose(found["odds_ratio"], np.exp(found["estimate"]))
    assert result.summary["exchanges"] <= 10

    regression = result.summary["regression"]
    assert (regression["aliased"], regression["constant"]) == (["months"], ["rare"])
    assert regression["reference_class"] == "well"
    assert regression["reference_categories"] == {"ward": "=east"}

    new = table.head(40).assign(marker=np.linspace(0, 3000, 40))
    expected = fit.predict(terms(new, rows["pulse"].mean())[found["input"].unique()])
    model = fedtail.load(result.path)
    risks = model.predict_proba(new)[:, list(model.classes).index(found["class"].iloc[-1])]
    np.testing.assert_allclose(risks, np.reshape(expected, (40, -1))[:, -1], atol=1e-4)


def test_the_card_s_equation_gives_the_model_s_risks(reports):
    table = clinic(3)
    result, _, _ = fitted(table)
    card = (result.path / "model_card.md").read_text(encoding="utf-8")
    section = card.split("## Equation")[1].split("\n## ")[0]
    header, _, *lines = (line.strip("| ").split(" | ") for line in re.findall(r"\|.*\|", section))
    equation = pd.DataFrame(lines, columns=header).set_index("Input").astype(float).assign(well=0)
    coded = terms(table, float(re.search(r"pulse ([\d.]+)", section)[1]))
    model = fedtail.load(result.path)
    risks = softmax(coded[equation.index] @ equation[list(model.classes)], axis=1)
    np.testing.assert_allclose(model.predict_proba(table), risks, atol=1e-5)
    assert "ward = west" in (result.path / "report.html").read_text(encoding="utf-8")
    assert "Odds ratios, by class against well" in repr(result)


def test_a_ridge_is_that_of_scikit_learn_and_weakens_with_the_evidence():
    table = clinic(3)[["age", "ward", "smokes", "site", "y"]]
    result, rows, _ = fitted(table)
    (strength,) = set(result.summary["regression"]["ridge"].values())
    coded = pd.get_dummies(rows[["age", "ward", "smokes"]], dummy_na=True, dtype=float)
    coded["age"] /= coded["age"].std(ddof=0)
    fit = LogisticRegression(C=1 / strength, solver="newton-cg", tol=1e-10).fit(coded, rows["y"])
    model = fedtail.load(result.path)
    risks = pd.DataFrame(model.predict_proba(rows), columns=model.classes)
    np.testing.assert_allclose(risks[fit.classes_], fit.predict_proba(coded), atol=1e-5)

    shuffled = table.assign(y=np.random.default_rng(0).permutation(table["y"]))
    of_noise = fitted(shuffled, out="noise")[0].summary["regression"]["ridge"]
    assert strength <= 16 < min(of_noise.values())


def separated(rows=80):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 3)).round(3), columns=["a", "b", "c"])
    return table.assign(y=np.where(table["a"] > 0.5, "ill", "well"))


def test_firth_s_fit_is_the_maximum_that_scipy_finds():
    _, rows, found = fitted(separated(), clients=3, secure=True)
    x, y = sm.add_constant(rows[["a", "b", "c"]].to_numpy()), rows["y"].to_numpy() == "ill"

    def information(beta):
        return x.T @ (x * (expit(x @ beta) * expit(-x @ beta))[:, None])

    def loss(beta):
        log_likelihood = y @ x @ beta - np.logaddexp(0, x @ beta).sum()
        return -log_likelihood - np.linalg.slogdet(information(beta))[1] / 2

    best = minimize(loss, np.zeros(4), jac="3-point", options={"gtol": 1e-9}).x
    np.testing.assert_allclose(found["estimate"], best, atol=1e-4)
    errors = np.sqrt(np.linalg.inv(information(best)).diagonal())
    np.testing.assert_allclose(found["standard_error"], errors, atol=1e-4)


def with_an_empty_cell():
    """No exposed patient is ill."""
    rng = np.random.default_rng(1)
    exposed = (np.arange(300) < 30) * 1
    is_ill = (rng.random(300) < 0.3) & (exposed == 0)
    return pd.DataFrame({"exposed": exposed, "y": np.where(is_ill, "ill", "well")})


def test_firth_s_fit_of_one_factor_adds_a_half_to_each_cell():
    _, rows, found = fitted(with_an_empty_cell(), clients=2)
    cells = pd.crosstab(rows["exposed"], rows["y"]) + 0.5
    unexposed, exposed = np.log(cells["ill"] / cells["well"])
    np.testing.assert_allclose(found["estimate"], [unexposed, exposed - unexposed], atol=1e-6)


def test_a_plain_fit_leaves_empty_what_separates_the_classes():
    result, rows, found = fitted(with_an_empty_cell(), PLAIN, clients=3, secure=True)
    assert "no finite estimate for exposed" in " ".join(result.summary["warnings"])
    assert result.summary["exchanges"] <= 15
    assert found.iloc[1, 2:].isna().all()
    ill, well = rows[rows["exposed"] == 0]["y"].value_counts()[["ill", "well"]]
    expected = [np.log(ill / well), np.sqrt(1 / ill + 1 / well)]
    np.testing.assert_allclose(found.iloc[0, 2:4].astype(float), expected, atol=1e-5)


def visits(rows_each=4):
    """Each patient's rows share an outcome and an age."""
    table = clinic(rows=300).loc[np.repeat(np.arange(300), rows_each)].reset_index(names="patient")
    return table.assign(pulse=clinic(rows=len(table))["pulse"]).drop(columns="rare")


def test_repeated_patients_get_statsmodels_sandwich_errors():
    result, rows, found = fitted(visits(), PLAIN, group_column="patient", secure=True)
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": rows["patient"]}}
    assert_agrees(found, by_statsmodels(rows, found, **clustered))
    assert result.summary["regression"]["independent"] == "patients"


def test_a_mark_of_under_five_patients_gets_no_coefficient_however_many_their_rows():
    table = visits(6)
    table = table.assign(few=(table["patient"] < 4) * 1, enough=(table["patient"] % 20 == 0) * 1)
    table["nearly_all"] = (table["patient"] < 297) * 1
    result, rows, found = fitted(table, group_column="patient", secure=True)
    assert rows["few"].sum() >= 5
    assert result.summary["regression"]["constant"] == ["few", "nearly_all"]
    assert {"enough", "smokes", "ward = west", "pulse missing"} <= set(found["input"])


def test_a_number_that_under_five_patients_differ_in_gets_no_coefficient_however_it_is_coded():
    table, row = clinic(), np.arange(900)
    table = table[["age", "site", "y"]].assign(
        one_or_two=1 + (row < 4),
        doses=np.select([row == 0, row == 1, row == 2], [5, 7, 0.5], 2),
        with_gaps=np.select([row < 3, row % 9 == 8], [0, np.nan], 1),
        enough=1 + (row % 100 == 0),
        seldom_measured=np.where(row % 80 == 0, np.exp(row / 300), np.nan),
    )
    roles = {"label": "y", "client_column": "site", "method": "logistic", "out": "run"}
    result = fedtail.run(data=table[:890], test_data=table[890:], secure=True, **roles)
    found = pd.read_csv(result.path / "coefficients.csv")
    assert sorted(result.summary["regression"]["constant"]) == ["doses", "one_or_two", "with_gaps"]
    assert {"enough", "seldom_measured", "with_gaps missing"} <= set(found["input"])


def test_a_few_copied_rows_leave_the_errors_as_they_are():
    table = clinic()
    result, rows, found = fitted(pd.concat([table, table.tail(4)], ignore_index=True), PLAIN)
    assert "exact copy" in " ".join(result.summary["data"]["notices"])
    assert_agrees(found, by_statsmodels(rows, found))


def test_the_errors_allow_for_patients_at_several_sites():
    table = visits()
    table["site"] = np.tile(["a", "b", "c", "d"], 300)
    result, rows, found = fitted(table, PLAIN, group_column="patient")
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": rows["patient"]}}
    ratios = found["standard_error"] / by_statsmodels(rows, found, **clustered).bse.to_numpy()
    assert result.summary["regression"]["independent"] == "bundles"
    # By patient and site, they would be half as large.
    assert 0.85 < ratios.mean() < 1.15


def test_each_of_several_labels_has_a_regression_on_the_rows_where_it_is_known():
    table = clinic(3)
    marks = {f"y_{name}": (table["y"] == name) * 1.0 for name in ("ill", "dead")}
    table = table.drop(columns="y").assign(**marks)
    table.loc[::4, "y_dead"] = np.nan
    _, rows, found = fitted(table, PLAIN, label="y_*")
    assert found["class"].nunique() == 2
    for label, own in zip(marks, sorted(found.groupby("class"), reverse=True), strict=True):
        coded = terms(rows, rows["pulse"].mean())[own[1]["input"]]
        assert_agrees(own[1], sm.Logit(rows[label], coded, missing="drop").fit(disp=False))


@pytest.mark.parametrize(
    ("table", "method", "message"),
    [
        (separated(), PLAIN, "The inputs separate the classes"),
        (clinic(3), "logistic(penalty=firth)", "for two classes, and this data has 3"),
        (clinic(3), "logistic(penalty=lasso)", "'auto', 'firth', 'ridge' or 'none'"),
    ],
)
def test_a_fit_that_cannot_be_made_is_one_message(table, method, message):
    table.to_csv("t.csv", index=False)
    code, _, errors = command("run", "--data", "t.csv", "--label", "y", "--method", method)
    assert code == 2
    assert message in " ".join(errors.split())


def test_images_and_too_many_coefficients_are_refused_before_any_file_is_written():
    rng = np.random.default_rng(0)
    labels = np.arange(240) % 21
    for inputs, message in (
        (rng.normal(size=(240, 50)), r"needs 1,020 coefficients, and logistic fits at most 1,000"),
        (rng.integers(0, 255, (240, 8, 8), dtype=np.uint8), "needs a table"),
    ):
        with pytest.raises(fedtail.FedtailError, match=message):
            fedtail.run(data=(inputs, labels), method="logistic", clients=2, out="refused")
        assert not Path("refused").exists()


def test_a_stopped_run_resumes_with_the_same_coefficients(monkeypatch):
    monkeypatch.setattr("fedtail.sums.journal._LEAST_SECONDS", -1)
    table, totals = clinic(), Federation.totals
    expected = fitted(table, out="whole")[2]

    def stop_in_the_fit(federation, *arguments, **keywords):
        if federation.journal.stored_exchanges() == 4:
            raise KeyboardInterrupt
        return totals(federation, *arguments, **keywords)

    for stop in (
        mock.patch.object(Federation, "totals", stop_in_the_fit),
        mock.patch("fedtail.runs.driver.add_regression", side_effect=KeyboardInterrupt),
    ):
        with stop, pytest.raises(KeyboardInterrupt):
            fitted(table)
    result, _, found = fitted(table)
    assert result.summary["resumed_from"] == 1
    pd.testing.assert_frame_equal(found, expected)


@pytest.mark.slow
def test_its_onnx_file_is_linear_far_beyond_the_training_range():
    import onnxruntime

    table = clinic()[["age", "marker", "y"]]
    result, _, found = fitted(table, clients=2)
    assert command("export", str(result.path), "--out", "m.onnx")[0] == 0
    session = onnxruntime.InferenceSession("m.onnx")
    new = np.column_stack([np.full(5, 60.0), np.linspace(0, 400, 5)])
    risks = session.run(None, {session.get_inputs()[0].name: new})[0]
    expected = expit(sm.add_constant(new, has_constant="add") @ found["estimate"])
    np.testing.assert_allclose(
        risks[:, result.summary["classes"].index("ill")], expected, atol=1e-4
    )


def test_each_site_can_fit_its_own():
    result = run(data=clinic(3), label="y", client_column="site", method="logistic+local")
    assert result.summary["final"]["balanced"] > 0.45


@pytest.mark.slow
def test_a_site_with_a_minimum_count_sends_no_folds(patient_clock):
    table = clinic(3).replace({"site": dict(zip("abc", NAMES, strict=True))})
    files = consortium("logistic", "--secure", table=table, label="y")
    edit(files[0], min_count=5)
    serve(DirectLink(files))
    found = summary("out")
    assert set(found["regression"]["ridge"].values()) == {16}
    sent = {item for item in found["sent"] if item.startswith("logistic")}
    assert sent == {"logistic: term_sums", "logistic: term_sides", "logistic: derivatives"}
    assert fedtail.load("out").predict_proba(table).shape == (len(table), 3)
