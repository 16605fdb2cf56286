"""Finding duplicate records.

Equal images, equal signals and equal texts of 30 characters or more are duplicates. Equal rows of a
table can arise by chance, above all with a few yes-or-no columns. They count as duplicates only if
there are far more of them than chance would give. To test that, the rows are ordered from the least
likely on, and the number that repeat is compared with the number expected.

A value that more than a tenth of the samples share is taken for a default value, and not for a
duplicated record.
"""

import numpy as np

from fedtail.data import names
from fedtail.data.dataset import Array, Dataset, hash_arrays
from fedtail.data.patients.ids import NO_ID
from fedtail.data.read.tables.columns import FEW_VALUES
from fedtail.seeds import generator

#: A block of equal samples with a larger share of the data is a default value or a blank, and not
#: one record. Small blocks count as copies in however small a data set.
_LARGEST_SHARE, _SMALL_BLOCK = 0.1, 5
#: A shorter text may be a stock phrase, so it counts as one more column of the table.
_LONG_TEXT = 30
#: Columns depend on one another in ways that the estimate misses, so chance gets this much room.
_ROOM_FOR_CHANCE = 3
_SIGNIFICANCE = 1e-3
#: The estimate is made for so many orders of the columns, and the largest counts.
_ORDERS = 3
#: Yes-or-no columns are often dummies of one variable, or signs of one illness, so only this much
#: of their information counts.
_WEIGHT_OF_TWO_VALUES = 0.7


def copy_keys(dataset: Dataset) -> list[Array]:
    """Return a key for each sample and each way of being a copy. It is `NO_ID` for no copy."""
    if dataset.kind != "table":
        keys = [dataset.sample_hashes]
    else:
        keys = [_unlikely_rows(dataset), *map(_long_texts, dataset.texts.values())]
    if dataset.images is not None:
        keys.append(names.hashes(hash_arrays(None, image) for image in dataset.images))
    repeated = map(_where_repeated, keys)
    return [key for key in repeated if key.any()]


def _where_repeated(keys: Array) -> Array:
    """Return the keys that several samples share, but not a large part of them all."""
    _, positions, counts = np.unique(keys, return_inverse=True, return_counts=True)
    largest = max(_SMALL_BLOCK, _LARGEST_SHARE * len(keys))
    are_copies = (counts > 1) & (counts <= largest)
    return np.where(are_copies[positions], keys, NO_ID)


def _long_texts(texts: Array) -> Array:
    """Return a hash of each long text, unless the column only chooses among a few."""
    keys = np.full(len(texts), NO_ID)
    is_long = np.array([len(text) >= _LONG_TEXT for text in texts], bool)
    if len(set(texts[is_long])) > FEW_VALUES:
        keys[is_long] = names.hashes(texts[is_long], exact=True)
    return keys


def _unlikely_rows(dataset: Dataset) -> Array:
    """Return the hashes of the rows whose twins, if they have any, are not from chance."""
    hashes = dataset.sample_hashes
    _, distinct, positions, counts = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if len(distinct) == len(hashes):
        return hashes
    columns = [dataset.inputs[distinct, index] for index in range(dataset.inputs.shape[1])]
    columns += [names.hashes(texts[distinct], exact=True) for texts in dataset.texts.values()]
    codes = [np.unique(column, return_inverse=True)[1].astype(np.int32) for column in columns]
    twins = _twins_by_chance(codes, len(distinct))

    order = np.argsort(twins, kind="stable")
    seen = np.cumsum(counts[order] > 1)
    expected = _ROOM_FOR_CHANCE * np.cumsum(twins[order]) + np.finfo(float).tiny
    # Chernoff's bound on the chance of a Poisson count this high, as its negative logarithm.
    surprise = seen * (np.log(np.maximum(seen, expected)) - np.log(expected) - 1) + expected
    beyond_chance = np.flatnonzero((seen > expected) & (surprise > -np.log(_SIGNIFICANCE)))
    if not len(beyond_chance):
        return np.full(len(hashes), NO_ID)
    is_unlikely = twins <= twins[order[beyond_chance[-1]]]
    return np.where(is_unlikely[positions], hashes, NO_ID)


def _twins_by_chance(codes: list[Array], rows: int) -> Array:
    """Return how many equal rows chance would give each distinct row, up to 1.

    That is the number of other rows that match it in the first columns, times the share of rows
    with its value in each of the rest. The cut between the two is wherever it gives the most, so
    that columns which go together are not taken for independent.
    """
    log_shares = [_log_shares(column) for column in codes]
    in_all_columns = np.zeros(rows)
    for column, shares in zip(codes, log_shares, strict=True):
        in_all_columns += shares[column]
    most = np.log(rows) + in_all_columns
    for attempt in range(_ORDERS):
        matched = np.arange(rows)
        prefixes = np.zeros(rows, np.int64)
        in_the_rest = in_all_columns
        for index in generator(0, "copies", attempt).permutation(len(codes)):
            values = codes[index][matched]
            _, prefixes, sizes = np.unique(
                prefixes * rows + values, return_inverse=True, return_counts=True
            )
            others = sizes[prefixes] - 1
            in_the_rest = (in_the_rest - log_shares[index][values])[others > 0]
            matched, prefixes, others = (each[others > 0] for each in (matched, prefixes, others))
            if not len(matched):
                break
            most[matched] = np.maximum(most[matched], np.log(others) + in_the_rest)
    twins: Array = np.exp(np.minimum(most, 0))
    return twins


def _log_shares(codes: Array) -> Array:
    """Return the logarithm of each value's share of a column."""
    log_shares: Array = np.log(np.bincount(codes) / len(codes))
    return log_shares * _WEIGHT_OF_TWO_VALUES if len(log_shares) == 2 else log_shares
