"""`FedtailClassifier`."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.inspection import permutation_importance
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import patients

import fedtail
from fedtail import FedtailClassifier

SMALL = "direct(features=16, forest=false)"
TABLE = patients(300)
X, Y, SITE = TABLE.drop(columns=["diagnosis", "site"]), TABLE["diagnosis"], TABLE["site"]
NUMBERS = X[["lung volume", "marker"]].fillna(1500).to_numpy()


@pytest.mark.slow
def test_scikit_learn_s_checks():
    excused = {"check_classifiers_train": "As in FixedThresholdClassifier, predict is no argmax."}
    results = check_estimator(
        FedtailClassifier(SMALL), expected_failed_checks=excused, on_fail=None
    )
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert failed == {}
    assert sum(result["status"] == "passed" for result in results) > 45


def test_a_frame_of_any_types_leaves_nothing_behind(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    model = FedtailClassifier(SMALL).fit(X, Y, clients=SITE)
    assert [path for path in Path().iterdir() if "torch" not in path.name] == []
    assert any("patient_id" in notice for notice in model.notices_)
    assert balanced_accuracy_score(Y, model.predict(X)) > 0.8
    alone = pickle.loads(pickle.dumps(FedtailClassifier(SMALL).fit(X, Y)))
    assert (alone.predict(X) == model.predict(X)).mean() > 0.99
    found = permutation_importance(model, X, Y, n_repeats=1, random_state=0)
    assert X.columns[found.importances_mean.argmax()] == "lung volume"


@pytest.mark.parametrize("names", [(10, 9, -1), (True, False, False), (1.0, 2.0, 0.0), "bAc"])
def test_labels_keep_their_type_and_order(names):
    labels = Y.map(dict(zip(("healthy", "asthma", "rare"), names, strict=True))).to_numpy()
    model = FedtailClassifier(SMALL).fit(NUMBERS, labels)
    predicted = model.predict(NUMBERS)
    assert predicted.dtype == labels.dtype
    assert model.classes_.tolist() == sorted(set(names))
    lifts = model.predict_proba(NUMBERS) / np.unique(labels, return_counts=True)[1]
    assert (predicted == model.classes_[lifts.argmax(axis=1)]).all()
    assert (predicted == labels).mean() > 0.75


def test_a_pipeline_under_cross_validation_passes_the_clients_on():
    federated = FedtailClassifier("fedtail", options={"rounds": 5})
    pipeline = make_pipeline(StandardScaler(), federated)
    given = {"fedtailclassifier__clients": SITE}
    predicted = cross_val_predict(pipeline, NUMBERS, Y, cv=2, params=given)
    assert balanced_accuracy_score(Y, predicted) > 0.75


@pytest.mark.slow
def test_a_folder_and_a_promise_when_asked():
    asked = {"sensitivity": {"rare": 0.95}, "options": {"folds": 2}, "out": "kept"}
    model = FedtailClassifier(SMALL, **asked).fit(X, Y, SITE)
    assert (model.predict(X)[Y == "rare"] == "rare").mean() > 0.9
    np.testing.assert_allclose(fedtail.load("kept").predict_proba(X), model.predict_proba(X), 1e-5)


def test_bad_input_is_both_kinds_of_error():
    for labels, message in ((Y.where(Y != "rare", "Asthma"), "letter case"), (Y, "Unknown part")):
        model = FedtailClassifier(SMALL if message == "letter case" else "drect")
        with pytest.raises(ValueError, match=message) as raised:
            model.fit(NUMBERS, labels)
        assert isinstance(raised.value, fedtail.FedtailError)
    with pytest.raises(ValueError, match="which is the label"):
        FedtailClassifier().fit(TABLE, Y)


def repeated_patients(count, visits, rng):
    """Return nearly equal visits, whether each is an ill patient's, and the patients' ids."""
    is_ill = rng.random(count) < 0.25
    own = rng.normal(size=(count, 8)) + 1.2 * np.outer(is_ill, np.eye(8)[0])
    values = np.repeat(own, visits, axis=0) + 0.1 * rng.normal(size=(count * visits, 8))
    return values, np.repeat(is_ill, visits), np.repeat(np.arange(count), visits)


@pytest.mark.slow
@pytest.mark.parametrize("given", ["groups", "groups and a frame", "column", "routing"])
def test_a_promise_holds_on_new_patients_where_visits_repeat(given):
    rng = np.random.default_rng(0)
    (values, is_ill, ids), (new, truth, _) = (
        repeated_patients(*n, rng) for n in ((150, 5), (2000, 1))
    )
    model = FedtailClassifier(
        "direct(features=200, forest=false)", sensitivity={True: 0.9}, options={"folds": 3}
    )
    if given != "groups":
        values, new = (pd.DataFrame(rows).add_prefix("x") for rows in (values, new))
    if given == "column":
        with pytest.warns(fedtail.FedtailWarning, match="'patient_id' is taken as the patient"):
            model.fit(values.assign(patient_id=ids), is_ill)
    elif given == "routing":
        with sklearn.config_context(enable_metadata_routing=True):
            model = make_pipeline(StandardScaler(), model.set_fit_request(groups=True))
            model.fit(values, is_ill, groups=ids)
    else:
        model.fit(values, is_ill, groups=ids)
    assert 0.82 < model.predict(new)[truth].mean() < 0.995


def test_doubts_are_python_warnings_in_python_s_spelling():
    with pytest.warns(fedtail.FedtailWarning, match=r'add options=\{"ignore": "leak"\}') as raised:
        model = FedtailClassifier(SMALL).fit(X.assign(leak=Y), Y)
    assert {warning.filename for warning in raised} == {__file__}
    assert not any("--" in notice for notice in model.notices_)
