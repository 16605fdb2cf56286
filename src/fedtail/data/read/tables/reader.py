"""A data set from one table, or from one table for each client or side."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedtail.data.dataset import Column, Dataset
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.cells import Cells
from fedtail.data.read.tables.columns import Profile, decide, profile
from fedtail.data.read.tables.frames import read_parquet_table
from fedtail.data.read.tables.roles import Roles, role_names
from fedtail.data.read.tables.text import read_text
from fedtail.data.read.tables.values import read_column
from fedtail.data.read.tables.workbook import read_workbook
from fedtail.data.read.user_files import UserFile
from fedtail.errors import FedtailError, listing, nearest
from fedtail.events import Notice


def read_cells(file: UserFile, reading: Reading) -> Cells:
    """Return the table in a file of any format."""
    raw = file.read()
    where = str(file)
    names = role_names(reading)
    if reading.form is not None:
        names += [column.name for column in reading.form.columns]
    if raw.startswith(b"\xd0\xcf\x11\xe0"):
        raise FedtailError(f"{where} is an old or locked Excel file. Save it as a plain .xlsx.")
    if file.suffix in (".parquet", ".pq"):
        return read_parquet_table(raw, where)
    if file.suffix in (".xlsx", ".xlsm"):
        return read_workbook(raw, where, names, reading.options.sheet)
    return read_text(raw, where, names, reading.options.encoding)


def profiles(table: Roles, reading: Reading) -> dict[str, Profile]:
    """Return the profile of each column that could be an input."""
    return {name: profile(table.cells.fields[name], reading.options) for name in table.others}


def read_tables(
    tables: Mapping[str, Roles], reading: Reading, training: Sequence[str]
) -> tuple[dict[str, Dataset], list[Notice]]:
    """Return each table under the same columns, which those in `training` decide, and notices."""
    if reading.form is None:
        found = {tables[name].cells.where: profiles(tables[name], reading) for name in training}
        columns, notices = decide(found, reading.options)
    else:
        columns = list(reading.form.columns)
        notices = []
    for name, table in tables.items():
        if reading.form is not None or name not in training:
            _check_columns(table.cells, columns)
    return {name: read_table(table, columns, reading) for name, table in tables.items()}, notices


def read_table(table: Roles, columns: Sequence[Column], reading: Reading) -> Dataset:
    """Return a table's samples, with these columns as their inputs."""
    inputs = np.empty((len(table.cells.rows), len(columns)))
    columns_read = []
    notices = list(table.notices)
    for index, column in enumerate(columns):
        values, as_read, column_notices = read_column(table.cells, column, reading.options)
        inputs[:, index] = values
        columns_read.append(replace(as_read, date_order=as_read.date_order or column.date_order))
        notices += column_notices
    return Dataset("table", inputs, columns=columns_read, notices=notices, **table.fields)


def _check_columns(cells: Cells, columns: Sequence[Column]) -> None:
    """Refuse a table that lacks one of these columns."""
    lacking = [column.name for column in columns if cells.find(column.name) is None]
    if not lacking:
        return
    spare = cells.fields.keys() - {cells.find(column.name) for column in columns}
    close = nearest(lacking[0], sorted(spare))
    hint = f"Is {close!r} meant?" if close else "Add an empty column for one that is unknown."
    raise FedtailError(f"{cells.where} lacks these columns: {listing(lacking)}. {hint}")
