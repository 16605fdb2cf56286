"""`FedtailClassifier`."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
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


def test_scikit_learn_s_checks():
    results = check_estimator(FedtailClassifier(SMALL), on_fail=None)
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
    assert (predicted == model.classes_[model.predict_proba(NUMBERS).argmax(axis=1)]).all()
    assert (predicted == labels).mean() > 0.75


def test_a_pipeline_under_cross_validation_passes_the_clients_on():
    federated = FedtailClassifier("fedtail", options={"rounds": 5})
    pipeline = make_pipeline(StandardScaler(), federated)
    given = {"fedtailclassifier__clients": SITE}
    predicted = cross_val_predict(pipeline, NUMBERS, Y, cv=2, params=given)
    assert balanced_accuracy_score(Y, predicted) > 0.75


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
