"""A site's `min_count`: no class or category of fewer samples is in anything that it sends.

Where rows are grouped by patient, patients are counted. The run says that the site has a minimum,
and not what that hid.

- A class of which the site has fewer is left out, and such a category becomes an empty cell.
- If a class would have too few cases for training or for testing, the site trains on all of them,
  and adds nothing to that class's scores. At a minimum of 5, a site needs about 25 cases to test on
  any, so a rare class may get no score. The site's own `test_data` never goes to training. A
  patient who is moved to training here may still be tested at another site.
- Items that can show single samples, such as histograms, are withheld. The whole run then does
  without them, and so without `direct`'s trees and calibration, the AUROC and thresholds.
- `--folds`, `--subgroup` and several labels are refused.
- It does not cover numbers, yes/no columns or combinations, such as one sample of a class that is
  taken for another class.
"""

from dataclasses import replace

import numpy as np

from fedtail.data.dataset import TEST, TRAIN, UNUSED, VALIDATION, Array, Dataset
from fedtail.data.left_out import Reason, without_rows
from fedtail.data.split.assignment import Split
from fedtail.errors import RefusalError, listing
from fedtail.events import Notice


def with_few_kept_for_training(split: Split, least: int) -> Split:
    """Return the split in which a class is held out only if both sides then have `least` of it.

    Its other samples go back to training with their groups. So a class is lost only if the site
    has fewer than `least` of it in all.
    """
    dataset, sides = split.dataset, split.sides.copy()

    def counts_among(chosen: Array) -> Array:
        return _cases(dataset, dataset.labels, chosen, len(dataset.classes))[dataset.labels]

    is_usable = counts_among(sides != UNUSED) >= least
    while True:
        is_untrained = counts_among(sides == TRAIN) < least
        is_returned = np.zeros(len(sides), bool)
        for side in (VALIDATION, TEST):
            is_too_few = is_untrained | (counts_among(sides == side) < least)
            is_returned |= (sides == side) & is_usable & is_too_few
        if not is_returned.any():
            break
        if dataset.groups is not None:
            is_returned = np.isin(dataset.groups, dataset.groups[is_returned]) & (sides != UNUSED)
        sides[is_returned] = TRAIN
    moved = [dataset.classes[label] for label in np.unique(dataset.labels[sides != split.sides])]
    if not moved:
        return split
    text = (
        f"Under `min_count`, it trains on samples that are too few to hold out: {listing(moved)}."
    )
    return replace(split, sides=sides, remarks=[*split.remarks, Notice(text)])


def without_small_counts(dataset: Dataset, least: int) -> Dataset:
    """Return the samples less the classes and categories that fewer than `least` have.

    A class is judged on each side of the split by itself, and its rows there become unused. A
    category is judged on the training side, and becomes an empty cell. A group counts once.
    """
    assert dataset.sides is not None
    sides = dataset.sides.copy()
    for side in (TRAIN, VALIDATION, TEST):
        is_here = sides == side
        counts = _cases(dataset, dataset.labels, is_here, len(dataset.classes))
        sides[is_here & (counts[dataset.labels] < least)] = UNUSED
    if (sides == UNUSED).all():
        raise RefusalError("none of its classes reaches its `min_count`")

    kept = np.unique(dataset.labels[sides != UNUSED])
    # Nothing reads an unused row's label, so any class will do for it.
    positions = np.zeros(len(dataset.classes), np.int64)
    positions[kept] = np.arange(len(kept))
    classes = [dataset.classes[position] for position in kept]
    dataset = without_rows(dataset, sides == UNUSED, Reason.MINIMUM_COUNT)
    dataset = replace(dataset, labels=positions[dataset.labels], classes=classes)
    return _without_rare_categories(dataset, least)


def _without_rare_categories(dataset: Dataset, least: int) -> Dataset:
    if all(column.categories is None for column in dataset.columns):
        return dataset
    inputs = np.array(dataset.inputs)
    columns = list(dataset.columns)
    for index, column in enumerate(columns):
        if column.categories is None:
            continue
        codes = inputs[:, index].astype(np.int64)
        counts = _cases(dataset, codes, np.asarray(dataset.sides == TRAIN), len(column.categories))
        names = np.where(counts < least, "", np.array(column.categories))
        categories, positions = np.unique(names, return_inverse=True)
        inputs[:, index] = positions[codes]
        columns[index] = replace(column, categories=categories.tolist())
    return replace(dataset, inputs=inputs, columns=columns)


def _cases(dataset: Dataset, codes: Array, chosen: Array, length: int) -> Array:
    """Return how many of the chosen rows have each code, or how many of their groups."""
    codes = codes[chosen]
    if dataset.groups is not None:
        pairs = np.stack([codes, dataset.groups[chosen].astype(np.int64)])
        codes = np.unique(pairs, axis=1)[0]
    return np.bincount(codes, minlength=length)
