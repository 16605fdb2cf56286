"""What in a table of new rows is unlike anything that a model was trained on."""

from collections import Counter

import numpy as np

from fedtail.data import names
from fedtail.data.dataset import Array, Dataset
from fedtail.data.preprocessing import Preprocessing
from fedtail.errors import listing

#: A value is far outside if it passes the training values by this many times their range.
_RANGES_BEYOND = 1.0
#: For a model that holds no ranges, by this many standard deviations from the mean.
_DEVIATIONS = 10.0
_MOSTLY_EMPTY = "mostly empty"


def row_warnings(fitted: Preprocessing, dataset: Dataset) -> tuple[list[str], list[str]]:
    """Return for each row why its prediction is doubtful, or "", and notices that count them."""
    warnings = [""] * len(dataset.inputs)
    if dataset.kind != "table":
        return warnings, []
    far = _far_cells(fitted, dataset.inputs)
    empty = _mostly_empty(fitted, dataset)
    columns = np.array([column.name for column in dataset.columns], object)
    for row in np.flatnonzero(empty | far.any(axis=1)):
        reasons = [_MOSTLY_EMPTY] if empty[row] else []
        if far[row].any():
            reasons.append(f"far outside the training data in {listing(columns[far[row]], 5)}")
        warnings[row] = "; ".join(reasons)

    notices = []
    if far.any():
        by_column = +Counter(dict(zip(columns, far.sum(axis=0).tolist(), strict=True)))
        places = listing((repr(name) for name, _ in by_column.most_common()), 5)
        rows = _share(far.sum(axis=1) > 0)
        notices.append(f"Warning: {rows} far outside the training data, in {places}.")
    if empty.any():
        notices.append(f"Warning: {_share(empty)} {_MOSTLY_EMPTY}.")
    return warnings, notices


def unseen_categories(fitted: Preprocessing, dataset: Dataset) -> list[str]:
    """Return a notice for each column that has categories which the model does not know."""
    if dataset.kind != "table":
        return []
    notices = []
    for index, (trained, column) in enumerate(zip(fitted.columns, dataset.columns, strict=False)):
        known = set(map(names.key, trained.categories or ()))
        categories = column.categories or ()
        new = [code for code, name in enumerate(categories) if names.key(name) not in known]
        rows = np.isin(dataset.inputs[:, index], new).sum() if new else 0
        if rows:
            unknown_ones = listing((repr(categories[code]) for code in new), 5)
            notices.append(
                f"{trained.name!r} has categories that training never saw, or too seldom, in "
                f"{rows:,} of the rows: {unknown_ones}. They count as none of the known ones."
            )
    return notices


def _share(marked: Array) -> str:
    count = int(marked.sum())
    return f"{count:,} of the {len(marked):,} rows {'is' if count == 1 else 'are'}"


def _far_cells(fitted: Preprocessing, values: Array) -> Array:
    """Return which numbers are far outside those of training."""
    far = np.zeros(values.shape, bool)
    for index, column in enumerate(fitted.columns[: values.shape[1]]):
        if column.categories is not None:
            continue
        seen = fitted.seen[index] if fitted.seen else None
        if seen is None:
            low = high = fitted.mean[index]
            margin = _DEVIATIONS * fitted.scale[index]
        else:
            low, high = seen
            margin = _RANGES_BEYOND * max(high - low, fitted.scale[index])
        far[:, index] = (values[:, index] < low - margin) | (values[:, index] > high + margin)
    return far


def _mostly_empty(fitted: Preprocessing, dataset: Dataset) -> Array:
    """Return which rows lack over half of the inputs that training rows usually have."""
    empty = np.isnan(dataset.inputs)
    for index, column in enumerate(dataset.columns):
        if column.categories is not None and "" in column.categories:
            empty[:, index] = dataset.inputs[:, index] == list(column.categories).index("")
    usual = np.setdiff1d(np.arange(empty.shape[1]), fitted.mostly_empty)
    if dataset.texts and not dataset.columns and dataset.images is None:
        return np.asarray(np.all([texts == "" for texts in dataset.texts.values()], axis=0))
    return np.asarray(2 * empty[:, usual].sum(axis=1) > len(usual))
