"""Models that see all of a fold's training rows in one place. Each runs on one thread.

Whatever they choose, they choose on inner folds of the training rows.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import catboost
import lightgbm
import numpy as np
import pandas as pd
from measures import Answers, prevalence
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from table_folds import GROUP, LABEL, Fold, inputs_of
from threadpoolctl import threadpool_limits

_INNER_FOLDS = 5
#: Above this many training rows, one larger model takes the place of three bagged ones.
_MANY_ROWS = 8_000
_MOST_TREES = 600
#: Boosting stops after this many trees that bring no lower held-out loss.
_PATIENCE = 30
_INVERSE_PENALTIES = (0.01, 0.1, 1.0, 10.0)


class TrainingRows(NamedTuple):
    inputs: pd.DataFrame
    labels: np.ndarray
    #: For each inner model, which rows it does not train on.
    held_out: list[np.ndarray]

    @property
    def are_many(self) -> bool:
        return len(self.labels) > _MANY_ROWS


#: It returns fitted classifiers, whose probabilities are averaged.
Fit = Callable[[TrainingRows], list[Any]]


def pooled(fit: Fit, fold: Fold) -> Answers:
    """Fit on the training rows, and predict the class whose risk is the most times its share."""
    train, test = _with_categories(inputs_of(fold.train), inputs_of(fold.test))
    labels, classes = pd.factorize(fold.train[LABEL], sort=True)
    inner_folds = _inner_folds(fold.train)
    bags = 1 if len(train) > _MANY_ROWS else 3
    rows = TrainingRows(train, labels, [inner_folds == number for number in range(bags)])
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        start = time.process_time()
        models = fit(rows)
        seconds = time.process_time() - start
        stated = np.mean([model.predict_proba(test) for model in models], axis=0)
    risks = pd.DataFrame(stated, columns=classes)
    predicted = (risks / prevalence(fold)).idxmax(axis=1)
    return Answers(predicted, risks, {"cpu_seconds": round(seconds, 2)})


def fit_catboost(rows: TrainingRows) -> list[Any]:
    """Return CatBoost models, each stopped where the loss on its inner fold is least."""
    models = []
    for held_out in rows.held_out:
        model = catboost.CatBoostClassifier(
            iterations=_MOST_TREES,
            learning_rate=0.2 if rows.are_many else 0.12,
            depth=7 if rows.are_many else 5,
            border_count=64,
            cat_features=list(rows.inputs.select_dtypes("category")),
            one_hot_max_size=255,
            early_stopping_rounds=_PATIENCE,
            thread_count=1,
            random_seed=0,
            verbose=False,
            allow_writing_files=False,
        )
        watched = rows.inputs[held_out], rows.labels[held_out]
        models.append(model.fit(rows.inputs[~held_out], rows.labels[~held_out], eval_set=watched))
    return models


def fit_lightgbm(rows: TrainingRows) -> list[Any]:
    """Return LightGBM models, each stopped where the loss on its inner fold is least."""
    models = []
    for held_out in rows.held_out:
        model = lightgbm.LGBMClassifier(
            n_estimators=_MOST_TREES,
            learning_rate=0.06,
            num_leaves=63 if rows.are_many else 15,
            # With no penalty, a leaf's step for a tiny class has no bound.
            reg_lambda=1.0,
            early_stopping_round=_PATIENCE,
            n_jobs=1,
            random_state=0,
            verbose=-1,
        )
        watched = rows.inputs[held_out], rows.labels[held_out]
        models.append(model.fit(rows.inputs[~held_out], rows.labels[~held_out], eval_set=[watched]))
    return models


def fit_logistic(rows: TrainingRows) -> list[Any]:
    """Return a logistic regression on all rows, at the penalty with the least inner loss."""
    numbers = make_pipeline(StandardScaler(), SimpleImputer(add_indicator=True))
    categories = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=categories
    )
    encoded = encoder.fit_transform(rows.inputs)
    losses = dict.fromkeys(_INVERSE_PENALTIES, 0.0)
    for held_out in rows.held_out:
        model = LogisticRegression(max_iter=1000, warm_start=True)
        for inverse_penalty in losses:
            model.set_params(C=inverse_penalty).fit(encoded[~held_out], rows.labels[~held_out])
            stated = model.predict_proba(encoded[held_out])
            losses[inverse_penalty] += log_loss(
                rows.labels[held_out], stated, labels=model.classes_
            )
    best = LogisticRegression(C=min(losses, key=losses.get), max_iter=1000)
    return [make_pipeline(encoder, best.fit(encoded, rows.labels))]


def _inner_folds(train: pd.DataFrame) -> np.ndarray:
    """Return each row's inner fold. A group stays whole, and so do the copies of a row.

    The groups are shuffled, and then dealt out class by class.
    """
    if GROUP in train:
        groups = train[GROUP]
    else:
        groups = pd.util.hash_pandas_object(inputs_of(train), index=False)
    classes = train[LABEL].groupby(groups).first()
    in_order = classes.sample(frac=1, random_state=0).sort_values(kind="stable").index
    return in_order.get_indexer(groups) % _INNER_FOLDS


def _with_categories(train: pd.DataFrame, test: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return both with their text as categories. Empty cells and unseen text share one."""
    train, test = train.copy(), test.copy()
    for column in train.select_dtypes(exclude="number"):
        seen = sorted(train[column].dropna().unique())
        for rows in (train, test):
            known = rows[column].where(rows[column].isin(seen), "")
            rows[column] = pd.Categorical(known, ["", *seen])
    return train, test
