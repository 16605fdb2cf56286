"""Tables whose columns have types: Parquet files and DataFrames.

Intervals are read as categories, and periods as dates. A column of lists, records or complex
numbers must be left out with `--ignore`.
"""

import datetime as dt
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtail.config.options import separated
from fedtail.config.schema import Data
from fedtail.data import limits
from fedtail.data.names import column_key
from fedtail.data.read.tables.cells import Cells, Field, named_cells, refuse
from fedtail.errors import FedtailError

_TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
#: Below this, a float that is a whole number holds each of its digits.
_EXACT_WHOLE = 2.0**53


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
    problems = []
    for name, column in zip(names, columns, strict=True):
        field = column if isinstance(column, Field) else _field(column, options)
        if field is None and _lists_labels(name, column, options):
            field = Field.of(_list_text(column))
        if field is None and name not in ignored:
            problems.append(
                f"{where}: the column {name!r} holds {column.type}, and a table takes numbers, "
                "text, dates and booleans. Spread it over several columns, or --ignore it."
            )
        field = field or Field.of(pa.nulls(rows, pa.string()))
        fields.append(replace(field, is_category=field.is_category or name in categorical))
    refuse(problems)
    return named_cells(where, np.arange(1, rows + 1), names, fields)


def stored_number(cell: object) -> float | None:
    """Return the number that a Python value stands for, if any. A time or duration is seconds."""
    if isinstance(cell, dt.timedelta):
        return cell.total_seconds()
    if isinstance(cell, dt.time):
        return cell.hour * 3600 + cell.minute * 60 + cell.second + cell.microsecond / 1e6
    if isinstance(cell, bool | np.timedelta64):
        return None
    is_number = isinstance(cell, int | float | np.integer | np.floating | Decimal)
    return float(str(cell)) if is_number else None


def with_numbers(field: Field, numbers: Mapping[str, float]) -> Field:
    """Return a field whose cells are of several types, given the number behind each such text."""
    values = np.array([numbers.get(text, np.nan) for text in field.texts.to_pylist()])
    return field if np.isnan(values).all() else replace(field, values=values)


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
    """Return a Series as an Arrow array, or as a field if its cells are of several types."""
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
        cells = series.astype(object)
        numbers = {str(cell): stored_number(cell) for cell in cells.dropna()}
        field = Field.of(pa.array(cells.astype("string"), from_pandas=True))
        return with_numbers(field, {text: n for text, n in numbers.items() if n is not None})


def _field(column: Any, options: Data) -> Field | None:
    """Return a typed column's cells, in which NaN is empty, or None if they have no such form."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        field = _field(column.dictionary.take(column.indices), options)
        return None if field is None else replace(field, is_category=True)
    extension = getattr(column.type, "extension_name", "")
    if extension == "pandas.interval":
        return Field.of(_interval_text(column))
    if extension == "pandas.period":
        column = pa.array(column.to_pandas().dt.to_timestamp())
    is_span = pa.types.is_duration(column.type) or pa.types.is_time(column.type)
    if is_span and not options.durations_are_text:
        ticks = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
        column = pc.divide(ticks.cast(pa.float64(), safe=False), _TICKS_A_SECOND[column.type.unit])
    kinds_of_number = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal)
    if any(is_kind(column.type) for is_kind in kinds_of_number):
        return _number_field(column)
    try:
        return Field.of(column.cast(pa.large_string()))
    except pa.ArrowException:
        return None


def _number_field(column: Any) -> Field:
    """Return a column of numbers with their values. The text of a whole number has every digit."""
    if column.type == pa.float16():
        column = pa.array(column.to_numpy(zero_copy_only=False).astype(np.float32))
    is_float = pa.types.is_floating(column.type)
    if is_float:
        column = pc.if_else(pc.is_nan(column), None, column)
    encoded = column.dictionary_encode(null_encoding="encode")
    texts = encoded.dictionary.cast(pa.large_string())
    # Single precision holds 0.1 as 0.10000000149. Its shortest text is the number that was meant.
    exact = encoded.dictionary if column.type == pa.float64() else texts
    values = exact.cast(pa.float64()).to_numpy(zero_copy_only=False)
    if is_float:
        is_whole = (values == np.floor(values)) & (np.abs(values) < _EXACT_WHOLE)
        digits = pa.array(np.where(is_whole, values, 0).astype(np.int64)).cast(texts.type)
        texts = pc.if_else(is_whole, digits, texts)
    return Field(encoded.indices.to_numpy(), pc.fill_null(texts, ""), values=values)


def _interval_text(column: Any) -> Any:
    """Return intervals as pandas prints them."""
    opening = "[" if column.type.closed in ("left", "both") else "("
    closing = "]" if column.type.closed in ("right", "both") else ")"
    texts = [
        None if ends is None or ends["left"] is None else "{left}, {right}".format(**ends)
        for ends in column.storage.to_pylist()
    ]
    return pa.array([text and f"{opening}{text}{closing}" for text in texts], pa.large_string())
