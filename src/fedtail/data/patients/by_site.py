"""Finding patients and duplicates at each site separately, under `--folds sites`.

Which rows count as duplicates depends on all the rows that are searched. A search over all sites
would therefore let a held-out site change the model that scores it.
"""

from dataclasses import replace

import numpy as np

from fedtail.config.schema import Data
from fedtail.data.dataset import Array, Dataset
from fedtail.data.patients.grouping import copies_elsewhere, each_alone, keys_elsewhere, with_groups
from fedtail.data.patients.ids import repeats
from fedtail.data.split.assignment import copy_warnings
from fedtail.events import Notice


def groups_by_site(dataset: Dataset, options: Data) -> Array | None:
    """Return each sample's group within its own site, or None if no site has any groups."""
    if dataset.owners is None:
        return None
    groups = np.zeros(len(dataset.labels), np.uint64)
    any_found = False
    for owner in np.unique(dataset.owners):
        rows = np.flatnonzero(dataset.owners == owner)
        at_site = with_groups(_read_alone(dataset, rows), options)
        groups[rows] = each_alone(at_site) if at_site.groups is None else at_site.groups
        any_found |= at_site.groups is not None
    return groups if any_found else None


def repeats_within_a_site(dataset: Dataset, rows: Array) -> bool:
    """Return whether some of these rows share both their group and their site."""
    if dataset.groups is None or dataset.owners is None:
        return False
    groups, owners = dataset.groups[rows], dataset.owners[rows]
    return any(repeats(groups[owners == owner]) for owner in np.unique(owners))


def notices_of_shared(dataset: Dataset, used: Array) -> list[Notice]:
    """Return what becomes of the used samples whose patient or copy is at another site too."""
    assert dataset.owners is not None
    groups, owners = dataset.groups_over_sites, dataset.owners
    if groups is None:
        copies = int(copies_elsewhere(dataset, owners, used).sum())
        return list(map(Notice, copy_warnings(copies, int(used.sum()))))
    shared = int(keys_elsewhere(groups, owners, used).sum())
    if not shared:
        return []
    text = (
        f"{shared:,} samples share a patient or group with another site's samples, or are copies "
        "of those. They are left out of training when that other site is held out."
    )
    return [Notice(text)]


def _read_alone(dataset: Dataset, rows: Array) -> Dataset:
    """Return these samples, with their categories numbered as if there were no other samples."""
    alone = dataset.with_inputs_of(rows)
    columns = list(alone.columns)
    for index, column in enumerate(columns):
        if column.categories is not None:
            used, alone.inputs[:, index] = np.unique(alone.inputs[:, index], return_inverse=True)
            columns[index] = replace(column, categories=[column.categories[int(c)] for c in used])
    return replace(
        alone,
        columns=columns,
        labels=alone.labels[rows],
        sides=None if alone.sides is None else alone.sides[rows],
        owners=None,
        groups=None if alone.groups is None else alone.groups[rows],
        identifiers={name: ids[rows] for name, ids in alone.identifiers.items()},
    )
