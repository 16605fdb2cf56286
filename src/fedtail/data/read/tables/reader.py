"""A data set from one table, or from one table for each client or side."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedtail.data.dataset import Column, Dataset
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.cells import Cells
from fedtail.data.read.tables.columns import Profile, decide, profile
from fedtail.data.read.tables.frames import read_parquet_table
from fedtail.data.read.tables.header import HeaderClues
from fedtail.data.read.tables.mending import check_mends
from fedtail.data.read.tables.other_formats import read_other_format
from fedtail.data.read.tables.roles import Roles, role_names
from fedtail.data.read.tables.text import read_text
from fedtail.data.read.tables.values import read_column
from fedtail.data.read.tables.workbook import OLD_FORMAT, read_workbook
from fedtail.data.read.user_files import UserFile
from fedtail.errors import FedtailError, listing, nearest
from fedtail.events import Notice


def read_cells(file: UserFile, reading: Reading) -> Cells:
    """Return the table in a file of any format."""
    raw, where, options = file.read(), str(file), reading.options
    names = role_names(reading)
    if reading.form is not None:
        names += [column.name for column in reading.form.columns]
    has_header = True if options.header is None and options.as_in_release_1 else options.header
    clues = HeaderClues(names, has_header)
    if file.suffix in (".parquet", ".pq"):
        return read_parquet_table(raw, where, options)
    if file.suffix in (".xlsx", ".xlsm") or raw.startswith(OLD_FORMAT):
        return read_workbook(raw, where, clues, options.sheet)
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
        found = {tables[name].cells.where: profiles(tables[name], reading) for name in training}
        columns, notices = decide(found, reading.options)
    else:
        columns = list(reading.form.columns)
        notices = []
    for name, table in tables.items():
        if reading.form is not None or name not in training:
            _check_columns(table.cells, columns)
    return {name: read_table(table, columns, reading) for name, table in tables.items()}, notices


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
