"""What a user with all the rows in one place would fit instead. None sees a test label."""

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline

#: With more rows, one split of them chooses a setting, and not three.
_MANY_ROWS = 10_000
_PENALTIES = np.logspace(-3, 2, 11)


def mean_auroc(marks: np.ndarray, scores: np.ndarray) -> float:
    """Return the mean in %, over the labels that have both cases and other rows."""
    pairs = zip(marks.T, scores.T, strict=True)
    return 100 * float(np.mean([roc_auc_score(y, s) for y, s in pairs if 0 < y.sum() < len(y)]))


def logistic(features: np.ndarray, marks: np.ndarray, new: np.ndarray, c: float) -> np.ndarray:
    """Return the new rows' scores from a logistic regression for each label against the rest."""
    scores = np.zeros((len(new), marks.shape[1]))
    for label in np.flatnonzero(marks.any(axis=0)):
        model = LogisticRegression(C=c, max_iter=500).fit(features, marks[:, label])
        scores[:, label] = model.decision_function(new)
    return scores


def tuned_logistic(
    features: np.ndarray, marks: np.ndarray, new: np.ndarray, grid: list[float]
) -> np.ndarray:
    """Return `logistic` at the C with the best mean AUROC on held-out training rows."""
    folds = _folds(features)

    def held_out(c: float) -> float:
        return sum(
            mean_auroc(marks[out], logistic(features[kept], marks[kept], features[out], c))
            for kept, out in folds
        )

    return logistic(features, marks, new, max(grid, key=held_out))


def tuned_ridge(
    features: np.ndarray, marks: np.ndarray, new: np.ndarray, shared: bool
) -> np.ndarray:
    """Return the scores of balanced least squares, with a covariance for each label or for all."""
    areas = np.zeros(len(_PENALTIES))
    for kept, out in _folds(features):
        by_penalty = _ridge(features[kept], marks[kept], features[out], shared)
        areas += [mean_auroc(marks[out], scores) for scores in by_penalty]
    return _ridge(features, marks, new, shared)[areas.argmax()]


def _ridge(features: np.ndarray, marks: np.ndarray, new: np.ndarray, shared: bool) -> np.ndarray:
    features = features.astype(float)
    counts = marks.sum(axis=0)
    rarest = np.where(
        marks.any(axis=1), np.where(marks, counts, np.inf).argmin(axis=1), len(counts)
    )
    spectrum = _spectrum(features, np.bincount(rarest)[rarest] ** -0.5)
    scores = np.zeros((len(_PENALTIES), len(new), len(counts)))
    for label in np.flatnonzero(counts):
        is_case = marks[:, label] == 1
        if not shared:
            spectrum = _spectrum(
                features, np.where(is_case, 1 / is_case.sum(), 1 / (~is_case).sum())
            )
        values, vectors = spectrum
        gap = (features[is_case].mean(axis=0) - features[~is_case].mean(axis=0)) @ vectors
        scores[:, :, label] = (gap / (values + _PENALTIES[:, None] * values.mean())) @ (
            new @ vectors
        ).T
    return scores


def _spectrum(features: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.linalg.eigh(np.cov(features.T, aweights=weights, bias=True))


def _folds(features: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    folds = list(KFold(3, shuffle=True, random_state=0).split(features))
    return folds[:1] if len(features) > _MANY_ROWS else folds


def tf_idf(texts: np.ndarray, labels: np.ndarray, new: np.ndarray, tuned: bool) -> np.ndarray:
    """Return the classes that class-weighted logistic regression on TF-IDF gives the new texts."""
    model = LogisticRegression(class_weight="balanced", max_iter=500)
    if tuned:
        model = LogisticRegressionCV(
            Cs=[0.3, 1, 3, 10, 30], cv=3, class_weight="balanced", scoring="balanced_accuracy"
        )
    words = TfidfVectorizer(sublinear_tf=True, min_df=2)
    return make_pipeline(words, model).fit(texts, labels).predict(new)
