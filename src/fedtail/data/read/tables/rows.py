"""From the rows of a text file or a sheet to a table, without what stands around it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from fedtail.data import limits
from fedtail.data.dataset import Array
from fedtail.data.names import key
from fedtail.data.read.tables.cells import Cells, Field, named_cells
from fedtail.data.read.tables.header import (
    HEAD_ROWS,
    HeaderClues,
    Row,
    filled,
    find_header,
    first_row_of_data,
    joined_header,
    rows_of_descriptions,
)
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice, NoticeKind

_CHUNK_CELLS = 1 << 19
_TOTALS = ("total", "totals", "grand total", "sum")


def from_rows(
    rows: Iterator[Row], where: str, clues: HeaderClues, separator: str | None = None
) -> Cells:
    """Return the table among these rows, without titles, notes and empty rows."""
    rows = (row for row in rows if any(map(str.strip, row[1])))
    head = list(islice(rows, HEAD_ROWS))
    if not head:
        raise FedtailError(f"{where} is empty.")
    start = first_row_of_data(head, clues)
    position = find_header(head, clues.names)[0] if start is None else start
    above = head[:position]
    _, header = head[position]
    body = head[position + 1 :] if start is None else head[start:]

    # A sheet's rows end at their last value, so a later one may be longer than the header.
    is_sheet = separator is None
    width = max(len(cells) for _, cells in head[position:]) if is_sheet else len(header)
    limits.check(width, limits.COLUMNS, "columns", where)
    if start is not None:
        header = [str(number) for number in range(1, width + 1)]
    elif is_sheet:
        header = _padded(header, width)
    elif _lacks_index_name(header, body):
        header = ["", *header]
    described = rows_of_descriptions(header, body, clues) if start is None else 0
    descriptions, body = body[:described], body[described:]

    notes: list[int] = []
    misfits: list[Row] = []
    repeated_header = header if start is None else None
    records = _records(chain(body, rows), len(header), repeated_header, notes)
    numbers, fields = _by_column(_fitted(records, len(header), is_sheet, misfits), len(header))
    if misfits and not is_sheet:
        raise _misfit_error(misfits, len(header), where)
    if descriptions:
        header = joined_header(header, _padded(descriptions[0][1], len(header)))
    table = named_cells(where, numbers, header, fields, separator)

    notices = list(table.notices)
    if start is not None:
        notices.append(Notice(f"The file has no header, so its columns are called 1 to {width}."))
    if any(filled(cells) > 2 for _, cells in above):
        notices.append(_skipped("what stands above the header", [number for number, _ in above]))
    if descriptions:
        notices.append(_skipped("more rows of the header", [number for number, _ in descriptions]))
    if notes:
        notices.append(_skipped("notes, totals or repeated headers", notes))
    if misfits:
        beside = listing((number for number, _ in misfits), 5)
        notices.append(Notice(f"Left out cells beside the table, under no header (row {beside})."))
    return replace(table, notices=notices, has_header=start is None)


def _by_column(records: Iterator[Row], width: int) -> tuple[Array, list[Field]]:
    """Return the rows' numbers and their columns. Only a chunk is Python text at any time."""
    numbers: list[int] = []
    columns: list[list[Any]] = [[] for _ in range(width)]
    while chunk := list(islice(records, max(1, _CHUNK_CELLS // width))):
        numbers += [number for number, _ in chunk]
        transposed = zip(*(cells for _, cells in chunk), strict=True)
        for column, cells in zip(columns, transposed, strict=True):
            column.append(pa.array(cells, pa.string()))
    fields = []
    for column in columns:
        fields.append(Field.of(pa.chunked_array(column, pa.string())))
        column.clear()  # Frees the text, now that it is encoded.
    return np.array(numbers), fields


def _skipped(what: str, rows: Sequence[int]) -> Notice:
    return Notice(f"Skipped {what} (row {listing(rows, 5)}).", NoticeKind.SKIPPED_FILES)


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _records(
    rows: Iterator[Row], width: int, header: list[str] | None, notes: list[int]
) -> Iterator[Row]:
    """Yield the rows that hold data. The numbers of the others go to `notes`."""
    held: list[Row] = []  # Rows that are a footer if no data follows them.
    for row in rows:
        number, cells = row
        if cells == header or (len(cells) == 1 < width and cells[0].startswith("#")):
            notes.append(number)
        elif may_be_footer(cells, width):
            held.append(row)
        else:
            yield from held
            held.clear()
            yield row
    notes += [number for number, _ in held]


def _fitted(rows: Iterator[Row], width: int, is_sheet: bool, misfits: list[Row]) -> Iterator[Row]:
    """Yield each row at the header's width. Rows that lose or lack cells also go to `misfits`."""
    for number, cells in rows:
        if len(cells) == width:
            yield number, cells
            continue
        if filled(cells[width:]) or (len(cells) < width and not is_sheet):
            misfits.append((number, cells))
        if filled(cells[:width]):
            yield number, _padded(cells[:width], width)


def _misfit_error(misfits: Sequence[Row], width: int, where: str) -> FedtailError:
    (number, cells), *others = misfits
    problem = f"{where}, row {number}: {len(cells)} cells, where the header has {width}."
    if others:
        problem += f" These rows do not fit either: {listing(number for number, _ in others)}."
    return FedtailError(problem)


def may_be_footer(cells: list[str], width: int) -> bool:
    """Return whether a row looks like a total or a remark."""
    first = cells[0]
    if first[:1] in "TtGgSs" and width > 2 and key(first) in _TOTALS:
        return filled(cells) < width
    alone = (width > 2 or len(cells) < width) and not any(cells[1:])
    return alone and " " in first.strip()


def _lacks_index_name(header: list[str], body: Sequence[Row]) -> bool:
    """Return whether row names stand under no header cell, as R writes them."""
    longer = bool(body) and all(len(cells) == len(header) + 1 for _, cells in body)
    counted = all(cells[0].isdigit() for _, cells in body)
    distinct = len({cells[0] for _, cells in body}) == len(body) > 2
    return longer and counted and distinct and any(cells[-1] for _, cells in body)
