"""Warnings about new samples that are unlike the training data.

`predict` counts such samples in a notice, and gives each one's reason in the column `warning`.
Python raises a `FedtailWarning`.

- Far outside: a value lies beyond the training values by more than their whole range. For images,
  and for a model that was scaled without histograms, the limit is ten standard deviations from the
  mean. Under a frozen backbone, pixel values outside 0 to 1 are marked instead.
- Mostly empty: the row lacks more than half of the inputs that most training rows have.
- Flat: a signal or an image is constant, or varies by less than 1% of the training data's standard
  deviation.

A category that training never saw gets a notice, and sets none of its column's inputs.
"""

import math
from collections import Counter

import numpy as np

from fedtail.data import names
from fedtail.data.dataset import Array, Dataset
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.screening.channels import checked_columns
from fedtail.data.screening.empty_samples import are_blank, are_constant, chunks_of
from fedtail.errors import listing
from fedtail.events import Notice

#: A value is far outside if it passes the training values by this many times their range.
_RANGES_BEYOND = 1.0
#: For a model that holds no ranges, by this many standard deviations from the mean.
_DEVIATIONS = 10.0
#: A sample is nearly flat if no channel deviates by this share of what it did in training.
_FLAT_SHARE = 0.01
_MOSTLY_EMPTY = "mostly empty"
_AS_NO_CATEGORY = "The model treats them as none of its known categories."


def row_warnings(fitted: Preprocessing, dataset: Dataset) -> tuple[list[str], list[str]]:
    """Return for each row why its prediction is doubtful, or "", and notices that count them."""
    if dataset.kind == "table":
        far = _far_cells(fitted, dataset.inputs)
        doubts = _doubtful_rows(fitted, dataset)
    else:
        far, doubts = _doubtful_samples(fitted, dataset)
    columns = np.array([column.name for column in checked_columns(dataset.form)], object)
    warnings = [""] * len(dataset.inputs)
    for row in np.flatnonzero(np.any([far.any(axis=1), *doubts.values()], axis=0)):
        reasons = [reason for reason, marked in doubts.items() if marked[row]]
        if far[row].any():
            reasons.append(f"far outside the training data in {listing(columns[far[row]], 5)}")
        warnings[row] = "; ".join(reasons)

    notices = []
    if far.any():
        by_column = +Counter(dict(zip(columns, far.sum(axis=0).tolist(), strict=True)))
        places = listing((repr(name) for name, _ in by_column.most_common()), 5)
        rows = _share(far.sum(axis=1) > 0, dataset)
        notices.append(f"Warning: {rows} far outside the training data, in {places}.")
    for reason, marked in doubts.items():
        if marked.any():
            notices.append(f"Warning: {_share(marked, dataset)} {reason}.")
    return warnings, notices


def unseen_categories(fitted: Preprocessing, dataset: Dataset) -> list[Notice]:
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
            found = (
                f"{trained.name!r} has categories that training never saw, or saw too seldom, in "
                f"{rows:,} of the rows"
            )
            with_cells = f"{found}: {unknown_ones}. {_AS_NO_CATEGORY}"
            notices.append(Notice(f"{found}. {_AS_NO_CATEGORY}", with_cells=with_cells))
    return notices


def _share(marked: Array, dataset: Dataset) -> str:
    count = int(marked.sum())
    samples = "rows" if dataset.kind == "table" else f"{dataset.kind}s"
    return f"{count:,} of the {len(marked):,} {samples} {'is' if count == 1 else 'are'}"


def _doubtful_rows(fitted: Preprocessing, table: Dataset) -> dict[str, Array]:
    """Return which rows lack inputs that training rows usually have, by what they lack."""
    doubts = {_MOSTLY_EMPTY: _mostly_empty(fitted, table)}
    usually_empty = {fitted.columns[index].name for index in fitted.mostly_empty}
    for name, texts in table.texts.items():
        if name not in usually_empty:
            doubts[f"without text in {name!r}"] = are_blank(texts) & ~doubts[_MOSTLY_EMPTY]
    if table.images is not None:
        doubts["given with a blank image"] = are_constant("image", table.images)
    return doubts


def _doubtful_samples(fitted: Preprocessing, dataset: Dataset) -> tuple[Array, dict[str, Array]]:
    """Return which channels of each signal or image are far outside, and other doubts by reason."""
    is_constant = are_constant(dataset.kind, dataset.inputs)
    constant = "constant" if dataset.kind == "signal" else "blank"
    if fitted.kind == "table":  # The scaling is that of a frozen backbone's features.
        return _outside_0_to_1(dataset.inputs), {constant: is_constant}
    far, is_flat, is_empty = zip(
        *(_compared_with_training(fitted, chunk) for chunk in chunks_of(dataset.inputs)),
        strict=True,
    )
    doubts = {_MOSTLY_EMPTY: np.concatenate(is_empty)}
    doubts[constant] = is_constant & ~doubts[_MOSTLY_EMPTY]
    doubts["far flatter than the training data"] = np.concatenate(is_flat) & ~is_constant
    return np.concatenate(far), doubts


def _compared_with_training(fitted: Preprocessing, samples: Array) -> tuple[Array, Array, Array]:
    """Return each sample's far channels, whether it is nearly flat, and whether mostly gaps."""
    if fitted.kind == "image":
        samples = np.moveaxis(samples, -1, 1)
    values = samples.reshape(*samples.shape[:2], math.prod(samples.shape[2:])).astype(np.float64)
    known = ~np.isnan(values)
    counts = known.sum(axis=2).clip(1)
    means = values.sum(axis=2, where=known) / counts
    variances = np.square(values - means[..., None]).sum(axis=2, where=known) / counts
    is_flat = (np.sqrt(variances) < _FLAT_SHARE * np.array(fitted.scale)).all(axis=1)
    if fitted.seen:
        far = _far_cells(fitted, np.fmin.reduce(values, axis=2))
        far |= _far_cells(fitted, np.fmax.reduce(values, axis=2))
    else:
        # Single peaks may pass any number of standard deviations, so the whole channel is judged.
        distances = np.sqrt(variances + np.square(means - fitted.mean))
        far = known.any(axis=2) & (distances > _DEVIATIONS * np.array(fitted.scale))
    return far, is_flat, known.mean(axis=(1, 2)) < 0.5


def _outside_0_to_1(images: Array) -> Array:
    """Return which channels of images of floats leave the range that a backbone takes."""
    if images.dtype == np.uint8:
        return np.zeros((len(images), images.shape[-1]), bool)
    return np.asarray((images.min(axis=(1, 2)) < 0) | (images.max(axis=(1, 2)) > 1))


def _far_cells(fitted: Preprocessing, values: Array) -> Array:
    """Return which numbers are far outside those of training."""
    far = np.zeros(values.shape, bool)
    for index, column in enumerate(checked_columns(fitted.form)[: values.shape[1]]):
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
    for index, low, high in fitted.stand_ins:
        far[:, index] &= (values[:, index] < low) | (values[:, index] > high)
    return far


def _mostly_empty(fitted: Preprocessing, dataset: Dataset) -> Array:
    """Return which rows lack over half of the inputs that training rows usually have."""
    empty = np.isnan(dataset.inputs)
    for index, column in enumerate(dataset.columns):
        if column.categories is not None and "" in column.categories:
            empty[:, index] = dataset.inputs[:, index] == list(column.categories).index("")
    usual = np.setdiff1d(np.arange(empty.shape[1]), fitted.mostly_empty)
    if dataset.texts and not dataset.columns and dataset.images is None:
        return np.asarray(np.all([are_blank(texts) for texts in dataset.texts.values()], axis=0))
    return np.asarray(2 * empty[:, usual].sum(axis=1) > len(usual))
