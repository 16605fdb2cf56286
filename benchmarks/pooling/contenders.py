"""The methods of the study. Each gives a decision and risks for every test row."""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from table_folds import GROUP, LABEL, SITE, Fold, inputs_of

import fedtail


class Answers(NamedTuple):
    predicted: Sequence[str]
    #: Each class's probability at the training rows' class mix.
    risks: pd.DataFrame


def federated(method: str, fold: Fold) -> Answers:
    """Run a method over the table's sites, or over the default simulated clients."""
    options = {}
    if SITE in fold.train:
        options["client_column"] = SITE
    if GROUP in fold.train:
        options["group_column"] = GROUP
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        train, test, out = (Path(folder) / name for name in ("train.csv", "test.csv", "run"))
        fold.train.to_csv(train, index=False)
        fold.test.to_csv(test, index=False)
        fedtail.run(
            data=train, test_data=test, label=LABEL, method=method, workers=1, out=out, **options
        )
        model = fedtail.load(out)
        risks = pd.DataFrame(model.predict_proba(test), columns=model.classes)
        return Answers(model.predict(test), risks)


def pooled(estimator: BaseEstimator, fold: Fold) -> Answers:
    """Fit a class-weighted estimator on all training rows, encoded as fedtail encodes them."""
    numbers = make_pipeline(StandardScaler(), SimpleImputer(add_indicator=True))
    categories = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=categories
    )
    model = make_pipeline(encoder, clone(estimator))
    labels, classes = pd.factorize(fold.train[LABEL], sort=True)
    with warnings.catch_warnings(action="ignore"):
        model.fit(inputs_of(fold.train), labels)
        found = model.predict_proba(inputs_of(fold.test))
    balanced = pd.DataFrame(found, columns=classes)
    weighed = balanced * fold.train[LABEL].value_counts()[classes]
    return Answers(balanced.idxmax(axis=1), weighed.div(weighed.sum(axis=1), axis=0))


def constant(fold: Fold) -> Answers:
    """Give every row the training rows' class shares."""
    shares = fold.train[LABEL].value_counts(normalize=True)
    risks = pd.DataFrame([shares] * len(fold.test))
    return Answers(risks.idxmax(axis=1), risks)


_WEIGHTED = {"class_weight": "balanced", "random_state": 0}

CONTENDERS: dict[str, Callable[[Fold], Answers]] = {
    "direct": partial(federated, "direct"),
    "fedtail": partial(federated, "fedtail"),
    "fedavg": partial(federated, "fedavg"),
    "logistic": partial(pooled, LogisticRegression(max_iter=1000, **_WEIGHTED)),
    "boosting": partial(
        pooled,
        HistGradientBoostingClassifier(max_iter=60, max_depth=5, early_stopping=False, **_WEIGHTED),
    ),
    "forest": partial(pooled, RandomForestClassifier(100, min_samples_leaf=5, **_WEIGHTED)),
    "constant": constant,
}
RIVALS = ("logistic", "boosting", "forest")
