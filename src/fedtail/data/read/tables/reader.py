"""Reading a table, or a folder of tables.

A table can be delimited text (`.csv`, `.tsv`, `.txt`, `.data`, `.dat`), Excel, Parquet, ARFF with
full or sparse rows, KEEL, JSON Lines or Stata. SPSS and SAS need the extra `statistics`. Any of
them can be gzipped or zipped.

A folder holds one file for each site, or files named `train`, `validation` (or `dev`) and `test`. A
column that one site's file lacks counts as empty at that site. The order of the columns, and the
spaces and letter case in their names, do not change the model.

Where a cell is ambiguous, reading stops. One message then lists every file and column with such
cells, with their rows and the fix.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedtail.config.schema import Data
from fedtail.data.dataset import Array, Column, Dataset
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.patients.headers import names_patient_id
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.cells import Cells, read_each
from fedtail.data.read.tables.columns import Profile, decide, profile
from fedtail.data.read.tables.frames import read_parquet_table
from fedtail.data.read.tables.header import HeaderClues
from fedtail.data.read.tables.measurements import measurements_in
from fedtail.data.read.tables.mending import check_mends
from fedtail.data.read.tables.other_formats import read_other_format
from fedtail.data.read.tables.roles import Roles, role_names
from fedtail.data.read.tables.text import read_text
from fedtail.data.read.tables.value_labels import (
    kept_labels,
    shared_labels,
    with_labels_of,
)
from fedtail.data.read.tables.values import read_column
from fedtail.data.read.tables.workbook import OLD_FORMAT, read_workbook
from fedtail.data.read.user_files import UserFile
from fedtail.errors import FedtailError, listing, nearest
from fedtail.events import Notice


class MissingColumnsError(FedtailError):
    """A table lacks some of the columns that a model or a run needs."""

    columns: Sequence[str] = ()


def read_cells(file: UserFile, reading: Reading) -> Cells:
    """Return the table in a file of any format."""
    options = reading.options
    columns = () if reading.form is None else reading.form.columns
    names = [*role_names(reading), *(column.name for column in columns)]
    text_only = any(column.text_only for column in columns)
    clues = HeaderClues(names, options.header, text_only, names_all=reading.form is not None)
    cells = read_format(file, clues, options)
    if not text_only:
        return cells
    fields = {name: replace(field, values=None, labels={}) for name, field in cells.fields.items()}
    return replace(cells, fields=fields)


def read_format(file: UserFile, clues: HeaderClues, options: Data) -> Cells:
    """Return a file's cells, by the reader that its ending or its first bytes call for."""
    raw, where = file.read(), str(file)
    if file.suffix in (".parquet", ".pq"):
        return read_parquet_table(raw, where, options)
    if file.suffix in (".xlsx", ".xlsm") or raw.startswith(OLD_FORMAT):
        return read_workbook(raw, where, clues, options)
    cells = read_other_format(raw, file.suffix, where, options)
    return read_text(raw, where, clues, options.encoding) if cells is None else cells


def profiles(table: Roles, reading: Reading) -> dict[str, Profile]:
    """Return the profile of each column that could be an input."""
    return {name: profile(table.cells.fields[name], reading.options) for name in table.others}


def read_tables(
    tables: Mapping[str, Roles], reading: Reading, training: Sequence[str]
) -> tuple[dict[str, Dataset], list[Notice]]:
    """Return each table under the same columns, which those in `training` decide, and notices."""
    if reading.form is None:
        check_table_mends(tables, reading)
        labels = shared_labels([tables[name].cells for name in training])
        tables = {
            name: replace(table, cells=with_labels_of(table.cells, labels))
            for name, table in tables.items()
        }
        trained_on = [tables[name] for name in training]
        found = {table.cells.where: profiles(table, reading) for table in trained_on}
        columns, notices = decide(found, reading.options)
        columns = [_with_facts(column, trained_on, labels, reading) for column in columns]
    else:
        columns = list(reading.form.columns)
        notices = []
    for name, table in tables.items():
        if reading.form is not None or name not in training:
            _check_columns(table.cells, columns)
    datasets = read_each(tables.values(), lambda table: read_table(table, columns, reading))
    return dict(zip(tables, datasets, strict=True)), notices


def _with_facts(
    column: Column, tables: Sequence[Roles], labels: Mapping[str, dict[str, str]], reading: Reading
) -> Column:
    """Return a column with the unit and the value labels that its training tables give it."""
    holders = [
        (table.cells.fields[name], _patients(table))
        for table in tables
        if (name := table.cells.find(column.name))
    ]
    kept = kept_labels(column, labels, holders, reading.options)
    column = replace(column, value_labels=kept)
    if column.type == "number":
        for field, _ in holders:
            found = measurements_in(field)
            if field.counts[found.has_unit].sum() >= FEWEST_PATIENTS:
                return replace(column, unit=found.unit)
    return column


def _patients(table: Roles) -> Array | None:
    """Return a hash of each row's patient, if the table has a group or a patient's id."""
    identifiers = table.fields.get("identifiers", {})
    named = (ids for name, ids in identifiers.items() if names_patient_id(name))
    patients: Array | None = table.fields.get("groups", next(named, None))
    return patients


def check_table_mends(tables: Mapping[str, Roles], reading: Reading) -> None:
    """Refuse a mend that names a column or a site which none of the tables has."""
    columns = [name for table in tables.values() for name in table.cells.fields]
    sites = [site for table in tables.values() for site in table.sites]
    check_mends(reading.options.mends, columns, sites)


def read_table(table: Roles, columns: Sequence[Column], reading: Reading) -> Dataset:
    """Return a table's samples, with these columns as their inputs."""
    inputs = np.empty((len(table.cells.rows), len(columns)))
    columns_read = []
    notices = list(table.notices)

    def read(index: int) -> None:
        column = columns[index]
        inputs[:, index], as_read, column_notices = read_column(
            table.cells, column, reading.options
        )
        columns_read.append(replace(as_read, date_order=as_read.date_order or column.date_order))
        notices.extend(column_notices)

    read_each(range(len(columns)), read)
    return Dataset("table", inputs, columns=columns_read, notices=notices, **table.fields)


def _check_columns(cells: Cells, columns: Sequence[Column]) -> None:
    """Refuse a table that lacks one of these columns."""
    lacking = [column.name for column in columns if cells.find(column.name) is None]
    if not lacking:
        return
    spare = cells.fields.keys() - {cells.find(column.name) for column in columns}
    close = nearest(lacking[0], sorted(spare))
    hint = f"Is {close!r} meant?" if close else "If their values are unknown, add empty columns."
    error = MissingColumnsError(f"{cells.where} lacks these columns: {listing(lacking)}. {hint}")
    error.columns = lacking
    raise error
