"""The 8×8 digits that ship with scikit-learn."""

from importlib.metadata import version

import numpy as np

from fedtail.data.cache import cached
from fedtail.data.dataset import TEST, TRAIN, Dataset
from fedtail.seeds import generator

_TRAIN_PER_CLASS = 120


def read_digits() -> Dataset:
    """Return a balanced training set and a fixed test set of the remaining 597 images."""
    return cached([], ["digits", version("scikit-learn")], _read)


def _read() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    labels = digits.target.astype(np.int64)
    sides = np.full(len(labels), TEST, np.int8)
    for digit in range(10):
        rows = generator(0, "digits", digit).permutation(np.flatnonzero(labels == digit))
        sides[rows[:_TRAIN_PER_CLASS]] = TRAIN
    images = digits.images.astype(np.uint8)[..., None]
    return Dataset("image", images, labels, [str(digit) for digit in range(10)], sides)
