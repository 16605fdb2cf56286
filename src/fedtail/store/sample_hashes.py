"""Short hashes of a run's training and test samples, by which `evaluate` knows them."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from fedtail import files
from fedtail.data import names
from fedtail.data.dataset import Array, Dataset
from fedtail.store.run_folder import TEST_HASHES, TRAINING_HASHES

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


def write_hashes(folder: Path, hashes: Array, trained: Array, tested: Array) -> None:
    """Replace the folder's two files with the hashes of these rows."""
    for name, rows in ((TRAINING_HASHES, trained), (TEST_HASHES, tested)):
        with files.replacing(folder / name) as stream:
            np.save(stream, np.unique(hashes[rows]))


def count_known(path: Path, dataset: Dataset) -> int:
    """Return how many samples equal one in a file of hashes. It is 0 if the file cannot tell."""
    with suppress(OSError, ValueError, EOFError):
        return int(np.isin(hashes_of(dataset), np.load(path)).sum())
    return 0


def hashes_of(dataset: Dataset) -> Array:
    """Return a hash of each sample that does not depend on the others in its file."""
    if dataset.kind != "table":
        return dataset.sample_hashes
    hashes = np.zeros(len(dataset.inputs), np.uint64)
    if dataset.attachment_hashes is not None:
        hashes ^= dataset.attachment_hashes
    for index, column in enumerate(dataset.columns):
        cells = dataset.inputs[:, index].astype(np.float64)
        if column.categories is None:
            hashes ^= np.nan_to_num(cells + 0.0, nan=np.finfo(float).max).view(np.uint64)
        else:
            hashes ^= names.hashes(column.categories)[cells.astype(np.int64)]
        hashes ^= hashes >> _HALF
        hashes *= _MULTIPLIER
    return hashes
