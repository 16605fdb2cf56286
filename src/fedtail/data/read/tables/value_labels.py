"""The labels that SPSS and Stata give to a column's codes, as in 1 = Yes and 2 = No.

If the labels cover 90% of a column's cells and more than half of its distinct values, the column is
read as categories or booleans with those names. Two codes may share a label. Otherwise, as with the
ends of a scale or a top-coded age, the column is read as numbers, and a code with a label such as
`Don't know` is empty. A code that SPSS declares as missing is always empty. Labels that are mostly
numbers, which Stata's `encode` makes, are taken as the values.

The model stores its inputs' labels, so new rows may have either codes or labels. Apart from yes and
no, it stores no label that fewer than five patients have. Classes are always named by their labels.

In a folder, a file with plain codes takes the other files' labels if its codes fit them. Labels
never leave a real site, so a model from a deployment needs labelled files, or the labels as text.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedtail.config.schema import Data
from fedtail.data.dataset import Array, Column
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.names import Finder, key
from fedtail.data.read.tables.cells import Cells, Field, matching
from fedtail.data.read.tables.numbers import numbers_in
from fedtail.data.read.tables.words import FALSE, MISSING, NO_ANSWER, TRUE

#: For each column, the label of each code. An empty label says that the code is a gap.
Labels = Mapping[str, dict[str, str]]


def with_labels_of(cells: Cells, labels: Labels) -> Cells:
    """Return the table with these value labels on each column that has none of its own."""
    fields = dict(cells.fields)
    declared_missing = dict(cells.declared_missing)
    for column, own_labels in labels.items():
        name = cells.find(column) if own_labels else None
        if name is None or fields[name].labels:
            continue
        before, after = fields[name], _labelled(fields[name], own_labels)
        erased = after.among([""])[after.codes] & ~before.among([""])[before.codes]
        fields[name] = after
        declared_missing[name] = np.union1d(declared_missing.get(name, []), cells.rows[erased])
    return replace(cells, fields=fields, declared_missing=declared_missing)


def _labelled(field: Field, labels: dict[str, str]) -> Field:
    """Return a column of codes or of labels, with each label as a text and its code as a value."""
    texts: list[str] = field.texts.to_pylist()
    keys = [key(text) for text in texts]
    code_of = {key(label): code for code, label in labels.items() if label}
    # A text can be both the label of one code and another code. The rest of the column decides.
    holds_labels = field.values is None and any(k in code_of and k not in labels for k in keys)
    values = field.stored_numbers()
    for index, text in enumerate(keys):
        if text in code_of and (holds_labels or text not in labels):
            values[index] = _number(code_of[text])
        elif text in labels:
            texts[index] = labels[text]
            values[index] = _number(text) if labels[text] else math.nan
    if sum(not math.isnan(_number(label)) for label in code_of) > len(code_of) / 2:
        # Stata's `encode` gives such labels to numbers that were text, in alphabetical order.
        values[[key(text) in code_of for text in texts]] = math.nan
    return replace(field.changed(field.codes, texts, values), labels=labels)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def codes_if_known(texts: list[str], labels: Mapping[str, str], known: Iterable[str]) -> list[str]:
    """Return the texts with codes in place of labels, if a model's categories are the codes."""
    categories = set(map(key, known))
    if categories & {key(label) for label in labels.values() if label}:
        return texts
    code_of = {label: code for code, label in labels.items() if label and code in categories}
    return [code_of.get(text, text) for text in texts]


def names_categories(field: Field) -> bool:
    """Return whether a column's value labels name its values, and do not only mark a few numbers.

    The ends of a scale have such marks, and so does a top-coded age.
    """
    if not field.labels:
        return False
    answers = ~(field.among(["", *MISSING]) | matching(field.texts, NO_ANSWER))
    labelled = field.among(field.labels.values()) & answers
    if (labelled == answers).all():
        return True
    covers_cells = field.counts[labelled].sum() >= 0.9 * field.counts[answers].sum()
    return bool(covers_cells and labelled.sum() > answers.sum() / 2)


def shared_labels(tables: Sequence[Cells]) -> dict[str, dict[str, str]]:
    """Return the value labels of each column whose codes mean the same in all of these tables."""
    shared = {}
    names = (name for table in tables for name, field in table.fields.items() if field.labels)
    for name in dict.fromkeys(names):
        fields = [table.fields[found] for table in tables if (found := table.find(name))]
        labels = {code: label for field in fields for code, label in field.labels.items()}
        agree = all(
            key(labels[code]) == key(label)
            for field in fields
            for code, label in field.labels.items()
        )
        if any(map(names_categories, fields)):
            agree &= all(_has_only_codes(field, labels) for field in fields if not field.labels)
        if agree:
            shared[name] = labels
    return shared


def _has_only_codes(field: Field, labels: Mapping[str, str]) -> bool:
    """Return whether each of a column's numbers is one of these codes."""
    numbers = field.texts.filter(numbers_in(field).either).to_pylist()
    return all(key(number) in labels for number in numbers)


def kept_labels(
    column: Column, labels: Labels, holders: Sequence[tuple[Field, Array | None]], options: Data
) -> dict[str, str]:
    """Return the value labels that a model keeps for a column, and that name no single patient.

    `holders` has the column's cells in each table, with each row's patient if that is known.
    """
    name = Finder(labels)(column.name)
    if name is None:
        return {}
    common = _common_labels(labels[name].values(), holders)
    mended = {key(mend.old or mend.value) for mend in options.mends}
    harmless = {"", *TRUE, *FALSE, *common, *mended}

    kept = {}
    for code, label in labels[name].items():
        means_no_answer = re.fullmatch(NO_ANSWER, label) is not None
        if means_no_answer and column.categories is None:
            kept[code] = ""
        elif key(label) in harmless:
            kept[code] = label
    return kept


def _common_labels(
    labels: Iterable[str], holders: Sequence[tuple[Field, Array | None]]
) -> set[str]:
    """Return the keys of the labels that enough patients have."""
    place = {label: index for index, label in enumerate(dict.fromkeys(map(key, labels)))}
    counts = np.zeros(len(place) + 1, np.int64)
    for field, patients in holders:
        places = np.array([place.get(key(text), len(place)) for text in field.texts.to_pylist()])
        by_row = places[field.codes]
        if patients is not None:
            numbered = np.unique(patients, return_inverse=True)[1]
            by_row = np.unique(numbered * len(counts) + by_row) % len(counts)
        counts += np.bincount(by_row, minlength=len(counts))
    return {label for label, index in place.items() if counts[index] >= FEWEST_PATIENTS}
