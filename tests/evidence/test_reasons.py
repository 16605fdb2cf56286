"""Each column's contribution to a risk, and the reasons that `predict` writes."""

import io
import math
import re
import warnings
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, logit
from support import TESTS, command, prepared, run, weights

import fedtail
from fedtail import FedtailError
from fedtail.serving.reference_rows import reference_rows
from fedtail.store import model_file

ROLES = {"label": "y", "client_column": "site"}
STORED = TESTS / "release/release-2-runs"


def patients(count, seed):
    """Return patients whose risk comes from `dose`, and from `=a` and `b` only together."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "dose": rng.normal(50, 10, count).round(1),
            "=a": rng.integers(2, size=count),
            "b": rng.integers(2, size=count),
            "ward": rng.choice(["east", "west", "north"], count, p=[0.6, 0.3, 0.1]),
            "baseline": np.where(
                rng.random(count) < 0.3, np.nan, rng.gamma(2, size=count).round(2)
            ),
            "day": (np.datetime64("2020-01-01") + rng.integers(900, size=count)).astype(str),
        }
    )
    log_odds = -3.5 + (table["dose"] - 50) / 10 + 3 * (table["=a"] != table["b"])
    is_ill = rng.random(count) < expit(log_odds)
    return table.assign(y=np.where(is_ill, "ill", "well"), site=rng.choice(["n", "s"], count))


TRAINING, NEW = patients(2000, 0), patients(20, 1)


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reasons") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedtail.api.training.write_report", lambda *_, **__: None)
        fedtail.run(data=TRAINING, **ROLES, method="direct(features=64)", out=folder)
    return folder


def opened(folder, **options):
    with warnings.catch_warnings(action="ignore"):
        return fedtail.load(folder, **options)


def stated_log_odds(model, rows, name):
    return logit(model.predict_proba(rows)[:, model.classes.index(name)].astype(float))


def stored_rows():
    return pd.DataFrame(
        {"x": [0.2, 2.5], "gappy": [np.nan, 100], "kind": ["p", "r"], "note": ["cough", ""]}
    )


@pytest.mark.parametrize("options", [{}, {"class_mix": "balanced", "calibrated": True}])
def test_contributions_add_up_to_the_stated_log_odds(direct, options):
    model = opened(direct, **options)
    found = model.contributions(NEW[::4], "ill")
    assert list(found) == ["=a", "b", "baseline (input)", "day", "dose", "ward", "baseline"]
    assert found.index.tolist() == [0, 4, 8, 12, 16]
    assert found["baseline"].nunique() == 1
    np.testing.assert_allclose(
        found.sum(axis=1), stated_log_odds(model, NEW[::4], "ill"), atol=1e-5
    )
    np.testing.assert_allclose(model.contributions(NEW[::4], "well"), -found, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "options", "explained"),
    [
        ("forest", {"calibrated": True, "threshold": "c=0.2"}, "c"),
        ("private", {}, "b"),
        ("personal", {"client": "south"}, "a"),
        pytest.param("labels", {"network": STORED / "encoder"}, "dx_2", marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore::fedtail.FedtailWarning")
def test_stored_models_of_every_kind_add_up_too(name, options, explained):
    model, rows = opened(STORED / name, **options), stored_rows()
    found = model.contributions(rows, explained)
    assert set(found) == {"x", "gappy", "kind", "baseline", *(["note"] if name == "labels" else [])}
    risks = model.predict_proba(rows)[:, model.classes.index(explained)]
    np.testing.assert_allclose(expit(found.sum(axis=1)), risks, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::fedtail.FedtailWarning")
@pytest.mark.slow
def test_an_adapted_model_s_contributions_add_up_to_its_own_risks(direct):
    site = patients(1500, 2)
    adapted = fedtail.load(direct).adapt(site[(site["y"] == "ill") | (site.index % 3 == 0)])
    expected = stated_log_odds(adapted, NEW[:3], "ill")
    assert (expected > stated_log_odds(fedtail.load(direct), NEW[:3], "ill") + 0.3).all()
    np.testing.assert_allclose(adapted.contributions(NEW[:3]).sum(axis=1), expected, atol=1e-5)


def test_a_regression_s_contributions_are_its_reported_coefficients_terms():
    table = TRAINING[["dose", "b", "y", "site"]]
    result = fedtail.run(data=table, **ROLES, method="logistic")
    estimates = pd.read_csv(result.path / "coefficients.csv").set_index("input")["estimate"]
    trained = table.drop(pd.read_csv(result.path / "predictions.csv")["sample"])
    found = fedtail.load(result).contributions(NEW[:5])
    for name in ("dose", "b"):
        terms = estimates[name] * (NEW[name][:5] - trained[name].mean())
        np.testing.assert_allclose(found[name], terms, atol=1e-4)


def test_a_row_s_contributions_depend_on_nothing_else(direct):
    together = fedtail.load(direct).contributions(NEW[:4])
    alone = fedtail.load(direct).contributions(NEW.iloc[2].to_dict(), "ill")
    assert alone.iloc[0].tolist() == together.iloc[2].tolist()


def test_planted_causes_are_found_also_where_neither_acts_alone(direct):
    found = fedtail.load(direct).contributions(NEW, "ill")
    sizes = found.drop(columns="baseline").abs().mean()
    assert sizes[["dose", "=a", "b"]].min() > 2 * sizes.drop(["dose", "=a", "b"]).max()
    assert np.corrcoef(found["dose"], NEW["dose"])[0, 1] > 0.95
    assert ((found["=a"] > 0) == (NEW["=a"] != NEW["b"])).all()


def test_a_linear_model_gives_its_coefficients_terms_and_zero_for_an_unused_input():
    result = run(data=TRAINING.drop(columns="day"), **ROLES, model="linear")
    metadata, tensors = model_file.load(result.path)
    spans = metadata.preprocessing.spans
    scale = dict(zip(spans, metadata.preprocessing.scale, strict=True))
    tensors["head.weight"][:, spans["baseline"]] = 0
    model_file.save(Path("m.safetensors"), metadata, tensors, {})
    found = fedtail.load("m.safetensors").contributions(NEW, "ill")

    weight = weights(result.path)["head.weight"].numpy()
    slopes = weight[0] - weight[1]
    trained = TRAINING.drop(pd.read_csv(result.path / "predictions.csv")["sample"])
    for name in ("dose", "=a", "b"):
        terms = slopes[spans[name]] / scale[name] * (NEW[name] - trained[name].mean())
        np.testing.assert_allclose(found[name], terms, atol=1e-5)
    by_ward = pd.Series(slopes[spans["ward"]], metadata.preprocessing.columns[-1].categories)
    terms = NEW["ward"].map(by_ward) - trained["ward"].map(by_ward).mean()
    np.testing.assert_allclose(found["ward"], terms, atol=1e-5)
    np.testing.assert_allclose(found["baseline (input)"], 0, atol=1e-6)


def enumerated(model, rows, label):
    """Return the Shapley values by their definition, from every subset of the columns."""
    served, references = model._served, model._explainer.references
    spans = list(served.metadata.preprocessing.spans.values())
    (inputs,) = served.input_batches(model._read(rows, {}, labelled=False))
    values = np.zeros((len(inputs), len(spans)))
    for size in range(len(spans) + 1):
        for subset in combinations(range(len(spans)), size):
            mixed = references.repeat(len(inputs), 1, 1)
            taken = [position for column in subset for position in spans[column]]
            mixed[:, :, taken] = inputs[:, None, taken]
            risks = served.rule(served.logits_of(mixed.flatten(0, 1)).double()).probabilities
            worth = torch.logit(risks[:, label]).view(len(inputs), -1).mean(dim=1).numpy()
            for column in range(len(spans)):
                others = size - (column in subset)
                weight = 1 / (len(spans) * math.comb(len(spans) - 1, others))
                values[:, column] += weight * worth * (1 if column in subset else -1)
    return values


@pytest.mark.filterwarnings("ignore::fedtail.FedtailWarning")
def test_contributions_are_shapley_values(direct):
    few = fedtail.load(STORED / "forest")
    found = few.contributions(stored_rows(), "c").iloc[:, :-1]
    np.testing.assert_allclose(found, enumerated(few, stored_rows(), 2), atol=1e-5)
    more = fedtail.load(direct)
    found = more.contributions(NEW[:5], "ill").iloc[:, :-1]
    np.testing.assert_allclose(found, enumerated(more, NEW[:5], 0), atol=0.1)


@pytest.mark.parametrize("count", [1, 3, 16])
def test_reference_rows_have_the_training_means_however_few(direct, count):
    fitted = model_file.load(direct)[0].preprocessing
    means, spans = reference_rows(fitted, count).mean(axis=0), fitted.spans
    assert means[spans["dose"]] == pytest.approx([0], abs=1e-9)
    assert means[spans["ward"]] == pytest.approx([0.6, 0.1, 0.3], abs=0.03)
    assert means[spans["baseline"]] == pytest.approx([0, 0.3], abs=0.03)


def test_a_model_file_holds_no_share_of_under_five_rows():
    table = TRAINING[:300].assign(rare=np.arange(300) < 3)
    table.loc[:2, "dose"] = np.nan
    fitted = model_file.load(run(data=table, **ROLES, rounds=1).path)[0].preprocessing
    names = [column.name for column in fitted.columns]
    assert fitted.value_shares[names.index("rare")] == (1, 0)
    assert fitted.empty_shares[names.index("dose")] == 0


def test_a_model_s_shares_are_the_same_whether_a_hidden_count_is_one_or_four():
    def shares(gaps):
        mark = np.repeat([0, 1, np.nan], [240, 60 - gaps, gaps])
        given = {"data": TRAINING[:300].assign(mark=mark), "test_data": TRAINING[300:310]}
        given["test_data"] = given["test_data"].assign(mark=0)
        fitted = prepared(**given, **ROLES).setup.schema.preprocessing
        at = [column.name for column in fitted.columns].index("mark")
        return fitted.value_shares[at], fitted.empty_shares[at]

    assert shares(1) == shares(4) == ((0.8, 0.2), 0)


def test_predict_gives_the_rare_class_s_largest_contributions_in_words(direct):
    typed = NEW[:3].assign(dose=["80.50", "20", ""])
    typed.to_csv("new.csv", index=False)
    code, out, errors = command("predict", direct, "new.csv", "--reasons", "3")
    assert code == 0, errors
    assert " ".join(errors.split()).count("the model and not causes") == 1
    written = pd.read_csv(io.StringIO(out), keep_default_na=False)
    assert written["reasons_for"].tolist() == ["ill"] * 3
    assert list(written)[-3:] == ["reason_1", "reason_2", "reason_3"]
    found = fedtail.load(direct).contributions("new.csv")["dose"]
    factor = re.fullmatch(r"dose = 80\.50 raises the odds ([\d.]+)-fold", written["reason_1"][0])[1]
    assert float(factor) == pytest.approx(math.exp(found[0]), rel=0.05)
    assert written["reason_1"][1].startswith("dose = 20 lowers the odds")
    assert ",'=a = " in out
    assert ",=a" not in out


def test_predict_replaces_its_own_file_of_reasons_and_candidates(direct):
    NEW[:1].to_csv("new.csv", index=False)
    for flags in (["--reasons", "2", "--coverage", "0.9"], []):
        code, _, errors = command("predict", direct, "new.csv", "--out", "p.csv", *flags)
        assert code == 0, errors
    assert "reason_1" not in pd.read_csv("p.csv")


def test_a_value_is_quoted_as_typed_and_not_as_corrected(direct):
    NEW[:1].assign(dose="8.0").rename(columns={"dose": "Dosis"}).to_csv("new.csv", index=False)
    corrections = ["--set", "data.rename=Dosis=dose", "--set", "data.rescale=dose=10"]
    code, out, errors = command("predict", direct, "new.csv", "--reasons", "1", *corrections)
    assert code == 0, errors
    assert "dose = 8.0 raises the odds" in out


def test_of_more_classes_the_predicted_or_the_named_one_is_explained():
    stored_rows().to_csv("new.csv", index=False)

    def written(*flags, model="forest"):
        code, out, errors = command("predict", STORED / model, "new.csv", "--reasons", 9, *flags)
        assert code == 0, errors
        return pd.read_csv(io.StringIO(out))

    plain = written()
    assert plain["reasons_for"].tolist() == plain["prediction"].tolist()
    assert "reason_4" not in plain
    assert "gappy (empty)" in str(plain.iloc[0].tolist())
    assert written("--threshold", "b=0.3")["reasons_for"].tolist() == ["b", "b"]
    assert written("--reasons-for", "C")["reasons_for"].tolist() == ["c", "c"]
    with pytest.raises(FedtailError, match="needs the class to explain"):
        fedtail.load(STORED / "forest").contributions("new.csv")


def test_of_several_labels_a_predicted_one_is_explained_and_each_has_its_own_threshold():
    table = TRAINING[["dose", "b", "site"]].assign(
        high=TRAINING["dose"] > 58, low=TRAINING["dose"] < 42
    )
    result = run(data=table, label="high,low", client_column="site", model="linear")
    NEW[:2].assign(dose=[80, 20]).to_csv("new.csv", index=False)
    points = ["--threshold", "high=0.3", "--specificity", "low=0.9"]
    code, out, errors = command("predict", result.path, "new.csv", "--reasons", "1", *points)
    assert code == 0, errors
    written = pd.read_csv(io.StringIO(out))
    assert written["prediction"].tolist() == written["reasons_for"].tolist() == ["high", "low"]
    assert written["reason_1"].str.match(r"dose = \d0 raises the odds").all()


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("images", ["--reasons", "2"], "this model takes images"),
        ("signals", ["--reasons", "2"], "this model takes signals"),
        ("forest", ["--reasons", "2", "--reasons-for", "d"], "Unknown class 'd'"),
        ("forest", ["--reasons-for", "c"], "Add --reasons 3"),
        ("forest", ["--reasons", "2", "--id-column", "reason_1"], "has its own column 'reason_1'"),
        ("forest", ["--reasons", "2", "--class-mix", "a=1,b=0,c=0"], "no finite log-odds"),
    ],
)
def test_reasons_that_cannot_be_given_say_why(model, flags, message):
    stored_rows().assign(reason_1="x").to_csv("new.csv", index=False)
    code, _, errors = command("predict", STORED / model, "new.csv", *flags)
    assert code == 2
    assert message in " ".join(errors.split())
