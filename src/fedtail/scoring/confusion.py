"""Confusion matrices, with the true classes as rows and the predictions as columns.

With one class for each sample the matrix is square. With more than 128 classes, only the cells that
are not zero are stored. With several labels, each label has the three rows unknown, no and yes, and
the two columns no and yes.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array
from torch import Tensor
from typing_extensions import TypedDict

from fedtail.data.dataset import Array
from fedtail.data.targets import UNKNOWN, YES, Target
from fedtail.scoring.scores import OutcomeCounts

#: Up to this many classes, the counts are sent and stored as a full matrix.
_MOST_IN_FULL = 128
_MARKS = 3

#: A SciPy sparse array.
Confusion = Any


class ListedCells(TypedDict):
    """The cells that are not zero."""

    rows: list[int]
    columns: list[int]
    counts: list[int | float]


StoredConfusion = list[list[int | float]] | ListedCells


def confusion_shape(classes: int, multi_label: bool) -> tuple[int, int]:
    """Return the shape of the counts for so many classes or labels."""
    return (_MARKS * classes, 2) if multi_label else (classes, classes)


def confusion_of(labels: Array, answers: Array, target: Target) -> Confusion:
    """Return the counts of these samples."""
    shape = confusion_shape(len(target), target.multi_label)
    if target.multi_label:
        labels = (_MARKS * np.arange(len(target)) + (labels - UNKNOWN)).ravel()
        answers = (answers == YES).ravel().astype(np.int64)
    counts = coo_array((np.ones(len(labels), np.int64), (labels, answers)), shape)
    counts.sum_duplicates()
    return counts


def summed(parts: Sequence[Confusion]) -> Confusion:
    """Return the counts of all the parts' samples."""
    return reduce(operator.add, parts).tocoo()


def to_tensor(counts: Confusion) -> Tensor:
    """Return the counts as a client sends them."""
    if counts.shape[1] <= _MOST_IN_FULL:
        return torch.from_numpy(counts.toarray())
    places = torch.from_numpy(np.stack([counts.row, counts.col])).long()
    values = torch.from_numpy(counts.data)
    return torch.sparse_coo_tensor(places, values, counts.shape, check_invariants=False)


def from_tensor(tensor: Tensor) -> Confusion:
    """Return the counts in what `to_tensor` gives, or in a sum of those."""
    sparse = tensor.to_sparse().coalesce()
    return coo_array((sparse.values().numpy(), tuple(sparse.indices().numpy())), tensor.shape)


def to_stored(counts: Confusion) -> StoredConfusion:
    """Return the counts as plain values."""
    if counts.shape[1] <= _MOST_IN_FULL:
        matrix: list[list[int | float]] = counts.toarray().tolist()
        return matrix
    rows, columns = counts.row.tolist(), counts.col.tolist()
    return {"rows": rows, "columns": columns, "counts": counts.data.tolist()}


def from_stored(stored: StoredConfusion, classes: int) -> Confusion:
    """Return the counts that `to_stored` was given."""
    if isinstance(stored, list):
        return coo_array(np.array(stored))
    return coo_array((stored["counts"], (stored["rows"], stored["columns"])), (classes, classes))


def outcome_counts(counts: Confusion) -> OutcomeCounts:
    """Return each class's samples, answers and hits."""
    values = counts.astype(float)
    if counts.shape[0] == counts.shape[1]:
        return OutcomeCounts(values.sum(axis=1), values.sum(axis=0), values.diagonal())
    unknown, others, cases = values.toarray().reshape(-1, _MARKS, 2).transpose(1, 2, 0)
    support, answered = cases.sum(axis=0), others[YES] + cases[YES]
    return OutcomeCounts(support, answered, cases[YES], others.sum(axis=0), unknown.sum(axis=0))
