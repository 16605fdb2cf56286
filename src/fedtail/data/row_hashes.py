"""A hash of each sample as it was read, for random choices that must not depend on its site.

The hashes have no key, so they never leave the process that holds the samples.
"""

import hashlib

import numpy as np

from fedtail.data import names
from fedtail.data.dataset import Array, Dataset


def table_hashes(table: Dataset) -> Array:
    """Return a hash of each row's cells, texts and image. A category counts by its name.

    Features count by what they come from, so that every processor arrives at the same hashes.
    """
    if table.hashes_as_read is not None:
        return table.hashes_as_read
    hashes = np.zeros(len(table.labels), np.uint64)
    for index, column in enumerate(table.columns):
        cells = table.inputs[:, index]
        if column.categories is not None:
            bits = names.hashes(column.categories)[cells.astype(np.int64)]
        else:
            bits = _bits_of(cells)
        hashes = _scrambled(hashes + bits + np.uint64(1))
    if table.attachment_hashes is not None:
        hashes = _scrambled(hashes + table.attachment_hashes)
    return hashes


def array_hashes(inputs: Array, rows: Array) -> Array:
    """Return a hash of each of these images or signals."""
    digests = (hashlib.sha256(_bits_of(inputs[row]).tobytes()).digest()[:8] for row in rows)
    return np.frombuffer(b"".join(digests), "<u8").copy()


def _bits_of(values: Array) -> Array:
    """Return the bits of numbers in single precision, with one pattern for 0 and one for NaN."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32) + np.float32(0)
    return np.where(np.isnan(single), np.float32(np.nan), single).view(np.uint32)


def _scrambled(values: Array) -> Array:
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        values = (values ^ (values >> np.uint64(32))) * np.uint64(multiplier)
    return values
