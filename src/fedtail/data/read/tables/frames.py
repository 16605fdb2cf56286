"""Tables whose columns have types: Parquet files and DataFrames."""

import json
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtail.config.options import separated
from fedtail.config.schema import Data
from fedtail.data import limits
from fedtail.data.names import column_key
from fedtail.data.read.tables.cells import Cells, Field, named_cells
from fedtail.errors import FedtailError

_TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def read_parquet_table(raw: bytes, where: str, options: Data) -> Cells:
    """Return a Parquet file's table, unless it would unpack to too much."""
    import pandas.core.arrays.arrow.extension_types  # noqa: F401  Lets intervals and periods load.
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
    return from_arrow(table, where, options)


def from_arrow(table: Any, where: str, options: Data) -> Cells:
    """Return an Arrow table's cells."""
    # Parquet keeps only categories of text as such. pandas notes the others.
    noted = (table.schema.pandas_metadata or {}).get("columns", ())
    categorical = {column["name"] for column in noted if column["pandas_type"] == "categorical"}
    return _cells(table.column_names, table.columns, table.num_rows, categorical, where, options)


def from_frame(frame: Any, where: str, options: Data) -> Cells:
    """Return a DataFrame's cells.

    Rows count from 1, whatever the index. A named index is a column like any other.
    """
    limits.check(frame.shape[1], limits.COLUMNS, "columns", where)
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    if levels:
        frame = frame.reset_index(levels)
    columns = (_from_series(series) for _, series in frame.items())
    categorical = {str(name) for name, dtype in frame.dtypes.items() if dtype == "category"}
    return _cells(list(map(str, frame.columns)), columns, len(frame), categorical, where, options)


def _cells(
    names: list[str],
    columns: Iterable[Any],
    rows: int,
    categorical: Collection[str],
    where: str,
    options: Data,
) -> Cells:
    ignored = separated(options.ignore, names.__contains__)
    fields = []
    for name, column in zip(names, columns, strict=True):
        text = _text(column, options)
        if text is None and _lists_labels(name, column, options):
            text = _list_text(column)
        if text is None and name not in ignored:
            raise FedtailError(
                f"{where}: the column {name!r} holds {column.type}, and a table takes numbers, "
                "text, dates and booleans. Spread it over several columns, or --ignore it."
            )
        is_category = name in categorical or pa.types.is_dictionary(column.type)
        fields.append(Field.of(pa.nulls(rows, pa.string()) if text is None else text, is_category))
    return named_cells(where, np.arange(1, rows + 1), names, fields)


def _lists_labels(name: str, column: Any, options: Data) -> bool:
    """Return whether a column is the label and holds lists, which then need a separator."""
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    if not (is_list and column_key(name) == column_key(options.label or "")):
        return False
    if options.label_separator is None:
        raise FedtailError(
            f"The label {name!r} holds lists. For several labels a row, add --label-separator ,"
        )
    return True


def _list_text(column: Any) -> Any:
    """Return lists as JSON."""
    texts = [None if row is None else json.dumps(row, default=str) for row in column.to_pylist()]
    return pa.array(texts, pa.large_string())


def _from_series(series: Any) -> Any:
    """Return a Series as an Arrow array."""
    if hasattr(series, "sparse"):
        series = series.sparse.to_dense()
    if series.dtype.kind == "c":
        return pa.StructArray.from_arrays(
            [series.to_numpy().real, series.to_numpy().imag], ["real", "imaginary"]
        )
    try:
        return pa.array(series, from_pandas=True)
    except UnicodeEncodeError as error:
        raise FedtailError(f"The column {series.name!r} holds broken text: {error}") from None
    except (pa.ArrowException, OverflowError, TypeError):  # Numbers and text in one column.
        return pa.array(series.astype(object).astype("string"), from_pandas=True)


def _text(column: Any, options: Data) -> Any:
    """Return a typed column as text, in which NaN is empty, or None if it has no such form."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        values = _text(column.dictionary, options)
        return None if values is None else values.take(column.indices)
    extension = getattr(column.type, "extension_name", "")
    if extension == "pandas.interval":
        return _interval_text(column)
    if extension == "pandas.period":
        column = pa.array(column.to_pandas().dt.to_timestamp())
    if pa.types.is_floating(column.type):
        if column.type.bit_width == 16:
            column = pa.array(column.to_numpy(zero_copy_only=False).astype(np.float32))
        column = pc.if_else(pc.is_nan(column), None, column)
    is_span = pa.types.is_duration(column.type) or pa.types.is_time(column.type)
    if is_span and not options.as_in_release_1:
        ticks = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
        column = pc.divide(ticks.cast(pa.float64(), safe=False), _TICKS_A_SECOND[column.type.unit])
    try:
        return column.cast(pa.large_string())
    except pa.ArrowException:
        return None


def _interval_text(column: Any) -> Any:
    """Return intervals as pandas prints them."""
    opening = "[" if column.type.closed in ("left", "both") else "("
    closing = "]" if column.type.closed in ("right", "both") else ")"
    texts = [
        None if ends is None or ends["left"] is None else "{left}, {right}".format(**ends)
        for ends in column.storage.to_pylist()
    ]
    return pa.array([text and f"{opening}{text}{closing}" for text in texts], pa.large_string())
