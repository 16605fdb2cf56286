"""Tables whose columns have types: Parquet files and DataFrames."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtail.data import limits
from fedtail.data.read.tables.cells import Cells, Field, named_fields
from fedtail.errors import FedtailError


def read_parquet_table(raw: bytes, where: str) -> Cells:
    """Return a Parquet file's table, unless it would unpack to too much."""
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(raw))
        metadata = file.metadata
        limits.check(metadata.num_columns, limits.COLUMNS, "columns", where)
        size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        size = max(size, metadata.num_rows * metadata.num_columns)
        limits.check(size, limits.FILE_BYTES, "bytes when unpacked", where)
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise FedtailError(f"{where} is not a readable Parquet file: {error}") from None
    return from_arrow(table, where)


def from_arrow(table: Any, where: str) -> Cells:
    """Return an Arrow table's cells."""
    pairs = zip(table.column_names, table.columns, strict=True)
    fields = (Field.of(_text(column, name, where)) for name, column in pairs)
    rows = np.arange(1, table.num_rows + 1)
    return Cells(where, rows, named_fields(table.column_names, fields, where))


def from_frame(frame: Any, where: str) -> Cells:
    """Return a DataFrame's cells.

    Rows count from 1, whatever the index. A named index is a column like any other.
    """
    limits.check(frame.shape[1], limits.COLUMNS, "columns", where)
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    if levels:
        frame = frame.reset_index(levels)
    columns = []
    for _, column in frame.items():
        try:
            columns.append(pa.array(column, from_pandas=True))
        except (pa.ArrowException, OverflowError):  # Numbers and text in one column.
            columns.append(pa.array(column.astype("string"), from_pandas=True))
    return from_arrow(pa.table(columns, [str(name) for name in frame.columns]), where)


def _text(column: Any, name: str, where: str) -> Any:
    """Return a typed column as text, in which NaN is an empty cell."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_floating(column.type):
        if column.type.bit_width == 16:
            column = column.cast(pa.float32())
        column = pc.if_else(pc.is_nan(column), None, column)
    try:
        return column.cast(pa.large_string())
    except pa.ArrowException:
        raise FedtailError(
            f"{where}: the column {name!r} holds {column.type}, and a table takes numbers, text, "
            "dates and booleans. Remove it or spread it over several columns."
        ) from None
