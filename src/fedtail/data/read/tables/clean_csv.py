"""The quick way to read a text table that needs no care: a header, then a row on each line."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedtail.data import limits
from fedtail.data.read.tables.cells import Cells, Field, named_cells
from fedtail.data.read.tables.header import (
    HeaderClues,
    Row,
    find_header,
    first_row_of_data,
    rows_of_descriptions,
)
from fedtail.data.read.tables.rows import may_be_footer

_BLOCK_BYTES = 1 << 24


def read_if_clean(
    raw: bytes, head: Sequence[Row], where: str, clues: HeaderClues, separator: str
) -> Cells | None:
    """Return the table in UTF-8 text whose first rows are `head`, or None unless it is clean."""
    if separator == " " or len(head) < 2 or (head[0][0], head[1][0]) != (1, 2):
        return None
    _, header = head[0]
    is_header_first = (
        first_row_of_data(head, clues) is None and not find_header(head, clues.names)[0]
    )
    if not is_header_first or b' "' in raw or rows_of_descriptions(header, head[1:], clues):
        return None
    limits.check(len(header), limits.COLUMNS, "columns", where)
    names = [str(index) for index in range(len(header))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(raw),
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=1, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(delimiter=separator),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_rows != raw.count(b"\n") - raw.endswith(b"\n"):
        return None  # There are empty lines, or cells of several lines.
    last = [str(column[-1]) for column in table.columns]
    with ThreadPoolExecutor(pa.cpu_count()) as threads:
        encoded = threads.map(Field.of, table.columns)
        del table  # Each column's text is then freed once it is encoded.
        fields = list(encoded)
    is_cut_short = b'"' in raw and raw.count(b'"') % 2
    has_other_rows = _has_row(fields, header) or _has_row(fields, [""] * len(header))
    if is_cut_short or has_other_rows or may_be_footer(last, len(header)):
        return None
    return named_cells(where, np.arange(len(fields[0].codes)) + 2, header, fields, separator)


def _has_row(fields: Sequence[Field], cells: Sequence[str]) -> bool:
    """Return whether some row holds just these cells."""
    rows = np.arange(len(fields[0].codes))
    for field, cell in zip(fields, cells, strict=True):
        rows = rows[field.codes[rows] == field.texts.index(cell.strip()).as_py()]
        if not len(rows):
            return False
    return True
