"""Finding the column that says which patient a row is from.

Without `--group-column`, the patient id is the first of these that the table has. Among equal
candidates, the column with the fewest distinct values is chosen.

- A column that is named as a patient id, such as `patient_id`, `Subject No` or `MRN`. If its values
  never repeat, each row is taken to be a different patient.
- A column that is named for a person, such as `patient_name`, and whose values repeat. A plain
  `name` or `subject` also needs more than 20 values, or rows of one value that agree on a trait
  such as age.
- A column that is named as another id, such as `id` or `encounter_id`, and whose values repeat. It
  needs more than 20 values, with at most 20 rows each on average.
- Any other text column with such values, if the rows of one value also agree on a trait.

A column that is named for a clinic, a doctor, a drug or the like is never chosen. A column of
numbers under any other name is taken for a measurement. A row with no id, or with a placeholder
such as `unknown`, counts as a patient of its own.

Sites or files may each number their patients from 1. Equal ids there are taken for different
patients if their rows are no more alike than random pairs of rows.
"""

import re
from collections.abc import Iterator

import numpy as np

from fedtail.data import names
from fedtail.data.dataset import NOBODY, TEST, Array, Dataset
from fedtail.data.patients.headers import names_a_person, names_patient_id
from fedtail.data.read.tables.columns import FEW_VALUES, is_named_as_identifier

#: The hash that stands for an empty cell.
NO_ID = np.uint64(0)
#: A column that is not named for patients holds their ids only if each has up to this many rows
#: on average. A clinic or a doctor has more.
FEW_ROWS = 20

#: What people type where they have no id. It counts as empty if far more rows have it than usual.
_PLACEHOLDERS = names.id_hashes(
    ["0", "-1", "-9", "-99", "-999", "unknown", "missing", "anonymous", "x"]
    + ["9" * digits for digits in range(2, 11)]
)
_PLACEHOLDER_FACTOR = 5
_FEWEST_PEOPLE = 5
_NAME_OR_CONTACT = re.compile(r".*(\w\W+\w|\d{3}).*")
#: The agreement beyond chance at which a value counts as fixed for each patient.
_FIXED = 0.9
#: The standard errors by which rows must agree, before an id is trusted between files.
_BEYOND_CHANCE = 4
_MOST_PAIRS, _MOST_COLUMNS = 5000, 500


def patient_ids(dataset: Dataset) -> tuple[str, Array] | None:
    """Return the column that best tells patients apart, with each row's id, if there is one.

    A column that is named as a patient's id is believed, even if no id repeats. Otherwise the
    choice is among those that repeat: a person's name, then any other id, then other text that
    behaves as a name does. Among equals, the one with the fewest values wins, since a patient has
    several visits.
    """
    choices = []
    for name, written in dataset.identifiers.items():
        ids = _without_placeholders(written)
        rank = _rank(name, ids, dataset)
        if rank is None:
            continue
        ids = _within_own_numbering(name, ids, dataset)
        is_filled = (ids != NO_ID).mean() >= 0.5
        if repeats(ids) or (rank == 0 and is_filled):
            choices.append((not is_filled, rank, not repeats(ids), count(ids), name, ids))
    if not choices:
        return None
    *_, name, ids = min(choices, key=lambda choice: choice[:-1])
    return name, ids


def count(ids: Array) -> int:
    """Return how many different ids there are."""
    return len(np.unique(ids[ids != NO_ID]))


def repeats(ids: Array) -> bool:
    """Return whether some id is in several rows."""
    return count(ids) < int((ids != NO_ID).sum())


def has_few_rows_each(ids: Array) -> bool:
    """Return whether there are many ids with a few rows each, as patients have."""
    return count(ids) > FEW_VALUES and (ids != NO_ID).sum() <= FEW_ROWS * count(ids)


def _rank(name: str, ids: Array, dataset: Dataset) -> int | None:
    """Return how surely a column tells patients apart, from 0 for most surely; or None."""
    if names_patient_id(name):
        return 0 if count(ids) > 1 else None
    if names_a_person(name, has_many_values=count(ids) > FEW_VALUES):
        return 1 if count(ids) > 1 else None
    if names_a_person(name, has_many_values=True):
        # With few values, `subject` or `name` may be an ordinary category.
        is_person = count(ids) >= _FEWEST_PEOPLE and _behaves_as_a_name(name, ids, dataset)
        return 1 if is_person else None
    if not has_few_rows_each(ids):
        return None
    if is_named_as_identifier(name):
        return 2
    return 3 if _behaves_as_a_name(name, ids, dataset) else None


def _without_placeholders(ids: Array) -> Array:
    values, rows = np.unique(ids[ids != NO_ID], return_counts=True)
    if not len(values):
        return ids
    is_placeholder = np.isin(values, _PLACEHOLDERS) & (rows > _PLACEHOLDER_FACTOR * np.median(rows))
    return np.where(np.isin(ids, values[is_placeholder]), NO_ID, ids)


def _behaves_as_a_name(name: str, ids: Array, dataset: Dataset) -> bool:
    """Return whether the rows that share a text share a trait too, as one person's do.

    A number of many values, such as an age, is enough. For text that is written as names,
    addresses and ids are, so is the label or a column such as sex.
    """
    first, second = _pairs(ids, np.arange(len(ids)))
    if len(first) < FEW_VALUES / 2:
        return False
    listed = next((column.categories for column in dataset.columns if column.name == name), None)
    looks_personal = not listed or np.mean([bool(_NAME_OR_CONTACT.match(t)) for t in listed]) > 0.5
    for values, is_number in _traits(dataset, name):
        distinct = len(np.unique(values))
        is_telling = is_number and distinct > FEW_VALUES / 2
        if (is_telling or looks_personal) and _agreement(values, first, second) >= _FIXED:
            return True
    return False


def _within_own_numbering(name: str, ids: Array, dataset: Dataset) -> Array:
    """Return the ids, made different between sites or files that each number their own rows.

    A patient's id in the test data is always believed.
    """
    if dataset.sides is not None and not names_a_person(name, has_many_values=True):
        ids = _apart_by_part(name, ids, dataset, (dataset.sides == TEST).astype(np.int64), "side")
    if dataset.owners is not None and (dataset.owners != NOBODY).all():
        ids = _apart_by_part(name, ids, dataset, dataset.owners, "site")
    return ids


def _apart_by_part(name: str, ids: Array, dataset: Dataset, parts: Array, kind: str) -> Array:
    """Return the ids, made different in each part if the parts share them only by coincidence.

    That shows in nearly all of the smaller parts' ids being in another part too, in rows that are
    no more alike than strangers' are.
    """
    rows = np.flatnonzero(ids != NO_ID)
    if not (len(rows) and np.ptp(parts)):
        return ids
    in_part = np.stack([ids[rows], parts[rows].astype(np.uint64)])
    rows = rows[np.unique(in_part, axis=1, return_index=True)[1]]
    could_be_shared = len(rows) - np.bincount(parts[rows]).max()
    shared = len(rows) - count(ids)
    if not shared or shared < 0.8 * could_be_shared:
        return ids
    first, second = _pairs(ids, rows)
    for values, is_number in _traits(dataset, name):
        if is_number and len(np.unique(values)) > 2:
            values = values > np.median(values)
        agreement = _agreement(values, first, second)
        if agreement >= _FIXED or agreement * np.sqrt(len(first)) > _BEYOND_CHANCE:
            return ids
    part_hashes = names.hashes(f"{kind} {part}" for part in range(parts.max() + 1))
    return np.where(ids == NO_ID, NO_ID, ids ^ part_hashes[parts])


def _pairs(ids: Array, rows: Array) -> tuple[Array, Array]:
    """Return pairs of these rows that share an id, as the first and the second of each pair."""
    ordered = rows[np.argsort(ids[rows], kind="stable")]
    ordered = ordered[ids[ordered] != NO_ID]
    starts = np.flatnonzero(ids[ordered[1:]] == ids[ordered[:-1]])[:_MOST_PAIRS]
    return ordered[starts], ordered[starts + 1]


def _traits(dataset: Dataset, other_than: str) -> Iterator[tuple[Array, bool]]:
    """Yield the label and each column of a table, with whether it holds numbers."""
    yield dataset.target.strata(dataset.labels), False
    for index, column in enumerate(dataset.columns[:_MOST_COLUMNS]):
        if column.name != other_than:
            yield np.nan_to_num(dataset.inputs[:, index]), column.categories is None


def _agreement(values: Array, first: Array, second: Array) -> float:
    """Return Cohen's kappa of some pairs of rows: 1 if all agree, and 0 if as many as by chance.

    It is 0 too where chance alone would leave only a few pairs in disagreement.
    """
    _, counts = np.unique(values[np.concatenate([first, second])], return_counts=True)
    chance = float(np.square(counts / counts.sum()).sum())
    if (1 - chance) * len(first) < 5:
        return 0.0
    return float(((values[first] == values[second]).mean() - chance) / (1 - chance))
