"""A private run's samples, read so that no row can fail the reading or change another row.

The usual readers look at a whole file to find its separator, decimal mark, units and footnotes, so
one row could change how all are read. In a private run only the header and the options decide.

- A text table needs a header, and the label must be one column.
- It is read as UTF-8 with a decimal point, unless the site's file has `encoding` or `decimal`.
- A cell that cannot be used counts as empty. That includes a number with a unit, and a date such as
  01/02/2024 if the site's file has no `date_order`.
- A line that does not fit the header is left out. Workbooks, JSON Lines, ARFF and `.npz` files are
  read record by record too. Only a file that is damaged as a whole fails the run.
- An image's class is the folder above it that has the name of one of the schema's classes. An image
  with no such folder is left out, and so is a table's row that names no image, or several. An image
  that cannot be decoded is black.
- The site holds out a share of its training rows unless its file has `test_data` or
  `hold_out = false`, even if its data has a test set of its own.

`deploy pin` lists every such cell, line and image, so correct them before you approve.
"""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from fedtail.config.declared import DeclaredSchema
from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.data.dataset import TEST, Array, Column, Dataset
from fedtail.data.declaring import form_of
from fedtail.data.join import join, on_side
from fedtail.data.patients.headers import names_patient_id
from fedtail.data.read import paths, sources
from fedtail.data.read.images.decode import LabelledImages
from fedtail.data.read.images.listed import image_of_each_row
from fedtail.data.read.label_kind import with_settled_labels
from fedtail.data.read.reading import UNDECLARED, Reading
from fedtail.data.read.tables import arff
from fedtail.data.read.tables.cells import Cells, Field
from fedtail.data.read.tables.columns import missing_in
from fedtail.data.read.tables.dates import middle_day, partial_dates_in, to_days
from fedtail.data.read.tables.identifiers import id_hashes, typed_ids
from fedtail.data.read.tables.measurements import NO_UNIT, to_measurements
from fedtail.data.read.tables.mending import mended
from fedtail.data.read.tables.reader import read_cells
from fedtail.data.read.tables.separate_records import (
    cells_of,
    json_cells,
    spellings_of,
    workbook_cells,
)
from fedtail.data.read.tables.text import LONGEST_CELL, SEPARATORS
from fedtail.data.read.tables.values import read_column
from fedtail.data.read.tables.words import BLANK
from fedtail.data.read.user_files import UserFile
from fedtail.errors import FedtailError
from fedtail.events import Notice, NoticeKind

_TEXT_SUFFIXES = ("", ".csv", ".tsv", ".tab", ".txt", ".data", ".dat")
_JSON_SUFFIXES = (".jsonl", ".ndjson")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")


def read_declared(schema: DeclaredSchema, options: Data, site: str) -> Dataset:
    """Return a site's samples in the schema's form, with those of any test data."""
    stated = options.model_copy(update={"decimal": options.decimal or "."})
    reading = Reading(
        stated, form_of(schema), cached=False, site=site, declared_classes=schema.classes
    )
    parts = _parts(options.source, schema, reading)
    if options.test_source is not None:
        parts += [on_side(part, TEST) for part in _parts(options.test_source, schema, reading)]
    return join(parts, exact=True)


def _parts(source: str, schema: DeclaredSchema, reading: Reading) -> list[Dataset]:
    """Return the samples at a path. In a folder, a table that is named for a side is on it."""
    found = paths.find(sources.locate(source), reading)
    if not isinstance(found, list):
        if schema.images is None:
            raise FedtailError(f"The schema describes a table, and {source} holds none.")
        images = found if isinstance(found, Dataset) else found.read(reading)
        return [with_settled_labels(images, reading)]
    parts = []
    for file in found:
        cells = _with_label_and_group(mended(_cells(file, reading), reading), reading)
        if schema.images is None:
            part = _table_rows(cells, schema, reading)
        else:
            part = _listed_images(cells, file, reading)
        side = None if str(file) == sources.locate(source) else paths.side_named(file.stem)
        parts.append(part if side is None else on_side(part, side))
    return parts


def _cells(file: UserFile, reading: Reading) -> Cells:
    if file.suffix in _WORKBOOK_SUFFIXES:
        return workbook_cells(file.read(), str(file), reading)
    if file.suffix not in (*_TEXT_SUFFIXES, *_JSON_SUFFIXES, ".arff"):
        return read_cells(file, reading)
    encoding = reading.options.encoding or "utf-8-sig"
    raw = file.read()
    try:
        text = raw.decode(encoding, errors="replace")
    except LookupError:
        raise FedtailError(f"There is no encoding {encoding!r}.") from None
    if file.suffix == ".arff" or arff.START.match(raw):
        return cells_of(str(file), *arff.arff_records(text, str(file)))
    lines = io.StringIO(text.lstrip("\ufeff"), newline="").readlines()
    if file.suffix in _JSON_SUFFIXES:
        return json_cells(lines, str(file), reading)
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    position, separator, header = _header(lines, str(file), reading)
    records = dict(_records(lines, position + 1, separator, len(header)))
    return cells_of(str(file), header, records, separator)


def _header(lines: Sequence[str], where: str, reading: Reading) -> tuple[int, str, list[str]]:
    """Return the position, separator and cells of the first line that names the label."""
    label = reading.options.label or ""
    keys = set(map(names.column_key, spellings_of(label, reading)))
    for position, line in enumerate(lines):
        for separator in (*SEPARATORS, " "):
            cells = next(csv.reader([line.strip("\r\n")], delimiter=separator), [])
            is_title = separator == " " and any(mark in line for mark in SEPARATORS)
            if len(cells) > 1 and not is_title and keys & set(map(names.column_key, cells)):
                return position, separator, cells
    raise FedtailError(
        f"{where} has no header with the column {label!r}, which a private run needs. If the file "
        "is not UTF-8, give its `encoding` in the site's file."
    )


def _records(
    lines: Sequence[str], start: int, separator: str, width: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's line number and its cells, or no cells if it does not fit the header.

    A record takes several lines only if it then fits, so a stray quote swallows no other row.
    """
    while start < len(lines):
        rest = (lines[index] for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            cells = []
        fits = len(cells) >= width and not any(map(str.strip, cells[width:]))
        if lines[start].strip():
            yield start + 1, cells[:width] if fits else []
        start += reader.line_num if fits else 1


def _label_and_group(cells: Cells, options: Data) -> tuple[str, str | None]:
    """Return the table's own names for its label column and for any group column."""
    label = cells.require(options.label or "", "label")
    if options.named_group is None:
        return label, None
    return label, cells.require(options.named_group, "group column")


def _with_label_and_group(cells: Cells, reading: Reading) -> Cells:
    """Return the rows that have a label, and a group if the run has those."""
    label, group = _label_and_group(cells, reading.options)
    is_unlabelled = cells.fields[label].among([""])[cells.fields[label].codes]
    cells = cells.without(is_unlabelled, "with no label")
    if group is None:
        return cells
    has_no_id = missing_in(cells.fields[group], reading.options)[cells.fields[group].codes]
    return cells.without(has_no_id, "with no group")


def _labels_and_ids(cells: Cells, reading: Reading) -> dict[str, Any]:
    """Return the keywords of a `Dataset` that say which class and whose each row is."""
    label, group = _label_and_group(cells, reading.options)
    labels, classes = cells.fields[label], reading.declared_classes
    patient_ids = list(filter(names_patient_id, cells.fields))
    fields = {
        "labels": _positions(labels, classes, np.zeros(len(labels.texts), bool))[labels.codes],
        "classes": [*classes, UNDECLARED],
        "identifiers": {name: id_hashes(cells.fields[name], reading) for name in patient_ids},
        "carried": typed_ids(cells, patient_ids, group),
    }
    if group is not None:
        ids = cells.fields[group]
        fields["groups"] = names.id_hashes(ids.texts.to_pylist(), reading.exact)[ids.codes]
    return fields


def _listed_images(cells: Cells, file: UserFile, reading: Reading) -> Dataset:
    """Return the images that a table's rows name."""
    roles = _label_and_group(cells, reading.options)
    others = [name for name in cells.fields if name not in roles]
    images = image_of_each_row(cells, others, file, reading)
    has_none = np.array([image is None for image in images], bool)
    cells = cells.without(has_none, "with no image, or with several")
    fields = _labels_and_ids(cells, reading)
    return LabelledImages.of_files(list(filter(None, images)), fields, cells.notices).read(reading)


def _table_rows(cells: Cells, schema: DeclaredSchema, reading: Reading) -> Dataset:
    """Return a table's rows. Only its header can make this fail."""
    options = reading.options
    notices = list(cells.notices)
    columns, inputs = [], []
    for column in form_of(schema).columns:
        name = cells.require(column.name, "column")
        field = cells.fields[name]
        missing = missing_in(field, options)
        if column.categories is not None:
            values = _positions(field, column.categories, missing)[field.codes]
            column = replace(column, categories=[*column.categories, UNDECLARED])
        elif column.type == "boolean":
            values, _, doubts = read_column(cells, column, options)
            notices += doubts
        else:
            by_text = _numbers(cells, name, column, options)
            is_unusable = ~np.isfinite(by_text) & ~missing & ~field.among(BLANK)
            notices += _notice_of_unusable(field, is_unusable, column)
            values = np.where(missing | ~np.isfinite(by_text), np.nan, by_text)[field.codes]
        columns.append(column)
        inputs.append(values)
    values = np.stack(inputs, axis=1).astype(np.float64)
    fields = _labels_and_ids(cells, reading)
    return Dataset("table", values, columns=columns, notices=notices, **fields)


def _positions(field: Field, declared: Sequence[str], missing: Array) -> Array:
    """Return where each text, or else its code, is among the declared names. Others come last."""
    texts = np.where(missing, "", np.array(field.texts.to_pylist(), object)).tolist()
    codes = {label: code for code, label in field.labels.items() if label}
    by_text = np.array(names.positions(texts, declared), np.int64)
    by_code = names.positions((codes.get(text, text) for text in texts), declared)
    found = np.where(by_text >= 0, by_text, np.array(by_code, np.int64))
    return np.where(found >= 0, found, len(declared))


def _numbers(cells: Cells, name: str, column: Column, options: Data) -> Array:
    """Return the number or the day that each of a column's texts gives, or NaN."""
    if column.type != "date":
        return to_measurements(cells, name, options.decimal, NO_UNIT)
    field = cells.fields[name]
    # One time in nanoseconds would narrow the range of years that pandas reads in the others.
    in_microseconds = pc.replace_substring_regex(field.texts, r"(:\d\d\.\d{6})\d+", r"\1")
    field = replace(field, texts=in_microseconds)
    days = to_days(field, options.date_order)
    if options.date_order is None:
        days[days != to_days(field, "day-first")] = np.nan
    partial = partial_dates_in(field)
    days[partial] = list(map(middle_day, field.texts.filter(partial).to_pylist()))
    return days


def _notice_of_unusable(field: Field, is_unusable: Array, column: Column) -> list[Notice]:
    if not is_unusable.any():
        return []
    rows = field.counts[is_unusable].sum()
    start = f"Warning: in {rows:,} of the rows, {column.name!r} is not a {column.type}"
    option = "date_order" if column.type == "date" else "decimal"
    end = (
        "and counts as empty. A run with --epsilon does not detect how values are written, so "
        f"set `{option}`, or replace such cells with `map`."
    )
    with_cells = f"{start} ({field.quoted(is_unusable)}), {end}"
    return [Notice(f"{start}, {end}", NoticeKind.DOUBTFUL_CELLS, with_cells)]
