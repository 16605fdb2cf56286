"""Text that too few patients have. It is named in no shared file, and does not leave a site.

The limit is five patients, also under `--group-column none`. Rows are counted only where nothing
tells whose a row is.

- A column of names, addresses or contacts is left out. So is a column of other text that is about
  one-to-one with patients, or in which every value is rare.
- A rare category sets no input. A site names a category if five of its own training patients have
  it, and all sites then use it. Data with no sites of its own is judged before its rows are dealt
  to clients, also in a rehearsal.
- The rare values of a `--subgroup` column are scored together, as `(rare)`.
- A notice quotes a cell only in the terminal of whoever holds the data. Stored notices give counts
  and column names.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedtail.config.declared import DeclaredColumn, DeclaredSchema
from fedtail.config.options import separated
from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.data.dataset import Array, Column, Dataset
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.patients.ids import NO_ID
from fedtail.data.read.tables.columns import FEW_VALUES
from fedtail.data.subgroups import RARE, Subgrouping, ValueCounts, holds_codes, subgroupings
from fedtail.errors import listing
from fedtail.events import Notice


def patients_with(dataset: Dataset, rows: Array, codes: Array, length: int) -> Array:
    """Return how many patients have each code, given the codes of these rows.

    Rows with no id may be one patient's, so they count as few patients as could have them.
    """
    if dataset.patients is None or not len(rows):
        return np.bincount(codes, minlength=length)
    ids = dataset.patients[rows]
    is_known = ids != NO_ID
    distinct, positions, visits = np.unique(ids[is_known], return_inverse=True, return_counts=True)
    pairs = np.unique(codes[is_known] * len(distinct) + positions)
    known = np.bincount(pairs // max(len(distinct), 1), minlength=length)
    unknown = np.bincount(codes[~is_known], minlength=length) // visits.max(initial=1)
    counts: Array = known + unknown
    return counts


def patients_by_class(dataset: Dataset, rows: Array) -> Array:
    """Return how many of the patients in these rows are cases of each class."""
    cases, labels = dataset.target.cases_in(dataset.labels[rows])
    counts = patients_with(dataset, rows[cases], labels, len(dataset.classes))
    return np.maximum(counts, np.bincount(labels, minlength=len(counts)) > 0)


def nameable_categories(dataset: Dataset, rows: Array) -> list[list[str]]:
    """Return each column's empty category, and those that enough patients have in these rows."""
    nameable = []
    for index, column in enumerate(dataset.columns):
        counts = _patients_by_category(dataset, rows, index).items()
        common = [name for name, count in counts if name and count >= FEWEST_PATIENTS]
        nameable.append([] if column.categories is None else ["", *common])
    return nameable


def identifying_columns(dataset: Dataset, options: Data) -> list[str]:
    """Return the patient's own column, and those whose text is one-to-one with it, or all rare."""
    find = names.Finder(column.name for column in dataset.columns)
    asked_for = set(map(find, separated([*options.keep, *options.categorical], find)))
    rows = np.arange(len(dataset.labels))
    found = []
    for index, column in enumerate(dataset.columns):
        if column.name == dataset.group_column and column.name not in asked_for:
            found.append(column.name)
            continue
        if column.unit is not None:
            # The model would hold the words behind the number, as in the address "3 Mill Lane".
            is_filled = (~np.isnan(dataset.inputs[:, index])).astype(np.int64)
            if patients_with(dataset, rows, is_filled, 2)[1] < FEWEST_PATIENTS:
                found.append(column.name)
        if column.categories is None or column.name in asked_for:
            continue
        by_text = _patients_by_category(dataset, rows, index)
        counts = [count for name, count in by_text.items() if name]
        is_one_to_one = len(counts) > FEW_VALUES and len(counts) > sum(counts) / 2
        is_all_rare = max(counts, default=0) < FEWEST_PATIENTS
        if is_one_to_one or is_all_rare:
            found.append(column.name)
    return found


def without_identifying_columns(dataset: Dataset, options: Data) -> Dataset:
    """Return a table less its `identifying_columns`, unless they are all that it has."""
    left_out = identifying_columns(dataset, options)
    kept = [index for index, column in enumerate(dataset.columns) if column.name not in left_out]
    if not left_out or not (kept or dataset.form.needs_encoding):
        return dataset
    return replace(
        dataset,
        inputs=np.ascontiguousarray(dataset.inputs[:, kept]),
        columns=[dataset.columns[index] for index in kept],
        notices=[*dataset.notices, notice_of_identifying(left_out)],
    )


def without_rare_labels(dataset: Dataset) -> Dataset:
    """Return a table whose number columns keep no value label that too few patients have."""
    rows = np.arange(len(dataset.labels))
    columns = list(dataset.columns)
    for index, column in enumerate(columns):
        if column.type == "number" and column.value_labels and dataset.patients is not None:
            values, codes = np.unique(dataset.inputs[:, index], return_inverse=True)
            counts = patients_with(dataset, rows, codes, len(values))
            rare = set(values[counts < FEWEST_PATIENTS].tolist())
            labels = {
                code: label
                for code, label in column.value_labels.items()
                if not (label and _is_number(code) and float(code) in rare)
            }
            columns[index] = replace(column, value_labels=labels)
    return replace(dataset, columns=columns)


def notice_of_identifying(columns: Iterable[str]) -> Notice:
    """Return the notice that these columns are left out."""
    return Notice(
        f"Left out {listing(map(repr, columns))}: so few patients share each text that it could "
        "identify them. To learn from free text, name its column with --text."
    )


def notices_of_rare(dataset: Dataset, rows: Array, named: Sequence[Column]) -> list[Notice]:
    """Return a notice of the categories in these rows that a model's columns do not name."""
    rare = []
    for index, (column, in_model) in enumerate(zip(dataset.columns, named, strict=False)):
        if column.categories is not None:
            present = [column.categories[int(at)] for at in np.unique(dataset.inputs[rows, index])]
            count = names.positions(filter(None, present), in_model.categories or ()).count(-1)
            rare += [f"{count:,} in {column.name!r}"] if count else []
    if not rare:
        return []
    where = " at every site" if dataset.sites else ""
    text = (
        f"Categories with under {FEWEST_PATIENTS} training patients{where} count as one “other”, "
        f"and the model does not hold their names: {listing(rare, 6)}."
    )
    return [Notice(text)]


def notices_of_small_classes(patients: Mapping[str, int]) -> list[Notice]:
    """Return a notice of the classes that a model describes, since so few patients have them."""
    small = [f"{name} ({n})" for name, n in patients.items() if 0 < n < FEWEST_PATIENTS]
    if not small:
        return []
    text = (
        f"Warning: the model learns these classes from under {FEWEST_PATIENTS} patients, so it "
        f"describes those patients to whoever has it: {listing(small, 50)}."
    )
    return [Notice(text)]


def without_rare_categories(schema: DeclaredSchema, dataset: Dataset) -> DeclaredSchema:
    """Return a schema that was drafted from the data, less the categories of too few patients."""
    nameable = nameable_categories(dataset, np.arange(len(dataset.labels)))
    columns = dict(schema.columns)
    for (name, declared), allowed in zip(schema.columns.items(), nameable, strict=True):
        if declared.categories is not None:
            kept = tuple(category for category in declared.categories if category in allowed)
            columns[name] = DeclaredColumn(categories=kept or ("",))
    return schema.model_copy(update={"columns": columns})


def subgroup_counts(dataset: Dataset, rows: Array, options: Data) -> dict[str, dict[str, int]]:
    """Return how many patients have each value that makes subgroups. Rare text counts as `RARE`.

    Measurements are no text, and all of them are counted, so that they can be cut into ranges.
    """
    by_column = {}
    for column, texts in dataset.subgroups.items():
        codes, values = names.encode_all(texts[rows].tolist(), bool(options.exact_names))
        patients = patients_with(dataset, rows, codes, len(values)).clip(1)
        is_measured = all(map(_is_number, filter(None, values)))
        if is_measured and not holds_codes(column, options):
            by_column[column] = dict(zip(values, patients.tolist(), strict=True))
        else:
            by_column[column] = _pooling_rare(zip(values, patients.tolist(), strict=True))
    return by_column


def nameable_subgroups(counted: Sequence[ValueCounts], options: Data) -> list[Subgrouping]:
    """Return each column's subgroups, from the `subgroup_counts` of one or more sites."""
    found = []
    for by in subgroupings(counted, options):
        patients = np.zeros(len(by.values) + 1, np.int64)
        for counts in counted:
            by_value = counts.get(by.column, {})
            np.add.at(patients, names.positions(by_value, by.values), list(by_value.values()))
        named = _pooling_rare(zip(by.values, patients.tolist(), strict=False))
        found.append(replace(by, values=sorted(named, key=lambda value: value == RARE)))
    return found


def _pooling_rare(counts: Iterable[tuple[str, int]]) -> dict[str, int]:
    pooled: dict[str, int] = {}
    for value, count in counts:
        name = RARE if value and count < FEWEST_PATIENTS else value
        pooled[name] = pooled.get(name, 0) + count
    return pooled


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _patients_by_category(dataset: Dataset, rows: Array, index: int) -> dict[str, int]:
    categories = dataset.columns[index].categories
    if categories is None:
        return {}
    codes = dataset.inputs[rows, index].astype(np.int64)
    counts = patients_with(dataset, rows, codes, len(categories))
    return dict(zip(categories, counts.tolist(), strict=True))
