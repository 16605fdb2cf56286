"""A CSV file with a header row, a label column and perhaps a client column."""

import csv
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from fedtail.data.cache import cached
from fedtail.data.dataset import Array, Column, Dataset, encode
from fedtail.errors import FedtailError, listing, unknown

#: Ways to write an empty cell. They apply to numeric columns only: elsewhere `NA` is a name.
MISSING = ("", "?", "na", "n/a", "nan", "null", "none", "#n/a")
_MAX_CATEGORIES = 1000


def read_table(path: Path, label: str | None, client_column: str | None) -> Dataset:
    """Read numeric and categorical columns. Rows with no label or client are left out."""
    options = ["csv", label, client_column]
    return cached([path], options, lambda: _dataset(read_cells(path), path, label, client_column))


def read_cells(path: Path) -> Any:
    """The file as a DataFrame of trimmed text, indexed by row number (the header is row 1)."""
    import pandas as pd
    import pyarrow as pa
    import pyarrow.csv

    def refuse(row: Any) -> str:
        ragged.append(row)
        return "error"

    ragged: list[Any] = []
    try:
        with path.open(newline="", encoding="utf-8-sig") as stream:
            written = next((row for row in csv.reader(stream) if row), [])
        header = [name.strip() for name in written]
        if len(header) < 2:
            raise FedtailError(
                f"{path} needs a header row with columns separated by commas. "
                f"Its first row is {listing(header)[:80]!r}."
            )
        if repeated := [name for name, count in Counter(header).items() if count > 1]:
            raise FedtailError(f"{path} has more than one column named {repeated[0]!r}.")
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(use_threads=False),
            pyarrow.csv.ParseOptions(newlines_in_values=True, invalid_row_handler=refuse),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(written, pa.string())),
        )
    except (pa.ArrowException, UnicodeDecodeError, csv.Error) as error:
        if ragged:
            row = ragged[0]
            raise FedtailError(
                f"{path}, row {row.number}: {row.actual_columns} cells, where the header has "
                f"{row.expected_columns}."
            ) from None
        raise FedtailError(f"{path} is not a CSV file in UTF-8: {error}") from None
    cells = table.rename_columns(header).to_pandas(types_mapper=pd.ArrowDtype)
    cells.index += 2
    return cells.apply(lambda column: column.str.strip())


def to_numbers(cells: Any) -> tuple[Array, Array]:
    """A column of text as numbers, and which of its cells are neither a number nor empty."""
    import pandas as pd

    codes, distinct = pd.factorize(cells)
    texts = pd.Series(np.asarray(distinct, dtype=object))
    numbers = pd.to_numeric(texts, errors="coerce").to_numpy(np.float64)
    words = np.isnan(numbers) & ~texts.str.lower().isin(MISSING).to_numpy()
    return numbers[codes], words[codes]


def _dataset(cells: Any, path: Path, label: str | None, client_column: str | None) -> Dataset:
    names = list(cells.columns)
    if label is None:
        raise FedtailError(f"Name the label column with --label. {path} has: {listing(names, 30)}.")
    if label == client_column:
        raise FedtailError(f"{label!r} cannot be both the label and the client column.")
    notices = []
    for role, name in (("label", label), ("client", client_column)):
        if name is None:
            continue
        if name not in names:
            raise FedtailError(f"{path}: {unknown(f'{role} column', name, names)}")
        names.remove(name)
        empty = (cells[name] == "").to_numpy(bool)
        if empty.any():
            rows = listing(cells.index[empty], 5)
            noun = "row" if empty.sum() == 1 else "rows"
            notices.append(f"Left out {empty.sum():,} {noun} with no {role} ({noun} {rows}).")
            cells = cells[~empty]
    if cells.empty:
        raise FedtailError(f"{path} has no rows to train on. {' '.join(notices)}".strip())
    labels, classes = encode(cells[label].to_numpy(object))
    if len(classes) > 20 and len(classes) > len(labels) / 2:
        raise FedtailError(
            f"The label {label!r} takes {len(classes):,} values in {len(labels):,} rows. It looks "
            "like a measurement or an identifier, and fedtail needs classes."
        )
    inputs, columns = [], []
    for name in names:
        values, column = _column(cells[name], name, path)
        if not name:
            notices.append("Left out a column with no name. It looks like a saved row index.")
        elif np.isnan(values).all():
            notices.append(f"Left out the column {name!r}: it is empty.")
        elif len(column.categories or ()) > min(_MAX_CATEGORIES, max(20, len(labels) / 2)):
            notices.append(
                f"Left out the column {name!r}: its {len(column.categories or ()):,} distinct "
                "texts look like identifiers."
            )
        else:
            inputs.append(values)
            columns.append(column)
    if not columns:
        raise FedtailError(f"{path} has no column to learn from. {' '.join(notices)}".strip())
    owners, sites = encode(cells[client_column].to_numpy(object)) if client_column else (None, [])
    matrix = np.stack(inputs, axis=1)
    return Dataset("table", matrix, labels, classes, None, sites, owners, columns, notices)


def _column(cells: Any, name: str, path: Path) -> tuple[Array, Column]:
    numbers, words = to_numbers(cells)
    if words.sum() > np.isfinite(numbers).sum() / 9:
        codes, categories = encode(cells.to_numpy(object))
        return codes.astype(np.float64), Column(name, categories)
    # Nine cells in ten are numbers, so the rest are slips and not categories.
    for bad, problem in ((words, "is not a number"), (np.abs(numbers) > 1e100, "is infinite")):
        if bad.any():
            row = cells.index[bad.argmax()]
            raise FedtailError(
                f"{path}, row {row}: {cells[row]!r} in the numeric column {name!r} {problem}. "
                "Correct the cell or leave it empty."
            )
    return numbers, Column(name)
