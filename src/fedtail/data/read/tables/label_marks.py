"""Several labels for each row: as columns of 0 and 1, or as names joined in one column.

Columns can hold 0 and 1, or no and yes. With `--label-separator`, a cell holds joined names or a
list. A name that is absent from the cell then means no, and the separator alone means that the row
has no label. A run suggests this flag when class names look joined.

An empty cell means unknown, and so does a label column that a site's file lacks. A row whose labels
are all unknown is left out. With `data.empty_label=no`, an empty cell means no. `?`, `Unknown` and
any mark in `data.missing`, such as CheXpert's −1, still mean unknown. `NA` then counts as an empty
cell only in a column that has no cell with nothing in it.
"""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fedtail.config.schema import Data
from fedtail.data import limits, names
from fedtail.data.dataset import Array
from fedtail.data.read.tables.cells import Cells, Field, matching, read_each
from fedtail.data.read.tables.columns import marked, missing_in
from fedtail.data.read.tables.numbers import likely_values
from fedtail.data.read.tables.values import merged_notice
from fedtail.data.read.tables.words import BLANK, FALSE, MISSING, NO_ANSWER, TRUE
from fedtail.data.targets import NO, UNKNOWN, YES
from fedtail.errors import FedtailError, listing, nearest
from fedtail.events import Notice

#: The name of a column that holds labels which came beside a table. Several start with it.
GIVEN_LABEL = "(label)"
_USUAL_SEPARATORS = "|;,+"
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")


@dataclass(frozen=True)
class Marks:
    """What some rows say of each of several labels."""

    #: As (row, label).
    labels: Array
    classes: list[str]
    #: Whether a row says nothing of any label. A row can deny them all where there are no classes.
    is_unlabelled: Array
    #: The table's columns that they come from.
    columns: list[str]
    notices: list[Notice]


def lists_columns(cells: Cells, label: str) -> bool:
    """Return whether `--label` is a list or a pattern, and not one column's name."""
    return cells.find(label) is None and ("," in label or "*" in label)


def marks_in_columns(cells: Cells, options: Data) -> Marks:
    """Return the marks in the columns that `--label` lists, in order of name."""
    found, lacking = _listed_columns(cells, options.label or "")
    limits.check(len(found), limits.LABELS, "label columns", cells.where)
    column_of = {name.removeprefix(GIVEN_LABEL): name for name in found}
    classes = names.ordered_names(column_of)
    by_label = read_each(classes, lambda name: _marks(cells, column_of[name], options))
    labels = np.stack(by_label, axis=1)
    notices = []
    if lacking:
        text = f"{cells.where} lacks {listing(map(repr, lacking))}, so they count as empty."
        notices.append(Notice(text))
    return Marks(labels, classes, (labels == UNKNOWN).all(axis=1), found, notices)


def _listed_columns(cells: Cells, label: str) -> tuple[list[str], list[str]]:
    """Return the listed columns that the table has, and the names of those that it lacks."""
    found: list[str] = []
    lacking = []
    for item in map(str.strip, label.split(",")):
        fitting = [name for name in cells.fields if _fits(name, item)]
        if cells.find(item) is not None:
            fitting = [item]
        found += [cells.require(name, "label column") for name in fitting]
        if not fitting:
            lacking.append(item)
    others = [name for name in cells.fields if name not in found]
    for item in lacking:
        if not found or nearest(item, others):
            cells.require(item, "label column")
    return list(dict.fromkeys(found)), lacking


def _fits(name: str, pattern: str) -> bool:
    """Return whether a name fits a pattern, in any letter case. `*` stands for any text."""
    expression = ".*".join(map(re.escape, pattern.split("*")))
    return re.fullmatch(expression, name, re.IGNORECASE) is not None


def check_listed(options: Data, classes: Sequence[str]) -> None:
    """Refuse an item in a list of label columns that none of the data's labels fits."""
    if options.label_separator is not None or "," not in (options.label or ""):
        return
    find = names.Finder(classes)
    for item in map(str.strip, (options.label or "").split(",")):
        if not (find(item) or any(_fits(name, item) for name in classes)):
            raise FedtailError(f"Unknown label column {item!r}. No table has it.")


def _marks(cells: Cells, name: str, options: Data) -> Array:
    """Return each row's mark in a column of 0 and 1, or of no and yes."""
    field = cells.fields[name]
    numbers = np.where(field.among([*TRUE, *FALSE]), np.nan, likely_values(field))
    is_yes = (numbers == 1) | field.among(TRUE)
    is_no = (numbers == 0) | field.among(FALSE)
    no_answer = matching(field.texts, NO_ANSWER) & ~field.among(MISSING)
    is_gap = missing_in(field, options) | (field.among(BLANK) & ~is_no) | no_answer
    is_odd = ~(is_yes | is_no | is_gap)
    if is_odd.any():
        raise FedtailError(
            f"{cells.example(name, is_odd)} in the label column {name!r} is not 0 or 1. If it "
            "means unknown, list it in data.missing."
        )
    marks = np.select([is_gap, is_yes], [UNKNOWN, YES], NO).astype(np.int8)
    by_row: Array = marks[field.codes]
    by_row[_empty_rows(cells, name, is_gap & ~no_answer, options)] = empty_mark(options)
    return by_row


def _empty_rows(cells: Cells, name: str, is_gap: Array, options: Data) -> Array:
    """Return which rows' cells are empty, as opposed to marked as unknown.

    A mark such as NA is the file's way to write an empty cell, unless the user listed it or the
    column also has cells with nothing in them.
    """
    field = cells.fields[name]
    declared = np.isin(cells.rows, cells.declared_missing.get(name, []))
    has_nothing: Array = field.among([""])[field.codes] & ~declared
    if has_nothing.any():
        return has_nothing
    is_listed = marked(field, ["?", *(options.missing_marks or ())], options)
    written_as_mark: Array = (is_gap & ~is_listed)[field.codes] & ~declared
    return written_as_mark


def empty_mark(options: Data) -> int:
    """Return what an empty cell says of a label."""
    return NO if options.empty_label == "no" else UNKNOWN


def marks_in_joined_names(cells: Cells, options: Data) -> Marks:
    """Return the marks for every name that the label's column has. A row lacks the others."""
    name = cells.require(options.label or "", "label column")
    field = cells.fields[name]
    is_gap = missing_in(field, options)
    listed = [
        [] if gap else _split(text, options.label_separator or "")
        for text, gap in zip(field.texts.to_pylist(), is_gap, strict=True)
    ]
    written = [part for parts in listed for part in parts]
    positions, classes, merged = names.encode(
        np.arange(len(written)), written, bool(options.exact_names)
    )
    limits.check(len(classes), limits.LABELS, "labels", cells.where)
    marks = np.full((len(listed), len(classes)), NO, np.int8)
    marks[np.repeat(np.arange(len(listed)), list(map(len, listed))), positions] = YES
    is_unlabelled = is_gap[field.codes]
    if empty_mark(options) == NO:
        is_unlabelled &= ~_empty_rows(cells, name, is_gap, options)
    by_row = marks[field.codes]
    by_row[is_unlabelled] = UNKNOWN
    return Marks(by_row, classes, is_unlabelled, [name], merged_notice(merged, name))


def _split(text: str, separator: str) -> list[str]:
    """Return the names in a cell, which may be a list as JSON, Python or NumPy prints it."""
    parts = text.split(separator)
    if text.startswith("[") and text.endswith("]"):
        try:
            parts = [str(name) for name in json.loads(text) if name is not None]
        except ValueError:
            quoted = [single or double for single, double in _QUOTED.findall(text)]
            parts = quoted or text[1:-1].split(separator)
    return [part.strip() for part in parts if part.strip()]


def separator_hint(field: Field) -> str | None:
    """Return a sentence that suggests a separator, if a label's names look joined by one."""
    texts = field.texts[: limits.CLASSES].to_pylist()
    for separator in _USUAL_SEPARATORS:
        listed = [_split(text, separator) for text in texts]
        distinct = {part for parts in listed for part in parts}
        joined = [text for text, parts in zip(texts, listed, strict=True) if len(parts) > 1]
        are_numbers = separator == "," and all(part.isdigit() for part in distinct)
        if joined and len(distinct) < len(texts) and not are_numbers:
            return (
                f"Labels such as {joined[0][:80]!r} look like several joined. If so, add "
                f"--label-separator {shlex.quote(separator)}"
            )
    return None


def with_one_label_column(cells: Cells, label: str, marks: Marks) -> Cells:
    """Return the table with a column `label` in place of those that the marks come from.

    The class is the name of the column that has the 1. A row with none has no label.
    """
    is_case = marks.labels == YES
    several = np.flatnonzero(is_case.sum(axis=1) > 1)
    if len(several):
        both = listing(np.array(marks.classes, object)[is_case[several[0]]])
        raise FedtailError(
            f"{cells.where}, row {cells.rows[several[0]]}: {both} are all marked, and the model "
            "has one class a row."
        )
    chosen = np.where(is_case.any(axis=1), is_case.argmax(axis=1), len(marks.classes))
    fields = {name: field for name, field in cells.fields.items() if name not in marks.columns}
    fields[label] = Field.of(pa.array([*marks.classes, ""]).take(chosen))
    return replace(cells, fields=fields)
