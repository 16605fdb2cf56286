"""What one site works out about its columns for the check of the data."""

import numpy as np

from fedtail.data.dataset import Array, Dataset
from fedtail.seeds import generator

#: The rows of `spread`.
FILLED, VARIES, LOW, MEDIAN, HIGH = range(5)
#: The rows of `label_evidence`.
CHANGES, CHANGES_BY_CHANCE, SIBLING_ROWS, TWO_CLASS_ROWS = range(4)
#: A site with fewer values in a column does not describe them.
FEWEST_VALUES = 10
_MOST_ROWS, _MOST_VALUES = 5000, 1 << 22


def sample_of(dataset: Dataset, rows: Array) -> tuple[Array, Array]:
    """Return the inputs and strata of some of these rows, in an order that tells nothing."""
    most = min(_MOST_ROWS, max(_MOST_VALUES // len(dataset.columns), 100))
    chosen = generator(0, "check of the data").permutation(rows)[:most]
    return dataset.inputs[chosen], dataset.target.strata(dataset.labels[chosen])


def spread(values: Array) -> Array:
    """Return each column's count, whether it varies, and its 10th, 50th and 90th percentile."""
    ordered = np.sort(values, axis=0)
    filled = (~np.isnan(values)).sum(axis=0)
    shares = np.array([0, 0.1, 0.5, 0.9, 1])[:, None]
    places = (shares * np.maximum(filled - 1, 0)).round().astype(np.int64)
    least, low, median, high, most = np.take_along_axis(ordered, places, axis=0)
    summary = np.stack([filled, least < most, low, median, high])
    return np.where(filled >= FEWEST_VALUES, summary, 0.0)


def label_evidence(values: Array, labels: Array, is_category: Array) -> Array:
    """Return sums that show, over all sites, which columns give the label away.

    With the rows in the order of such a column, the label changes far less often than by chance.
    """
    sizes = np.unique(labels, return_counts=True)[1]
    order = np.argsort(values, axis=0, kind="stable")
    ordered = np.take_along_axis(values, order, axis=0)
    # The order of categories means nothing, so only rows of one category are neighbours.
    neighbours = ~is_category | (ordered[1:] == ordered[:-1])
    changes = (neighbours & (np.diff(labels[order], axis=0) != 0)).sum(axis=0)
    unavoidable = np.where(is_category, 0, len(sizes) - 1)
    chance = 1 - (sizes * (sizes - 1)).sum() / max(len(labels) * (len(labels) - 1), 1)

    evidence = np.zeros((4, values.shape[1]))
    evidence[CHANGES] = changes - unavoidable
    evidence[CHANGES_BY_CHANCE] = chance * neighbours.sum(axis=0) - unavoidable
    if len(sizes) == 2:
        evidence[TWO_CLASS_ROWS] = len(labels)
        for label in np.unique(labels):
            siblings = _siblings(values, labels == label, is_category)
            evidence[SIBLING_ROWS, siblings] = len(labels)
    return evidence


def _siblings(values: Array, is_case: Array, is_category: Array) -> list[int]:
    """Return any 0/1 columns in which the cases have no 1, and other rows exactly one."""
    ones = values == 1
    binary = (ones | (values == 0)).all(axis=0) & ~is_category
    candidates = np.flatnonzero(binary & ones.any(axis=0) & ~ones[is_case].any(axis=0))
    covered = is_case.copy()
    siblings = []
    for column in candidates[np.argsort(-ones[:, candidates].sum(axis=0), kind="stable")]:
        if not (covered & ones[:, column]).any():
            covered |= ones[:, column]
            siblings.append(int(column))
    return siblings if covered.all() else []
