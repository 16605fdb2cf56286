"""`training_hashes.npy`: short hashes of the training samples, by which `evaluate` knows them."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from fedtail import files
from fedtail.data import names
from fedtail.data.dataset import Array, Dataset
from fedtail.store.run_folder import TRAINING_HASHES

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


def write_training_hashes(folder: Path, dataset: Dataset, rows: Array) -> None:
    """Replace the folder's file with the hashes of these rows."""
    with files.replacing(folder / TRAINING_HASHES) as stream:
        np.save(stream, np.unique(_hashes(dataset)[rows]))


def count_trained_on(folder: Path, dataset: Dataset) -> int:
    """Return how many samples equal a training sample. It is 0 if the folder cannot tell."""
    with suppress(OSError, ValueError, EOFError):
        return int(np.isin(_hashes(dataset), np.load(folder / TRAINING_HASHES)).sum())
    return 0


def _hashes(dataset: Dataset) -> Array:
    """Return a hash of each sample that does not depend on the others in its file."""
    if dataset.kind != "table":
        return dataset.sample_hashes
    hashes = np.zeros(len(dataset.inputs), np.uint64)
    for index, column in enumerate(dataset.columns):
        cells = dataset.inputs[:, index].astype(np.float64)
        if column.categories is None:
            hashes ^= np.nan_to_num(cells + 0.0, nan=np.finfo(float).max).view(np.uint64)
        else:
            hashes ^= names.hashes(column.categories)[cells.astype(np.int64)]
        hashes ^= hashes >> _HALF
        hashes *= _MULTIPLIER
    return hashes
