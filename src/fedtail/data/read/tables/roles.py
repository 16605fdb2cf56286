"""The columns that are not inputs: the label, the client, the group and those carried along."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedtail.config.options import separated
from fedtail.data import limits, names
from fedtail.data.dataset import Array, unlabelled
from fedtail.data.left_out import Reason, added
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables import label_marks
from fedtail.data.read.tables.cells import Cells, Field, matching
from fedtail.data.read.tables.columns import missing_in
from fedtail.data.read.tables.identifiers import identifiers_in, typed_ids
from fedtail.data.read.tables.label_marks import Marks
from fedtail.data.read.tables.mending import mended
from fedtail.data.read.tables.numbers import numbers_in
from fedtail.data.read.tables.values import free_text, merged_notice, subgroup_values
from fedtail.data.read.tables.words import MISSING
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice, texts


@dataclass(frozen=True)
class Roles:
    """A table whose label, client and group columns have been read."""

    #: The table without the rows that lack a label, client or group.
    cells: Cells
    #: Keywords for the `Dataset`.
    fields: Mapping[str, Any]
    #: The columns that are left to be inputs.
    others: list[str]
    notices: list[Notice]
    #: The sites that its rows are from, as far as that is known.
    sites: Sequence[str]


def role_names(reading: Reading) -> list[str]:
    """Return the columns that the options name, and that a header should therefore have."""
    options = reading.options
    given: list[str | None] = []
    if reading.labelled:
        given += [options.label, options.client_column, options.named_group]
        given += (options.label or "").split(",") if "," in (options.label or "") else []
    given += reading.carry
    given += reading.form.texts if reading.form else options.text or ()
    given += [mend.column for mend in options.mends if mend.option == "rename"]
    return [name for name in given if name]


def take_roles(cells: Cells, reading: Reading) -> Roles:
    """Return the table with its labels, clients and groups read, less the rows that lack one."""
    as_typed, cells = cells, mended(cells, reading)
    marks = _marks(cells, reading)
    if marks is not None and reading.form is not None and not reading.form.multi_label:
        cells = label_marks.with_one_label_column(cells, reading.options.label or "", marks)
        marks = None
    columns = _role_columns(cells, reading, marks) if reading.labelled else {}
    all_rows = cells.rows
    left_out: dict[str, int] = {}
    if marks is not None:
        left_out[Reason.NO_LABEL] = int(marks.is_unlabelled.sum())
        cells = cells.without(marks.is_unlabelled, "with no label")
    for role, name in columns.items():
        field = cells.fields[name]
        is_absent = _absent(field, reading, role)[field.codes]
        left_out[Reason(f"no {role}")] = int(is_absent.sum())
        cells = cells.without(is_absent, f"with no {role}")
    if reading.labelled and not len(cells.rows):
        raise FedtailError(" ".join([f"{cells.where} has no rows to use.", *texts(cells.notices)]))

    notices = list(cells.notices)
    carried = {name: cells.fields[cells.require(name, "column")].cells() for name in reading.carry}
    fields = unlabelled(len(cells.rows))
    fields |= {"carried": carried, "left_out": added(left_out)}
    if reading.keeps_typed:
        fields["typed"] = _typed_inputs(as_typed, cells, reading)
    if "label" in columns:
        notices += _check_label(cells, columns["label"], reading)
        fields["labels"], fields["classes"], merged = _encoded(cells, columns["label"], reading)
        notices += merged
    if marks is not None:
        fields["labels"] = marks.labels[np.isin(all_rows, cells.rows)]
        fields["classes"] = marks.classes
        notices += marks.notices
    sites = [] if reading.site is None else [reading.site]
    if "client" in columns:
        fields["owners"], sites, merged = _encoded(cells, columns["client"], reading)
        fields["sites"] = sites
        notices += merged
    if "group" in columns:
        field = cells.fields[columns["group"]]
        fields["groups"] = names.id_hashes(field.texts.to_pylist(), reading.exact)[field.codes]
    if reading.labelled:
        asked = separated(reading.options.subgroups or (), cells.find)
        fields["subgroups"] = {
            name: subgroup_values(cells, name, reading.options) for name in asked
        }
    taken = {*columns.values(), *(marks.columns if marks else ())}
    subgroups = [cells.require(name, "subgroup column") for name in fields.get("subgroups", ())]
    text_columns = _text_columns(cells, reading, [*taken, *subgroups])
    fields["texts"] = {
        name: free_text(cells, column, reading.options) for name, column in text_columns.items()
    }
    taken.update(text_columns.values())
    others = [name for name in cells.fields if name not in taken]
    if reading.labelled or reading.finds_ids:
        fields["identifiers"] = identifiers_in(cells, others, reading)
    if reading.labelled:
        fields["carried"] = typed_ids(cells, others, columns.get("group"))
    return Roles(cells, fields, others, notices, sites)


def _typed_inputs(as_typed: Cells, corrected: Cells, reading: Reading) -> dict[str, Array]:
    """Return the uncorrected cells of a model's inputs, by the model's names for them."""
    form = reading.form
    assert form is not None
    # A correction may rename a column, and keeps its place.
    fields = dict(zip(corrected.fields, as_typed.fields.values(), strict=True))
    return {
        name: np.array(fields[found].texts.to_pylist(), object)[fields[found].codes]
        for name in form.input_names
        if (found := corrected.find(name))
    }


def _text_columns(cells: Cells, reading: Reading, taken: Collection[str]) -> dict[str, str]:
    """Return the table's own spelling of each column of free text, in order of name."""
    if reading.form is not None:
        asked = list(reading.form.texts)
    else:
        asked = sorted(separated(reading.options.text or (), cells.find), key=names.column_key)
    columns: dict[str, str] = {}
    for name in asked:
        column = cells.require(name, "text column")
        if column in taken:
            raise FedtailError(
                f"{column!r} cannot be free text and a label, client, group or subgroup."
            )
        if column in columns.values():
            raise FedtailError(f"--text names the column {column!r} twice.")
        columns[name] = column
    return columns


def _marks(cells: Cells, reading: Reading) -> Marks | None:
    """Return the rows' marks, unless the label is a column with one class in each cell."""
    options = reading.options
    if not reading.labelled or options.label is None:
        return None
    if label_marks.lists_columns(cells, options.label):
        if options.label_separator is not None:
            raise FedtailError("--label-separator is for one column, and --label lists several.")
        return label_marks.marks_in_columns(cells, options)
    if options.label_separator is not None:
        return label_marks.marks_in_joined_names(cells, options)
    if options.multi_label and reading.form is None:
        raise FedtailError(
            "data.multi_label needs several columns in --label, or a --label-separator."
        )
    return None


def _role_columns(cells: Cells, reading: Reading, marks: Marks | None) -> dict[str, str]:
    """Return each role's column. Data for an existing run or model may lack the client's."""
    options = reading.options
    if options.label is None:
        has = "has" if cells.has_header else "has no header, so its columns are"
        raise FedtailError(
            f"Name the label column with --label. {cells.where} {has}: {listing(cells.fields, 30)}."
        )
    columns = {}
    if marks is None:
        columns["label"] = cells.require(options.label, "label column")
    client = options.client_column
    if client is not None and (reading.form is None or cells.find(client)):
        columns["client"] = cells.require(client, "client column")
    group = options.group_column
    if group is not None and (not options.declines_groups or cells.find(group)):
        columns["group"] = cells.require(group, "group column")
    for label in marks.columns if marks else [columns["label"]]:
        if label in (columns.get("client"), columns.get("group")):
            raise FedtailError(f"{label!r} cannot be the label and a client or group column.")
    return columns


def _encoded(cells: Cells, name: str, reading: Reading) -> tuple[Array, list[str], list[Notice]]:
    """Return each cell's position among the column's names, those names, and notices."""
    field = cells.fields[name]
    positions, distinct, merged = names.encode(field.codes, field.texts.to_pylist(), reading.exact)
    return positions, distinct, merged_notice(merged, name)


def _absent(field: Field, reading: Reading, role: str) -> Array:
    """Return which texts stand for no label, client or group.

    `NA` is a name among names, unless `data.missing` lists it. Among numbers it is a gap.
    """
    missing = missing_in(field, reading.options)
    if reading.options.missing_marks is not None or role == "group":
        return missing
    numbers = numbers_in(field).either
    if numbers.any() and (missing | numbers).all():
        return missing
    return field.among(["", "?", "#N/A"])


def _check_label(cells: Cells, name: str, reading: Reading) -> list[Notice]:
    """Refuse a label that holds no classes, and return notices of classes that look wrong."""
    field = cells.fields[name]
    distinct = len(field.texts)
    numbers = numbers_in(field)
    has_fractions = numbers.either.all() and matching(numbers.bare, r".*[.,]\d*[1-9].*").any()
    mostly_distinct = distinct > len(cells.rows) / 2
    hint = label_marks.separator_hint(field)
    are_too_many = distinct > limits.GRADES and (has_fractions or mostly_distinct)
    if hint is not None and (distinct > limits.CLASSES or (are_too_many and reading.form is None)):
        raise FedtailError(f"{cells.where}: the label {name!r} takes {distinct:,} values. {hint}")
    if reading.form is None and are_too_many:
        raise FedtailError(
            f"{cells.where}: the label {name!r} takes {distinct:,} values in {len(cells.rows):,} "
            "rows. It looks like a continuous measurement or an identifier, and fedtail needs "
            "classes. Put its values into ranges first."
        )
    limits.check(distinct, limits.CLASSES, "classes", cells.where)
    notices = [] if hint is None else [Notice(hint)]
    if reading.options.missing_marks is not None:
        return notices
    return notices + [
        Notice(
            f"{text!r} is a class here. If it marks a missing label, add --set data.missing={text}"
        )
        for text in field.texts.filter(field.among(MISSING)).to_pylist()
    ]
