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


def read_cells(file: UserFile, wanted: Reading) -> Cells:
    raw, where, options = file.read(), str(file), wanted.options
    names = [*role_names(wanted), *(c.name for c in (wanted.like.columns if wanted.like else ()))]
    if raw.startswith(b"\xd0\xcf\x11\xe0"):
        raise FedtailError(f"{where} is an old or locked Excel file. Save it as a plain .xlsx.")
    if file.suffix in (".parquet", ".pq"):
        return read_parquet_table(raw, where)
    if file.suffix in (".xlsx", ".xlsm"):
        return read_workbook(raw, where, names, options.sheet)
    return read_text(raw, where, names, options.encoding)


def profiles(table: Roles, wanted: Reading) -> dict[str, Profile]:
    return {name: profile(table.cells.fields[name], wanted.options) for name in table.others}


def read_tables(
    tables: Mapping[str, Roles], wanted: Reading, training: Sequence[str]
) -> tuple[dict[str, Dataset], list[str]]:
    """Each table under the same columns, which those in `training` decide. Also gives notices."""
    if wanted.like is None:
        found = {tables[name].cells.where: profiles(tables[name], wanted) for name in training}
        columns, notices = decide(found, wanted.options)
    else:
        columns, notices, training = list(wanted.like.columns), [], []
    for name in tables.keys() - training:
        _check_columns(tables[name].cells, columns)
    return {name: read_table(table, columns, wanted) for name, table in tables.items()}, notices


def read_table(table: Roles, columns: Sequence[Column], wanted: Reading) -> Dataset:
    inputs = np.empty((len(table.cells.rows), len(columns)))
    own, notices = [], list(table.notices)
    for index, column in enumerate(columns):
        inputs[:, index], read, more = read_column(table.cells, column, wanted.options)
        own.append(replace(read, date_order=read.date_order or column.date_order))
        notices += more
    return Dataset("table", inputs, columns=own, notices=notices, **table.fields)


def _check_columns(cells: Cells, columns: Sequence[Column]) -> None:
    if lacking := [column.name for column in columns if cells.find(column.name) is None]:
        spare = cells.fields.keys() - {cells.find(column.name) for column in columns}
        close = nearest(lacking[0], sorted(spare))
        hint = f"Is {close!r} meant?" if close else "Add an empty column for one that is unknown."
        raise FedtailError(f"{cells.where} lacks these columns: {listing(lacking)}. {hint}")
