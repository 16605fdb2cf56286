"""The groups that a split keeps whole: each patient's samples, and the duplicates of one record.

A group is never divided by the test split, the validation split, the folds or the inner folds of
`direct`. The summary's `data.group_column` records the id column. `evaluate` uses that column if
the new data has it, and `predict` never needs it.

Training samples that duplicate a sample of a given test set are left out. Published benchmarks keep
them, with a warning, so that results stay comparable. Those are the data sets from Hugging Face,
the CIFAR, IDX and PTB-XL files, and any `.npz` file with `mnist` in its name.

Under `--epsilon`, no row may affect how other rows are split. A patient id is then recognised only
by its column's name, and duplicates are not looked for.
"""

import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.data.dataset import TEST, Array, Dataset
from fedtail.data.patients import ids as patient
from fedtail.data.patients.copies import copy_keys
from fedtail.data.patients.headers import names_patient_id, names_what_patients_share
from fedtail.data.patients.ids import NO_ID
from fedtail.data.read.tables.columns import FEW_VALUES
from fedtail.events import Notice

_TO_SAY_NO = "If every sample is independent, add --group-column none."
#: Any odd number spreads small whole numbers over all the bits of a hash.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


def with_groups(dataset: Dataset, options: Data, known: str | None = None) -> Dataset:
    """Return the data set with its patients and groups, and notices of those that were found.

    The groups are those that the options name, or else the patients. Copies join either. Data for
    a trained model goes by the column that is `known` from its run, if it has that.
    """
    column, ids = options.group_column, dataset.groups
    if ids is not None and _are_patients(column, ids):
        found_column, patients = column, dataset.groups
    else:
        found_column, patients = _found_ids(dataset, known)
    dataset = replace(dataset, patients=patients, identifiers={})
    if ids is None and options.declines_groups:
        return dataset

    notices = []
    if ids is None and patients is not None and patient.repeats(patients):
        column, ids = found_column, patients
        notices.append(_notice_of_patients(column, ids))
    groups = None if ids is None else _joined(dataset, ids, [])
    copies = _copies_to_join(dataset, options)
    if copies:
        with_copies = _joined(dataset, ids, copies)
        if groups is None or (with_copies != groups).any():
            notices.append(_notice_of_copies(copies, is_alone=ids is None))
        groups = with_copies
    if copies and patients is None:
        dataset = replace(dataset, patients=_joined(dataset, None, copies))
    return replace(
        dataset, groups=groups, group_column=column, notices=[*dataset.notices, *notices]
    )


def with_patients_as_units(dataset: Dataset, options: Data) -> Dataset:
    """Return samples under a declared schema, to be held out by any patient id that they have.

    Only the column's name decides, so that no row can change how the others are split.
    """
    column = min(filter(names_patient_id, dataset.identifiers), default=None)
    if column is None or dataset.units is None or options.group_column is not None:
        return dataset
    ids = dataset.identifiers[column]
    text = (
        f"Rows that share a {column!r} stay on one side of the split. Differential privacy "
        "protects each row separately. To protect all of a patient's rows together, add "
        f"--group-column {shlex.quote(column)}."
    )
    units = np.where(ids == NO_ID, dataset.units, ids)
    return replace(dataset, units=units, notices=[*dataset.notices, Notice(text)])


def each_alone(dataset: Dataset) -> Array:
    """Return a different group for every sample, which goes by its content and not its place."""
    hashes = dataset.sample_hashes
    order = np.argsort(hashes, kind="stable")
    among_equals = np.empty(len(hashes), np.uint64)
    among_equals[order] = np.arange(len(hashes)) - np.searchsorted(hashes[order], hashes[order])
    groups: Array = hashes + among_equals * _SPREAD
    return groups


def copies_elsewhere(dataset: Dataset, places: Array, used: Array) -> Array:
    """Return which of the used samples have a used copy in another place: a side, or a fold."""
    is_apart = np.zeros(len(places), bool)
    for keys in copy_keys(dataset):
        is_apart |= keys_elsewhere(keys, places, used)
    return is_apart


def keys_elsewhere(keys: Array, places: Array, used: Array) -> Array:
    """Return which of the used samples share their key with a used one in another place."""
    rows = np.flatnonzero(used & (keys != NO_ID))
    _, first, positions = np.unique(keys[rows], return_index=True, return_inverse=True)
    differs = places[rows] != places[rows[first]][positions]
    is_apart = np.zeros(len(places), bool)
    is_apart[rows] = np.isin(positions, positions[differs])
    return is_apart


def _found_ids(dataset: Dataset, known: str | None) -> tuple[str | None, Array | None]:
    """Return the column of patients' ids and each row's id, or neither."""
    column = names.Finder(dataset.identifiers)(known) if known else None
    if column is not None:
        return column, dataset.identifiers[column]
    return patient.patient_ids(dataset) or (None, None)


def _are_patients(column: str | None, groups: Array) -> bool:
    """Return whether the groups that the user named are patients, and not clinics or years."""
    if column is None or names_patient_id(column):
        return True
    if names_what_patients_share(column):
        return False
    count = patient.count(groups)
    return count > FEW_VALUES or len(groups) <= patient.FEW_ROWS * count


def _copies_to_join(dataset: Dataset, options: Data) -> list[Array]:
    """Return the keys of the copies that must stay together.

    A copy of a test sample joins its group, and so leaves training. Only a published benchmark's
    own test set takes no copies out of training, so that results stay comparable with others'.
    """
    sides = dataset.sides
    is_published_split = dataset.is_benchmark and options.test_source is None and not options.folds
    if not is_published_split or sides is None or not (sides == TEST).any():
        return copy_keys(dataset)
    if dataset.kind != "table":
        return []
    by_side = sides.astype(np.uint64) * _SPREAD
    within_sides = (np.where(key == NO_ID, NO_ID, key ^ by_side) for key in copy_keys(dataset))
    return list(filter(patient.repeats, within_sides))


def _joined(dataset: Dataset, ids: Array | None, copies: Sequence[Array]) -> Array:
    """Return each sample's group. Samples that share an id or a copy's key are in one."""
    if ids is None:
        groups, links = each_alone(dataset), list(copies)
    else:
        groups = ids.copy() if ids.all() else np.where(ids == NO_ID, each_alone(dataset), ids)
        links = [*copies, ids] if copies else []
    # Each group takes the smallest hash that it is linked to, until none changes.
    while True:
        before = groups.copy()
        for keys in links:
            rows = np.flatnonzero(keys != NO_ID)
            distinct, positions = np.unique(keys[rows], return_inverse=True)
            smallest = np.full(len(distinct), np.iinfo(np.uint64).max, np.uint64)
            np.minimum.at(smallest, positions, groups[rows])
            groups[rows] = smallest[positions]
        if (groups == before).all():
            return groups


def _notice_of_patients(column: str | None, ids: Array) -> Notice:
    lacking = int((ids == NO_ID).sum())
    text = (
        f"{column!r} is taken as the patient: {len(ids) - lacking:,} rows are from "
        f"{patient.count(ids):,} patients, and each patient's rows stay on one side of the split."
    )
    if lacking:
        text += f" Rows with no id, of which there are {lacking:,}, each count as a patient."
    return Notice(f"{text} {_TO_SAY_NO}")


def _notice_of_copies(copies: Sequence[Array], is_alone: bool) -> Notice:
    samples = int(np.any(copies, axis=0).sum())
    text = (
        f"{samples:,} samples have an exact copy that chance does not explain. Copies stay on one "
        "side of the split."
    )
    return Notice(f"{text} {_TO_SAY_NO}" if is_alone else text)
