"""A private run's samples, read so that no row can fail the reading or change another row.

The usual readers look at a whole file to find its separator, decimal mark, units and footnotes, so
one row could change how all are read. In a private run only the header and the options decide.

- A text table needs a header, and the label must be one column.
- It is read as UTF-8 with a decimal point, unless the site's file has `encoding` or `decimal`.
- A cell that cannot be used counts as empty. That includes a number with a unit, and a date such as
  01/02/2024 if the site's file has no `date_order`.
- A line that does not fit the header is left out, and an image that cannot be decoded is black.
- Workbooks, JSON Lines and `.npz` files are read record by record too. One broken record can still
  fail an ARFF file, and so can a file that is damaged as a whole.
- The site holds out a share of its training rows unless its file has `test_data` or
  `hold_out = false`, even if its data has a test set of its own.

`deploy pin` lists every such cell, line and image, so correct them before you approve.
"""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace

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
from fedtail.data.read.reading import Reading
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
#: Stands for every class or category that the schema does not have.
_UNLISTED = "(not in the schema)"


def read_declared(schema: DeclaredSchema, options: Data, site: str) -> Dataset:
    """Return a site's samples in the schema's form, with those of any test data."""
    stated = options.model_copy(update={"decimal": options.decimal or "."})
    reading = Reading(stated, form_of(schema), cached=False, site=site, each_alone=True)
    if schema.images is not None:
        return sources.with_test_data(sources.read(options.source, reading), reading, {})
    parts = _tables(options.source, schema, reading)
    if options.test_source is not None:
        parts += [on_side(part, TEST) for part in _tables(options.test_source, schema, reading)]
    return join(parts, exact=True)


def _tables(source: str, schema: DeclaredSchema, reading: Reading) -> list[Dataset]:
    """Return the tables at a path. In a folder, one that is named for a side is on that side."""
    files = paths.find(sources.locate(source), reading)
    if not isinstance(files, list):
        raise FedtailError(f"The schema describes a table, and {source} holds none.")
    parts = []
    for file in files:
        part = _samples(mended(_cells(file, reading), reading), schema, reading)
        side = None if str(file) == sources.locate(source) else paths.side_named(file.stem)
        parts.append(part if side is None else on_side(part, side))
    return parts


def _cells(file: UserFile, reading: Reading) -> Cells:
    if file.suffix in _WORKBOOK_SUFFIXES:
        return workbook_cells(file.read(), str(file), reading)
    if file.suffix not in (*_TEXT_SUFFIXES, *_JSON_SUFFIXES):
        return read_cells(file, reading)
    encoding = reading.options.encoding or "utf-8-sig"
    try:
        text = file.read().decode(encoding, errors="replace")
    except LookupError:
        raise FedtailError(f"There is no encoding {encoding!r}.") from None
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


def _samples(cells: Cells, schema: DeclaredSchema, reading: Reading) -> Dataset:
    """Return a table's rows. Only its header can make this fail."""
    options, group, groups = reading.options, None, None
    label = cells.require(options.label or "", "label")
    is_unlabelled = cells.fields[label].among([""])[cells.fields[label].codes]
    cells = cells.without(is_unlabelled, "with no label")
    if options.named_group is not None:
        group = cells.require(options.named_group, "group column")
        has_no_id = missing_in(cells.fields[group], options)[cells.fields[group].codes]
        cells = cells.without(has_no_id, "with no group")
        ids = cells.fields[group]
        groups = names.id_hashes(ids.texts.to_pylist(), reading.exact)[ids.codes]

    notices = list(cells.notices)
    columns, inputs = [], []
    for column in form_of(schema).columns:
        name = cells.require(column.name, "column")
        field = cells.fields[name]
        missing = missing_in(field, options)
        if column.categories is not None:
            values = _positions(field, column.categories, missing)[field.codes]
            column = replace(column, categories=[*column.categories, _UNLISTED])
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
    labels = cells.fields[label]
    patient_ids = list(filter(names_patient_id, cells.fields))
    return Dataset(
        "table",
        np.stack(inputs, axis=1).astype(np.float64),
        _positions(labels, schema.classes, np.zeros(len(labels.texts), bool))[labels.codes],
        [*schema.classes, _UNLISTED],
        columns=columns,
        notices=notices,
        groups=groups,
        identifiers={name: id_hashes(cells.fields[name], reading) for name in patient_ids},
        carried=typed_ids(cells, patient_ids, group),
    )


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
